"""The fallbacks of forward passes that are differentiated."""

import pytest

import sharpscape
from sharpscape.engine.fusion.differentiable import FusedAutogradMode

pytestmark = pytest.mark.usefixtures("device")


def compute_hessian(model, data):
    return sharpscape.hessian(model, data, examples=40, trace=False)


@pytest.mark.expects_fallback("batch_size")
def test_autograd_halves_batch_size_when_out_of_memory(model, data, limit_batch_size):
    expected = compute_hessian(model, data)
    limit_batch_size(model, 20)
    result = compute_hessian(model, data)
    assert result.execution.batch_size == 16
    assert result.execution.fallbacks[-1].action == "The batch size was reduced from 32 to 16"
    assert result.eigenvalues == pytest.approx(expected.eigenvalues, rel=1e-4)


@pytest.mark.expects_fallback("fusion")
def test_autograd_disables_fusion_when_kernel_raises(cnn, images, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("injected fault")

    expected = compute_hessian(cnn, images)
    monkeypatch.setattr(FusedAutogradMode, "_build_kernel", raise_error)
    result = compute_hessian(cnn, images)
    assert (expected.execution.path, result.execution.path) == ("fast", "plain")
    assert [fallback.cause for fallback in result.execution.fallbacks] == ["RuntimeError: injected fault"]
    assert result.eigenvalues == pytest.approx(expected.eigenvalues, rel=1e-4)
