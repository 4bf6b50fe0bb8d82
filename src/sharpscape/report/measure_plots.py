"""The figures of the measures. Each needs a usable run, and is None if it has nothing to show."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS
from sharpscape.report.analysis import Analysis
from sharpscape.report.panels import (
    FIGURE_WIDTH,
    add_legend,
    compute_error_bars,
    draw_fitted_line,
    draw_scatter,
)
from sharpscape.report.ranking import Evidence
from sharpscape.report.sharpness import SATURATION_MARK, find_saturated_runs
from sharpscape.report.tables import Results
from sharpscape.report.variables import FIGURE_NAME, Target, capitalize_first, has_values

# Empirical limits that keep a figure legible.
MAX_PLOTTED_MEASURE_COUNT = 10  # rows of panels; the tables have all measures
_MAX_NAMED_RUNS = 48  # beyond this, the axis shows ranks
_MAX_LABEL_WIDTH = 32  # characters in a line of a measure's name
_MAX_RUN_NAME_WIDTH = 60  # characters


@apply_style
def draw_measure_ranking(results: Results) -> StyledFigure | None:
    """Draw each measure's correlation with the main target and its interval, with the largest |r| on top."""
    if not results.rankings or not results.rankings[0].evidence:
        return None
    ranking = results.rankings[0]
    rows = list(ranking.evidence.values())
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 1.3 + 0.33 * len(rows)))
    axes = figure.subplots()
    axes.axvline(0, color="0.3", linewidth=0.8)
    for index, evidence in enumerate(rows):
        _draw_evidence(axes, index, evidence, is_primary=evidence is ranking.primary_evidence)
    labels = [textwrap.fill(capitalize_first(row.measure.qualified_label), _MAX_LABEL_WIDTH) for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    for label, evidence in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if evidence is ranking.primary_evidence else "normal")
    axes.set(xlim=(-1.03, 1.03), ylim=(len(rows) - 0.4, -0.6), xlabel=f"r with {ranking.target.label}")
    axes.set_xticks(np.linspace(-1, 1, 5))
    handles = [
        Line2D([], [], color="0.3", marker="o", mfc=face_color, label=label)
        for face_color, label in (("0.3", "predicts it"), ("white", "not shown to predict it"))
    ]
    figure.legend(handles=handles, loc="outside lower right", ncols=len(handles))
    return figure


def _draw_evidence(axes: Axes, y: int, evidence: Evidence, is_primary: bool) -> None:
    pearson = evidence.pearson
    color = COLORS[0] if evidence.measure.is_rival and not is_primary else COLORS[1]
    axes.plot([pearson.low, pearson.high], [y, y], color=color, linewidth=1.6)
    axes.plot(
        pearson.value, y, "o", color=color, mfc=color if evidence.is_predictor else "white", markersize=7
    )
    axes.text(
        1.01, y, f"{pearson.value:+z.2f}".replace("-", "−"), va="center", transform=axes.get_yaxis_transform()
    )


@apply_style
def draw_primary_measure(results: Results) -> StyledFigure | None:
    """Draw each target against the primary measure."""
    return _draw_targets_against_measures(results, [results.analysis], row_height=4.3)


@apply_style
def draw_other_measures(results: Results) -> StyledFigure | None:
    """Draw each target against each other measure that the user asked for."""
    analyses = [analysis for analysis in results.requested_analyses if not analysis.usable_runs.empty]
    return _draw_targets_against_measures(results, analyses[:MAX_PLOTTED_MEASURE_COUNT], row_height=3.2)


def get_target_axis_label(results: Results) -> str:
    """Return the label of an axis that the targets of the primary analysis share."""
    target = results.analysis.targets[0]
    return target.add_unit(f"Test {results.metric.label}" if target.test_set else target.heading)


