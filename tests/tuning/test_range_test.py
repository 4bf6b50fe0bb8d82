import copy
import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, capture_model_state, generate_clusters
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sharpscape

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize("mode", ["exponential", "linear"])
def test_range_test_brackets_stability_limit_of_quadratic(scale, mode):
    inputs = scale * torch.randn(64, 8) * torch.logspace(0, -1.5, 8)
    data = inputs, inputs @ torch.randn(8, 1)
    limit = 2 / torch.linalg.eigvalsh(inputs.T @ inputs / 32)[-1].item()  # of gradient descent
    options = {"optimizer": "sgd", "momentum": 0, "batch_size": 64, "loss": nn.MSELoss(), "mode": mode}
    result = sharpscape.range_test(nn.Linear(8, 1, bias=False), data, data, **options)
    assert limit / 10 < result.max_lr < limit < result.failing_lr
    assert result.constant_lr < result.min_lr < result.max_lr
    learning_rates = result.curves[0].rates[1:-1]
    increments = np.diff(learning_rates if mode == "linear" else np.log(learning_rates))
    assert increments == pytest.approx(increments[0])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_range_test_advises_usable_peak_consistently_across_seeds(optimizer):
    data = generate_clusters(1000, 300)
    peaks = []
    for seed in range(6):
        model = build_mlp()
        peaks.append(sharpscape.range_test(model, *data, optimizer=optimizer, seed=seed).max_lr)
        recipe = sharpscape.Recipe(optimizer, peaks[-1], 0.95, epochs=4, schedule="1cycle")
        assert sharpscape.train(model, *data, recipe).history[-1].valid_accuracy > 0.65
    assert np.abs(np.log2(peaks / np.median(peaks))).max() < 1


@pytest.mark.parametrize("function_name", ["range_test", "tune"])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_tuning_restores_model_optimizer_and_loader(cnn, images, function_name, is_interrupted):
    inputs, targets = images
    generator = torch.Generator()
    loader = DataLoader(TensorDataset(inputs[:64], targets[:64]), 32, shuffle=True, generator=generator)
    optimizer = torch.optim.SGD(cnn.parameters(), 0.1, 0.9)
    F.cross_entropy(cnn(inputs), targets).backward()
    optimizer.step()
    call_indices = itertools.count()

    def compute_losses(_, batch):  # a closure over the model, so that tuning cannot work on a copy
        if next(call_indices) == 60 and is_interrupted:
            raise KeyboardInterrupt
        return F.cross_entropy(cnn(batch[0]), batch[1], reduction="none")

    def capture_state():
        return (
            capture_model_state(cnn, versions=False),
            cnn[1].momentum,
            str(optimizer.state_dict()),
            generator.get_state().tolist(),
        )

    expected = capture_state()
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        getattr(sharpscape, function_name)(
            cnn, loader, images, optimizer=optimizer, batch_loss=compute_losses
        )
    assert capture_state() == expected


@pytest.mark.parametrize(
    ("status", "input_scale", "options", "advice"),
    [
        ("not_finite", torch.nan, {}, "look for NaN"),
        ("never_turned", 1, {"start": 1e-5, "end": 1e-3}, "Raise the end"),
        ("never_fell", 1, {"batch_loss": lambda model, batch: 1 + 0 * model(batch[0])}, "labels wrong"),
    ],
)
def test_range_test_advises_no_learning_rate_without_minimum(status, input_scale, options, advice):
    (inputs, targets), valid_data = generate_clusters(100, 100)
    result = sharpscape.range_test(build_mlp(), (input_scale * inputs, targets), valid_data, **options)
    assert result.status == status
    assert (result.max_lr, result.min_lr, result.constant_lr, result.super_convergence) == (None,) * 4
    assert advice in str(result)
    assert "<img" in result._repr_html_()
    if status == "not_finite":
        assert len(result.curves[0].rates) == 2


def test_range_test_matches_plain_loop_with_groups_and_momentum_range():
    def build_optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters(), "lr": 1}]
        return torch.optim.SGD(groups, 1, 0.9)

    model = build_mlp()
    train_data, valid_data = generate_clusters(20, 50)  # one batch, so the data repeats at every step
    reference = copy.deepcopy(model)
    options = {"start": 0.001, "end": 0.03, "steps": 30, "momentum": (0.95, 0.8), "weight_decay": 0.01}
    result = sharpscape.range_test(
        model, train_data, valid_data, optimizer=build_optimizer(model), mode="linear", **options
    )

    optimizer = build_optimizer(reference)
    expected = []
    for learning_rate, momentum in zip(np.linspace(0.001, 0.03, 30), np.linspace(0.95, 0.8, 30), strict=True):
        for group, factor in zip(optimizer.param_groups, (0.1, 1), strict=True):
            group.update(lr=learning_rate * factor, momentum=momentum, weight_decay=0.01)
        optimizer.zero_grad()
        F.cross_entropy(reference(train_data[0]), train_data[1]).backward()
        optimizer.step()
        expected.append(F.cross_entropy(reference(valid_data[0]), valid_data[1]).item())
    (curve,) = result.curves
    assert curve.valid_loss[1:] == pytest.approx(expected, rel=1e-4)


def test_range_test_selects_best_of_several_weight_decays():
    model = build_mlp()
    result = sharpscape.range_test(
        model, *generate_clusters(1000, 300), optimizer="sgd", weight_decay=[0.5, 1e-4]
    )
    assert [curve.weight_decay for curve in result.curves] == [0.5, 1e-4]
    assert result.weight_decay == 1e-4
    assert "weight decay 0.5" in [text.get_text() for text in result.plot().legends[0].texts]


def test_range_test_rejects_validation_label_out_of_range(cnn, images):
    valid_targets = images[1][:64].clone()
    valid_targets[5] = 4
    with pytest.raises(sharpscape.InputError, match="none of the model's 4 classes"):
        sharpscape.range_test(cnn, images, (images[0][:64], valid_targets))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 9}, "steps must be .* 10, got 9"),
        ({"start": 1, "end": 0.1}, "got start=1 and end=0.1"),
        ({"momentum": (0.9, 0.8, 0.7)}, "momentum.* at most 2 items"),
        ({"weight_decay": []}, "weight_decay.* at least 1 item"),
    ],
)
def test_range_test_rejects_invalid_argument(options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.range_test(build_mlp(), *generate_clusters(20, 20), **options)
