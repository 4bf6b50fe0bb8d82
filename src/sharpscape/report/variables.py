"""The two sides of an analysis: a measure, and the targets that it is correlated with."""

from dataclasses import dataclass, replace

import pandas as pd

from sharpscape.results.data_summary import MetricSummary
from sharpscape.storage.csv_reading import normalize_heading

ID_ACCURACY = "id_accuracy"
OOD_ACCURACY = "ood_accuracy"
BALANCED_ACCURACIES = {ID_ACCURACY: "id_balanced_accuracy", OOD_ACCURACY: "ood_balanced_accuracy"}
ID_LOG_LOSS = "id_log_loss"
OOD_LOG_LOSS = "ood_log_loss"
FIGURE_NAME = "figure_name"  # of a row of an external table: its name without its line number
TRAIN_LOSS = "train_loss"
GENERALIZATION_GAP = "generalization_gap"
EFFECTIVE_ROBUSTNESS = "effective_robustness"
DOMAIN_LEAD = "lead"  # how much better the metric is on the largest training domain than on the unseen ones

# A metric with one of these names would have columns that results.csv uses for something else.
_RESERVED_METRIC_NAMES = ("loss", "log_loss", "balanced_accuracy", "sharpness")


@dataclass(frozen=True)
class MeasureColumn:
    """A measure's column in the table of runs, and the words with which the report refers to it.

    Attributes:
        column: The column of values. Standard errors, if there are any, are in `stderr_column`.
        label: The measure's name within a sentence.
        axis_label: Its name on an axis.
        higher_models: A noun phrase for the models with higher values.
        lower_models: A noun phrase for the models with lower values.
        extreme_titles: Figure titles for the models with the lowest and the highest value.
        noise_advice: How to reduce its measurement noise.
        is_higher_better: The direction in which it selects a model, or None if that is not known.
        is_rival: Whether the primary measure is compared with it. No measure of sharpness is a rival.
        remark: What a reader must know to compare it with the others.
    """

    column: str
    label: str
    axis_label: str
    higher_models: str
    lower_models: str
    extreme_titles: tuple[str, str]
    noise_advice: str = "measure it more precisely"
    is_higher_better: bool | None = None
    is_rival: bool = False
    remark: str = ""

    @classmethod
    def from_label(cls, column: str, label: str) -> MeasureColumn:
        """Derive all of the wording from `label`."""
        return cls(
            column=column,
            label=label,
            axis_label=capitalize_first(label),
            higher_models=f"models with higher {label}",
            lower_models=f"models with lower {label}",
            extreme_titles=(f"Lowest {label}", f"Highest {label}"),
        )

    @property
    def stderr_column(self) -> str:
        return get_stderr_column(self.column)

    @property
    def plane_sd_column(self) -> str:
        return get_plane_sd_column(self.column)

    @property
    def heading(self) -> str:
        return capitalize_first(self.label)

    @property
    def qualified_label(self) -> str:
        return f"{self.label} ({self.remark})" if self.remark else self.label


@dataclass(frozen=True)
class Target:
    """A quantity that measures are correlated with.

    Attributes:
        column: Its column in the table of runs.
        heading: Its name in a table's header.
        label: Its name within a sentence.
        is_higher_better: None if that is not known.
        is_fraction: Whether it is an accuracy or a difference of accuracies, which is shown in percent.
        test_set: What it was measured on, if it is a study's metric on some test examples.
        component: A column that it is computed from, and that therefore cannot count as predicting it.
    """

    column: str
    heading: str
    label: str
    is_higher_better: bool | None
    is_fraction: bool = False
    test_set: str = ""
    component: str | None = None

    @property
    def scale(self) -> int:
        return 100 if self.is_fraction else 1

    def add_unit(self, name: str) -> str:
        return f"{name} (%)" if self.is_fraction else name

    @property
    def format_spec(self) -> str:
        return "z.1%" if self.is_fraction else "z.4g"

    def format_difference(self, difference: float) -> str:
        return f"{100 * difference:z.1f} points" if self.is_fraction else f"{difference:z.3g}"

    def format_predicate(self, is_higher: bool) -> str:
        """Complete "Sharper models ..."."""
        if self.is_fraction and self.test_set:
            return f"are {'more' if is_higher else 'less'} accurate on {self.test_set}"
        return f"have a {'higher' if is_higher else 'lower'} {self.label}"


