"""Trainings whose settings lead to each state, and recorded histories whose right action was measured."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import build_mlp, generate_clusters

import sharpscape
from sharpscape import Epoch, Recipe
from sharpscape.training.diagnosis import diagnose_history

# The expected state, the number of training examples, the hidden size and the recipe.
CASES = {
    "tiny_learning_rate": ("underfitting", 500, 32, Recipe("sgd", 1e-5, epochs=8)),
    "low_learning_rate": ("underfitting", 500, 32, Recipe("sgd", 1e-3, epochs=12)),
    "short_cycle": ("underfitting", 500, 32, Recipe("sgd", 3e-3, epochs=8, schedule="1cycle")),
    "small_dataset": ("overfitting", 100, 256, Recipe("adam", 3e-3, epochs=40)),
    "small_dataset_cycle": ("overfitting", 100, 256, Recipe("adam", 1e-2, epochs=30, schedule="1cycle")),
    "large_dataset": ("plateau", 2000, 8, Recipe("sgd", 0.03, batch_size=100, epochs=20, weight_decay=1e-2)),
    "large_dataset_cycle": ("plateau", 2000, 8, Recipe("sgd", 0.2, 0.9, 100, 15, 0, "1cycle", 1e-2)),
    "huge_learning_rate": ("diverged", 500, 32, Recipe("sgd", 1e4, epochs=8)),
    "high_peak": ("diverged", 500, 32, Recipe("sgd", 8, epochs=10, schedule="1cycle")),
}

# Histories from benchmarks/diagnosis_cases.py. Each comment gives the action's gain in test accuracy.
RECORDED_CURVES = json.loads(Path(__file__).with_name("learning_curves.json").read_text(encoding="utf-8"))
EXPECTED_DIAGNOSES = {
    "step_decay_before_convergence": ("underfitting", "Multiply the epochs by 3"),  # +20.4
    "noisy_decreasing_loss": ("underfitting", "Multiply the epochs by 3"),  # +8.9
    "noisy_flat_loss": ("inconclusive", "Multiply the epochs by 3"),  # +11.2
    "short_run_at_low_rate": ("inconclusive", "Multiply the epochs by 3"),  # +6.2
    "flat_at_chance_level": ("inconclusive", "Multiply the epochs by 3"),  # +25.1
    "fitted_accuracy_with_remaining_loss": ("inconclusive", "Multiply the epochs by 3"),  # +3.3
    "unstable_rate": ("underfitting", "Divide the learning rate by 10"),  # +71.6
    "rate_too_low": ("underfitting", "Multiply the learning rate by 10"),  # +30.5
    "flat_validation_loss_with_growing_gap": ("overfitting", "Double the training data"),  # +2.9
    "collapse_at_peak_rate": ("diverged", "Divide the learning rate by 10"),  # +18.3
    "fitted_training_set": ("plateau", "Double the training data"),  # 3 times the epochs: +0.7
}


def diagnose_curves(curves):
    keys = ("train_loss", "valid_loss", "train_accuracy", "valid_accuracy", "learning_rate")
    rows = zip(*(curves[key] for key in keys), strict=True)
    history = [Epoch(*row, momentum=0.9, seconds=1.0) for row in rows]
    return diagnose_history(
        history, curves["first_loss"], math.log(10), curves["is_annealed"], has_nonfinite_input=False
    )


@pytest.mark.parametrize("name", EXPECTED_DIAGNOSES)
def test_diagnosis_advises_action_for_recorded_curves(name):
    expected_state, expected_action = EXPECTED_DIAGNOSES[name]
    diagnosis = diagnose_curves(RECORDED_CURVES[name])
    assert diagnosis.state == expected_state
    assert diagnosis.advice.startswith(expected_action)


@pytest.mark.parametrize(
    ("epoch_count", "is_annealed", "expected_state", "expected_action"),
    [
        (3, False, "inconclusive", "Multiply the epochs by 3"),
        (12, False, "plateau", "Divide the learning rate by 3"),
        (12, True, "plateau", "Use a larger model"),
    ],
)
def test_diagnosis_classifies_flat_unfitted_curves(epoch_count, is_annealed, expected_state, expected_action):
    metrics = {"train_loss": 0.9, "valid_loss": 1.0, "train_accuracy": 0.67, "valid_accuracy": 0.65}
    curves = {key: [value] * epoch_count for key, value in (metrics | {"learning_rate": 0.1}).items()}
    diagnosis = diagnose_curves(curves | {"first_loss": 2.3, "is_annealed": is_annealed})
    assert diagnosis.state == expected_state
    assert diagnosis.advice.startswith(expected_action)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", CASES)
def test_diagnosis_identifies_state(name, seed):
    expected_state, example_count, hidden_size, recipe = CASES[name]
    torch.manual_seed(seed)
    run = sharpscape.train(build_mlp(hidden_size), *generate_clusters(example_count, 500), recipe, seed=seed)
    losses = [epoch.valid_loss for epoch in run.history]
    since = run.diagnosis.since
    assert run.diagnosis.state == expected_state
    assert run.status == ("diverged" if expected_state == "diverged" else "trained")
    if expected_state == "overfitting":
        assert losses[since - 1] < 1.05 * min(losses) < losses[-1]
        assert run.diagnosis.gap == losses[-1] - run.history[-1].train_loss > 0
    if expected_state == "plateau":
        assert since < len(losses)
        assert losses[since - 1] == pytest.approx(losses[-1], rel=0.12)
    if expected_state in ("overfitting", "plateau") and seed == 0:
        assert run.plot().axes[0].lines[-1].get_xdata()[0] == since


def test_diagnosis_attributes_nan_input_to_data():
    model = build_mlp()
    train_data, valid_data = generate_clusters(500, 50)
    train_data[0][300, 0] = torch.nan
    assert "No learning rate can fix" in sharpscape.train(model, train_data, valid_data).diagnosis.advice
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_diagnosis_is_independent_of_first_loss_magnitude(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(900, 16)
    labels = inputs[:, :4].argmax(1)
    splits = (inputs[:600], labels[:600]), (inputs[600:], labels[600:])
    pretrained_model = build_mlp()
    sharpscape.train(pretrained_model, *splits, epochs=20, schedule="1cycle", learning_rate=0.01)
    run = sharpscape.train(pretrained_model, *splits, epochs=5, learning_rate=0.02, seed=seed)
    assert run.status == "trained"

    run = sharpscape.train(build_mlp(), *splits, optimizer="sgd", learning_rate=10, epochs=1)
    assert run.status == "diverged"

    offset_data = inputs, 20 + inputs[:, :4]
    run = sharpscape.train(build_mlp(), offset_data, offset_data, epochs=40, loss=torch.nn.MSELoss())
    assert run.diagnosis.state == "underfitting"
