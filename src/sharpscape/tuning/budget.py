"""Division of the tuning budget among the range test and the trials."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from sharpscape.core.errors import InputError
from sharpscape.core.progress import ProgressCallback
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.loop import TrainingLoop
from sharpscape.training.metrics import compute_mean_metrics
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.range_test import RangeTest, run_range_test
from sharpscape.tuning.trial import TrialCurves, UnitLosses
from sharpscape.tuning.trial_cache import TrialCache
from sharpscape.tuning.trial_runner import VALIDATION_COST, TrialRunner

# The values are empirical unless a reason is given.
_PLANNED_FRACTION = 0.8  # of the budget; the rest covers work that counting examples misses

_RANGE_TEST_FRACTION = 0.05  # of the planned cost, for its planned steps
_RANGE_TEST_STEP_LIMITS = (30, 300)
_RANGE_TEST_EXAMPLE_RATIO = 25  # its training examples over the examples of one validation
_RANGE_TEST_EXAMPLE_LIMITS = (48, 512)  # of one validation
_MAX_RANGE_TEST_MOMENTUM = 0.9

_TRIAL_COUNT = 7  # among which the remaining cost is divided
_MIN_TRIAL_STEP_COUNT = 40  # a shorter trial is uninformative
_TRIAL_VALIDATION_RATIO = 0.5  # a trial's validation examples over its cost in training examples
_MIN_TRIAL_VALIDATION_COUNT = 256  # examples

_CURVE_COST_FRACTION = 0.06  # of a trial's cost, for its validation curve
_CURVE_POINT_LIMITS = (3, 8)
_CURVE_EXAMPLE_COUNT = 64  # for each point, below which there are fewer points
_MIN_CURVE_EXAMPLE_COUNT = 2  # batch statistics need two


class NoLearningRateError(InputError):
    """Tuning found no learning rate at which the model learns."""


@declare_keys("losses", "accuracy", "curves")
@dataclass(frozen=True)
class TrialOutcome:
    losses: UnitLosses
    accuracy: float | None
    curves: TrialCurves


class BudgetedTrials:
    """Runs the range test and the trials, at lengths that fit the budget. Costs are in training examples.

    Attributes:
        training_cost: The cost of the whole training.
        initial_losses: The validation losses of the initial weights.
        trial_step_count: The length of every trial, once `plan_trials` has set it.
    """

    def __init__(
        self,
        runner: TrialRunner,
        cache: TrialCache,
        recipe: Recipe,
        budget: float,
        report_progress: ProgressCallback,
    ) -> None:
        """`recipe` has the final batch size."""
        self._runner = runner
        self._cache = cache
        self._report_progress = report_progress
        self._train_count = len(runner.context.train_examples)
        valid_count = len(runner.context.valid_examples)
        self.training_cost = recipe.epochs * (self._train_count + VALIDATION_COST * valid_count)
        self._planned_cost = _PLANNED_FRACTION * budget * self.training_cost
        self._full_step_count = recipe.steps(self._train_count)
        self._step_cost = recipe.epochs * self._train_count / self._full_step_count
        affordable_count = round(_TRIAL_VALIDATION_RATIO * self._planned_cost / _TRIAL_COUNT)
        self._valid_count = min(max(affordable_count, _MIN_TRIAL_VALIDATION_COUNT), valid_count)
        self.initial_losses, _ = self._validate_model(runner.create_loop(recipe))
        self.trial_step_count = 0

    @property
    def trial_fraction(self) -> float:
        """The length of a trial, as a fraction of the whole training."""
        return self.trial_step_count / self._full_step_count

    def run_range_test(self, recipe: Recipe) -> RangeTest:
        affordable_step_count = _RANGE_TEST_FRACTION * self._planned_cost / self._step_cost
        step_count = int(np.clip(affordable_step_count, *_RANGE_TEST_STEP_LIMITS))
        affordable_example_count = self._step_cost * step_count / _RANGE_TEST_EXAMPLE_RATIO
        example_count = int(np.clip(affordable_example_count, *_RANGE_TEST_EXAMPLE_LIMITS))
        momentum = recipe.momentum
        if not recipe.custom_optimizer:
            momentum = min(momentum, _MAX_RANGE_TEST_MOMENTUM)
        recipe = recipe.changed(momentum=momentum, lowest_momentum=momentum)
        compute = partial(
            run_range_test,
            self._runner,
            [recipe],
            step_count,
            example_count,
            report_progress=lambda completed, total, note="": self._report_cost(note),
        )
        inputs: list[object] = [step_count, example_count]
        return self._cache.load_or_compute(RangeTest, recipe, inputs, compute)

    def plan_trials(self) -> None:
        """Set the length of all trials from the cost that remains."""
        trial_cost = (self._planned_cost - self._runner.cost) / _TRIAL_COUNT / (1 + _CURVE_COST_FRACTION)
        step_count = math.floor((trial_cost - VALIDATION_COST * self._valid_count) / self._step_cost)
        self.trial_step_count = min(max(step_count, _MIN_TRIAL_STEP_COUNT), self._full_step_count)

    def can_afford_trial(self) -> bool:
        trial_cost = (1 + _CURVE_COST_FRACTION) * self._compute_cost_without_curve()
        return self._runner.cost + trial_cost <= self._planned_cost

    def run_trial(self, recipe: Recipe) -> TrialOutcome:
        """Run the whole schedule, compressed. Raises `NoLearningRateError` if the data is not finite."""
        inputs: list[object] = [self.trial_step_count, self._valid_count]
        outcome = self._cache.load_or_compute(
            TrialOutcome, recipe, inputs, partial(self._train_model, recipe)
        )
        self._report_cost(f"short run, validation loss {outcome.losses.mean:.3g}")
        return outcome

    def _train_model(self, recipe: Recipe) -> TrialOutcome:
        steps_per_epoch = self.trial_step_count / recipe.epochs
        loop = self._runner.create_loop(recipe, partial(recipe.at, steps_per_epoch=steps_per_epoch))
        curves = self._runner.record_curves(loop, self.trial_step_count, *self._plan_validation_curve())
        if self._runner.has_nonfinite_input:
            raise NoLearningRateError(
                "no recipe was found, as the loss does not stay finite; look for NaN in the data"
            )
        return TrialOutcome(*self._validate_model(loop), curves)

    def _validate_model(self, loop: TrainingLoop) -> tuple[UnitLosses, float | None]:
        """Return the losses and the accuracy."""
        totals = self._runner.compute_unit_totals(loop, self._valid_count)
        sums, weights, _ = totals.tolist()
        losses = UnitLosses(tuple(sums), tuple(weights), self._runner.context.loss_adapter.is_whole_batch)
        return losses, compute_mean_metrics(totals.sum(1)).accuracy

    def _compute_cost_without_curve(self) -> float:
        return self.trial_step_count * self._step_cost + VALIDATION_COST * self._valid_count

    def _plan_validation_curve(self) -> tuple[int, int]:
        """Return the number of points in a trial's validation curve, and the examples for each."""
        affordable_count = _CURVE_COST_FRACTION * self._compute_cost_without_curve() / VALIDATION_COST
        point_count = int(np.clip(affordable_count / _CURVE_EXAMPLE_COUNT, *_CURVE_POINT_LIMITS))
        example_count = max(int(affordable_count / point_count), _MIN_CURVE_EXAMPLE_COUNT)
        return point_count, min(example_count, self._valid_count)

    def _report_cost(self, note: str) -> None:
        self._report_progress(self._runner.cost, max(self._planned_cost, self._runner.cost), note)
