"""What a column's name says of it. The directions are fixed here, and never follow from the values."""

import re
from dataclasses import replace

from sharpscape.report.variables import TRAIN_LOSS, MeasureColumn, Metric, Target, capitalize_first
from sharpscape.results.data_summary import MEAN_LOSS

VALID_ACCURACY = "valid_accuracy"
VALID_LOSS = "valid_loss"
ATC = "atc"

# The label of each rival that every study has, and whether higher values are better.
_RIVALS = {
    TRAIN_LOSS: ("training loss", False),
    Metric().train_column: ("training accuracy", True),
    VALID_ACCURACY: ("validation accuracy", True),
    VALID_LOSS: ("validation loss", False),
    "confidence": ("confidence", True),
    "margin": ("margin", True),
    "parameter_norm": ("parameter norm", False),
    "distance_from_init": ("distance from initialization", False),
    ATC: ("ATC", True),
}
_ATC_REMARK = "sees the unseen domains' inputs"

# Words of a column's name.
_SHARPNESS_WORDS = {"sharpness", "hessian", "keskar"}
_LOWER_IS_BETTER_WORDS = {"gap", "loss", "error", "drop", "degradation", "decrease"}
_HIGHER_IS_BETTER_WORDS = {"accuracy", "acc", "robustness"}
_ADAPTIVE_SHARPNESS_PATTERN = re.compile(r"adaptive_(worst|average)_")


def describe_measure_column(column: str, label: str | None = None) -> MeasureColumn:
    """Return the measure in `column`. `label` applies unless it is one of the standard rivals."""
    if column in _RIVALS:
        rival_label, is_higher_better = _RIVALS[column]
        measure = MeasureColumn.from_label(column, rival_label)
        remark = _ATC_REMARK if column == ATC else ""
        return replace(measure, is_higher_better=is_higher_better, is_rival=True, remark=remark)
    measure = MeasureColumn.from_label(column, label or column)
    if _split_words(column) & _SHARPNESS_WORDS or _ADAPTIVE_SHARPNESS_PATTERN.match(column):
        return replace(measure, is_higher_better=False)
    return replace(measure, is_higher_better=_infer_direction(column), is_rival=True)


def describe_target_column(column: str) -> Target:
    """Return a target that keeps the unit of `column`."""
    label = column.replace("_", " ")
    component = Metric().train_column if "gap" in _split_words(column) else None
    return Target(column, capitalize_first(label), label, _infer_direction(column), component=component)


def list_training_rivals(metric: Metric, has_valid_accuracy: bool) -> list[MeasureColumn]:
    """List the rivals that training itself records. A metric that is the loss is listed once."""
    train_metric = MeasureColumn.from_label(metric.train_column, metric.train_target.label)
    return [
        *([] if metric.key == MEAN_LOSS.name else [describe_measure_column(TRAIN_LOSS)]),
        replace(train_metric, is_higher_better=metric.is_higher_better, is_rival=True),
        describe_measure_column(VALID_ACCURACY if has_valid_accuracy else VALID_LOSS),
    ]


def is_standard_rival(measure: MeasureColumn, metric: Metric) -> bool:
    return measure.column in _RIVALS or measure.column == metric.train_column


def _infer_direction(column: str) -> bool | None:
    """Return whether higher is better, or None if the name does not say. An "accuracy gap" is a gap."""
    words = _split_words(column)
    if words & _LOWER_IS_BETTER_WORDS:
        return False
    return True if words & _HIGHER_IS_BETTER_WORDS else None


def _split_words(column: str) -> set[str]:
    return set(re.findall("[a-z]+", column.lower()))
