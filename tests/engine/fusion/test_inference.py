"""Fused forward passes against unfused ones in float64."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_reference
from torch import nn

import sharpscape
from sharpscape.core.torch_internals import BatchNormBase
from sharpscape.data.sources import as_examples
from sharpscape.engine.base import LossRequest
from sharpscape.engine.factory import create_engine
from sharpscape.engine.fusion.inference import FusedInferenceMode
from sharpscape.engine.fusion.tracer import FrozenBatchNorm, FusionTracer
from sharpscape.losses.adapters import LossSpec
from sharpscape.tasks.audio.models import cnn10
from tests.reference.networks import ResNet


class TwoConvolutions(nn.Module):
    """Two convolutions and two batch norms, which `compute_features(model, inputs)` connects."""

    def __init__(self, compute_features):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 3, 3, padding=1)
        self.conv2 = nn.Conv2d(3, 3, 3, padding="same", groups=3)
        self.norm1 = nn.BatchNorm2d(3)
        self.norm2 = nn.BatchNorm2d(3, affine=False)
        self.head = nn.Linear(3 * 8 * 8, 10)
        self.compute_features = compute_features

    def forward(self, inputs):
        features = self.compute_features(self, inputs)
        return self.head(features.view(len(features), -1))


def add_residual(model, inputs):
    hidden = model.norm1(model.conv1(inputs)).relu()
    return F.relu(model.norm2(model.conv2(hidden)) + inputs)


def add_parallel_branches(model, inputs):
    return (model.norm1(model.conv1(inputs)) + model.norm2(model.conv2(inputs))).relu()


def read_convolution_twice(model, inputs):
    hidden = model.conv1(inputs)
    return model.norm1(hidden) * hidden


def read_norm_twice(model, inputs):
    hidden = model.norm1(model.conv1(inputs))
    return hidden.relu() * hidden


def apply_norm_after_relu(model, inputs):
    return model.norm1(model.conv1(inputs).relu())


def share_weight(model, inputs):
    return model.norm2(model.conv1(model.norm1(model.conv1(inputs))))


def share_norm(model, inputs):
    return model.norm1(model.conv2(model.norm1(model.conv1(inputs))))


def branch_on_values(model, inputs):
    if inputs.dim() == 4 and inputs.abs().sum() > 0:
        return model.norm1(model.conv1(inputs))
    return inputs


def add_in_place_to_residual(model, inputs):
    residual = model.norm1(model.conv1(inputs))
    residual.add_(model.norm2(model.conv2(inputs)))
    return residual.relu()


def modify_residual_before_sum(model, inputs):
    hidden = model.norm1(model.conv1(inputs))
    inputs.mul_(2)
    return F.relu(hidden + inputs)


def randomize_batch_norms(model):
    for module in model.modules():
        if isinstance(module, BatchNormBase):
            module.running_mean.normal_(0, 0.3)
            for tensor in (module.running_var, *module.parameters()):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def build_classifier(convolution, norm, feature_count):
    return nn.Sequential(convolution, norm, nn.ReLU(), nn.Flatten(), nn.Linear(feature_count, 10))


def assert_fused_matches_float64(model, input_shape, device):
    inputs = torch.randn(21, *input_shape)
    targets = torch.randint(10, (21,))
    delta, _ = sharpscape.directions(model)
    reference = copy.deepcopy(model).double()
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            weight += 0.2 * delta[name]
        expected = F.cross_entropy(reference(inputs.double()), targets, reduction="none")
    with create_engine(model, as_examples((inputs, targets)), LossSpec(), device, batch_size=8) as session:
        direction = session.weights.move_to_device(delta)
        (losses,) = session.compute_losses([LossRequest([direction], np.array([[0], [0.2]]), np.arange(21))])
        assert session.get_execution(()).path == "fast"
    np.testing.assert_allclose(losses.sums[1], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("compute_features", "expected_groups"),
    [
        (add_residual, ["norm relu", "norm add relu"]),
        (add_parallel_branches, ["norm", "norm add relu"]),
        (read_convolution_twice, [""]),
        (read_norm_twice, ["norm"]),
        (apply_norm_after_relu, ["relu"]),
        (share_weight, [""]),
        (share_norm, ["norm", "norm"]),
        (branch_on_values, ["norm"]),
        (add_in_place_to_residual, ["norm", "norm"]),
        (modify_residual_before_sum, ["norm"]),
    ],
)
def test_fusion_includes_only_operations_that_preserve_the_loss(compute_features, expected_groups, device):
    model = randomize_batch_norms(TwoConvolutions(compute_features))
    with torch.no_grad(), FusionTracer(model) as tracer:
        model(torch.randn(2, 3, 8, 8))
    assert [" ".join(group.operations) for group in tracer.build_plan().values()] == expected_groups
    assert_fused_matches_float64(model, (3, 8, 8), device)


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize(
    ("build_model", "input_shape"),
    [
        (lambda: ResNet(2), (3, 32, 32)),
        (lambda: cnn10(10, 20, 16, width=0.1), (1, 20, 16)),
        (lambda: build_classifier(nn.Conv1d(2, 8, 1), nn.Linear(600, 600), 4800), (2, 600)),
        (lambda: build_classifier(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), 24), (2, 8)),
        (lambda: build_classifier(nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4), 32), (2, 4, 4, 4)),
        (
            lambda: build_classifier(
                nn.Conv2d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2, padding_mode="reflect"),
                nn.BatchNorm2d(4),
                64,
            ),
            (2, 8, 8),
        ),
    ],
    ids=["resnet", "cnn10", "large_linear", "conv1d", "conv3d", "dilated"],
)
def test_fusion_matches_float64_for_networks(build_model, input_shape, has_onednn, device, monkeypatch):
    if not has_onednn:  # as on GPUs and other processors
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert_fused_matches_float64(randomize_batch_norms(build_model()), input_shape, device)


@pytest.mark.expects_fallback("fusion")
def test_engine_disables_fusion_on_loss_mismatch(cnn, images, monkeypatch):
    monkeypatch.setattr(FrozenBatchNorm, "fold_into_convolution", lambda norm, bias, ndim: (1.0, bias))
    result = sharpscape.sharpness(cnn, images, planes=1)
    (fallback,) = result.execution.fallbacks
    assert (result.execution.path, fallback.kind) == ("plain", "fusion")
    assert "the losses differ" in fallback.cause
    assert_matches_reference(result, cnn, images)


@pytest.mark.expects_fallback("fusion")
def test_engine_logs_and_stores_fallback_when_kernel_raises(cnn, images, monkeypatch, caplog):
    def raise_error(*arguments):
        raise RuntimeError("injected fault")

    monkeypatch.setattr(FusedInferenceMode, "_build_kernel", raise_error)
    execution_record = sharpscape.sharpness(cnn, images, planes=1).to_dict()["execution"]
    assert execution_record["path"] == "plain"
    assert execution_record["fallbacks"] == [
        {"kind": "fusion", "action": "Kernel fusion was disabled", "cause": "RuntimeError: injected fault"}
    ]
    assert caplog.messages == ["Kernel fusion was disabled (RuntimeError: injected fault)"]


@pytest.mark.expects_fallback("fusion")
def test_engine_disables_fusion_when_control_flow_differs_from_trace():
    def branch_on_batch_size(model, inputs):
        hidden = model.conv1(inputs)
        return model.norm1(hidden if len(inputs) <= 4 else hidden * 1.0)

    model = randomize_batch_norms(TwoConvolutions(branch_on_batch_size))
    data = torch.randn(30, 3, 8, 8), torch.randint(10, (30,))
    result = sharpscape.sharpness(model, data, planes=1)
    (fallback,) = result.execution.fallbacks
    assert result.execution.path == "plain"
    assert fallback.cause.startswith("PlanMismatchError")
    assert_matches_reference(result, model, data)
