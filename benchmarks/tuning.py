"""The tuner against rivals of equal cost, a long Optuna search and the paper's training.

Every training here uses one thread and sharpscape's loop, keeps its best epoch on validation data, and is
scored on test data that no tuner saw. Results are cached for each task and seed.
"""

import json
import time
from functools import partial
from statistics import fmean, median, stdev

import torch
from scipy.stats import ttest_rel

import sharpscape
from benchmarks.tuning_rivals import ONE_CYCLE_RECIPE, RIVALS, create_study, start_training, suggest_recipe
from benchmarks.tuning_tasks import DEVELOPMENT_TASKS, TASK_LOADERS, load_task
from benchmarks.workloads import load_or_compute
from sharpscape.tuning.defaults import TUNER_VERSION
from tests.reference.profiling import use_one_thread

SEEDS = range(5)
_COSTLY_METHOD_SEEDS = range(3)
_SHORT_EPOCH_COUNT = 6  # an eighth of the paper's 50
_OPTUNA_TRIAL_COUNT = 20
_STABILITY_SEED_COUNT = 10
_SIGNIFICANCE_LEVEL = 0.05
_CALL_OPTIONS = {"device": "cpu", "progress": False}


def benchmark_tuning(data_directory):
    """Test accuracy (%) at equal CPU seconds, mean ± SD over five seeds; * marks a significant difference"""
    for name in TASK_LOADERS:
        outcomes = [load_comparison(name, data_directory, seed) for seed in SEEDS]
        tuned_accuracies = [outcome["tune"] for outcome in outcomes]
        costs = [outcome["tuning_seconds"] / outcome["training_seconds"] for outcome in outcomes]
        row = {
            "task": name,
            "one training": f"{fmean(outcome['training_seconds'] for outcome in outcomes):.1f} s",
            "cost of tune": f"{fmean(costs):.2f}, at most {max(costs):.2f}",
            "tune": _format_accuracies(tuned_accuracies),
        }
        for rival in RIVALS:
            accuracies = [outcome[rival] for outcome in outcomes]
            is_significant = ttest_rel(accuracies, tuned_accuracies).pvalue < _SIGNIFICANCE_LEVEL
            row[rival] = _format_accuracies(accuracies) + ("*" if is_significant else "")
        yield row


def benchmark_long_trainings(data_directory):
    """Test accuracy (%) as mean ± SD: of tune over five seeds, and of costlier methods over three"""
    for name in DEVELOPMENT_TASKS:
        row = {"task": name}
        outcomes = [load_comparison(name, data_directory, seed) for seed in SEEDS]
        row["tune, 16 epochs"] = _format_accuracies([outcome["tune"] for outcome in outcomes])
        for method in REFERENCE_METHODS:
            seeds = SEEDS if method.startswith("tune") else _COSTLY_METHOD_SEEDS
            accuracies = [load_accuracy(name, data_directory, method, seed) for seed in seeds]
            row[method] = _format_accuracies(accuracies)
        yield row


def load_comparison(task_name, data_directory, seed):
    """Return the tuner's seconds, and the test accuracy of `tune` and of each rival."""
    compute = partial(_compare_with_rivals, load_task(task_name, data_directory), seed)
    return _load_or_compute_json(f"tuning-{task_name}-{seed}-version{TUNER_VERSION}", compute)


def load_accuracy(task_name, data_directory, method, seed):
    """Return the test accuracy of one of `REFERENCE_METHODS`."""
    task = load_task(task_name, data_directory)

    def compute():
        models = [task.build_model(seed) for _ in task.folds]
        for index, (model, fold) in enumerate(zip(models, task.folds, strict=True)):
            recipe = REFERENCE_METHODS[method](task_name, task, index, seed)
            sharpscape.train(model, fold.train, fold.valid, recipe, seed=seed, **_CALL_OPTIONS)
        return _compute_test_accuracy(task, models)

    return _load_or_compute_json(f"tuning-{task_name}-{seed}-{method}-version{TUNER_VERSION}", compute)


