"""The default estimator on real models. Its coverage is tested in test_coverage.py."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import build_small_cnn, compute_reference_surface, train_briefly
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import sharpscape
from sharpscape.measures.sharpness import estimator_constants

pytestmark = pytest.mark.usefixtures("device")


def get_plane_values(result):
    return [plane.value for plane in result.planes]


def get_plane_seeds(result):
    return [plane.seed for plane in result.planes]


def test_sharpness_converges_to_exact_value_within_tolerance(cnn, images):
    result = sharpscape.sharpness(cnn, images, tolerance=0.2)
    assert result.status == "converged"
    assert result.relative_error <= 0.2
    assert result.value == pytest.approx(np.mean(get_plane_values(result)))
    exact = sharpscape.sharpness(cnn, images, planes=30)
    assert np.mean(get_plane_values(result)[:30]) == pytest.approx(exact.value, rel=0.15)
    assert result.center_loss == pytest.approx(exact.center_loss, rel=1e-5)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["interval"] == list(result.interval)


def test_seed_determines_planes(cnn, images):
    first, repeated, other = (
        sharpscape.sharpness(cnn, images, tolerance=0.4, seed=seed) for seed in (1, 1, 2)
    )
    assert get_plane_values(first) == pytest.approx(get_plane_values(repeated), rel=1e-5)
    assert set(get_plane_seeds(first)).isdisjoint(get_plane_seeds(other))


class RepeatedDataset(Dataset):
    """Each example `repeat_count` times, sorted by class. It counts the items that are read."""

    def __init__(self, data, repeat_count):
        order = data[1].argsort()
        self.examples = list(zip(data[0][order], data[1][order], strict=True))
        self.repeat_count = repeat_count
        self.read_count = 0

    def __len__(self):
        return len(self.examples) * self.repeat_count

    def __getitem__(self, index):
        self.read_count += 1
        return self.examples[index // self.repeat_count]


def test_sharpness_reads_only_sample_of_large_sorted_dataset(images):
    # A briefly trained model has light tails, so it needs few examples.
    model = train_briefly(nn.Sequential(nn.Flatten(), nn.Linear(128, 4)), images, steps=1)
    dataset = RepeatedDataset(images, 5000)
    result = sharpscape.sharpness(model, dataset, tolerance=0.3)
    exact = sharpscape.sharpness(model, images, planes=len(result.planes))
    assert dataset.read_count < len(dataset) / 50
    assert result.value == pytest.approx(exact.value, rel=0.1)
    assert 0 < result.center_loss_stderr < result.center_loss / 5
    assert result.center_loss == pytest.approx(exact.center_loss, abs=4 * result.center_loss_stderr)


def test_time_budget_stops_after_two_planes(cnn, images):
    result = sharpscape.sharpness(cnn, images, tolerance=0.01, time_budget=1e-3)
    assert (result.status, len(result.planes)) == ("out_of_time", 2)
    assert f"stopped it at ±{result.relative_error:.0%}" in str(result)
    assert "lower point" not in str(result)  # the search is skipped


@pytest.mark.parametrize("scale", [0.0, 1e-6])
def test_sharpness_stops_at_minimum_plane_count_on_flat_loss(images, scale):
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 4))
    model[1].weight.data *= scale
    result = sharpscape.sharpness(model, images)
    assert (result.status, len(result.planes), result.lower_point) == ("flat", 12, None)
    assert result.value < 1e-3


def test_sharpness_quadruples_with_doubled_radius_on_quadratic_loss():
    model = nn.Linear(6, 3)
    inputs = torch.randn(60, 6)
    data = inputs, model(inputs)
    small, large = sharpscape.sharpness(model, data, radius=[0.25, 0.5], tolerance=0.3, loss=nn.MSELoss())
    assert get_plane_seeds(small) == get_plane_seeds(large)
    assert (large.radius, large.value) == (0.5, pytest.approx(4 * small.value, rel=1e-4))


def test_group_result_matches_measurement_of_group_alone(cnn, images):
    labels = np.array(["a", "<b>"])[(images[1] > 1).long()]
    loader = DataLoader(TensorDataset(*images), sampler=SubsetRandomSampler(range(100, 500)))
    result = sharpscape.sharpness(cnn, loader, planes=2, by=labels)
    assert sum(group.examples for group in result.groups.values()) == result.examples == 400
    for label, group in result.groups.items():
        indices = [index for index in range(100, 500) if labels[index] == label]
        expected = sharpscape.sharpness(
            cnn, (images[0][indices], images[1][indices]), planes=2, exhaustive=True
        )
        assert group.value == pytest.approx(expected.value, rel=1e-4)
        assert f"  {label}: " in str(result)


def test_every_group_reaches_tolerance(cnn, images):
    result = sharpscape.sharpness(cnn, images, tolerance=0.4, by=images[1] % 2)
    assert [group.status for group in result.groups.values()] == ["converged"] * 2
    assert list(result.to_dict()["groups"]) == ["0", "1"]


@pytest.mark.parametrize("options", [{"tolerance": 0.5}, {"planes": 2}, {"planes": 2, "exhaustive": True}])
def test_lower_point_is_found_only_away_from_minimum(options):
    inputs = torch.randn(3000, 5)
    targets = inputs @ torch.ones(5, 1) + torch.randn(3000, 1)
    model = nn.Linear(5, 1, bias=False)
    model.weight.data = torch.linalg.lstsq(inputs, targets).solution.T
    assert sharpscape.sharpness(model, (inputs, targets), loss=nn.MSELoss(), **options).lower_point is None

    model.weight.data *= 2
    result = sharpscape.sharpness(model, (inputs, targets), loss=nn.MSELoss(), **options)
    point = result.lower_point
    surface = compute_reference_surface(model, (inputs, targets), point.seed, nn.MSELoss())
    expected_change = surface[round(point.alpha * 20) + 5, round(point.beta * 20) + 5] - surface[5, 5]
    assert point.change == pytest.approx(expected_change, rel=0.3)
    assert expected_change < 0
    assert "not at a minimum" in str(result)


def test_sharpness_is_saturated_at_large_radius(cnn, images):
    small, large = sharpscape.sharpness(cnn, images, planes=2, radius=[0.1, 3.0])
    assert (small.saturated, large.saturated, large.chance_loss) == (False, True, math.log(4))
    assert "a loss above chance level" in str(large)


def test_plane_has_loss_and_accuracy_of_its_maximum(cnn, images):
    (plane,) = sharpscape.sharpness(cnn, images, planes=1, radius=3.0).planes
    delta, eta = sharpscape.directions(cnn, plane.seed)
    weights = {
        name: weight + plane.alpha * delta[name] + plane.beta * eta[name]
        for name, weight in cnn.named_parameters()
    }
    perturbed_model = build_small_cnn().eval()
    perturbed_model.load_state_dict(cnn.state_dict() | weights)
    logits = perturbed_model(images[0])
    assert plane.loss == pytest.approx(nn.functional.cross_entropy(logits, images[1]).item(), rel=1e-4)
    assert plane.accuracy == pytest.approx((logits.argmax(1) == images[1]).float().mean().item())


@pytest.mark.parametrize("seed", range(4))
def test_sharpness_detects_rise_of_two_examples_in_flat_loss(seed, monkeypatch):
    monkeypatch.setattr(estimator_constants, "MAX_HEAVY_TAIL_PLANE_COUNT", 20)  # only 20 planes are compared
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = 40 * torch.eye(2)
    targets = torch.arange(4000) % 2
    inputs = torch.eye(2)[targets]
    inputs[:2] = inputs[:2].flip(1)
    result = sharpscape.sharpness(model, (inputs, targets), tolerance=0.3, seed=seed)
    exact = sharpscape.sharpness(model, (inputs, targets), planes=20, exhaustive=True, seed=seed)
    assert len(result.planes) >= 20
    assert np.mean(get_plane_values(result)[:20]) == pytest.approx(exact.value, rel=0.02)
