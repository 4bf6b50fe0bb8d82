"""All measures against one target: which of them predict it, and whether the primary one does so best."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sharpscape.core.arrays import Floats
from sharpscape.report.analysis import Analysis
from sharpscape.report.correlation import Correlation, PearsonFit, compute_correlation, fit_pearson
from sharpscape.report.differences import RivalComparison, compare_with_best_rival
from sharpscape.report.grid_scores import GridScore, GridScorer
from sharpscape.report.permutation import compute_p_values
from sharpscape.report.variables import TRAIN_LOSS, MeasureColumn, Target
from sharpscape.storage.serialization import Record, declare_keys, to_json_value

# The probabilities of a false claim, which sum to 5%: that any measure predicts the main target, and that
# the primary measure predicts any of the other targets.
MAIN_TARGET_LEVEL = 0.04
OTHER_TARGETS_LEVEL = 0.01

_MIN_RETAINED_FRACTION = 0.5  # of a claimed r, without any one configuration; empirical


@dataclass(frozen=True)
class Evidence:
    """What decides whether one measure is claimed to predict the target."""

    measure: MeasureColumn
    pearson: Correlation
    p_value: float
    adjusted_p_value: float
    is_predictor: bool


@declare_keys(
    "measure",
    "pearson",
    "p_value",
    "adjusted_p_value",
    "is_predictor",
    "spearman",
    "kendall",
    "leave_one_out",
    "most_influential",
    "with_train_loss_fixed",
    "granulated_kendall",
    "mutual_information",
    "regret",
)
@dataclass(frozen=True, kw_only=True)
class MeasureScore:
    """The statistics of one measure against one target, over configurations. Undefined ones are None.

    Attributes:
        measure: The measure's column.
        pearson: Pearson's r, with an interval that allows for skewed data.
        p_value: Of a two-sided permutation test of that r.
        adjusted_p_value: The same, corrected for the number of measures.
        is_predictor: Whether the report claims that the measure predicts the target.
        spearman: Spearman's ρ.
        kendall: Kendall's tau-b.
        leave_one_out: The lowest and the highest r when one configuration is left out.
        most_influential: The name of the configuration without which r changes most.
        with_train_loss_fixed: The partial correlation, given the column `train_loss` and its logarithm.
        granulated_kendall: Ψ of Jiang et al. (2020).
        mutual_information: The conditional mutual information of the PGDL competition.
        regret: How much worse the target is in the configuration that the measure selects than in the best.
    """

    measure: str
    pearson: Correlation
    p_value: float
    adjusted_p_value: float
    is_predictor: bool
    spearman: Correlation | None
    kendall: Correlation | None
    leave_one_out: tuple[float, float]
    most_influential: str
    with_train_loss_fixed: Correlation | None
    granulated_kendall: GridScore | None
    mutual_information: GridScore | None
    regret: float | None


@dataclass(frozen=True)
class Ranking:
    """The statistics of all measures against one target, each computed when it is first read.

    Attributes:
        analysis: That of the primary measure.
        other_measures: The remaining measures.
        target: What they are correlated with.
        primary_level: The level at which the primary measure alone is tested. It is None for the main
            target, against which all measures are tested.
    """

    analysis: Analysis
    other_measures: Sequence[MeasureColumn]
    target: Target
    primary_level: float | None = None

    @cached_property
    def measures(self) -> list[MeasureColumn]:
        """The primary measure, and the others unless the target is computed from them."""
        others = [measure for measure in self.other_measures if measure.column != self.target.component]
        return [self.analysis.measure, *others]

    @cached_property
    def evidence(self) -> dict[str, Evidence]:
        """By column, for the measures whose correlation is defined, with the largest |r| first."""
        fits = {}
        for measure in self.measures:
            fit = fit_pearson(*self._get_variables(measure.column))
            if fit is not None:
                fits[measure] = fit
        if not fits:
            return {}
        target_means = self.analysis.average_by_configuration(self.target.column)
        measure_means = [self._get_means(measure.column)[measure.column] for measure in fits]
        p_values = compute_p_values(
            np.column_stack([means.reindex(target_means.index) for means in measure_means]),
            target_means[self.target.column].to_numpy(),
        )
        evidence = []
        for (measure, fit), single, adjusted in zip(fits.items(), *p_values, strict=True):
            pearson = fit.compute_interval()
            is_predictor = pearson.is_significant and self._is_predictor(measure, fit, single, adjusted)
            evidence.append(Evidence(measure, pearson, float(single), float(adjusted), is_predictor))
        evidence.sort(key=lambda item: -abs(item.pearson.value))
        return {item.measure.column: item for item in evidence}

    @property
    def primary_evidence(self) -> Evidence | None:
        return self.evidence.get(self.analysis.measure.column)

    @cached_property
    def scores(self) -> dict[str, MeasureScore]:
        """All statistics of the measures in `evidence`, in the same order."""
        scorers: dict[tuple[str, ...], GridScorer] = {}
        scores = {}
        for column, evidence in self.evidence.items():
            means = self._get_means(column)
            configurations = tuple(means.index)
            if configurations not in scorers:
                levels = self.analysis.configuration_levels.loc[means.index]
                scorers[configurations] = GridScorer(levels, means[self.target.column].to_numpy())
            scores[column] = self._compute_score(evidence, scorers[configurations])
        return scores

    @cached_property
    def incomplete_measures(self) -> list[MeasureColumn]:
        """Those that only some configurations have. Their r and regret do not compare with the others'."""
        configuration_count = len(self._get_means(self.analysis.measure.column))
        return [
            measure
            for measure in self.measures
            if 0 < len(self._get_means(measure.column)) < configuration_count
        ]

    @cached_property
    def rival_comparison(self) -> RivalComparison | None:
        """The primary measure's |r| minus that of the best rival."""
        columns = [self.target.column, self.analysis.measure.column]
        samples = {
            measure.column: self.analysis.average_by_configuration(*columns, measure.column).to_numpy().T
            for measure in self.measures[1:]
            if measure.is_rival and measure not in self.incomplete_measures
        }
        return compare_with_best_rival(samples)

    @cached_property
    def random_regret(self) -> float | None:
        """The mean regret of a configuration that is selected at random."""
        values = self.analysis.average_by_configuration(self.target.column)[self.target.column].to_numpy()
        if self.target.is_higher_better is None or not len(values):
            return None
        return compute_regret(np.zeros(len(values)), values, True, self.target.is_higher_better)

    def to_dict(self) -> Record:
        """Return the statistics as `--json` prints them."""
        return to_json_value(
            {
                "target": self.target.column,
                "scores": self.scores,
                "rival_comparison": self.rival_comparison,
                "random_regret": self.random_regret,
            }
        )

    def _get_means(self, column: str) -> pd.DataFrame:
        return self.analysis.average_by_configuration(column, self.target.column)

    def _get_variables(self, column: str) -> tuple[Floats, Floats]:
        means = self._get_means(column)
        return means[column].to_numpy(), means[self.target.column].to_numpy()

    def _is_predictor(
        self, measure: MeasureColumn, fit: PearsonFit, p_value: float, adjusted_p_value: float
    ) -> bool:
        if self.primary_level is None:
            is_rejected = adjusted_p_value <= MAIN_TARGET_LEVEL
        else:
            is_rejected = measure is self.analysis.measure and p_value <= self.primary_level
        if not is_rejected or measure.column == self.target.component:
            return False
        if (fit.leave_one_out_values / fit.value).min() < _MIN_RETAINED_FRACTION:
            return False
        spearman = compute_correlation(*self._get_variables(measure.column), "spearman")
        return spearman is not None and spearman.value * fit.value > 0

    def _compute_score(self, evidence: Evidence, scorer: GridScorer) -> MeasureScore:
        measure = evidence.measure
        values, target_values = self._get_variables(measure.column)
        fit = fit_pearson(values, target_values)
        assert fit is not None  # `evidence` has only defined correlations
        influential_index = np.abs(fit.leave_one_out_values - fit.value).argmax()
        regret = None
        if (
            measure.is_higher_better is not None
            and self.target.is_higher_better is not None
            and measure not in self.incomplete_measures
        ):
            regret = compute_regret(
                values, target_values, measure.is_higher_better, self.target.is_higher_better
            )
        return MeasureScore(
            measure=measure.column,
            pearson=evidence.pearson,
            p_value=evidence.p_value,
            adjusted_p_value=evidence.adjusted_p_value,
            is_predictor=evidence.is_predictor,
            spearman=compute_correlation(values, target_values, "spearman"),
            kendall=compute_correlation(values, target_values, "kendall"),
            leave_one_out=(float(fit.leave_one_out_values.min()), float(fit.leave_one_out_values.max())),
            most_influential=self.analysis.configuration_names[
                self._get_means(measure.column).index[influential_index]
            ],
            with_train_loss_fixed=self._correlate_with_train_loss_fixed(measure.column),
            granulated_kendall=scorer.compute_granulated_kendall(values),
            mutual_information=scorer.compute_mutual_information(values),
            regret=regret,
        )

    def _correlate_with_train_loss_fixed(self, column: str) -> Correlation | None:
        if TRAIN_LOSS not in self.analysis.table:
            return None
        means = self.analysis.average_by_configuration(column, self.target.column, TRAIN_LOSS)
        losses = means[TRAIN_LOSS]
        # Losses span decades, so a line in the loss alone would leave most of its effect.
        compressed_losses = np.log(losses) if (losses > 0).all() else losses.rank()
        covariates = np.column_stack([losses, compressed_losses])
        fit = fit_pearson(means[column], means[self.target.column], covariates)
        return fit.compute_interval() if fit else None


def build_rankings(
    analysis: Analysis, other_measures: Sequence[MeasureColumn], targets: Sequence[Target]
) -> list[Ranking]:
    """Return a ranking for each target. The first is the main target, and the others share one level."""
    return [
        Ranking(analysis, other_measures, target, OTHER_TARGETS_LEVEL / (len(targets) - 1) if index else None)
        for index, target in enumerate(targets)
    ]


def compute_regret(
    measure: Floats, target: Floats, is_higher_measure_better: bool, is_higher_target_better: bool
) -> float:
    """Return the distance from the best target to that of the best measure. Ties are averaged."""
    selected_value = measure.max() if is_higher_measure_better else measure.min()
    best_target = target.max() if is_higher_target_better else target.min()
    # Means over seeds that are equal may differ by rounding.
    is_selected = np.isclose(measure, selected_value, rtol=1e-12, atol=0)
    return float(np.abs(target[is_selected] - best_target).mean())
