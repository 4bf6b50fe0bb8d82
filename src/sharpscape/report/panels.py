"""Panels and legends that several of the report's figures share."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from sharpscape.core.arrays import Floats
from sharpscape.core.statistics import get_t_critical_value
from sharpscape.rendering.figures import StyledFigure
from sharpscape.rendering.style import COLORS, MARKERS
from sharpscape.report.analysis import Analysis
from sharpscape.report.correlation import can_correlate
from sharpscape.report.sharpness import SATURATION_MARK, SHARPNESS, find_saturated_runs
from sharpscape.report.variables import get_interval_columns, get_stderr_column

FIGURE_WIDTH = 7.2  # inches: the two columns of a paper
# For seen and unseen domains. They differ from the styles of the first few series.
DOMAIN_STYLES = ({"color": COLORS[2], "marker": "v"}, {"color": COLORS[3], "marker": "P"})

# Empirical constants of the layout.
_MIN_LOG_SCALE_RATIO = 10  # of the largest value to the smallest
_MAX_LOG_AXIS_EXTENSION = 3  # the ratio of the smallest value to the axis's lower limit
_MAX_UNCROWDED_RUN_COUNT = 100  # more runs get smaller markers and fainter error bars
_BAND_POINT_COUNT = 50
_RING_STYLE: dict[str, Any] = {"linestyle": "", "marker": "o", "color": "black", "mfc": "none", "mew": 0.6}
_STRIP_HALF_WIDTH = 0.08  # in units of the distance between strips
_TICK_CHARACTERS_PER_INCH = 13
_LEGEND_CHARACTERS_PER_INCH = 15.5  # at _LEGEND_FONT_SIZE
_LEGEND_FONT_SIZE = 8
_LEGEND_HANDLE_CHARACTERS = 7  # the width of an entry's marker and padding


def draw_scatter(
    axes: Axes,
    analysis: Analysis,
    y_values: pd.Series,
    y_errors: Floats | None = None,
    x_errors: Floats | None = None,
) -> None:
    """Plot `y_values`, which is indexed like the usable runs, against the measure.

    The errors are the lengths of `compute_error_bars`. By default, `x_errors` are those of the measure.
    """
    measure = analysis.measure
    all_runs = analysis.usable_runs
    if x_errors is None:
        x_errors = compute_error_bars(all_runs, measure.column)
    is_crowded = len(all_runs) > _MAX_UNCROWDED_RUN_COUNT
    for runs, style in group_into_series(analysis):
        positions = all_runs.index.get_indexer(runs.index)
        axes.errorbar(
            runs[measure.column],
            y_values[runs.index],
            xerr=x_errors[:, positions] if x_errors.any() else None,
            yerr=y_errors[:, positions] if y_errors is not None and y_errors.any() else None,
            linestyle="",
            elinewidth=0.4 if is_crowded else 0.7,
            ecolor=(style["color"], 0.2 if is_crowded else 0.6),
            markersize=2.5 if is_crowded else 4.5,
            zorder=3,
            **style,
        )
    saturated_runs = all_runs[find_saturated_runs(all_runs)]
    if measure.column == SHARPNESS.column and not saturated_runs.empty:
        axes.errorbar(
            saturated_runs[measure.column],
            y_values[saturated_runs.index],
            label=f"loss above chance level ({SATURATION_MARK})",
            markersize=5 if is_crowded else 9,
            **_RING_STYLE,
        )
    set_measure_axis(axes, all_runs[measure.column], measure.axis_label)


def set_measure_axis(axes: Axes, values: pd.Series, label: str) -> None:
    """Label and scale the x axis. An error bar that reaches zero would stretch a logarithmic one."""
    scale = choose_scale(values)
    axes.set(xlabel=label, xscale=scale)
    if scale == "log":
        low, high = axes.get_xlim()
        axes.set_xlim(max(low, values.min() / _MAX_LOG_AXIS_EXTENSION), high)


def draw_fitted_line(axes: Axes, x_values: pd.Series, y_values: pd.Series) -> None:
    """Draw the least-squares line on the x axis's scale, with the 95% confidence band of its height."""
    is_log = axes.get_xscale() == "log"
    x = np.log(x_values.to_numpy()) if is_log else x_values.to_numpy()
    if not can_correlate(np.array([x, y_values])):
        return
    line = stats.linregress(x, y_values)
    grid = np.linspace(x.min(), x.max(), _BAND_POINT_COUNT)
    heights = line.intercept + line.slope * grid
    margins = get_t_critical_value(len(x) - 2) * line.stderr * np.sqrt(x.var() + (grid - x.mean()) ** 2)
    grid = np.exp(grid) if is_log else grid
    axes.fill_between(grid, heights - margins, heights + margins, color="0.5", alpha=0.18, linewidth=0)
    axes.errorbar(grid, heights, color="0.25", linewidth=1, zorder=4, label="fit, with its 95% band")


