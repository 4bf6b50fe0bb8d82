"""`sharpness` with the paper's protocol: a fixed number of planes, each evaluated on all the data."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import assert_matches_reference, compute_reference_surface
from scipy import stats
from torch import nn

import sharpscape
from sharpscape.measures.sharpness import grid
from tests.reference import baseline

pytestmark = pytest.mark.usefixtures("device")


def test_grid_has_published_point_counts():
    assert len(grid.SQUARE_INDICES) == 121
    assert len(grid.DISC_INDICES) == 81
    assert len(grid.AUTHORS_DISC_INDICES) == 77


def test_sharpness_matches_reference_when_exhaustive(cnn, images):
    result = sharpscape.sharpness(cnn, images, planes=2, exhaustive=True)
    assert result.execution.path == "fast"
    assert result.evaluations >= 2 * 80 * len(images[1])
    assert_matches_reference(result, cnn, images)


def test_racing_matches_exhaustive_search_with_fewer_evaluations(cnn, images):
    raced = sharpscape.sharpness(cnn, images, planes=8, radius=1)
    exhaustive = sharpscape.sharpness(cnn, images, planes=8, radius=1, exhaustive=True)
    for plane, expected in zip(raced.planes, exhaustive.planes, strict=True):
        assert (plane.alpha, plane.beta) == (expected.alpha, expected.beta)
        assert plane.value == pytest.approx(expected.value, rel=1e-5)
    assert raced.evaluations < exhaustive.evaluations / 3


class InteriorMaximumModel(nn.Module):
    """Its output rises and then falls with the distance from the initial weights."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8))
        self.register_buffer("initial_weight", self.weight.detach().clone())

    def forward(self, inputs):
        distance = ((self.weight - self.initial_weight).norm() / self.initial_weight.norm() / 0.12) ** 2
        return distance * torch.exp(-distance) * (3 + inputs @ self.weight[0] / 4)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_sharpness_finds_interior_maximum_with_fixed_planes(exhaustive):
    model = InteriorMaximumModel()
    data = torch.randn(2000, 8) + 0.3, torch.zeros(2000)
    result = sharpscape.sharpness(model, data, planes=4, exhaustive=exhaustive, loss=nn.MSELoss())
    assert all(0 < math.hypot(plane.alpha, plane.beta) < 0.2 for plane in result.planes)
    assert_matches_reference(result, model, data, nn.MSELoss())


def test_sharpness_finds_interior_maximum_by_default():
    model = InteriorMaximumModel()
    data = torch.randn(2000, 8) + 0.3, torch.zeros(2000)
    result = sharpscape.sharpness(model, data, loss=nn.MSELoss())
    assert all(math.hypot(plane.alpha, plane.beta) < 0.2 for plane in result.planes)
    exact = sharpscape.sharpness(model, data, planes=len(result.planes), loss=nn.MSELoss())
    assert result.value == pytest.approx(exact.value, rel=0.03)


def test_sharpness_matches_closed_form_for_least_squares():
    model = nn.Linear(6, 1, bias=False).double()
    inputs = torch.randn(500, 6, dtype=torch.float64)
    result = sharpscape.sharpness(model, (inputs, model(inputs)), planes=3, radius=0.5, loss=nn.MSELoss())
    second_moment = inputs.T @ inputs / 500
    for plane in result.planes:
        delta, eta = (direction["weight"][0] for direction in sharpscape.directions(model, plane.seed))
        offsets = [
            (i * delta + j * eta) / 10 for i in range(-5, 6) for j in range(-5, 6) if i * i + j * j <= 25
        ]
        expected = 100 * max(offset @ second_moment @ offset for offset in offsets).item()
        assert plane.value == pytest.approx(expected, rel=1e-9)
    assert result.execution.precision == "float64"


