"""The figure of a comparison."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from sharpscape.measures.sharpness.result import Sharpness
from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS, MARKERS


@apply_style
def draw_difference(
    results: Sequence[Sharpness],
    names: Sequence[str],
    difference: float,
    interval: tuple[float, float],
    title: str,
) -> StyledFigure:
    figure = StyledFigure(figsize=(6.5, 3.6))
    results_axes, difference_axes = figure.subplots(1, 2, width_ratios=(2.4, 1))
    for index, result in enumerate(results):
        values = [plane.value for plane in result.planes]
        x_positions = index + np.linspace(-0.3, -0.08, len(values))
        results_axes.plot(x_positions, values, ".", color=COLORS[index], alpha=0.4, markeredgewidth=0)
        _draw_estimate(
            results_axes, index + 0.08, result.value, result.interval, COLORS[index], MARKERS[index]
        )
    results_axes.set_xticks([0, 1], [textwrap.fill(name, 24) for name in names])
    results_axes.set(xlim=(-0.55, 1.55), ylim=(0, None), ylabel="ε-sharpness")
    results_axes.set_title("Planes, and their mean with its 95% interval", fontsize=9)

    difference_axes.axhline(0, color="gray", linewidth=0.8)
    _draw_estimate(difference_axes, 0, difference, interval, "black", "D")
    difference_axes.set(xlim=(-0.6, 1), xticks=[])
    difference_axes.set_title("Left minus right", fontsize=9)
    for axes in (results_axes, difference_axes):
        axes.grid(visible=False, axis="x")
    figure.suptitle(textwrap.fill(title, 70))
    return figure


def _draw_estimate(
    axes: Axes, x: float, value: float, interval: tuple[float, float] | None, color: str, marker: str
) -> None:
    """Draw a labeled marker with an error bar."""
    errors = np.abs(np.subtract(interval or (value, value), value))[:, None]
    axes.errorbar(x, value, errors, color=color, marker=marker, markersize=5, capsize=4)
    label = f"{value:.4g}" if value >= 1000 else f"{value:.3g}"
    axes.annotate(label, (x, value), (9, 0), textcoords="offset points", va="center")