def _draw_targets_against_measures(
    results: Results, analyses: Sequence[Analysis], row_height: float
) -> StyledFigure | None:
    """Draw a row of panels for each analysis or, if there is one target, two analyses in a row."""
    targets = results.analysis.targets
    pairs = [(analysis, target) for analysis in analyses for target in targets]
    if not pairs:
        return None
    column_count = min(len(pairs), 2)
    row_count = math.ceil(len(pairs) / column_count)
    figure = StyledFigure(figsize=(FIGURE_WIDTH, row_height * row_count))
    panels = figure.subplots(row_count, column_count, squeeze=False, sharey=True)
    for axes, (analysis, target) in zip(panels.flat, pairs, strict=False):
        _draw_target_against_measure(axes, analysis, target)
    for axes in panels.flat[len(pairs) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set(ylabel=get_target_axis_label(results))
    add_legend(figure, panels[0, 0])
    return figure


def _draw_target_against_measure(axes: Axes, analysis: Analysis, target: Target) -> None:
    runs = analysis.usable_runs
    y_errors = target.scale * compute_error_bars(runs, target.column)
    draw_scatter(axes, analysis, target.scale * runs[target.column], y_errors)
    x_means = analysis.configuration_means[analysis.measure.column]
    y_means = target.scale * analysis.configuration_means[target.column]
    if len(x_means) < len(runs):
        # Below the runs' markers, so that it never hides one.
        style: dict[str, Any] = {"color": "black", "marker": "+", "markersize": 7, "mew": 0.7, "zorder": 2.5}
        axes.errorbar(x_means, y_means, linestyle="", label="a configuration's mean", **style)
    draw_fitted_line(axes, x_means, y_means)
    lines = [f"On {target.test_set}"] if target.test_set else []
    pearson = analysis.correlate(target.column)
    if pearson is not None:
        lines += [f"r = {pearson}".replace("-", "−"), f"over {pearson.count} configurations"]
    axes.set_title("\n".join(lines), fontsize=9)


@apply_style
def draw_run_ranking(results: Results) -> StyledFigure:
    """Draw the primary measure of each run in ascending order, with its SD over planes if that is known."""
    analysis = results.analysis
    measure = analysis.measure
    runs = analysis.usable_runs.sort_values(measure.column)
    ranks = pd.Series(range(1, len(runs) + 1), runs.index)
    shows_names = len(runs) <= _MAX_NAMED_RUNS
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 1.5 + 0.17 * len(runs) if shows_names else 5))
    axes = figure.subplots()
    if has_values(runs, measure.plane_sd_column):
        deviations = analysis.usable_runs[measure.plane_sd_column].fillna(0).to_numpy()
        draw_scatter(axes, analysis, ranks, x_errors=np.array([deviations, deviations]))
        axes.set(xlabel=f"{measure.axis_label}, mean ± SD over planes")
    else:
        draw_scatter(axes, analysis, ranks)
    if shows_names:
        names = runs.get(FIGURE_NAME, runs["name"]).map(lambda name: textwrap.fill(name, _MAX_RUN_NAME_WIDTH))
        axes.set_yticks(
            ranks, names.mask(find_saturated_runs(runs), names + f" {SATURATION_MARK}"), fontsize=7
        )
    else:
        axes.set(ylabel=f"Runs, in order of {measure.label}")
    padding = max(0.7, 0.02 * len(runs))
    axes.set(ylim=(1 - padding, len(runs) + padding))
    add_legend(figure, axes)
    return figure


@apply_style
def draw_batch_norm_comparison(results: Results) -> StyledFigure | None:
    """Draw the main target against sharpness with running statistics, and with batch statistics."""
    if results.batch_norm_analyses is None or not results.rankings:
        return None
    if any(analysis.usable_runs.empty for analysis in results.batch_norm_analyses):
        return None
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 4))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, analysis, name in zip(panels, results.batch_norm_analyses, ("running", "batch"), strict=True):
        _draw_target_against_measure(axes, analysis, results.rankings[0].target)
        axes.set(xlabel=f"ε-sharpness with {name} statistics")
    panels[0].set(ylabel=get_target_axis_label(results))
    add_legend(figure, max(panels, key=lambda axes: len(axes.containers)))
    return figure