def group_into_series(analysis: Analysis) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Yield the usable runs of each combination of the control factors, with its label, color and marker."""
    if analysis.control_factors:
        labels = analysis.run_levels[analysis.control_factors].agg(", ".join, axis=1)
    else:
        labels = pd.Series("a run", analysis.usable_runs.index)
    for index, (label, runs) in enumerate(analysis.usable_runs.groupby(labels)):
        color = COLORS[index % len(COLORS)]
        marker = MARKERS[index % len(MARKERS)]
        yield runs, {"label": label, "color": color, "marker": marker}


def draw_strips(
    axes: Axes,
    groups: Sequence[pd.Series],
    color: str,
    marker: str = "D",
    label: str | None = None,
    x_offset: float = 0,
) -> None:
    """Draw a strip plot: the values of each group as faint dots, and its mean as a marker."""
    centers = np.arange(len(groups)) + x_offset
    x_values = [
        center + np.linspace(-_STRIP_HALF_WIDTH, _STRIP_HALF_WIDTH, len(values))
        for center, values in zip(centers, groups, strict=True)
    ]
    axes.plot(
        np.concatenate(x_values), np.concatenate(groups), ".", color=color, alpha=0.5, markersize=6, mew=0
    )
    means = [values.mean() for values in groups]
    # Translucent, so that the dots behind it stay visible.
    style: dict[str, Any] = {"markersize": 8, "mfc": (color, 0.15), "mec": "black", "mew": 0.8}
    axes.errorbar(centers, means, linestyle="", marker=marker, label=label, **style)
    axes.set_xlim(-0.6, len(groups) - 0.4)


def draw_column_strips(axes: Axes, table: pd.DataFrame, unseen_domains: Sequence[str]) -> None:
    """Draw a strip for each column of `table`. Those of `unseen_domains` come last, in another style."""
    names = sorted(table, key=lambda name: (name in unseen_domains, get_level_sort_key(name)))
    blank = pd.Series(math.nan, table.index)
    for is_unseen, style in zip((False, True), DOMAIN_STYLES, strict=True):
        groups = [table[name] if (name in unseen_domains) == is_unseen else blank for name in names]
        draw_strips(axes, groups, style["color"], style["marker"])
    tick_labels = [f"{name}\n(unseen)" if name in unseen_domains else name for name in names]
    available_characters = _TICK_CHARACTERS_PER_INCH * FIGURE_WIDTH * axes.get_position().width
    required_characters = max(map(len, names), default=0) * len(names)
    set_tick_labels(axes, tick_labels, is_rotated=required_characters > available_characters)


def set_tick_labels(axes: Axes, labels: Sequence[str], is_rotated: bool) -> None:
    style: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
    axes.set_xticks(range(len(labels)), labels, fontsize=8, **style)


def get_level_sort_key(level: str) -> tuple[float, str]:
    """Sort numbers by value, before all other text."""
    try:
        return float(level), ""
    except ValueError:
        return math.inf, level


def choose_scale(values: pd.Series) -> str:
    return "log" if 0 < _MIN_LOG_SCALE_RATIO * values.min() <= values.max() else "linear"


def add_legend(figure: StyledFigure, axes: Axes) -> None:
    """Add a legend below `figure` if `axes` has several series."""
    handles: list[Any] = axes.containers  # passed explicitly, or a label that starts with _ is dropped
    if len(handles) < 2:
        return
    labels = [handle.get_label() for handle in handles]
    entry_characters = _LEGEND_HANDLE_CHARACTERS + max(map(len, labels))
    column_count = int(_LEGEND_CHARACTERS_PER_INCH * figure.get_figwidth() // entry_characters)
    figure.legend(
        handles, labels, loc="outside lower center", ncols=max(column_count, 1), fontsize=_LEGEND_FONT_SIZE
    )


def compute_error_bars(runs: pd.DataFrame, column: str) -> Floats:
    """Return the lengths below and above each value, as (2, runs). They are 0 where there is no error.

    They are those of the 95% confidence interval if `runs` has its columns, and otherwise standard errors.
    """
    interval_columns = get_interval_columns(column)
    if not set(interval_columns) <= set(runs):
        errors = runs.reindex(columns=[get_stderr_column(column)]).to_numpy(float).ravel()
        return np.nan_to_num([errors, errors], posinf=0).clip(0)
    values = runs[column].to_numpy(float)
    low, high = runs[interval_columns].to_numpy(float).T
    return np.nan_to_num([values - low, high - values], posinf=0).clip(0)
