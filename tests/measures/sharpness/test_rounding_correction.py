"""Scores in low precision, and their correction by paired evaluations in float32."""

import numpy as np
import pytest
import torch
from helpers import train_briefly
from torch import nn

import sharpscape
from sharpscape.core import devices
from sharpscape.engine import probing
from sharpscape.engine.factory import use_engine
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.measures.sharpness import grid
from tests.reference.disc_losses import compute_disc_losses
from tests.reference.engine_calls import record_engine_calls
from tests.reference.replay import compute_exhaustive_values, simulate_coverage


@pytest.fixture(scope="module")
def problem(images):
    torch.manual_seed(0)
    data = images[0][:500], images[1][:500]
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 4))
    return train_briefly(model, data, steps=8), data


@pytest.fixture(scope="module")
def pools(problem):
    """The losses on the same 30 planes, by precision."""
    return {
        precision: np.stack(
            [compute_disc_losses(*problem, index, precision=precision) for index in range(30)]
        )
        for precision in ("float32", "bfloat16")
    }


@pytest.fixture
def large_problem(problem, monkeypatch):
    """Has too many examples for an exact L(θ*), on a device that claims to be faster in bfloat16."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(probing, "_MIN_MULTIPLICATIONS_FOR_BFLOAT16", 0)
    model, data = problem
    return model, tuple(torch.cat([tensor] * 12) for tensor in data)


def test_interval_has_nominal_coverage_with_scores_in_bfloat16(pools):
    assert not np.allclose(pools["bfloat16"], pools["float32"], rtol=1e-3)
    simulation = simulate_coverage(
        pools["float32"], 10_000, 100, low_precision_pool=pools["bfloat16"], tolerance=0.2
    )
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02 + 2 * simulation.bias_error


def test_interval_has_nominal_coverage_when_low_precision_is_biased(pools):
    """The error differs between examples, and grows with the radius to 40% of the rise."""
    pool = pools["float32"]
    rise = (pool.mean(2).max(1) - pool[0, 40].mean()).mean()
    squared_radii = (grid.ROWS**2 + grid.COLUMNS**2)[grid.DISC_INDICES, None] / grid.STEP_COUNT**2
    errors = (0.05 + 0.4 * rise * squared_radii) * np.random.default_rng(0).uniform(0, 2, pool.shape[2])
    biased_pool = pools["bfloat16"] + errors
    assert compute_exhaustive_values(biased_pool).mean() > 1.25 * compute_exhaustive_values(pool).mean()
    simulation = simulate_coverage(
        pools["float32"], 10_000, 100, low_precision_pool=biased_pool, tolerance=0.2
    )
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02 + 2 * simulation.bias_error


@pytest.mark.usefixtures("device")
def test_default_estimate_uses_bfloat16_for_most_evaluations(large_problem, tmp_path):
    expected = sharpscape.sharpness(*large_problem, tolerance=0.2, precision="float32")
    with record_engine_calls() as calls:
        result = sharpscape.sharpness(*large_problem, tolerance=0.2, out=tmp_path / "result.json")
    requests = [request for call in calls for request in call]
    float32_count = sum(request.count_evaluations() for request in requests if not request.low_precision)
    assert float32_count < 0.1 * result.evaluations
    assert (result.execution.screening, result.execution.precision) == ("bfloat16", "float32")
    assert 0 < abs(result.rounding_correction) < 0.02 * result.value
    assert expected.interval[0] < result.value < expected.interval[1]
    assert (expected.execution.screening, expected.rounding_correction) == (None, None)
    assert sharpscape.Sharpness.load(tmp_path / "result.json") == result


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("options", [{"planes": 2}, {"planes": 4, "examples": 64}])
def test_fixed_plane_count_is_scored_in_float32(large_problem, options):
    expected = sharpscape.sharpness(*large_problem, precision="float32", **options)
    result = sharpscape.sharpness(*large_problem, **options)
    assert (result.execution.screening, result.rounding_correction) == ("bfloat16", None)
    pairs = zip(result.planes, expected.planes, strict=True)
    same_points = [
        (plane, other) for plane, other in pairs if (plane.alpha, plane.beta) == (other.alpha, other.beta)
    ]
    assert same_points
    for plane, other in same_points:
        assert plane.loss == pytest.approx(other.loss, rel=1e-5)


@pytest.mark.usefixtures("device")
def test_default_estimate_avoids_bfloat16_when_rounding_hides_rise(large_problem):
    result = sharpscape.sharpness(*large_problem, radius=0.001, time_budget=1e-3)
    assert result.execution.screening != "bfloat16"


@pytest.mark.parametrize(("errors", "expected"), [((0, 0), "bfloat16"), ((1, 0), "tf32"), ((1, 1), None)])
def test_default_estimate_selects_fastest_precise_arithmetic(large_problem, errors, expected, monkeypatch):
    monkeypatch.setattr(devices, "list_low_precisions", lambda device: devices.LOW_PRECISIONS)
    offsets = dict(zip(devices.LOW_PRECISIONS, errors, strict=True))

    class OffsetEngine(SequentialEngine):
        def compute_losses(self, requests):
            responses = super().compute_losses(requests)
            return [
                losses._replace(sums=losses.sums + offsets.get(request.low_precision, 0))
                for request, losses in zip(requests, responses, strict=True)
            ]

    with use_engine(lambda context: OffsetEngine(context.runner, context.profile)):
        result = sharpscape.sharpness(*large_problem, time_budget=1e-3)
    assert (result.execution.screening, result.execution.tf32) == (expected, expected == "tf32")
    assert (result.rounding_correction is None) == (expected is None)


def test_default_estimate_repeats_plane_in_float32_when_low_precision_overflows(pools):
    overflowing_pool = pools["bfloat16"].copy()
    overflowing_pool[::3, 0] = np.inf
    with np.errstate(all="ignore"):
        simulation = simulate_coverage(
            pools["float32"], 10_000, 3, low_precision_pool=overflowing_pool, tolerance=0.2
        )
    assert abs(simulation.bias) < 0.2
