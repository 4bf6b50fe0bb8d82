"""Any model can be measured, and is unchanged afterwards."""

import gc
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SequenceModel, assert_matches_reference, capture_model_state
from torch import nn

import sharpscape

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_sharpness_restores_model_and_random_state(cnn, images, is_interrupted):
    F.cross_entropy(cnn(images[0]), images[1]).backward()
    cnn[5].eval()
    cnn[0].requires_grad_(False).to(memory_format=torch.channels_last)
    call_counter = itertools.count()

    def compute_losses(model, batch):
        if next(call_counter) == 40 and is_interrupted:
            raise KeyboardInterrupt
        torch.rand(1)
        random.random()
        np.random.rand()  # noqa: NPY002
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    expected_state = capture_model_state(cnn)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            sharpscape.sharpness(cnn, images, planes=1, batch_loss=compute_losses)
    else:
        sharpscape.sharpness(cnn, images, planes=1, batch_loss=compute_losses)
    assert capture_model_state(cnn) == expected_state


def test_sharpness_leaks_no_tensors(cnn, images):
    def count_tensors_after_call():
        sharpscape.sharpness(cnn, images, planes=1)
        gc.collect()
        return sum(type(instance) is torch.Tensor for instance in gc.get_objects())

    assert count_tensors_after_call() == count_tensors_after_call()


def test_sharpness_matches_reference_with_tied_frozen_and_unused_weights():
    model = SequenceModel()
    data = (torch.randn(65, 5, 6), torch.randint(3, (65,)))
    model.lstm.requires_grad_(False)
    result = sharpscape.sharpness(model, data, planes=1)
    assert result.execution.path == "plain"
    assert {"lstm.weight_hh_l0", "first.weight"} <= set(result.execution.moved)
    assert "tied.weight" not in result.execution.moved
    assert_matches_reference(result, model, data)


def test_closure_over_model_sees_perturbed_weights(cnn, images):
    def compute_losses(_, batch):
        return F.cross_entropy(cnn(batch[0]), batch[1], reduction="none")

    assert_matches_reference(
        sharpscape.sharpness(cnn, images, planes=1, batch_loss=compute_losses), cnn, images
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharpness_uses_float32_for_half_precision_weights(cnn, images, dtype):
    inputs = images[0].to(dtype)
    result = sharpscape.sharpness(cnn.to(dtype), (inputs, images[1]), planes=1)
    assert cnn[0].weight.dtype == dtype
    assert_matches_reference(result, cnn.float(), (inputs.float(), images[1]))


@pytest.mark.parametrize("wrap_model", [nn.DataParallel, torch.compile])
def test_sharpness_of_wrapper_matches_wrapped_model(cnn, images, wrap_model):
    with warnings.catch_warnings(action="ignore"):
        wrapped = wrap_model(cnn)
    expected = sharpscape.sharpness(cnn, images, planes=1).value
    assert sharpscape.sharpness(wrapped, images, planes=1).value == pytest.approx(expected, rel=1e-4)
    assert all(module.training for module in wrapped.modules())


class DropoutLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(F.dropout(inputs))


def test_sharpness_rejects_model_that_is_random_in_eval_mode():
    with pytest.raises(sharpscape.InputError, match="different losses for the same input"):
        sharpscape.sharpness(DropoutLinear(8, 3), (torch.randn(50, 8), torch.randint(3, (50,))))


def test_sharpness_notes_fixed_batches_for_model_with_batch_statistics():
    model = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3, track_running_stats=False))
    result = sharpscape.sharpness(model, (torch.randn(300, 8), torch.randint(3, (300,))), planes=1)
    assert result.execution.batch_size == 128
    assert "can depend on the batch size" in str(result)


class MaskedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, inputs):
        with torch.backends.cudnn.flags(enabled=False):
            return self.encoder(inputs, src_key_padding_mask=inputs[..., 0] == 0).mean(1).squeeze()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_sharpness_matches_reference_with_padding_mask_and_single_example_group():
    model = MaskedTransformer()
    data = (torch.randn(20, 5, 8), torch.randint(8, (20,)))
    data[0][::2, 3:] = 0
    result = sharpscape.sharpness(model, data, planes=1, by=[0] + [1] * 19)
    assert result.groups[0].examples == 1
    assert_matches_reference(result, model, data)


class MergingLinear(nn.Linear):
    """Adds an update to its weight on entering eval mode, as LoRA layers do."""

    def train(self, mode=True):
        if self.training and not mode:
            self.weight.data += torch.eye(3)
        return super().train(mode)


def test_sharpness_measures_weights_that_eval_mode_merges():
    model = MergingLinear(3, 3)
    data = (torch.randn(40, 3), torch.randint(3, (40,)))
    result = sharpscape.sharpness(model, data, planes=1)
    assert_matches_reference(result, model.eval(), data)
