"""The report's figures. Each function needs a usable run, and returns None if it has nothing to show."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from sharpscape.measures.landscape.surface import Surface, plot_surfaces
from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.report.confusion_plot import draw_confusion_matrices
from sharpscape.report.measure_plots import (
    draw_batch_norm_comparison,
    draw_measure_ranking,
    draw_other_measures,
    draw_primary_measure,
    draw_run_ranking,
    get_target_axis_label,
)
from sharpscape.report.panels import (
    DOMAIN_STYLES,
    FIGURE_WIDTH,
    add_legend,
    choose_scale,
    draw_column_strips,
    draw_scatter,
    draw_strips,
    get_level_sort_key,
    group_into_series,
    set_tick_labels,
)
from sharpscape.report.tables import Results
from sharpscape.report.variables import DOMAIN_LEAD, TRAIN_LOSS, capitalize_first

# Empirical limits that keep a figure legible.
_MAX_GROUP_COUNT = 40  # strips in one panel
_MAX_FACTOR_LEVEL_COUNT = 20  # of one factor, whose panel shares the width with other factors
_MAX_HORIZONTAL_TICK_COUNT = 8  # over all factors; more tick labels are rotated

_LANDSCAPE_HEIGHT = 3.5  # inches
_TARGET_SPACING = 0.3  # between the strips of two targets, in units of the distance between levels


class FigureSpec(NamedTuple):
    name: str  # the stem of its PDF file, and its key in the page's template
    draw: Callable[[Results], StyledFigure | None]


@apply_style
def draw_factor_effects(results: Results) -> StyledFigure | None:
    """Draw the primary measure and the targets at each level of each factor."""
    analysis = results.analysis
    all_levels = analysis.configuration_levels
    factors = all_levels.loc[:, all_levels.nunique() <= _MAX_FACTOR_LEVEL_COUNT]
    if factors.empty:
        return None
    means = analysis.configuration_means
    measure_means = means[analysis.measure.column]
    level_counts = factors.nunique().tolist()
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 5))
    panels = figure.subplots(
        2, len(level_counts), squeeze=False, sharex="col", sharey="row", width_ratios=level_counts
    )
    for (measure_axes, target_axes), (factor, levels) in zip(panels.T, factors.items(), strict=True):
        sorted_levels = sorted(levels.unique(), key=get_level_sort_key)
        draw_strips(measure_axes, [measure_means[levels == level] for level in sorted_levels], "black")
        for index, target in enumerate(analysis.targets):
            groups = [target.scale * means[target.column][levels == level] for level in sorted_levels]
            style = DOMAIN_STYLES[index]
            x_offset = _TARGET_SPACING * (index - (len(analysis.targets) - 1) / 2)
            draw_strips(target_axes, groups, style["color"], style["marker"], target.test_set, x_offset)
        set_tick_labels(target_axes, sorted_levels, is_rotated=sum(level_counts) > _MAX_HORIZONTAL_TICK_COUNT)
        target_axes.set(xlabel=str(factor).replace("_", " "))
    panels[0, 0].set(ylabel=analysis.measure.axis_label, yscale=choose_scale(measure_means))
    panels[1, 0].set(ylabel=get_target_axis_label(results))
    figure.align_labels()
    add_legend(figure, panels[1, 0])
    return figure


def draw_extreme_landscapes(results: Results) -> StyledFigure | None:
    """Draw the landscapes of the runs with the lowest and the highest primary measure."""
    measure = results.analysis.measure
    names = results.analysis.usable_runs.sort_values(measure.column)["name"]
    if len(names) == 1:
        row_indices = {names.iloc[0]: names.index[0]}
    else:
        lowest_title, highest_title = measure.extreme_titles
        row_indices = {
            f"{lowest_title}\n{names.iloc[0]}": names.index[0],
            f"{highest_title}\n{names.iloc[-1]}": names.index[-1],
        }
    surfaces = {}
    for title, row_index in row_indices.items():
        path = results.landscape_paths.get(row_index)
        if path is not None and path.exists():
            surfaces[title] = Surface.load(path)
    if not surfaces:
        return None
    figure = plot_surfaces(surfaces, style="3d")
    figure.set_size_inches(FIGURE_WIDTH, _LANDSCAPE_HEIGHT)
    for axes in figure.axes:
        axes.tick_params(labelsize=7)  # larger labels meet at the narrowed panels' corners
    return figure


@apply_style
def draw_accuracy_by_field(results: Results) -> StyledFigure | None:
    """Draw the accuracy on each value of each metadata field, such as each domain and each class."""
    tables = {
        field: table
        for field, table in results.accuracy_by_field.items()
        if 1 < len(table.columns) <= _MAX_GROUP_COUNT
    }
    if not tables:
        return None
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 2.7 * len(tables)))
    panels = figure.subplots(len(tables), squeeze=False)[:, 0]
    metric = results.metric.train_target
    for axes, (field, table) in zip(panels, tables.items(), strict=True):
        unseen_domains = results.unseen_domains if field == "domain" else ()
        values = metric.scale * table.reindex(results.analysis.usable_runs.index)
        draw_column_strips(axes, values, unseen_domains)
        axes.set(ylabel=metric.add_unit(f"{capitalize_first(results.metric.label)} by {field}"))
    return figure


@apply_style
def draw_domain_comparison(results: Results) -> StyledFigure | None:
    """Draw the primary measure by group, and the lead of the largest training domain against it."""
    has_groups = not results.groups.empty
    has_lead = results.largest_domain is not None
    if not has_groups and not has_lead:
        return None
    has_both = has_groups and has_lead
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 4))
    panels = figure.subplots(1, 2 if has_both else 1, squeeze=False)[0]
    if has_groups:
        _draw_group_ratios(panels[0], results)
    if has_lead:
        analysis = results.analysis
        axes = panels[-1]
        draw_scatter(axes, analysis, results.metric.train_target.scale * analysis.usable_runs[DOMAIN_LEAD])
        unit = "points" if results.metric.is_accuracy else results.metric.label
        axes.set(ylabel=f"Lead of {results.largest_domain} over unseen domains ({unit})")
        pearson = analysis.correlate(DOMAIN_LEAD)
        if pearson is not None:
            axes.set_title(f"r = {pearson}".replace("-", "−"), fontsize=9)
        add_legend(figure, axes)
    return figure


def _draw_group_ratios(axes: Axes, results: Results) -> None:
    measure = results.analysis.measure
    group_values = results.groups.pivot_table(measure.column, "run", "group").iloc[:, :_MAX_GROUP_COUNT]
    run_values = results.analysis.usable_runs.set_index("run")[measure.column]
    draw_column_strips(axes, group_values.div(run_values[run_values > 0], axis=0), results.unseen_domains)
    axes.set(ylabel=f"A group's {measure.label} over the run's")


@apply_style
def draw_convergence(results: Results) -> StyledFigure | None:
    """Draw the training loss and accuracy against the primary measure, and that measure over the epochs."""
    analysis = results.analysis
    runs = analysis.usable_runs
    if results.record is None:
        return None
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 3.8))
    panels = figure.subplots(1, 3 if results.over_epochs else 2)
    draw_scatter(panels[0], analysis, runs[TRAIN_LOSS])
    panels[0].set(ylabel="Training loss", yscale=choose_scale(runs[TRAIN_LOSS]))
    train_target = results.metric.train_target
    draw_scatter(panels[1], analysis, train_target.scale * runs[train_target.column])
    panels[1].set(ylabel=train_target.add_unit(train_target.heading))
    if results.over_epochs:
        _draw_measure_over_epochs(panels[2], results)
    add_legend(figure, panels[0])
    return figure


def _draw_measure_over_epochs(axes: Axes, results: Results) -> None:
    curves = results.over_epochs
    for runs, style in group_into_series(results.analysis):
        for row_index in runs.index.intersection(list(curves)):
            epochs, values = np.array(curves[row_index], float).T
            axes.plot(epochs, values, color=style["color"], marker=style["marker"], markersize=2, lw=0.8)
    axes.set(xlabel="Epoch", ylabel=results.analysis.measure.axis_label)


# The names are documented file names, which stay the same whichever measure is the primary one.
FIGURES = [
    FigureSpec("measure_ranking", draw_measure_ranking),
    FigureSpec("accuracy_against_sharpness", draw_primary_measure),
    FigureSpec("accuracy_against_other_measures", draw_other_measures),
    FigureSpec("batch_statistics", draw_batch_norm_comparison),
    FigureSpec("sharpness_per_model", draw_run_ranking),
    FigureSpec("effects", draw_factor_effects),
    FigureSpec("landscapes", draw_extreme_landscapes),
    FigureSpec("accuracy_by_group", draw_accuracy_by_field),
    FigureSpec("confusion_matrix", draw_confusion_matrices),
    FigureSpec("hypothesis", draw_domain_comparison),
    FigureSpec("convergence", draw_convergence),
]
