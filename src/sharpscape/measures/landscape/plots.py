"""Figures of surfaces: contours, 3D views and lines."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from matplotlib.patheffects import withStroke

from sharpscape.measures.landscape.color_scale import COLOR_MAP, ColorScale
from sharpscape.measures.landscape.config import PlotStyle
from sharpscape.measures.landscape.panel import Panel
from sharpscape.measures.landscape.titles import TITLE_WIDTH, format_title
from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS, MARKERS

_MAX_COLUMN_COUNT = 3
_PANEL_INCHES = 3.9
_TITLE_LINE_INCHES = 0.17
_LEGEND_WIDTH = 70  # characters
_CONTOUR_LEVEL_COUNT = 21
_AZIMUTH_OFFSET = 15  # degrees from the diagonal, on which the nearest and the farthest corner would overlap
_NORMAL_QUANTILE = 1.96  # for a 95% confidence interval

_OUTLINE = [withStroke(linewidth=2.6, foreground="black")]  # keeps white marks visible on every color
_WHITE_LINE: dict[str, Any] = {"color": "white", "path_effects": _OUTLINE, "linewidth": 1.1}


@apply_style
def draw_panels(panels: Sequence[Panel], scale: ColorScale, style: PlotStyle) -> StyledFigure:
    return _draw_lines(panels, scale) if panels[0].is_line else _draw_planes(panels, scale, style)


def _draw_planes(panels: Sequence[Panel], scale: ColorScale, style: PlotStyle) -> StyledFigure:
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    titles = [format_title(panel) for panel in panels]
    row_height = _PANEL_INCHES + _TITLE_LINE_INCHES * max(title.count("\n") for title in titles)
    figure = StyledFigure(figsize=(1.2 + _PANEL_INCHES * column_count, 0.3 + row_height * row_count))
    is_3d = style == "3d"
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1, projection="3d" if is_3d else None)
        axes.set(xlabel=panel.axis_labels[0], ylabel=panel.axis_labels[1])
        axes.set_title(titles[index], fontsize=10, y=0.94 if is_3d else None)
        if is_3d:
            _draw_3d_surface(axes, panel, scale)
        else:
            _draw_contours(axes, panel, scale)
            _draw_annotations(axes, panel)
    mappable = ScalarMappable(Normalize(*scale.height_limits), COLOR_MAP)
    color_bar = figure.colorbar(mappable, ax=figure.axes, label=scale.label, shrink=0.8 / row_count**0.5)
    tick_heights, tick_labels = scale.make_ticks()
    color_bar.set_ticks(tick_heights, labels=tick_labels)
    return figure


def _draw_contours(axes: Axes, panel: Panel, scale: ColorScale) -> None:
    grid = (panel.alpha, panel.beta, np.ma.masked_invalid(scale.interpolate_heights(panel)))
    levels = np.linspace(*scale.height_limits, _CONTOUR_LEVEL_COUNT)
    axes.contourf(*grid, levels, cmap=COLOR_MAP, norm=Normalize(*scale.height_limits), extend="both")
    axes.contour(*grid, levels[2:-1:2], colors="black", linewidths=0.3, linestyles="solid")
    axes.set(xlim=(panel.alpha.min(), panel.alpha.max()), ylim=(panel.beta.min(), panel.beta.max()))
    axes.set_box_aspect(1)
    axes.locator_params(nbins=5)
    axes.grid(False)


def _draw_annotations(axes: Axes, panel: Panel) -> None:
    """Mark the losses that are not finite, the ε-disc with its maximum, and the checkpoints."""
    is_infinite = np.isinf(panel.loss)
    if is_infinite.any():
        coordinates = (panel.alpha[is_infinite], panel.beta[is_infinite])
        axes.plot(*coordinates, "x", color="black", markersize=4, label="not finite")
    maximum = panel.disc_maximum
    if maximum:
        axes.add_patch(Circle((0, 0), maximum.radius, fill=False, **_WHITE_LINE))
        label = f"this plane at radius {maximum.radius:g}: {maximum.format_value()}"
        axes.plot(
            maximum.alpha,
            maximum.beta,
            "*",
            color=COLORS[1],
            markersize=11,
            mec="white",
            mew=0.6,
            label=label,
        )
    if panel.trajectory is not None:
        axes.plot(*panel.trajectory.T, ".-", markersize=4, **_WHITE_LINE)
    for label, point in panel.get_labeled_points().items():
        axes.plot(*point, "o", color=COLORS[1], mec="white")
        axes.annotate(
            label, tuple(point), (6, 6), textcoords="offset points", color="white", path_effects=_OUTLINE
        )
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper center", fontsize=8, frameon=True, handletextpad=0.2)


def _draw_3d_surface(axes: Any, panel: Panel, scale: ColorScale) -> None:
    grid = (panel.alpha, panel.beta, scale.interpolate_heights(panel))
    norm = Normalize(*scale.height_limits)
    axes.computed_zorder = False  # or the surface hides the markers
    axes.plot_surface(
        *grid, rcount=100, ccount=100, linewidth=0.15, edgecolor="#0006", cmap=COLOR_MAP, norm=norm
    )
    is_infinite = np.isinf(panel.loss)
    if is_infinite.any():
        axes.plot(*(array[is_infinite] for array in grid), "kx", ms=3, zorder=3, label="not finite")
        axes.legend(loc="lower left", fontsize=8)  # the title overlaps the top of the axes
    if panel.trajectory is not None:
        axes.plot(*scale.lift_points(panel, panel.trajectory).T, ".-", markersize=4, zorder=4, **_WHITE_LINE)
    for label, position in scale.lift_labeled_points(panel).items():
        axes.plot(*position, "o", color=COLORS[1], mec="white", zorder=5)
        axes.text(*position, f"  {label}", color="white", path_effects=_OUTLINE, zorder=6, va="bottom")
    axes.set(xlim=(panel.alpha.min(), panel.alpha.max()), ylim=(panel.beta.min(), panel.beta.max()))
    axes.set(zlim=scale.height_limits)
    axes.set_zticks(*scale.make_ticks())
    alpha_sign, beta_sign = panel.get_camera_signs()
    axes.view_init(azim=math.degrees(math.atan2(beta_sign, alpha_sign)) - _AZIMUTH_OFFSET)
    # The layout does not make room for the labels of 3D axes, so they must fit inside their panel.
    axes.set_box_aspect(None, zoom=0.85)
    for set_label, label in zip((axes.set_xlabel, axes.set_ylabel), panel.axis_labels, strict=True):
        set_label(label.replace(" (", "\n("), fontsize=9)
    axes.patch.set_visible(False)
    axes.tick_params(labelsize=8, pad=1)
    for axis in "xy":
        axes.locator_params(axis, nbins=4)


def _draw_lines(panels: Sequence[Panel], scale: ColorScale) -> StyledFigure:
    figure = StyledFigure(figsize=(6, 4))
    axes = figure.subplots()
    handles = [_draw_line(axes, panel, scale, index) for index, panel in enumerate(panels)]
    if all(panel.kind == "checkpoints" for panel in panels):
        axes.secondary_xaxis("top").set_xticks([0, 1], ["model", "checkpoint"])
    axes.set(xlabel=panels[-1].axis_labels[0], ylabel=scale.label, yscale="log" if scale.is_log else "linear")
    captions = []
    if any(np.isinf(panel.loss).any() for panel in panels):
        captions.append("× marks a loss that is not finite")
    if any(panel.stderr is not None for panel in panels):
        captions.append("A band is the 95% interval of a sample's loss")
    axes.set_title(". ".join(captions), fontsize=9)
    labels = [format_title(panel, _LEGEND_WIDTH) for panel in panels]
    if max(map(len, labels)) > TITLE_WIDTH:  # inside the axes, the legend would cover the curves
        figure.set_figheight(4 + _TITLE_LINE_INCHES * sum(1.4 + label.count("\n") for label in labels))
        figure.legend(handles, labels, loc="outside lower center", fontsize=9)
    elif any(labels):
        axes.legend(handles, labels)
    return figure


def _draw_line(axes: Axes, panel: Panel, scale: ColorScale, index: int) -> Line2D:
    color = COLORS[index % len(COLORS)]
    is_known = ~np.isnan(panel.values)
    alphas = panel.alpha[is_known]
    values = panel.values[is_known]
    (line,) = axes.plot(alphas, values, marker=MARKERS[index % len(MARKERS)], markersize=3, color=color)
    if panel.stderr is not None:
        half_widths = _NORMAL_QUANTILE * panel.stderr[is_known]
        axes.fill_between(
            alphas, values - half_widths, values + half_widths, color=color, alpha=0.2, linewidth=0
        )
    is_infinite = np.isinf(panel.values)
    axes.plot(panel.alpha[is_infinite], np.full(is_infinite.sum(), scale.high), "x", color=color)
    if panel.path is not None:
        for alpha in panel.path[:, 0]:
            axes.axvline(alpha, color="grey", linewidth=0.6, linestyle=":")
    return line
