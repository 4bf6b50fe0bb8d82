"""The figure of a Hessian."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from sharpscape.measures.hessian.lanczos import Density
from sharpscape.measures.hessian.trace import Trace
from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS

# Labels that fit on an axis.
_MAX_LAYER_COUNT = 20
_MAX_RANK_TICK_COUNT = 12

_BANDWIDTHS_PER_RANGE = 150  # the Gaussian kernel's bandwidth is the spectrum's range divided by this


@apply_style
def draw_hessian(
    eigenvalues: Sequence[float],
    residuals: Sequence[float],
    density: Density | None,
    parameter_count: int,
    layer_traces: Mapping[str, Trace],
) -> StyledFigure:
    figure = StyledFigure(figsize=(9 if layer_traces else 5, 4))
    panels = figure.subplots(1, 2 if layer_traces else 1, squeeze=False)[0]
    if density is None:
        _draw_eigenvalues(panels[0], eigenvalues, residuals)
    else:
        _draw_density(panels[0], density, eigenvalues, parameter_count)
    if layer_traces:
        _draw_layer_traces(panels[1], layer_traces)
    return figure


def _draw_eigenvalues(axes: Axes, eigenvalues: Sequence[float], residuals: Sequence[float]) -> None:
    ranks = [str(index + 1) for index in range(len(eigenvalues))]
    axes.bar(ranks, np.nan_to_num(eigenvalues), 0.6, yerr=residuals, color=COLORS[0])
    axes.set(xlabel="Rank", ylabel="Eigenvalue", xlim=(-1, len(ranks)))
    axes.set_xticks(range(0, len(ranks), 1 + len(ranks) // _MAX_RANK_TICK_COUNT))


def _draw_density(axes: Axes, density: Density, eigenvalues: Sequence[float], parameter_count: int) -> None:
    nodes = np.array(density.nodes)
    bandwidth = max(np.ptp(nodes), np.abs(nodes).max(), 1e-12) / _BANDWIDTHS_PER_RANGE
    x_values = np.linspace(nodes[0] - 8 * bandwidth, nodes[-1] + 8 * bandwidth, 600)
    kernels = np.exp(-0.5 * ((x_values[:, None] - nodes) / bandwidth) ** 2)
    curve = (np.array(density.weights) * kernels).sum(1) / (bandwidth * np.sqrt(2 * np.pi))
    y_min = 0.01 / parameter_count / bandwidth  # well below the height of one eigenvalue
    axes.fill_between(x_values, y_min, curve.clip(y_min), color=COLORS[0], alpha=0.8, linewidth=0)
    marker_heights = np.full(len(eigenvalues), 1.5 * y_min)
    axes.plot(eigenvalues, marker_heights, "^", color=COLORS[1], label="top eigenvalues")
    axes.set(xlabel="Eigenvalue", ylabel="Density", yscale="log", ylim=(y_min, None))
    axes.legend()


def _draw_layer_traces(axes: Axes, layer_traces: Mapping[str, Trace]) -> None:
    largest = sorted(layer_traces, key=lambda name: -abs(layer_traces[name].value))[:_MAX_LAYER_COUNT]
    traces = {name: trace for name, trace in layer_traces.items() if name in largest}
    values = [trace.value for trace in traces.values()]
    half_widths = [trace.interval[1] - trace.value for trace in traces.values()]
    axes.barh(range(len(traces)), values, xerr=half_widths, color=COLORS[0])
    axes.set_yticks(range(len(traces)), list(traces), fontsize=8)
    label = "Trace by layer"
    if len(traces) < len(layer_traces):
        label += f" (the {len(traces)} largest of {len(layer_traces)})"
    axes.set(xlabel=label, ylim=(len(traces) - 0.4, -0.6))
