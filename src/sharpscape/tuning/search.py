"""The search behind `tune`, which tests one setting after another."""

import math
from pathlib import Path

import numpy as np

from sharpscape.core.fallbacks import Fallback
from sharpscape.core.progress import ProgressCallback
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.batch_size import select_batch_size
from sharpscape.tuning.budget import BudgetedTrials, NoLearningRateError, TrialOutcome
from sharpscape.tuning.defaults import TUNER_VERSION
from sharpscape.tuning.muon_overhead import compute_muon_overhead
from sharpscape.tuning.range_test import RangeTest
from sharpscape.tuning.reasons import Reasons, format_cost
from sharpscape.tuning.result import TunedRecipe
from sharpscape.tuning.starting_point import (
    LEARNING_RATE_FACTOR,
    is_pretrained,
    limit_weight_decay,
    round_learning_rate,
    select_initial_learning_rate,
    select_initial_optimizer,
    select_initial_weight_decay,
)
from sharpscape.tuning.trial import TUNED_SETTINGS, Trial, compute_required_loss, get_trial_settings
from sharpscape.tuning.trial_cache import TrialCache
from sharpscape.tuning.trial_runner import TrialRunner

# Of the whole training. A shorter trial prefers learning rates that are too high for the whole.
_MIN_TRIAL_FRACTION_FOR_INCREASE = 1 / 3
_MAX_DECREASE_COUNT = 5  # trials in which the learning rate is divided
_LEARNING_RATE_SCALES = {"muon": 3, "adamw": 0.33}  # for a change of the optimizer (empirical)
_WEIGHT_DECAY_MULTIPLES = (3, 0)  # of the default, for the trials
_MOMENTUM_ALTERNATIVES = {0.95: 0.9, 0.9: 0.95}  # by default; both are among those of Smith (2018)
_SCHEDULE_SAMPLE_COUNT = 100  # points at which a schedule is averaged


