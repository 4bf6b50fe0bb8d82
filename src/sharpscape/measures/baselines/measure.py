"""The measure that every study computes. It has no section in a study file."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from sharpscape.engine.factory import open_engine_context
from sharpscape.losses.adapters import LossSpec
from sharpscape.measures.base import Column, Measure, MeasureContext, MeasureSplit
from sharpscape.measures.baselines import atc
from sharpscape.measures.baselines.logit_scores import LogitScorer, LogitScores, create_scorer
from sharpscape.measures.baselines.weight_norms import compute_squared_distance, compute_squared_norm
from sharpscape.storage.serialization import Record

_LABELS = {
    "confidence": "confidence",
    "margin": "margin",
    "parameter_norm": "parameter norm",
    "distance_from_init": "distance from initialization",
    "atc": "ATC",
}
_MARGIN_PERCENTILE = 10
_PASS_COUNT = 1.5  # if the validation and unseen test examples are half as many as the training examples


class BaselinesMeasure(Measure):
    """Confidence, margin, parameter norm, distance from initialization and, with unseen domains, ATC.

    A value that is unknown or not finite is None.
    """

    name = "baselines"
    repeatable = False
    extra_splits = ("valid", "test")

    def compute(self, context: MeasureContext) -> Record:
        values: dict[str, float | None] = dict.fromkeys(_LABELS)
        values["parameter_norm"] = compute_squared_norm(context.model)
        if context.build_initial_model is not None:
            initial_model = context.build_initial_model()
            values["distance_from_init"] = compute_squared_distance(context.model, initial_model)
            del initial_model
        if context.batch_loss is None:
            values |= _compute_classifier_values(context)
        if not context.unseen_domains:
            del values["atc"]
        return {name: _omit_non_finite(value) for name, value in values.items()}

    def get_identity(self) -> Record:
        return {}

    def get_columns(self, record: Record) -> list[Column]:
        return [Column(name, label, record[name]) for name, label in _LABELS.items() if name in record]

    def get_cache_key(
        self,
        splits: Mapping[str, MeasureSplit],
        checkpoint_name: str | None = None,
        unseen_domains: Sequence[str] = (),
    ) -> list[object]:
        key = super().get_cache_key(splits, checkpoint_name)
        return [*key, splits["test"].metadata_digest, sorted(unseen_domains)]

    def estimate_cost(self, example_count: int) -> float:
        return _PASS_COUNT * example_count


def _compute_classifier_values(context: MeasureContext) -> dict[str, float | None]:
    """Return those of confidence, margin and ATC that are defined."""
    train_examples = context.splits["train"].examples
    with open_engine_context(
        context.model, train_examples, LossSpec(context.loss), context.device, "float32", perturbs=False
    ) as engine_context:
        scorer = create_scorer(engine_context)
        if scorer is None:
            return {}
        values: dict[str, float | None] = {}
        train_scores = scorer.compute_scores(train_examples)
        margins = train_scores.select_labeled().margins
        if train_scores.is_defined and len(margins):
            with np.errstate(invalid="ignore"):  # a masked logit gives an infinite margin
                values["margin"] = float(np.percentile(margins, _MARGIN_PERCENTILE))
        valid_scores = scorer.compute_scores(context.splits["valid"].examples)
        if valid_scores.is_defined:
            values["confidence"] = float(valid_scores.confidences.mean())
            if context.unseen_domains:
                values["atc"] = _compute_atc(scorer, valid_scores.select_labeled(), context)
        return values


def _compute_atc(scorer: LogitScorer, valid_scores: LogitScores, context: MeasureContext) -> float | None:
    """Return the unweighted mean of the predicted accuracies of the unseen domains that have examples."""
    test_split = context.splits["test"]
    domains = np.array(test_split.get_field("domain"), str)
    indices = np.flatnonzero(np.isin(domains, list(context.unseen_domains)))
    test_scores = scorer.compute_scores(test_split.examples, indices)
    if not (valid_scores.is_defined and test_scores.is_defined):
        return None
    return fmean(
        atc.predict_accuracy(
            test_scores.negative_entropies[domains[indices] == domain],
            valid_scores.negative_entropies,
            valid_scores.count_errors(),
        )
        for domain in np.unique(domains[indices])
    )


def _omit_non_finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
