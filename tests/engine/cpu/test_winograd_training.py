import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sharpscape
from sharpscape.engine.cpu import winograd, winograd_training
from sharpscape.engine.cpu.winograd_training import use_winograd


@pytest.fixture(autouse=True)
def weight_gradient_spy(monkeypatch):
    """Use the algorithm on any processor and for any size, in chunks of two examples."""
    spy = mock.Mock(wraps=winograd.compute_weight_gradient)
    monkeypatch.setattr(winograd, "is_device_supported", lambda device: device.type == "cpu")
    monkeypatch.setattr(winograd, "should_use_for_training", lambda input, weight: True)
    monkeypatch.setattr(winograd_training, "_compute_chunk_size", lambda input, weight: 2)
    monkeypatch.setattr(winograd, "compute_weight_gradient", spy)
    return spy


def compute_input_gradient(layer, inputs):
    (gradient,) = torch.autograd.grad(layer(inputs).sin().sum(), inputs, create_graph=True)
    return gradient


def run_with_checkpointing(layer, inputs):
    return checkpoint(layer, inputs, use_reentrant=False)


@pytest.mark.parametrize("image_size", [(8, 4), (7, 9), (1, 2)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("run_layer", [nn.Conv2d.__call__, compute_input_gradient, run_with_checkpointing])
def test_use_winograd_matches_float64_outputs_and_gradients(
    weight_gradient_spy, image_size, memory_format, run_layer
):
    def compute_output_and_gradients(layer, inputs):
        output = run_layer(layer, inputs.requires_grad_())
        return output, *torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])

    layer = nn.Conv2d(3, 6, 3, padding=1).to(memory_format=memory_format)
    inputs = torch.randn(5, 3, *image_size)
    expected_tensors = compute_output_and_gradients(copy.deepcopy(layer).double(), inputs.double())
    expected_strides = layer(inputs).stride()
    with use_winograd([layer]):
        actual_tensors = compute_output_and_gradients(layer, inputs)
        assert layer(inputs).stride() == expected_strides
    assert weight_gradient_spy.called == (memory_format == torch.channels_last)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_use_winograd_supports_forward_mode_and_batched_gradients():
    layer = nn.Conv2d(3, 6, 3, padding=1).to(memory_format=torch.channels_last)
    inputs = torch.randn(2, 3, 4, 4, requires_grad=True)
    grad_outputs = torch.randn(3, 2, 6, 4, 4)

    def compute_derivatives():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(inputs, inputs.cos()))).tangent
        return tangent, torch.autograd.grad(layer(inputs), inputs, grad_outputs, is_grads_batched=True)

    with use_winograd([layer]):
        derivatives = compute_derivatives()
    torch.testing.assert_close(derivatives, compute_derivatives())


def test_train_matches_plain_loop_and_restores_layers_with_winograd(weight_gradient_spy, images):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
        nn.Conv2d(4, 4, 3, padding=1, stride=2),
        nn.Flatten(),
        nn.Linear(64, 4),
    )
    reference = copy.deepcopy(model)
    F.cross_entropy(reference(images[0]), images[1]).backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    recipe = sharpscape.Recipe("sgd", 0.5, batch_size=601, epochs=1, schedule="constant", weight_decay=0)
    sharpscape.train(model, images, images, recipe, device="cpu")
    assert weight_gradient_spy.call_count == 1
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert "forward" not in vars(model[0])
