"""A perturbation takes effect whatever the model caches, or the model is rejected."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import capture_model_state
from torch import nn
from torch.nn.utils import parametrize

import sharpscape
from sharpscape.core.devices import resolve_device

pytestmark = pytest.mark.usefixtures("device")


MEASURES = {
    "sharpness": lambda *inputs: sharpscape.sharpness(*inputs, planes=2).value,
    "landscape": lambda *inputs: sharpscape.landscape(*inputs, points=3).loss,
    "hessian": lambda *inputs: sharpscape.hessian(*inputs, trace=False).eigenvalues,
    "adaptive": lambda *inputs: sharpscape.adaptive_sharpness(*inputs, steps=3).value,
    "average": lambda *inputs: sharpscape.adaptive_sharpness(*inputs, case="average", draws=3).value,
    "keskar": lambda *inputs: sharpscape.keskar_sharpness(*inputs, steps=3).value,
}
for_each_measure = pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)


def wrap_in_autocast(model, dtype=torch.bfloat16):
    model = copy.deepcopy(model)
    model.forward = torch.autocast(resolve_device().type, dtype)(model.forward)
    return model


class AttributeCache(nn.Linear):
    cached_weight = None

    def forward(self, inputs):
        if self.cached_weight is None:
            self.cached_weight = self.weight.clone()
        return F.linear(inputs, self.cached_weight, self.bias)


class DictCache(nn.Linear):
    """Clears its cache in train mode, as timm's LeViT does."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache.clear()
        return super().train(mode)

    def forward(self, inputs):
        if inputs.device not in self.cache:
            self.cache[inputs.device] = self.weight.T.clone()
        return inputs @ self.cache[inputs.device] + self.bias


