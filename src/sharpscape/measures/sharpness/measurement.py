"""One call of `sharpness`: an estimator for each radius and group, their progress and their results."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from sharpscape.core.arrays import Indices
from sharpscape.core.devices import LOW_PRECISIONS, LowPrecision
from sharpscape.core.progress import ProgressCallback
from sharpscape.core.random_state import derive_seed
from sharpscape.core.ranks import Ranks
from sharpscape.engine.directions import DirectionSampler
from sharpscape.engine.execution import Execution
from sharpscape.engine.prefetch import PlanePrefetcher
from sharpscape.engine.session import EngineSession
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.config import SharpnessConfig
from sharpscape.measures.sharpness.estimate import Estimate
from sharpscape.measures.sharpness.estimator import SharpnessEstimator
from sharpscape.measures.sharpness.lower_point import MAX_EVALUATION_COUNT, find_lower_point
from sharpscape.measures.sharpness.plane_losses import ModelPlaneEvaluator, ModelPopulation
from sharpscape.measures.sharpness.result import LowerPoint, Plane, SamplingMethod, Sharpness, SharpnessStatus
from sharpscape.measures.sharpness.resume import ResumeFile, compute_identity
from sharpscape.measures.sharpness.rounds import run_estimators, run_shared_estimator
from sharpscape.measures.sharpness.search import run_search

logger = logging.getLogger(__name__)

_UNTRAINED_LOSS_FRACTION = 0.99  # of the chance loss, from which a model is reported as untrained; empirical

_NARROW_INTERVAL_NOTE = (
    "A few examples dominate the rise, so this interval may be too narrow; "
    "without planes and examples, the call allows for that."
)


class SharpnessMeasurement:
    """Measures each radius on all the data and on each group, all on the same planes.

    Args:
        model: The model as the caller passed it, whose parameter names the directions use.
        session: The engine for that model.
        configs: One for each radius. They are otherwise equal.
        groups: The example indices of each label.
        start_time: The `time.monotonic()` from which the time budget counts.
    """

    def __init__(
        self,
        model: nn.Module,
        session: EngineSession,
        configs: Sequence[SharpnessConfig],
        groups: Mapping[Any, Indices],
        start_time: float,
    ) -> None:
        self._session = session
        self._group_labels = list(groups)
        self._time_budget = configs[0].time_budget or math.inf
        self._start_time = start_time
        self._resume_file: ResumeFile | None = None
        self._sampler = DirectionSampler(model, session.weights.center, selection=session.weights.selection)

        self._prefetcher = PlanePrefetcher(self._sampler, session.weights, session.device, configs[0].seed)
        self._evaluator = ModelPlaneEvaluator(session, self._prefetcher)
        subsets = [session.profile.make_units(indices) for indices in (None, *groups.values())]
        self._subset_count = len(subsets)
        # Ordered by radius, and then by subset: all the data first, then each group.
        self._populations: list[ModelPopulation] = []
        self._estimators: list[SharpnessEstimator] = []
        for config in configs:
            for units in subsets:
                population = ModelPopulation(self._evaluator, config, units)
                self._populations.append(population)
                self._estimators.append(SharpnessEstimator(population, config))

    def close(self) -> None:
        """End the threads that draw directions."""
        self._prefetcher.close()

    def open_resume_file(self, path: Path, radii: Sequence[float], data_digest: str | None) -> None:
        """Restore the planes in `path`, and store new ones there. `radii` are as the caller passed them."""
        estimator_radii = [radius for radius in radii for _ in range(self._subset_count)]
        identity = compute_identity(self._session, self._estimators, estimator_radii)
        self._resume_file = ResumeFile(path, self._estimators, self._session, identity, data_digest)
        self._start_time -= self._resume_file.previous.seconds

    def compute_results(self, report_progress: ProgressCallback, warn_if_untrained: bool) -> list[Sharpness]:
        """Run the estimators, and return one result for each radius."""

        if self._resume_file is not None:
            stored_results = self._resume_file.load_final_results()
            if stored_results:
                return [self._label_groups(result, list(result.groups.values())) for result in stored_results]
        may_warn = warn_if_untrained and not self._estimators[0].maxima

        def record_batch() -> None:
            nonlocal may_warn
            if self._resume_file is not None:
                self._resume_file.save_progress(
                    self._count_evaluations(), self._get_elapsed_seconds(), self._get_screening()
                )
            estimate = self._estimators[0].summarize()
            if may_warn and self._is_untrained():
                logger.warning(
                    "The model's loss on this data is near or above chance level: is it trained, and loaded?"
                )
            may_warn = False
            self._report_estimate(estimate, report_progress)

        # Without an effect, two planes still give the loss at θ*.
        time_budget = 0 if self._session.profile.is_insensitive else self._time_budget
        statuses = run_estimators(
            self._estimators, self._evaluator, record_batch, time_budget, self._get_elapsed_seconds
        )
        return self._collect_results(statuses)

    def compute_shared_result(self, ranks: Ranks) -> Sharpness:
        """Divide the planes of a single radius among `ranks`. Every rank must call this."""
        (estimator,) = self._estimators
        run_shared_estimator(estimator, self._evaluator, ranks)
        (result,) = self._collect_results([estimator.get_status() or "plane_limit"])
        evaluation_count = sum(ranks.gather_values(result.evaluations))
        return ranks.broadcast_value(replace(result, evaluations=evaluation_count))

    def _collect_results(self, statuses: Sequence[SharpnessStatus]) -> list[Sharpness]:
        if self._session.profile.is_insensitive:
            statuses = ["no_effect"] * len(statuses)
        subset_results = [
            self._build_result(population, estimator, status)
            for population, estimator, status in zip(
                self._populations, self._estimators, statuses, strict=True
            )
        ]
        # Each search for a lower point adds evaluations, and may cause a fallback.
        subset_results = [
            replace(result, evaluations=self._count_evaluations(), execution=self._get_execution())
            for result in subset_results
        ]
        results = []
        for start in range(0, len(subset_results), self._subset_count):
            result, *group_results = subset_results[start : start + self._subset_count]
            results.append(self._label_groups(result, group_results))
        if self._resume_file is not None:
            self._resume_file.save_results(results)
        return results

    def _label_groups(self, result: Sharpness, group_results: Sequence[Sharpness]) -> Sharpness:
        return replace(result, groups=dict(zip(self._group_labels, group_results, strict=True)))

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _count_evaluations(self) -> int:
        previous_count = 0 if self._resume_file is None else self._resume_file.previous.evaluation_count
        return previous_count + self._session.evaluation_count

    def _get_screening(self) -> LowPrecision | None:
        """Return the coarsest arithmetic that any estimator has used, also in an earlier call."""
        precisions = {population.screening for population in self._populations}
        if self._resume_file is not None:
            precisions.add(self._resume_file.previous.get_screening())
        return next((precision for precision in LOW_PRECISIONS if precision in precisions), None)

    def _get_execution(self) -> Execution:
        return self._session.get_execution(self._sampler.names, self._get_screening())

    def _is_untrained(self) -> bool:
        chance_loss = self._session.profile.loss_adapter.chance_loss
        center_loss, _, weight = self._estimators[0].get_center_statistics()[0]
        return chance_loss is not None and center_loss >= _UNTRAINED_LOSS_FRACTION * chance_loss * weight

    def _report_estimate(self, estimate: Estimate, report_progress: ProgressCallback) -> None:
        plane_count = len(self._estimators[0].maxima)
        predicted_count = max(estimator.predict_plane_count() for estimator in self._estimators)
        affordable_count = plane_count * self._time_budget / self._get_elapsed_seconds()
        text = f"{estimate.value:.4g}"
        if estimate.half_width and estimate.value:
            text += f" ± {estimate.half_width / estimate.value:.0%}"
        total_count = max(min(predicted_count, affordable_count), 2)  # the time budget allows two planes
        report_progress(plane_count, total_count, f"{text} after plane {plane_count}")

    def _build_result(
        self, population: ModelPopulation, estimator: SharpnessEstimator, status: SharpnessStatus
    ) -> Sharpness:
        config = estimator.config
        maxima = estimator.maxima
        estimate = estimator.summarize()
        center_losses, center_correct, weights = estimator.get_center_statistics().T
        center_loss = float(center_losses.mean() / weights.mean())
        center_loss_stderr = math.nan
        if estimator.exact_center is not None:
            center_loss_stderr = 0.0
        elif len(maxima) > 1:
            deviation = np.std((center_losses - center_loss * weights) / weights.mean(), ddof=1)
            center_loss_stderr = deviation / math.sqrt(len(maxima))

        search_seconds = MAX_EVALUATION_COUNT * self._get_elapsed_seconds() / self._count_evaluations()
        searches_lower_point = (
            status not in ("diverged", "no_effect", "out_of_time")
            and config.examples is None
            and self._get_elapsed_seconds() + search_seconds < self._time_budget
        )
        lower_point = self._search_lower_point(estimator) if searches_lower_point else None
        notes = self._session.profile.notes
        if estimator.may_be_too_narrow():
            notes += (_NARROW_INTERVAL_NOTE,)
        total_weight = sum(maximum.weight for maximum in maxima)
        result = Sharpness(
            value=estimate.value,
            stderr=estimate.stderr,
            interval=estimator.compute_interval(),
            status=status,
            planes=_build_planes(population, estimator, estimate),
            choice_error=estimate.selection_error,
            center_loss=center_loss,
            center_loss_stderr=_replace_nan(center_loss_stderr),
            center_accuracy=_replace_nan(center_correct.mean() / weights.mean()),
            peak_loss=sum(maximum.loss for maximum in maxima) / total_weight,
            peak_accuracy=_replace_nan(sum(maximum.correct for maximum in maxima) / total_weight),
            chance_loss=self._session.profile.loss_adapter.chance_loss,
            lower_point=lower_point,
            radius=config.radius,
            seed=config.seed,
            tolerance=config.effective_tolerance if config.planes is None else None,
            variant=config.variant,
            batch_norm=config.batch_norm,
            exhaustive=config.exhaustive,
            examples=population.example_count,
            evaluations=self._count_evaluations(),
            execution=self._get_execution(),
            notes=notes,
            looked_lower=searches_lower_point,
            sampling=_list_sampling_methods(estimator),
            rounding_correction=estimate.rounding_correction,
        )
        # Any other value would be rounding, from batches of different sizes.
        return (
            replace(result, value=0.0, stderr=0.0, interval=(0.0, 0.0)) if status == "no_effect" else result
        )

    def _search_lower_point(self, estimator: SharpnessEstimator) -> LowerPoint | None:
        config = estimator.config
        search = find_lower_point(estimator.population, estimator.maxima, config.seed)
        lower = run_search(search, self._evaluator)
        if lower is None:
            return None
        alpha, beta = grid.get_coordinates(lower.point, config.radius)
        return LowerPoint(derive_seed(config.seed, lower.plane_index), alpha, beta, lower.change)


def _build_planes(
    population: ModelPopulation, estimator: SharpnessEstimator, estimate: Estimate
) -> tuple[Plane, ...]:
    planes = []
    for plane_index, maximum in enumerate(estimator.maxima):
        alpha, beta = grid.get_coordinates(maximum.point, estimator.config.radius)
        plane = Plane(
            seed=derive_seed(estimator.config.seed, plane_index),
            value=float(estimate.plane_values[plane_index]),
            alpha=alpha,
            beta=beta,
            loss=float(np.divide(maximum.loss, maximum.weight)),
            accuracy=_replace_nan(np.divide(maximum.correct, maximum.weight)),
            examples=population.count_examples(maximum.sample_size),
            deviation=float(estimate.deviations[plane_index]),
        )
        planes.append(plane)
    return tuple(planes)


def _list_sampling_methods(estimator: SharpnessEstimator) -> tuple[SamplingMethod, ...]:
    methods: set[SamplingMethod] = set()
    for maximum in estimator.maxima:
        if maximum.selection is not None:
            methods.add("fragility" if maximum.selection.exponent else "uniform")
        elif maximum.sample_size < estimator.population.unit_count:
            methods.add("raced")
        else:
            methods.add("all")
    return tuple(sorted(methods))


def _replace_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
