"""The figure of the confusion matrices of all runs together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sharpscape.core.arrays import Floats
from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.report.panels import FIGURE_WIDTH
from sharpscape.report.tables import Results
from sharpscape.report.variables import ID_ACCURACY, OOD_ACCURACY
from sharpscape.storage.csv_writing import unescape_cell

# Empirical limits for a figure with one panel. Two panels have room for half as many classes.
_MAX_NAMED_CLASS_COUNT = 60
_MAX_ANNOTATED_CLASS_COUNT = 24
_DARK_PERCENTAGE = 55  # from which a cell's text is white


@apply_style
def draw_confusion_matrices(results: Results) -> StyledFigure | None:
    """Draw, for seen and for unseen domains, the percentage of each class that is predicted as each."""
    all_counts = results.predictions.confusion_counts
    classes = results.record.data.classes if results.record else ()
    titles = {ID_ACCURACY: "On seen domains (ID)", OOD_ACCURACY: "On unseen domains (OOD)"}
    columns = [column for column in titles if column in all_counts]
    if not columns or not classes:
        return None
    figure = StyledFigure(figsize=(FIGURE_WIDTH, 3.9 if len(columns) > 1 else 5.6))
    panels = figure.subplots(1, len(columns), squeeze=False, sharey=True)[0]
    size = len(classes) * len(columns)
    for axes, column in zip(panels, columns, strict=True):
        percentages = _compute_percentages(all_counts[column], classes)
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none")
        axes.grid(False)
        axes.set(xlabel="Predicted class")
        axes.set_title(titles[column] if OOD_ACCURACY in columns else "", fontsize=9)
        if size <= _MAX_NAMED_CLASS_COUNT:
            font_size = 8 if size <= _MAX_ANNOTATED_CLASS_COUNT else 5.5
            axes.set_xticks(range(len(classes)), classes, rotation=90, fontsize=font_size)
            axes.set_yticks(range(len(classes)), classes, fontsize=font_size)
        if size <= _MAX_ANNOTATED_CLASS_COUNT:
            _annotate_cells(axes, percentages)
    panels[0].set(ylabel="True class")
    figure.colorbar(image, ax=list(panels), label="Share of the true class (%)", shrink=0.75)
    return figure


def _compute_percentages(counts: Counter[tuple[str, str]], classes: Sequence[str]) -> Floats:
    """Return a row for each true class. It is NaN for a class without test examples."""
    table = pd.Series(counts).unstack(fill_value=0).rename(index=unescape_cell, columns=unescape_cell)
    totals = table.sum(axis=1)
    percentages = 100 * table.reindex(columns=classes, fill_value=0).div(totals, axis=0)
    return percentages.reindex(classes).to_numpy(float)


def _annotate_cells(axes: Axes, percentages: Floats) -> None:
    for row, column in np.argwhere(percentages > 0.5):
        value = percentages[row, column]
        color = "white" if value >= _DARK_PERCENTAGE else "black"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=7, color=color)