class RecipeSearch:
    """Starts from defaults and the range test, and changes a setting only for a significant gain.

    The best recipe so far is always exactly that of a trial.
    """

    def __init__(
        self, runner: TrialRunner, recipe: Recipe, fixed_reasons: dict[str, str], cache_path: Path | None
    ) -> None:
        """`fixed_reasons` has a reason for each setting that is not to be selected."""
        self._runner = runner
        self._cache_path = cache_path
        self._recipe = recipe  # the best so far
        self._free_settings = {"optimizer", *TUNED_SETTINGS} - fixed_reasons.keys()
        self._reasons = Reasons(fixed_reasons)
        self._is_fine_tuning = is_pretrained(runner.context.model)
        self._trials: list[Trial] = []
        self._budgeted_trials: BudgetedTrials
        self._best_outcome: TrialOutcome

    def run(self, budget: float, report_progress: ProgressCallback) -> TunedRecipe:
        """Select every setting that is not fixed. Raises `NoLearningRateError` if the model cannot learn."""
        batch_size_fallbacks = self._set_batch_size()
        alternative_optimizer = self._set_initial_optimizer()
        self._set_initial_momentum_and_decay()
        cache = TrialCache(self._cache_path, self._runner, self._recipe)
        self._budgeted_trials = BudgetedTrials(self._runner, cache, self._recipe, budget, report_progress)
        range_test = self._set_initial_learning_rate()
        self._limit_weight_decay()
        self._budgeted_trials.plan_trials()
        self._best_outcome = self._budgeted_trials.run_trial(self._recipe)
        self._record_trial("starting point", self._recipe, self._best_outcome, required_loss=None)

        if range_test:
            self._tune_learning_rate()
        if alternative_optimizer:
            self._tune_optimizer(alternative_optimizer)
        if "momentum" in self._free_settings:
            self._tune_momentum()
        if "weight_decay" in self._free_settings:
            self._tune_weight_decay()
        if math.isinf(self._best_outcome.losses.mean):
            raise NoLearningRateError(
                f"no recipe was found, as the loss does not stay finite at learning_rate="
                f"{self._recipe.learning_rate:g}; lower that, or look for NaN in the data"
            )
        if self._has_loss_increased():
            self._reasons.add_loss_increase(
                self._best_outcome.losses.mean, self._budgeted_trials.initial_losses.mean
            )
        training_cost = self._budgeted_trials.training_cost
        return TunedRecipe(
            **self._recipe.settings(),
            reasons=(
                *self._reasons.format_settings(self._recipe),
                format_cost(self._runner.cost, training_cost, budget),
            ),
            tuner_version=TUNER_VERSION,
            cost=self._runner.cost / training_cost,
            range_test=range_test,
            trials=tuple(self._trials),
            fallbacks=(*batch_size_fallbacks, *self._runner.context.fallbacks),
        )

    def _set_batch_size(self) -> tuple[Fallback, ...]:
        """Return the fallbacks of the selection."""
        if "batch_size" not in self._free_settings:
            return ()
        selection = select_batch_size(self._runner, self._recipe)
        self._set_value("batch_size", selection.batch_size, selection.reason)
        return selection.fallbacks

    def _set_initial_optimizer(self) -> str | None:
        """Return the optimizer to compare it with, if any."""
        if "optimizer" not in self._free_settings:
            return None
        selection = select_initial_optimizer(
            compute_muon_overhead(self._runner.context, self._recipe),
            has_learning_rate="learning_rate" not in self._free_settings,
            is_fine_tuning=self._is_fine_tuning,
        )
        self._set_value("optimizer", selection.name, selection.reason)
        return selection.alternative

    def _set_initial_momentum_and_decay(self) -> None:
        if "momentum" in self._free_settings:
            self._reasons.add_sentence("momentum", f"it starts from the default {self._recipe.momentum:g}.")
        if "weight_decay" in self._free_settings:
            step_count = self._recipe.steps(len(self._runner.context.train_examples))
            self._set_value("weight_decay", *select_initial_weight_decay(self._recipe.optimizer, step_count))

    def _set_initial_learning_rate(self) -> RangeTest | None:
        if "learning_rate" not in self._free_settings:
            return None
        range_test = self._budgeted_trials.run_range_test(self._recipe)
        chance_loss = self._runner.context.loss_adapter.chance_loss
        value, reason = select_initial_learning_rate(
            range_test, self._recipe, chance_loss, self._is_fine_tuning
        )
        self._set_value("learning_rate", value, reason)
        return range_test

    def _limit_weight_decay(self) -> None:
        limit = limit_weight_decay(self._recipe)
        if limit and "weight_decay" in self._free_settings:
            self._set_value("weight_decay", *limit)

    def _tune_learning_rate(self) -> None:
        initial_value = self._recipe.learning_rate
        self._decrease_learning_rate()
        is_trial_long = self._budgeted_trials.trial_fraction >= _MIN_TRIAL_FRACTION_FOR_INCREASE
        if is_trial_long and self._recipe.learning_rate == initial_value:
            self._test_candidate("learning_rate", _scale_learning_rate(self._recipe, LEARNING_RATE_FACTOR))

    def _decrease_learning_rate(self) -> None:
        """Divide it while that is better and, regardless of the budget, while training increases the loss."""
        candidate = self._recipe
        for _ in range(_MAX_DECREASE_COUNT):
            candidate = _scale_learning_rate(candidate, 1 / LEARNING_RATE_FACTOR)
            is_better = self._test_candidate(
                "learning_rate", candidate, ignore_budget=self._has_loss_increased()
            )
            if not is_better and not self._has_loss_increased():
                return

    def _tune_optimizer(self, name: str) -> None:
        candidate = self._recipe.changed(optimizer=name)
        self._test_scaled_candidate("optimizer", candidate, _LEARNING_RATE_SCALES[name], f"For {name}")

    def _tune_momentum(self) -> None:
        candidate = self._recipe.changed(momentum=_MOMENTUM_ALTERNATIVES[self._recipe.momentum])
        scale = 1.0
        if candidate.optimizer == "sgd":
            scale = round(_compute_sgd_step_scale(self._recipe) / _compute_sgd_step_scale(candidate), 2)
        cause = "To keep the mean of learning rate / (1 − momentum),"
        self._test_scaled_candidate("momentum", candidate, scale, cause)

    def _tune_weight_decay(self) -> None:
        default = self._recipe.weight_decay
        for multiple in _WEIGHT_DECAY_MULTIPLES:
            candidate = self._recipe.changed(weight_decay=float(f"{multiple * default:g}"))
            if self._test_candidate("weight_decay", candidate):
                break

    def _test_scaled_candidate(self, setting: str, candidate: Recipe, scale: float, cause: str) -> None:
        """Test `candidate` with its learning rate multiplied by `scale`, unless that is fixed."""
        if scale == 1 or "learning_rate" not in self._free_settings:
            self._test_candidate(setting, candidate)
        elif self._test_candidate(setting, _scale_learning_rate(candidate, scale)):
            sentence = f"{cause} it is multiplied by {scale:g}, to {self._recipe.learning_rate:g}."
            self._reasons.add_sentence("learning_rate", sentence)

    def _test_candidate(self, setting: str, candidate: Recipe, ignore_budget: bool = False) -> bool:
        """Adopt `candidate` if its trial is significantly better than the best, and return whether it is."""
        if not (ignore_budget or self._budgeted_trials.can_afford_trial()):
            self._reasons.add_skipped_trial(setting, candidate)
            return False
        outcome = self._budgeted_trials.run_trial(candidate)
        required_loss = compute_required_loss(self._best_outcome.losses, outcome.losses)
        trial = self._record_trial(setting, candidate, outcome, required_loss)
        self._reasons.add_comparison(trial, self._best_outcome.losses.mean, required_loss)
        is_better = trial.loss < required_loss
        if is_better:
            self._recipe = candidate
            self._best_outcome = outcome
        return is_better

    def _has_loss_increased(self) -> bool:
        """Return whether the initial weights are significantly better than those of the best trial."""
        initial_losses = self._budgeted_trials.initial_losses
        return initial_losses.mean < compute_required_loss(self._best_outcome.losses, initial_losses)

    def _record_trial(
        self, purpose: str, recipe: Recipe, outcome: TrialOutcome, required_loss: float | None
    ) -> Trial:
        trial = Trial(
            purpose=purpose,
            settings=get_trial_settings(recipe),
            step_count=self._budgeted_trials.trial_step_count,
            loss=outcome.losses.mean,
            accuracy=outcome.accuracy,
            curves=outcome.curves,
            required_loss=required_loss,
        )
        self._trials.append(trial)
        return trial

    def _set_value(self, setting: str, value: float | str, reason: str) -> None:
        self._recipe = self._recipe.changed(**{setting: value})
        self._reasons.add_sentence(setting, reason)


def _scale_learning_rate(recipe: Recipe, factor: float) -> Recipe:
    return recipe.changed(learning_rate=round_learning_rate(factor * recipe.learning_rate))


def _compute_sgd_step_scale(recipe: Recipe) -> float:
    """Return the mean of learning rate / (1 − momentum) over the schedule, as a multiple of the peak."""
    steps_per_epoch = _SCHEDULE_SAMPLE_COUNT / recipe.epochs
    points = [recipe.at(step, steps_per_epoch) for step in range(_SCHEDULE_SAMPLE_COUNT)]
    factors, momenta = np.array(points).T
    return float(np.mean(factors / (1 - momenta)))
