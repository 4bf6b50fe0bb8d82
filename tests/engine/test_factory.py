"""`create_engine`, and another engine behind the public measures."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sharpscape
from sharpscape.core import devices
from sharpscape.engine.base import Losses
from sharpscape.engine.factory import use_engine

pytestmark = pytest.mark.usefixtures("device")


class Float64Engine:
    """A toy engine for classifiers, which shares no forward pass with the sequential one."""

    def __init__(self, context):
        self.context = context

    def compute_losses(self, requests):
        return [self.compute_request(request) for request in requests]

    def compute_request(self, request):
        indices = request.example_indices
        (batch,) = self.context.examples.read_batches(indices, len(indices))
        inputs, targets = (tensor.to(self.context.device) for tensor in batch)
        outputs = [self.run_model(perturbation, inputs) for perturbation in request.get_perturbations()]
        sums = torch.stack([F.cross_entropy(output, targets, reduction="none") for output in outputs])
        correct = torch.stack([output.argmax(1) == targets for output in outputs])
        return Losses(sums.cpu().numpy(), np.ones(len(indices)), correct.double().cpu().numpy())

    def run_model(self, perturbation, inputs):
        tensors = self.context.weights.center | dict(self.context.model.named_buffers())
        tensors = {name: tensor.double() for name, tensor in tensors.items()}
        for coefficient, direction in perturbation:
            tensors |= {name: tensors[name] + coefficient * part for name, part in direction.items()}
        return torch.func.functional_call(self.context.model, tensors, inputs.double())


MEASURES = {
    "sharpness": (lambda *inputs: sharpscape.sharpness(*inputs, planes=2), "value"),
    "landscape": (lambda *inputs: sharpscape.landscape(*inputs, points=3), "loss"),
    "adaptive": (
        lambda *inputs: sharpscape.adaptive_sharpness(*inputs, case="average", draws=3, rho=0.2),
        "value",
    ),
    "keskar": (lambda *inputs: sharpscape.keskar_sharpness(*inputs, steps=2, epsilon=0.01), "value"),
}


@pytest.mark.parametrize(("measure", "field_name"), MEASURES.values(), ids=MEASURES)
def test_use_engine_gives_values_of_sequential_engine(cnn, images, measure, field_name):
    expected = getattr(measure(cnn, images), field_name)
    with use_engine(Float64Engine):
        actual = getattr(measure(cnn, images), field_name)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert not np.array_equal(actual, expected), "the losses did not come from the float64 engine"


def test_use_engine_applies_only_inside_block(cnn, images):
    with use_engine(Float64Engine):
        inside = sharpscape.landscape(cnn, images, points=2)
    outside = sharpscape.landscape(cnn, images, points=2)
    assert (inside.execution.path, outside.execution.path) == ("plain", "fast")


@pytest.mark.parametrize("batch_size", [0, 2.5, 1 << 25])
def test_create_engine_rejects_invalid_batch_size(model, data, batch_size):
    with pytest.raises(sharpscape.InputError, match=f"batch_size must be .*, got {batch_size}"):
        sharpscape.sharpness(model, data, batch_size=batch_size)


def test_create_engine_ignores_autocast_of_caller(cnn, images):
    expected = sharpscape.sharpness(cnn, images, planes=1)
    with torch.autocast(devices.resolve_device().type):
        assert sharpscape.sharpness(cnn, images, planes=1).value == pytest.approx(expected.value, rel=1e-5)


def test_use_float32_precision_disables_and_restores_tf32_on_cuda():
    cudnn = torch.backends.cudnn
    with devices.use_float32_precision(torch.device("cuda"), tf32=False):
        assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("ieee", False)
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("tf32", True)
