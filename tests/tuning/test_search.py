"""The rules by which `tune` selects its starting point and changes it."""

import math

import numpy as np
import pytest
import torch
from helpers import build_mlp, build_small_cnn, generate_clusters, train_briefly
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sharpscape
from sharpscape.optim.muon import count_orthogonalization_flops, orthogonalize_matrix
from sharpscape.tuning import search
from sharpscape.tuning.batch_size import _limit_batch_size
from sharpscape.tuning.trial import UnitLosses, compute_required_loss


def list_trial_values(recipe, setting):
    return [
        trial.settings[setting] for trial in recipe.trials if trial.purpose in ("starting point", setting)
    ]


@pytest.mark.parametrize(
    ("example_count", "device_type", "expected"),
    [
        (10, "cpu", 10),
        (600, "cpu", 16),
        (640, "cpu", 32),
        (6300, "cuda", 32),
        (6400, "cpu", 64),
        (30_000, "cuda", 256),
        (10**6, "cpu", 64),
        (10**6, "mps", 512),
    ],
)
def test_batch_size_follows_from_step_count_and_device(example_count, device_type, expected):
    assert _limit_batch_size(sharpscape.Recipe(epochs=10), example_count, device_type)[0] == expected


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (6, 3, 3, 3)])
def test_orthogonalization_flops_match_torch_counter(shape):
    parameter = torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        orthogonalize_matrix(parameter.flatten(1))
    assert count_orthogonalization_flops(parameter) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("batch_size", "expected"), [(32, ["adamw"]), (200, ["muon", "adamw"])], ids=["costly", "cheap"]
)
def test_optimizer_depends_on_muon_overhead(batch_size, expected):
    recipe = sharpscape.tune(build_mlp(), *generate_clusters(200, 50), budget=100, batch_size=batch_size)
    assert list_trial_values(recipe, "optimizer") == expected
    muon_flops = 10 * (16**2 * (64 + 16) + 4**2 * (64 + 4))
    step_flops = 6 * batch_size * (16 * 32 + 32 * 4)
    assert f"adds {muon_flops / step_flops:.0%} to" in recipe.reasons[0]


def test_model_without_matrix_uses_adamw():
    recipe = sharpscape.tune(nn.LayerNorm(16), *generate_clusters(200, 50), 4)
    assert list_trial_values(recipe, "optimizer") == ["adamw"]


def test_compiled_model_gives_same_recipe():
    model = build_mlp()
    data = generate_clusters(200, 50)
    options = {"learning_rate": 0.01, "batch_size": 200}
    expected = sharpscape.tune(model, *data, 2, **options)
    assert (
        sharpscape.tune(torch.compile(model, backend="eager"), *data, 2, **options).reasons
        == expected.reasons
    )


def test_pretrained_model_starts_from_adamw_below_advice(images):
    model = build_small_cnn()
    options = {"budget": 40, "batch_size": 50}
    assert list_trial_values(sharpscape.tune(model, images, images, 2, **options), "optimizer")[0] == "muon"
    train_briefly(model, images, steps=3)
    recipe = sharpscape.tune(model, images, images, 2, **options)
    assert list_trial_values(recipe, "optimizer") == ["adamw", "muon"]
    assert recipe.trials[0].settings["learning_rate"] == pytest.approx(recipe.range_test.max_lr / 3, rel=0.1)


@pytest.mark.parametrize(("budget", "expected"), [(1, [1e-4, 3.3e-5]), (5, [1e-4, 3.3e-5, 3e-4])])
def test_only_long_trials_increase_learning_rate(monkeypatch, budget, expected):
    monkeypatch.setattr(search, "select_initial_learning_rate", lambda *arguments: (1e-4, "a mock."))
    recipe = sharpscape.tune(build_mlp(), *generate_clusters(600, 200), 10, budget=budget, optimizer="adamw")
    assert list_trial_values(recipe, "learning_rate") == expected
    assert recipe.learning_rate == max(expected)


def test_learning_rate_that_increases_loss_is_decreased_beyond_budget(monkeypatch):
    monkeypatch.setattr(search, "select_initial_learning_rate", lambda *arguments: (30.0, "a mock."))
    model = build_mlp()
    data = generate_clusters(600, 200)
    recipe = sharpscape.tune(model, *data, 4, budget=0.01, optimizer="sgd")
    assert recipe.learning_rate < 2
    assert recipe.trials[-1].loss < math.log(4)
    assert "over the budget" in recipe.reasons[-1]


def test_weight_decay_allows_large_regression_targets():
    inputs = torch.randn(1300, 16)
    targets = 50 * inputs[:, :4] + 200
    data = (inputs[:1000], targets[:1000]), (inputs[1000:], targets[1000:])
    model = build_mlp(16)
    recipe = sharpscape.tune(model, *data, loss=nn.MSELoss())
    assert "The learning rate limits it" in str(recipe)
    assert sharpscape.train(model, *data, recipe, loss=nn.MSELoss()).history[-1].valid_loss < 0.05 * 50**2


def test_muon_overhead_counts_recurrent_layer():
    class Recurrent(nn.LSTM):
        def forward(self, inputs):
            return super().forward(inputs)[0][:, -1]

    data = torch.randn(32, 10, 8), torch.randint(8, (32,))
    recipe = sharpscape.tune(
        Recurrent(8, 8, batch_first=True), data, data, 2, batch_size=32, learning_rate=0.01
    )
    assert "with a given learning rate" in recipe.reasons[0]  # and not for the cost of Muon


def test_diverging_given_learning_rate_raises():
    with pytest.raises(sharpscape.InputError, match="does not stay finite at learning_rate=1e\\+09"):
        sharpscape.tune(build_mlp(), *generate_clusters(200, 50), optimizer="sgd", learning_rate=1e9)


@pytest.mark.parametrize(("unit_count", "copy_count"), [(10, 1), (200, 1), (10, 20)])
def test_equally_good_candidate_wins_at_nominal_rate(unit_count, copy_count):
    generator = np.random.default_rng(0)
    weights = (1.0,) * unit_count * copy_count
    win_count = 0
    for _ in range(2000):
        difficulties = generator.exponential(size=unit_count)
        baseline, candidate = (
            UnitLosses(tuple(sums.repeat(copy_count)), weights, is_whole_batch=copy_count > 1)
            for sums in difficulties * generator.exponential(size=(2, unit_count))
        )
        win_count += candidate.mean < compute_required_loss(baseline, candidate)
    assert 0.005 < win_count / 2000 < 0.035


def test_required_loss_without_sampling_noise():
    baseline = UnitLosses((2.0, 6.0), (1.0, 3.0))
    diverged = UnitLosses((math.nan, 1.0), (1.0, 3.0))
    assert compute_required_loss(baseline, UnitLosses((1.0, 3.0), (1.0, 3.0))) == pytest.approx(1.94)
    assert compute_required_loss(baseline, diverged) == pytest.approx(1.94)
    assert compute_required_loss(diverged, baseline) == math.inf