class FunctionCache(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.get_weight = functools.cache(lambda: self.weight.flatten().clone())

    def forward(self, inputs):
        return F.linear(inputs, self.get_weight().view(self.out_features, -1), self.bias)


class FusedCache(nn.Linear):
    """Keeps its weight and bias in one tensor, as fused projections do."""

    fused = None

    def forward(self, inputs):
        if self.fused is None:
            self.fused = torch.cat([self.weight, self.bias[:, None]], 1)
        return F.linear(inputs, self.fused[:, :-1], self.fused[:, -1])


class TransformedCache(nn.Linear):
    transformed = None

    def forward(self, inputs):
        if self.transformed is None:
            self.transformed = self.weight.flatten().exp()
        return F.linear(inputs, self.transformed.log().view(self.out_features, -1), self.bias)


def replace_first_layer(model, layer_type):
    replaced = nn.Sequential(layer_type(16, 32), *copy.deepcopy(model)[1:])
    replaced.load_state_dict(model.state_dict())
    return replaced.eval()


@for_each_measure
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_measure_matches_float32_when_forward_uses_autocast(model, data, measure, dtype):
    np.testing.assert_allclose(measure(wrap_in_autocast(model, dtype), data), measure(model, data), rtol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_execution_reports_requested_precision_when_forward_uses_autocast(model, data, precision):
    model = wrap_in_autocast(model, torch.float16)
    dtypes = []
    model[0].register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    result = sharpscape.sharpness(model, data, planes=1, precision=precision)
    assert result.execution.precision == precision
    assert dtypes[-1] == getattr(torch, precision)


@pytest.mark.expects_fallback("autocast_override")
def test_execution_reports_half_precision_when_model_needs_its_autocast(model, data):
    expected = sharpscape.sharpness(model, data, planes=2).value
    model = wrap_in_autocast(model)
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    result = sharpscape.sharpness(model, data, planes=2)
    assert result.execution.precision == "bfloat16"
    assert result.execution.fallbacks[-1].action == "The model's autocast was left enabled"
    assert result.value == pytest.approx(expected, rel=0.05)


def test_sharpness_matches_float32_after_accelerate_prepare(cnn, images):
    accelerate = pytest.importorskip("accelerate")
    expected = sharpscape.sharpness(cnn, images, planes=1)
    try:
        prepared = accelerate.Accelerator(mixed_precision="bf16").prepare(cnn)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    result = sharpscape.sharpness(prepared, images, planes=1)
    assert result.value == pytest.approx(expected.value, rel=1e-4)
    assert (result.execution.precision, result.execution.path) == ("float32", "fast")


def test_sharpness_leaves_no_perturbed_weight_in_autocast_cache(model, data):
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(data[0])
        sharpscape.sharpness(model, data, planes=1, precision="bfloat16")
        assert torch.equal(model(data[0]), expected)


def test_train_updates_weights_inside_callers_autocast(model, data):
    expected = sharpscape.train(wrap_in_autocast(model), data, data, epochs=2).history[-1].train_loss
    with torch.autocast(resolve_device().type, torch.bfloat16):
        run = sharpscape.train(wrap_in_autocast(model), data, data, epochs=2)
    assert run.history[-1].train_loss == pytest.approx(expected)


@for_each_measure
def test_measure_is_correct_inside_parametrize_cached(model, data, measure):
    nn.utils.parametrizations.weight_norm(model[0])
    expected = measure(model, data)
    with parametrize.cached():
        output = model(data[0])
        np.testing.assert_allclose(measure(model, data), expected, rtol=1e-4)
        assert torch.equal(model(data[0]), output)


@for_each_measure
@pytest.mark.parametrize(("layer_type", "is_filled"), [(AttributeCache, False), (DictCache, True)])
def test_measure_is_correct_when_module_caches_weight(model, data, measure, layer_type, is_filled):
    caching_model = replace_first_layer(model, layer_type)
    if is_filled:
        caching_model(data[0])
    state = capture_model_state(caching_model)
    np.testing.assert_allclose(measure(caching_model, data), measure(model, data), rtol=1e-4)
    assert capture_model_state(caching_model) == state
    torch.testing.assert_close(caching_model(data[0]), model(data[0]))


@for_each_measure
@pytest.mark.parametrize(
    ("layer_type", "is_filled"), [(AttributeCache, True), (FusedCache, True), (FunctionCache, False)]
)
def test_measure_rejects_cache_that_cannot_be_cleared(model, data, measure, layer_type, is_filled):
    caching_model = replace_first_layer(model, layer_type)
    if is_filled:
        caching_model(data[0])
    with pytest.raises(sharpscape.InputError, match="cached copy of 0.weight"):
        measure(caching_model, data)


def test_sharpness_rejects_batch_loss_that_uses_another_model(model, data):
    other_model = nn.Linear(16, 4).to(resolve_device().type)

    def compute_losses(_, batch):
        return F.cross_entropy(other_model(batch[0]), batch[1], reduction="none")

    with pytest.raises(sharpscape.InputError, match="reads none of the model's parameters"):
        sharpscape.sharpness(model, data, batch_loss=compute_losses)


def test_sharpness_is_flat_for_model_with_zero_weights(data):
    model = nn.Linear(16, 4)
    nn.init.zeros_(model.weight)
    assert sharpscape.sharpness(model, data).status == "flat"


def test_sharpness_bypasses_compiled_submodule_with_frozen_weights(model, data):
    expected = sharpscape.sharpness(model, data, planes=1).value

    def freeze_weights(graph, example_inputs):
        frozen = {
            index: value.clone()
            for index, value in enumerate(example_inputs)
            if isinstance(value, nn.Parameter)
        }
        return lambda *inputs: graph(*(frozen.get(index, value) for index, value in enumerate(inputs)))

    model[0] = torch.compile(model[0], backend=freeze_weights)
    model(data[0])
    assert sharpscape.sharpness(model, data, planes=1).value == pytest.approx(expected, rel=1e-4)


def test_result_names_weight_that_an_unrecognizable_cache_may_replace(model, data):
    caching_model = replace_first_layer(model, TransformedCache)
    caching_model(data[0])
    assert "did not read 0.weight" in str(sharpscape.sharpness(caching_model, data, planes=1))


def test_hessian_matches_float32_with_activation_checkpointing_under_autocast(model, data):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Sequential(model[0], nn.Tanh())), model[2])
    measure = MEASURES["hessian"]
    np.testing.assert_allclose(measure(wrap_in_autocast(model), data), measure(model, data), rtol=1e-4)
