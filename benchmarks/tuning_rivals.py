"""The rivals of `tune`. Each trains a model for given CPU seconds, and leaves it at its best epoch.

A schedule follows the clock, so that it ends exactly when the seconds do.
"""

import time
from contextlib import contextmanager
from functools import partial

import optuna
import torch
from schedulefree import AdamWScheduleFree

from sharpscape import Recipe
from sharpscape.losses.adapters import LossSpec
from sharpscape.training.checkpointing import copy_state_dict
from sharpscape.training.context import prepare_training
from sharpscape.training.loop import TrainingLoop
from sharpscape.training.metrics import compute_mean_metrics, sum_losses
from sharpscape.tuning.optimizer_settings import infer_optimizer_settings
from sharpscape.tuning.starting_point import get_default_peak_learning_rate

ONE_CYCLE_RECIPE = Recipe("adamw", momentum=0.95, epochs=16, schedule="1cycle")

_SCHEDULE_RESOLUTION = 10_000  # the steps into which the seconds are divided
_SCHEDULE_FREE_WARMUP_FRACTION = 0.02
_BATCH_NORM_EXAMPLE_COUNT = 256  # on which Schedule-Free recomputes batch norm's statistics


class TimedTraining:
    """The remaining seconds and the best weights so far."""

    def __init__(self, context, seconds):
        self.context = context
        self.best_weights = copy_state_dict(context.model)
        self._best_score = (0, -torch.inf)
        self._seconds = seconds
        self._start_time = time.process_time()

    def get_progress(self):
        return (time.process_time() - self._start_time) / self._seconds

    def validate_model(self):
        """Keep the weights if they are the best, and return their accuracy."""
        metrics = compute_mean_metrics(sum_losses(self.context.compute_validation_losses()))
        score = (metrics.accuracy, -metrics.loss)
        if score > self._best_score:
            self._best_score = score
            self.best_weights = copy_state_dict(self.context.model)
        return metrics.accuracy


@contextmanager
def start_training(model, fold, seconds):
    with prepare_training(model, fold.train, fold.valid, LossSpec(), "cpu") as context:
        training = TimedTraining(context, seconds)
        yield training
        model.load_state_dict(training.best_weights)


def train_recipe(training, recipe):
    def evaluate_schedule(step):
        clock_step = int(training.get_progress() * _SCHEDULE_RESOLUTION)
        return recipe.at(clock_step, _SCHEDULE_RESOLUTION / recipe.epochs)

    loop = TrainingLoop(training.context, recipe, evaluate_schedule)
    while training.get_progress() < 1:
        loop.run_steps(loop.steps_per_epoch)
        training.validate_model()


def train_cosine_adamw(training, tuned_recipe, learning_rate):
    recipe = Recipe("adamw", learning_rate, schedule="cosine", weight_decay=0.1, seed=tuned_recipe.seed)
    train_recipe(training, recipe)


def train_untuned_default(training, tuned_recipe):
    """Use the tuner's defaults, with its rules for optimizer, batch size and decay, which train nothing."""
    recipe = tuned_recipe.changed(**tuned_recipe.trials[0].settings)
    train_recipe(training, recipe.changed(learning_rate=get_default_peak_learning_rate(recipe)))


def train_schedule_free(training, tuned_recipe):
    """Use the learning rate, betas, decay and warm-up of its entry in AlgoPerf's self-tuning track."""
    context = training.context
    model = context.model
    optimizer = AdamWScheduleFree(model.parameters(), 0.0025, betas=(0.9, 0.9955), weight_decay=0.081)
    recipe = Recipe(
        learning_rate=0.0025, seed=tuned_recipe.seed, **infer_optimizer_settings(optimizer, model)
    )

    def evaluate_schedule(step):
        return min(training.get_progress() / _SCHEDULE_FREE_WARMUP_FRACTION, 1), recipe.momentum

    loop = TrainingLoop(context, recipe, evaluate_schedule)
    model.to(memory_format=torch.channels_last)  # as the other rivals train
    indices = torch.arange(min(_BATCH_NORM_EXAMPLE_COUNT, len(context.train_examples))).numpy()
    batches = context.train_examples.read_batches(indices, 64)
    while training.get_progress() < 1:
        loop.run_steps(loop.steps_per_epoch)
        torch.optim.swa_utils.update_bn(batches, model)  # for the averaged weights, as its authors require
        training.validate_model()


def train_pruned_optuna(training, tuned_recipe):
    """Search until the seconds end. The best epoch of any trial is kept, so nothing is trained twice."""
    model = training.context.model
    initial_weights = copy_state_dict(model)

    def run_trial(trial):
        recipe = suggest_recipe(trial).changed(epochs=tuned_recipe.epochs, seed=tuned_recipe.seed)
        model.load_state_dict(initial_weights)
        loop = TrainingLoop(training.context, recipe)
        for epoch in range(1, recipe.epochs + 1):
            loop.run_steps(loop.steps_per_epoch)
            accuracy = training.validate_model()
            trial.report(accuracy, epoch)
            if trial.should_prune() or training.get_progress() >= 1:
                raise optuna.TrialPruned
        return accuracy

    study = create_study(tuned_recipe.seed)
    while training.get_progress() < 1:
        study.optimize(run_trial, 1)


def create_study(seed):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=3),
    )


def suggest_recipe(trial):
    return ONE_CYCLE_RECIPE.changed(
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 0.3, log=True),
        momentum=trial.suggest_float("momentum", 0.85, 0.99),
        weight_decay=trial.suggest_float("weight_decay", 1e-4, 1, log=True),
        batch_size=trial.suggest_categorical("batch_size", [16, 32, 64, 128]),
    )


# Each takes a `TimedTraining` and the tuned recipe, which has the seed and the nominal epochs.
RIVALS = {
    "AdamW 1e-3": partial(train_cosine_adamw, learning_rate=1e-3),
    "AdamW 1e-2": partial(train_cosine_adamw, learning_rate=1e-2),
    "Schedule-Free": train_schedule_free,
    "Optuna, pruned": train_pruned_optuna,
    "untuned default": train_untuned_default,
}
