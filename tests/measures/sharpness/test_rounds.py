"""Rounds and their batches: engine calls, memory, time budgets and what the samples depend on."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sharpscape
from sharpscape.core.random_state import derive_seed
from sharpscape.engine import prefetch
from sharpscape.engine.directions import DirectionSampler
from sharpscape.measures.sharpness import api as sharpness_api
from sharpscape.measures.sharpness import measurement, rounds
from tests.reference.engine_calls import record_engine_calls


@pytest.fixture
def large_data(images):
    """More examples than are evaluated at θ* in full."""
    return tuple(torch.cat([tensor] * 12) for tensor in images)


def get_plane_values(result):
    return [plane.value for plane in result.planes]


def test_default_estimate_takes_few_engine_calls_and_batch_shapes(cnn, large_data, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_BATCH_SECONDS", np.inf)
    with record_engine_calls() as calls:
        result = sharpscape.sharpness(cnn, large_data, tolerance=0.15)
    assert len(result.planes) > 30
    assert len(calls) <= 60
    assert len({len(request.example_indices) for call in calls for request in call}) <= 8


@pytest.mark.parametrize("options", [{"tolerance": 0.3}, {"planes": 7, "examples": 32}, {"planes": 3}])
def test_result_is_independent_of_batches(cnn, images, options, monkeypatch):
    expected = sharpscape.sharpness(cnn, images, radius=[0.2, 0.3], **options)[1]
    monkeypatch.setattr(prefetch, "MEMORY_BUDGET_BYTES", 1)
    actual = sharpscape.sharpness(cnn, images, radius=[0.2, 0.3], **options)[1]
    assert get_plane_values(actual) == pytest.approx(get_plane_values(expected), rel=1e-5)


def test_directions_stay_within_memory_budget_and_keep_their_values(cnn, images, monkeypatch):
    plane_bytes = 2 * sum(parameter.nbytes for parameter in cnn.parameters() if parameter.ndim > 1)
    monkeypatch.setattr(prefetch, "MEMORY_BUDGET_BYTES", 4 * plane_bytes)
    draw_plane = DirectionSampler.draw_plane
    references = []
    live_counts = []
    first_entries = {}

    def record_plane(sampler, seed, device):
        plane = draw_plane(sampler, seed, device)
        tensor = next(iter(plane[0].values()))
        first_entries[seed] = tensor.flatten()[0].item()
        references.append(weakref.ref(tensor))
        live_counts.append(sum(reference() is not None for reference in references))
        return plane

    with monkeypatch.context() as patch:
        patch.setattr(DirectionSampler, "draw_plane", record_plane)
        sharpscape.sharpness(cnn, images, planes=20, examples=32, device="cpu")
    assert len(references) == 20
    assert 2 < max(live_counts) <= 4
    delta, _ = sharpscape.directions(cnn, derive_seed(0, 19))
    assert next(iter(delta.values())).flatten()[0].item() == first_entries[derive_seed(0, 19)]


@pytest.mark.parametrize("time_budget", [2500, 4000, 9000, 20_000])
@pytest.mark.parametrize("options", [{"tolerance": 0.01}, {"planes": 1000, "examples": 64}])
def test_time_budget_is_exceeded_by_less_than_a_fifth(cnn, large_data, time_budget, options, monkeypatch):
    """The clock counts evaluations, so the test does not depend on the speed of the machine."""
    with record_engine_calls() as calls:

        def count_evaluations():
            return sum(request.count_evaluations() for call in calls for request in call)

        clock = SimpleNamespace(monotonic=count_evaluations)
        for module in (rounds, measurement, sharpness_api):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(rounds, "MAX_BATCH_SECONDS", np.inf)
        result = sharpscape.sharpness(cnn, large_data, time_budget=time_budget, progress=False, **options)
    assert result.status == "out_of_time"
    assert time_budget / 2 < count_evaluations() < 1.2 * time_budget


@pytest.mark.usefixtures("device")
@pytest.mark.expects_fallback("plane_count", "batch_size", "device_cache", "fusion")
@pytest.mark.parametrize("fails_in_forward", [False, True])
def test_result_is_unchanged_when_directions_exhaust_memory(cnn, images, fails_in_forward, monkeypatch):
    expected = sharpscape.sharpness(cnn, images, planes=20, examples=32)
    draw_plane = DirectionSampler.draw_plane
    references = []

    def require_memory(*_):
        if sum(reference() is not None for reference in references) >= 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def draw_counted_plane(sampler, seed, device):
        if not fails_in_forward:
            require_memory()
        plane = draw_plane(sampler, seed, device)
        references.append(weakref.ref(next(iter(plane[0].values()))))
        return plane

    monkeypatch.setattr(DirectionSampler, "draw_plane", draw_counted_plane)
    if fails_in_forward:
        cnn.register_forward_pre_hook(require_memory)
    result = sharpscape.sharpness(cnn, images, planes=20, examples=32)
    assert result.execution.fallbacks[-1].kind == "plane_count"
    assert (result.execution.batch_size, result.execution.path) == (expected.execution.batch_size, "fast")
    assert get_plane_values(result) == pytest.approx(get_plane_values(expected), rel=1e-5)
