"""The choices and the fallbacks of the sequential engine."""

import numpy as np
import pytest
import torch
from helpers import assert_matches_reference
from torch import nn

import sharpscape
from sharpscape.core import devices
from sharpscape.data.sources import as_examples
from sharpscape.engine import sequential
from sharpscape.engine.base import LossRequest
from sharpscape.engine.factory import create_engine
from sharpscape.losses.adapters import LossSpec

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def wide_problem(monkeypatch):
    """A model that is large enough for bfloat16, with its data, on a device that claims to support it."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    norm = nn.BatchNorm2d(64)
    head = nn.Linear(4096, 10)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.Conv2d(16, 64, 7, padding=3), norm, nn.ReLU(), nn.Flatten(), head
    ).eval()
    head.weight.data *= 5
    norm.running_mean.normal_(0, 0.3)
    for tensor in (norm.running_var, norm.weight, norm.bias):
        tensor.data.uniform_(0.5, 1.5)
    inputs = torch.randn(300, 3, 8, 8)
    return model, (inputs, model(inputs).argmax(1))


@pytest.fixture
def _require_bfloat16_convolution():
    if devices.resolve_device().type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor cannot convolve in bfloat16")


@pytest.mark.expects_fallback("batch_size")
def test_engine_halves_batch_size_when_out_of_memory(cnn, images, limit_batch_size):
    expected = sharpscape.sharpness(cnn, images, planes=1)
    limit_batch_size(cnn, 20)
    result = sharpscape.sharpness(cnn, images, planes=1)
    assert (result.execution.batch_size, result.execution.path) == (16, "fast")
    assert result.execution.fallbacks[-1].action == "The batch size was reduced from 32 to 16"
    assert result.value == pytest.approx(expected.value, rel=1e-5)


def test_engine_keeps_losses_when_timing_batch_sizes(cnn, images, monkeypatch):
    examples = as_examples(tuple(tensor.repeat_interleave(4, 0) for tensor in images))
    indices = np.arange(len(examples))
    with create_engine(cnn, examples, LossSpec(), "cpu") as session:
        expected = session.compute_center_losses(indices)
        untimed_count = session.evaluation_count
        monkeypatch.setattr(sequential, "_MIN_BATCH_COUNT_FOR_TIMING", -1)
        losses = session.compute_center_losses(indices)
    assert session.evaluation_count > untimed_count + len(indices)
    np.testing.assert_allclose(losses.sums, expected.sums, rtol=1e-4, atol=1e-6)


@pytest.mark.expects_fallback("batch_size_timing")
def test_engine_skips_batch_size_that_fails_during_timing(model, data, monkeypatch, limit_batch_size):
    monkeypatch.setattr(sequential, "_MIN_BATCH_COUNT_FOR_TIMING", -1)
    examples = as_examples(tuple(tensor.repeat_interleave(50, 0) for tensor in data))
    limit_batch_size(model, 2048)
    with create_engine(model, examples, LossSpec(), "cpu") as session:
        session.compute_center_losses(np.arange(10))
        execution = session.get_execution(())
    assert [fallback.action for fallback in execution.fallbacks] == ["Batch size 4096 was not timed"]
    assert execution.batch_size in (1024, 2048)


def test_evaluations_equals_examples_passed_to_model(cnn, images):
    batch_sizes = []
    cnn.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    assert sharpscape.sharpness(cnn, images, tolerance=0.5).evaluations == sum(batch_sizes)


def test_mixed_precision_screens_linear_model_in_bfloat16(monkeypatch):
    """Every processor can multiply matrices in bfloat16, if only by emulation."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr("sharpscape.engine.probing._MIN_MULTIPLICATIONS_FOR_BFLOAT16", 0)
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4))
    model[2].weight.data *= 20
    inputs = torch.randn(300, 20)
    data = (inputs, model(inputs).argmax(1))
    result = sharpscape.sharpness(model, data, planes=2, radius=0.5)
    assert (result.execution.screening, result.execution.precision) == ("bfloat16", "float32")
    assert_matches_reference(result, model, data)
    assert sharpscape.sharpness(model, data, planes=1, radius=0.002).execution.screening != "bfloat16"


@pytest.mark.usefixtures("_require_bfloat16_convolution")
def test_mixed_precision_screens_in_bfloat16_and_reports_float32(wide_problem):
    result = sharpscape.sharpness(*wide_problem, planes=1, radius=0.5)
    assert (result.execution.screening, result.execution.precision) == ("bfloat16", "float32")
    assert_matches_reference(result, *wide_problem)
    bfloat16_result = sharpscape.sharpness(*wide_problem, planes=1, radius=0.5, precision="bfloat16")
    assert bfloat16_result.execution.precision == "bfloat16"
    assert 1e-6 < abs(bfloat16_result.value / result.value - 1) < 0.05


@pytest.mark.usefixtures("_require_bfloat16_convolution")
def test_mixed_precision_skips_screening_when_rounding_hides_rise(wide_problem):
    assert sharpscape.sharpness(*wide_problem, planes=1, radius=0.002).execution.screening != "bfloat16"


@pytest.mark.expects_fallback("bfloat16")
def test_engine_disables_bfloat16_when_operator_lacks_kernel(wide_problem):
    def reject_autocast(_, inputs):
        if torch.is_autocast_enabled(inputs[0].device.type):
            raise RuntimeError("not implemented for 'BFloat16'")

    model, data = wide_problem
    model.register_forward_pre_hook(reject_autocast)
    request = LossRequest.at_center(np.arange(8))
    with create_engine(model, as_examples(data), LossSpec(), "auto") as session:
        assert "bfloat16" in session.low_precisions
        losses, expected = session.compute_losses([request._replace(low_precision="bfloat16"), request])
        assert "bfloat16" not in session.low_precisions
        execution = session.get_execution(())
    assert [fallback.kind for fallback in execution.fallbacks] == ["bfloat16"]
    assert execution.path == "fast"
    np.testing.assert_array_equal(losses.sums, expected.sums)
