"""Randomly drawn trainings on real data for the diagnosis benchmark, and their cached outcomes."""

import hashlib
import json
import math
import random
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import sharpscape
from benchmarks.tuning_tasks import load_task
from benchmarks.workloads import load_or_compute, shuffle_indices
from sharpscape.training import api
from tests.reference import networks


class Workload(NamedTuple):
    task_name: str
    model_name: str  # "MLP", "linear", or "default" for the task's own model
    example_counts: tuple[int, ...]
    epoch_counts: tuple[int, ...]
    case_count: int


# Except for 240 of ESC-10, each example count is at most half of the task's, so that it can be doubled.
# Doubling those 240 changes nothing, and counts as not having helped.
_WORKLOADS = (
    Workload("ESC-10", "default", (120, 240), (4, 6, 10, 16, 24), 10),
    Workload("FSDD", "default", (200, 400), (4, 8, 12, 20), 4),
    Workload("CIFAR", "default", (250, 500), (3, 6, 10, 16), 4),
    Workload("digits", "default", (150, 450), (3, 8, 16, 40), 36),
    Workload("FSDD", "MLP", (200, 400), (3, 8, 16, 40), 12),
    Workload("CIFAR", "linear", (250, 500), (3, 8, 16, 40), 10),
)
_TYPICAL_LEARNING_RATES = {"sgd": 0.02, "adam": 0.002, "adamw": 0.002, "sam": 0.02}
_OPTIMIZERS = ("sgd", "sgd", "sgd", "adam", "adam", "adam", "adamw", "adamw", "sam")
_WEIGHT_DECAYS = {"sgd": 5e-4, "adam": 0, "adamw": 0.05, "sam": 5e-4}
_LEARNING_RATE_FACTORS = (1 / 30, 1 / 5, 1 / 2, 1, 1, 2, 5, 30)
_SCHEDULES = ("constant", "constant", "constant", "1cycle", "1cycle", "cosine", "linear", "step")


@dataclass(frozen=True)
class Case:
    task_name: str
    model_name: str
    example_count: int
    recipe: sharpscape.Recipe

    def change_recipe(self, **settings):
        return replace(self, recipe=self.recipe.changed(**settings))


class Outcome(NamedTuple):
    history: list[sharpscape.Epoch]
    first_loss: float
    chance_loss: float
    is_correct: torch.Tensor  # for each test example, with the weights of the best epoch


def draw_cases(first_seed):
    """Draw `case_count` cases of each workload, with seeds from `first_seed` upwards."""
    return [
        draw_case(first_seed + case_index * len(_WORKLOADS) + seed_offset)
        for seed_offset in range(len(_WORKLOADS))
        for case_index in range(_select_workload(first_seed + seed_offset).case_count)
    ]


def draw_long_mlp_cases(seeds):
    """Return the cases of `seeds` that train an MLP for 16 epochs or more, of which many converge."""
    return [
        case
        for case in map(draw_case, seeds)
        if (case.task_name == "digits" or case.model_name == "MLP") and case.recipe.epochs >= 16
    ]


def _select_workload(seed):
    return _WORKLOADS[seed % len(_WORKLOADS)]


def draw_case(seed):
    """Draw the settings of a training. `seed` also selects its workload, fold and initial weights."""
    choose = random.Random(seed).choice
    workload = _select_workload(seed)
    optimizer = choose(_OPTIMIZERS)
    recipe = sharpscape.Recipe(
        optimizer,
        learning_rate=_TYPICAL_LEARNING_RATES[optimizer] * choose(_LEARNING_RATE_FACTORS),
        epochs=choose(workload.epoch_counts),
        seed=seed,
        schedule=choose(_SCHEDULES),
        weight_decay=_WEIGHT_DECAYS[optimizer],
    )
    return Case(workload.task_name, workload.model_name, choose(workload.example_counts), recipe)


def load_outcome(case, data_directory):
    """Train `case`, unless the cache has its outcome."""
    settings = [case.task_name, case.model_name, case.example_count, case.recipe.get_stored_settings()]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
    record = load_or_compute(f"diagnosis-{digest}", lambda: _train_case(case, data_directory))
    return Outcome(**record | {"history": [sharpscape.Epoch(**epoch) for epoch in record["history"]]})


def _train_case(case, data_directory):
    task = load_task(case.task_name, data_directory)
    fold = task.folds[case.recipe.seed % len(task.folds)]
    inputs, targets = fold.train
    indices = shuffle_indices(len(targets))[: case.example_count]
    if case.model_name != "default":
        task = task._replace(model_factory=lambda: _build_dense_model(case.model_name, inputs.shape[1:]))
    model = task.build_model(case.recipe.seed)
    # A `Run` does not contain the arguments of `diagnose_history`, which are needed to recompute it.
    with mock.patch.object(api, "diagnose_history", wraps=api.diagnose_history) as spy:
        train_data = inputs[indices], targets[indices]
        sharpscape.train(model, train_data, fold.valid, case.recipe, device="cpu", progress=False)
    history, first_loss, chance_loss = spy.call_args.args
    test_inputs, test_targets = fold.test
    with torch.no_grad():
        predictions = torch.cat([model(batch).argmax(1) for batch in test_inputs.split(100)])
    return {
        "history": [asdict(epoch) for epoch in history],
        "first_loss": first_loss,
        "chance_loss": chance_loss,
        "is_correct": predictions == test_targets,
    }


def _build_dense_model(model_name, input_shape):
    input_size = math.prod(input_shape)
    classifier = networks.build_mlp(input_size, 64) if model_name == "MLP" else nn.Linear(input_size, 10)
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(input_size, affine=False), classifier)