@dataclass(frozen=True)
class Metric:
    """What the runs are scored by, and the names of its columns. The default is accuracy."""

    label: str = "accuracy"
    key: str = "accuracy"  # within the names of columns
    is_higher_better: bool = True
    is_accuracy: bool = True

    @classmethod
    def from_summary(cls, summary: MetricSummary | None) -> Metric:
        if summary is None:
            return cls()
        key = normalize_heading(summary.name)
        if key in _RESERVED_METRIC_NAMES:
            key = f"metric_{key}"
        return cls(summary.name, key, summary.higher_is_better, is_accuracy=False)

    @property
    def id_column(self) -> str:
        return f"id_{self.key}"

    @property
    def ood_column(self) -> str:
        return f"ood_{self.key}"

    @property
    def train_column(self) -> str:
        return f"train_{self.key}"

    def get_domain_column(self, domain: str) -> str:
        return f"{self.key}_{domain}"

    def compute_advantage(self, first: pd.Series, second: pd.Series | float) -> pd.Series:
        """Return by how much `first` is better than `second`."""
        return first - second if self.is_higher_better else second - first

    def create_target(self, column: str, heading: str, label: str) -> Target:
        """Return a target in the metric's unit and direction."""
        return Target(column, heading, label, self.is_higher_better, self.is_accuracy)

    @property
    def train_target(self) -> Target:
        return self.create_target(self.train_column, f"Training {self.label}", f"training {self.label}")


def find_test_targets(table: pd.DataFrame, metric: Metric, example_noun: str) -> tuple[Target, ...]:
    """Return a target for the metric on seen domains and one for unseen domains, each if a run has it."""
    if table[metric.ood_column].notna().any():
        prefix = "" if metric.is_accuracy else f"{metric.label}, "
        test_sets = [
            (metric.id_column, f"{prefix}ID", "seen domains (ID)"),
            (metric.ood_column, f"{prefix}OOD", "unseen domains (OOD)"),
        ]
    else:
        test_sets = [(metric.id_column, metric.label, f"the test {example_noun}")]
    return tuple(
        replace(
            metric.create_target(column, capitalize_first(heading), f"{metric.label} on {test_set}"),
            test_set=test_set,
        )
        for column, heading, test_set in test_sets
        if table[column].notna().any()
    )


def find_derived_targets(table: pd.DataFrame, metric: Metric) -> tuple[Target, ...]:
    """Return the generalization gap and effective robustness, each if a run has it."""
    gap = metric.create_target(GENERALIZATION_GAP, "Generalization gap", "generalization gap")
    targets = [
        replace(gap, is_higher_better=False, component=metric.train_column),
        metric.create_target(EFFECTIVE_ROBUSTNESS, "Effective robustness", "effective robustness"),
    ]
    return tuple(target for target in targets if has_values(table, target.column))


def has_values(table: pd.DataFrame, column: str) -> bool:
    return column in table and bool(table[column].notna().any())


def get_stderr_column(column: str) -> str:
    return f"{column}_stderr"


def get_plane_sd_column(column: str) -> str:
    """Return the column of standard deviations between random planes."""
    return f"{column}_plane_sd"


def get_interval_columns(column: str) -> list[str]:
    """Return the columns of the bounds of a 95% confidence interval."""
    return [f"{column}_low", f"{column}_high"]


def get_pooled_column(column: str) -> str:
    """Return the column that holds, for each run, its configuration's value over all folds."""
    return f"pooled_{column}"


def capitalize_first(text: str) -> str:
    """Capitalize the first letter, unless it is a symbol such as ε or λ."""
    if not text[:1].isascii():
        return text
    return text[:1].upper() + text[1:]
