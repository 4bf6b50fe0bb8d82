from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_reference, build_mlp, generate_clusters, train_briefly
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import sharpscape

pytestmark = pytest.mark.usefixtures("device")

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 7.0])


def compute_focal_loss(output, target):
    loss = F.cross_entropy(output, target, reduction="none")
    return (loss * (1 - torch.exp(-loss))).mean()


@pytest.mark.parametrize(
    ("criterion", "convert_targets"),
    [
        (nn.CrossEntropyLoss(), lambda y: y),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1), lambda y: y),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), lambda y: 0.6 * F.one_hot(y) + 0.1),
        (nn.CrossEntropyLoss(), lambda y: y.where(y != 2, -100)),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), lambda y: F.one_hot(y).float()),
        (nn.MSELoss(), lambda y: F.one_hot(y).float()),
        (F.cross_entropy, lambda y: y),
        (partial(F.cross_entropy, weight=CLASS_WEIGHTS), lambda y: y),
        (F.smooth_l1_loss, lambda y: F.one_hot(y).float()),
        (compute_focal_loss, lambda y: y),
    ],
)
def test_sharpness_matches_criterion_on_whole_dataset(cnn, images, criterion, convert_targets):
    data = images[0][:75], convert_targets(images[1][:75])
    result = sharpscape.sharpness(cnn, data, planes=1, loss=criterion, batch_size=16)
    assert_matches_reference(result, cnn, data, criterion)
    assert getattr(criterion, "reduction", "mean") == "mean"


def test_sharpness_applies_class_weights_when_sampling():
    """Without the class weights, the exact value is 17% lower."""
    (data,) = generate_clusters(300)
    model = train_briefly(build_mlp(), data)
    criterion = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    repeated_data = data[0].repeat(20, 1), data[1].repeat(20)
    result = sharpscape.sharpness(model, repeated_data, tolerance=0.3, loss=criterion)
    exact = sharpscape.sharpness(model, data, planes=len(result.planes), loss=criterion)
    assert result.value == pytest.approx(exact.value, rel=0.1)


def test_sharpness_matches_exact_value_when_most_targets_are_ignored():
    model = nn.Linear(4, 3)
    inputs = torch.randn(8000, 4)
    targets = torch.full((8000,), -100)
    targets[::400] = model(inputs[::400]).argmax(1)
    result = sharpscape.sharpness(model, (inputs, targets), tolerance=0.3)
    exact = sharpscape.sharpness(model, (inputs[::400], targets[::400]), planes=len(result.planes))
    assert result.value == pytest.approx(exact.value, rel=0.1)
    with pytest.raises(sharpscape.InputError, match="one group in by, is ignored"):
        sharpscape.sharpness(model, (inputs, targets), by=targets)


def test_default_loss_rejects_regression_targets():
    with pytest.raises(sharpscape.InputError, match=r"loss=nn\.MSELoss"):
        sharpscape.sharpness(nn.Linear(3, 1), (torch.randn(9, 3), torch.randn(9, 1)))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_batch_loss_accepts_scalar_or_per_example_losses(cnn, images, reduction):
    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)

    data = images[0][:20], images[1][:20]
    assert_matches_reference(sharpscape.sharpness(cnn, data, planes=1, batch_loss=compute_loss), cnn, data)


class NextTokenModel(nn.Module):
    """Has the interface of a Hugging Face language model."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 5)
        self.head = nn.Linear(5, 9)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embedding(input_ids))
        loss = None if labels is None else compute_next_token_loss(logits, labels)
        return SimpleNamespace(logits=logits, loss=loss)


def compute_next_token_loss(logits, labels):
    return F.cross_entropy(getattr(logits, "logits", logits)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def pad_texts(texts):
    return {"input_ids": pad_sequence(texts, True), "labels": pad_sequence(texts, True, -100)}


def test_model_loss_weights_tokens_equally_across_padded_batches():
    model = NextTokenModel()
    texts = [torch.randint(9, (length,)) for length in range(2, 42)]
    result = sharpscape.sharpness(model, DataLoader(texts, 8, collate_fn=pad_texts), planes=1, batch_size=8)
    assert_matches_reference(result, model, tuple(pad_texts(texts).values()), compute_next_token_loss)
    assert result.execution.batch_size == 8


@pytest.mark.parametrize("call", [sharpscape.sharpness, sharpscape.hessian])
def test_measure_rejects_label_out_of_range(cnn, images, call):
    targets = images[1].clone()
    targets[77] = 4
    with pytest.raises(sharpscape.InputError, match="none of the model's 4 classes"):
        call(cnn, (images[0], targets))