def _compare_with_rivals(task, seed):
    warmup_data = task.folds[0].valid  # the first call also imports modules
    sharpscape.tune(task.build_model(0), warmup_data, warmup_data, 1, learning_rate=1e-3, **_CALL_OPTIONS)
    models = {method: [task.build_model(seed) for _ in task.folds] for method in ("tune", *RIVALS)}
    outcome = {"tuning_seconds": 0, "training_seconds": 0, "recipes": []}
    for index, fold in enumerate(task.folds):
        model = models["tune"][index]
        start_time = time.process_time()
        recipe = sharpscape.tune(model, fold.train, fold.valid, task.epoch_count, seed=seed, **_CALL_OPTIONS)
        tuning_seconds = time.process_time() - start_time
        sharpscape.train(model, fold.train, fold.valid, recipe, **_CALL_OPTIONS)
        total_seconds = time.process_time() - start_time
        outcome["tuning_seconds"] += tuning_seconds
        outcome["training_seconds"] += total_seconds - tuning_seconds
        outcome["recipes"].append(str(recipe))
        for rival, train_rival in RIVALS.items():
            with start_training(models[rival][index], fold, total_seconds) as training:
                train_rival(training, recipe)
    return outcome | {method: _compute_test_accuracy(task, models[method]) for method in models}


def _tune_short_recipe(task_name, task, fold_index, seed):
    train_data, valid_data, _ = task.folds[fold_index]
    model = task.build_model(seed)
    return sharpscape.tune(model, train_data, valid_data, _SHORT_EPOCH_COUNT, seed=seed, **_CALL_OPTIONS)


def _load_optuna_recipe(task_name, task, fold_index, seed):
    """Return the best of a fixed number of whole trainings. One search serves all seeds."""
    train_data, valid_data, _ = task.folds[fold_index]

    def run_trial(trial):
        recipe = suggest_recipe(trial)
        run = sharpscape.train(task.build_model(0), train_data, valid_data, recipe, **_CALL_OPTIONS)
        if not run.best_epoch:
            return 0
        best_epoch = run.history[run.best_epoch - 1]
        return best_epoch.valid_accuracy - 1e-4 * min(best_epoch.valid_loss, 10)  # the loss breaks ties

    def search():
        study = create_study(seed=0)
        study.optimize(run_trial, _OPTUNA_TRIAL_COUNT)
        return study.best_params

    return ONE_CYCLE_RECIPE.changed(**_load_or_compute_json(f"optuna-{task_name}-{fold_index}", search))


# Each returns the recipe for one fold.
REFERENCE_METHODS = {
    "tune, 6 epochs": _tune_short_recipe,
    "Optuna, 20 trials": _load_optuna_recipe,
    "Adam at 1e-3, 50 epochs": lambda task_name, task, fold_index, seed: sharpscape.Recipe("adam"),
}


@torch.no_grad()
def _compute_test_accuracy(task, models):
    """Return the accuracy in percent on the pooled test data, given a model for each fold."""
    is_correct = [
        model(fold.test[0]).argmax(1) == fold.test[1] for model, fold in zip(models, task.folds, strict=True)
    ]
    return 100 * torch.cat(is_correct).double().mean().item()


def _load_or_compute_json(name, compute):
    with use_one_thread():
        return json.loads(load_or_compute(name, lambda: json.dumps(compute())))


def _format_accuracies(accuracies):
    return f"{fmean(accuracies):.1f} ± {stdev(accuracies):.1f}"


def benchmark_range_test_stability(data_directory):
    """The range test's max_lr over ten seeds, and a 1cycle schedule that peaks at each"""
    with use_one_thread():
        for name in DEVELOPMENT_TASKS:
            yield {"task": name, **_measure_stability(load_task(name, data_directory))}


def _measure_stability(task):
    learning_rates = []
    diverged_count = 0
    for seed in range(_STABILITY_SEED_COUNT):
        train_data, valid_data, _ = task.folds[seed % len(task.folds)]
        result = sharpscape.range_test(
            task.build_model(seed), train_data, valid_data, seed=seed, **_CALL_OPTIONS
        )
        if result.max_lr is None:
            continue
        learning_rates.append(result.max_lr)
        recipe = ONE_CYCLE_RECIPE.changed(learning_rate=result.max_lr, seed=seed)
        run = sharpscape.train(task.build_model(seed), train_data, valid_data, recipe, **_CALL_OPTIONS)
        if run.status == "diverged":
            diverged_count += 1
    median_lr = median(learning_rates)
    return {
        "advice given": f"{len(learning_rates)} of {_STABILITY_SEED_COUNT}",
        "median max_lr": f"{median_lr:.2g}",
        "range": f"{min(learning_rates) / median_lr:.2f}× to {max(learning_rates) / median_lr:.2f}×",
        "diverged": diverged_count,
    }
