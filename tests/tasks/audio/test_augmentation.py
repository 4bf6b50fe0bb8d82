import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sharpscape
from sharpscape.tasks.audio.augmentation import (
    Augmentation,
    apply_freq_mixstyle,
    apply_spec_augment,
)
from sharpscape.tasks.mixup import apply_mixup

AUGMENTATION = Augmentation(3, 0.5, 0.3, 0.4)


def test_apply_mixup_uses_same_weights_for_inputs_and_targets():
    inputs = torch.randn(64, 1, 5, 4)
    mixed_inputs, mixed_targets = apply_mixup(inputs, torch.arange(64), 64, 0.4)
    torch.testing.assert_close(mixed_inputs, torch.einsum("ij,j...->i...", mixed_targets, inputs))
    assert (mixed_targets > 0).sum(1).max() == 2


def test_apply_freq_mixstyle_changes_only_band_means_and_stds():
    inputs = torch.randn(400, 1, 30, 4) * torch.rand(400, 1, 1, 4).add(0.5) + 9 * torch.randn(400, 1, 1, 4)
    outputs = apply_freq_mixstyle(inputs, 0.25)
    standardized = [(x - x.mean(2, keepdim=True)) / x.std(2, keepdim=True) for x in (outputs, inputs)]
    torch.testing.assert_close(*standardized, atol=1e-3, rtol=0)
    mean_shifts = (outputs - inputs).mean(2)[:, 0]
    is_changed = mean_shifts.abs().amax(1) > 0.05
    assert is_changed.double().mean() == pytest.approx(0.23, abs=0.06)
    # Each clip's means shift toward those of one other clip.
    directions = inputs.mean(2)[None, :, 0] - inputs.mean(2)[is_changed]
    assert torch.cosine_similarity(mean_shifts[is_changed, None], directions, dim=2).amax(1).min() > 0.9999


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.01, 0.25))
def test_apply_spec_augment_masks_whole_frames_and_bands_up_to_max_width(frame_count, band_count, fraction):
    inputs = torch.randn(8, 1, frame_count, band_count)
    mask = apply_spec_augment(inputs, fraction) != inputs
    frame_mask = mask.all(3, keepdim=True)
    band_mask = mask.all(2, keepdim=True)
    assert mask.equal(frame_mask | band_mask)
    if not mask.flatten(1).all(1).any():
        assert frame_mask.sum(2).max() <= 2 * round(fraction * frame_count)
        assert band_mask.sum(3).max() <= 2 * round(fraction * band_count)


def test_augmentation_repr_keeps_stored_text():
    assert repr(AUGMENTATION) == "Augmentation(classes=3, mixstyle=0.5, spec_augment=0.3, mixup=0.4)"


@pytest.fixture
def data():
    return torch.randn(40, 1, 8, 8), torch.randint(3, (40,))


def train_linear_model(data, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    return model, sharpscape.train(model, data, data, epochs=3, batch_size=8, optimizer="sam", **options)


def compute_training_losses(data, **options):
    _, run = train_linear_model(data, **options)
    return [epoch.train_loss for epoch in run.history]


def test_train_resumes_exactly_with_same_augmentation_only(data, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train_linear_model(data, augment=AUGMENTATION, out=tmp_path, after_epoch=lambda history: 1 / 0)
    expected = compute_training_losses(data, augment=AUGMENTATION)
    assert compute_training_losses(data, augment=AUGMENTATION, out=tmp_path) == expected
    assert compute_training_losses(data) != expected
    with pytest.raises(sharpscape.InputError, match="augmentation"):
        train_linear_model(data, out=tmp_path)


def test_train_does_not_augment_validation_data(data):
    model, run = train_linear_model(data, augment=AUGMENTATION)
    expected = nn.functional.cross_entropy(model(data[0]), data[1]).item()
    assert run.history[run.best_epoch - 1].valid_loss == pytest.approx(expected)