@pytest.mark.parametrize("exhaustive", [False, True])
def test_authors_variant_matches_reference(cnn, images, exhaustive):
    data = images[0], images[1].roll(1)  # far from a minimum, so that the lowest point is not the center
    result = sharpscape.sharpness(cnn, data, planes=2, variant="authors", exhaustive=exhaustive)
    for plane in result.planes:
        surface = compute_reference_surface(cnn, data, plane.seed)
        assert surface.min() < surface[5, 5]
        assert plane.value == pytest.approx(baseline.compute_authors_sharpness(surface), rel=1e-4)


def test_interval_is_students_t_for_fixed_planes(cnn, images):
    result = sharpscape.sharpness(cnn, images, planes=4, seed=7)
    values = [plane.value for plane in result.planes]
    low, high = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert (result.value, result.stderr) == pytest.approx((np.mean(values), stats.sem(values)))
    assert result.interval == pytest.approx((max(low, 0), high))
    expected_seeds = [np.random.SeedSequence([7, index]).generate_state(1)[0] for index in range(4)]
    assert [plane.seed for plane in result.planes] == expected_seeds
    assert "approximate 95% interval" in str(result)


def test_interval_is_none_for_one_plane(cnn, images):
    result = sharpscape.sharpness(cnn, images, planes=1)
    assert (result.stderr, result.interval) == (None, None)
    assert "no interval" in str(result)


@pytest.mark.parametrize("options", [{"planes": 2}, {}])
def test_sharpness_reports_overflow_as_status(options):
    model = nn.Linear(4, 1)
    inputs = torch.randn(100, 4)

    def compute_overflowing_loss(output, target):
        return torch.exp(1e4 * (output - target) ** 2).mean()

    result = sharpscape.sharpness(model, (inputs, model(inputs)), loss=compute_overflowing_loss, **options)
    assert (result.status, result.value, result.interval) == ("overflow", math.inf, None)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["value"] == "inf"
    assert "not finite" in str(result)


@pytest.mark.parametrize("options", [{"planes": 2}, {}])
def test_sharpness_reports_divergence_as_status(cnn, images, options):
    cnn[8].bias.data[0] = math.nan
    result = sharpscape.sharpness(cnn, images, **options)
    assert result.status == "diverged"
    assert math.isnan(result.value)


def test_sharpness_warns_if_model_is_untrained(cnn, images, caplog):
    sharpscape.sharpness(cnn, images, planes=1, examples=64)
    assert "chance level" not in caplog.text
    sharpscape.sharpness(cnn, (images[0], images[1].roll(1)), planes=1, examples=64)
    assert "chance level" in caplog.text


def test_sharpness_accepts_numpy_scalars(cnn, images):
    options = {
        "planes": np.int64(1),
        "examples": np.int32(16),
        "radius": np.float32(0.5),
        "seed": np.uint64(2**63),
    }
    result = sharpscape.sharpness(cnn, images, exhaustive=np.False_, **options)
    assert (result.radius, result.seed) == (0.5, 2**63)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"planes": 0}, "planes must be .* 1, got 0"),
        ({"planes": 10**9}, "planes must be .* 100,?000, got 1000000000"),
        ({"planes": 3, "tolerance": 0.1}, "either planes or tolerance"),
        ({"planes": 3, "examples": 8}, "examples must be .* 16, got 8"),
        ({"planes": 3, "examples": 1}, "examples must be .* 16, got 1"),
        ({"examples": 64}, "examples=64 requires planes"),
        ({"tolerance": 10}, r"tolerance must be .*0.1 means ±10%\), got 10"),
        ({"exhaustive": True}, "need a number of planes"),
        ({"radius": -1}, "radius must be greater than 0, got -1"),
        ({"radius": []}, "radii is empty"),
        ({"seed": None}, "seed must be"),
        ({"seed": -1}, "seed must be"),
        ({"variant": "theirs"}, "'standard' or 'authors', got 'theirs'"),
        ({"device": "gpu"}, "not available"),
        ({"device": "cuda:99"}, "not available"),
        ({"precision": "half"}, "precision must be"),
        ({"by": [1, 2]}, "one label for each"),
        ({"loss": nn.MSELoss}, "parentheses"),
    ],
)
def test_sharpness_rejects_invalid_option(cnn, images, options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.sharpness(cnn, images, **options)
