"""Losses with a class at each position, against cross-entropy on all the logits in float64."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sharpscape
from sharpscape.data.sources import as_examples
from sharpscape.engine.factory import create_engine
from sharpscape.losses import tokens
from sharpscape.losses.adapters import LossSpec

pytestmark = pytest.mark.usefixtures("device")

CLASS_COUNT = 50


class TokenModel(nn.Module):
    def __init__(self, postprocess=lambda logits: logits, class_count=CLASS_COUNT):
        super().__init__()
        self.embedding = nn.Embedding(class_count, 8)
        self.head = nn.Linear(8, class_count)
        self.head.weight = self.embedding.weight
        self.postprocess = postprocess

    def forward(self, token_ids):
        return self.postprocess(self.head(self.embedding(token_ids).cumsum(1).tanh())).movedim(-1, 1)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    """Seven tokens, which divides neither a sequence nor a batch."""
    monkeypatch.setattr(tokens, "_CPU_CHUNK_LOGIT_COUNT", 7 * CLASS_COUNT)
    monkeypatch.setattr(tokens, "_GPU_CHUNK_LOGIT_COUNT", 7 * CLASS_COUNT)


@pytest.fixture
def data():
    token_ids, targets = torch.randint(CLASS_COUNT, (2, 20, 12))
    targets[::2, 8:] = -100
    return token_ids, targets


def compute_center_losses(model, data, criterion=None):
    with create_engine(model, as_examples(data), LossSpec(criterion), "auto") as session:
        return session.compute_center_losses(np.arange(len(data[1]))), session.profile


@pytest.mark.parametrize(
    ("postprocess", "defers_output_layer"),
    [
        (lambda logits: logits, True),
        (lambda logits: 2 * (logits / 2).tanh(), False),
        (lambda logits: logits.clamp_(max=2), False),
        (lambda logits: logits.clamp_(max=1000), False),  # it could take effect at another point
        (lambda logits: (logits.data.mul_(3), logits)[1], False),
        (lambda logits: logits if logits.max() < 1000 else 0 * logits, False),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "weight": torch.linspace(0, 2, CLASS_COUNT)}]
)
def test_token_losses_match_dense_cross_entropy(data, postprocess, defers_output_layer, options):
    model = TokenModel(postprocess)
    criterion = nn.CrossEntropyLoss(**options)
    losses, profile = compute_center_losses(model, data, criterion)
    logits = copy.deepcopy(model).double()(data[0]).detach()
    expected = copy.deepcopy(criterion).double()(logits, data[1]).item()
    assert losses.sums.sum() / losses.weights.sum() == pytest.approx(expected, rel=1e-5)
    assert (profile.loss_adapter.output_layer is model.head) == defers_output_layer


@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model: model.head.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1)),
        lambda model: model.head.register_forward_hook(lambda _, inputs, output: output - output[:, -1:, :]),
        lambda model: setattr(model.head, "forward", lambda rows: F.linear(rows.flip(1), model.head.weight)),
        lambda model: setattr(model, "forward", torch.inference_mode()(model.forward)),
    ],
)
def test_token_losses_use_whole_forward_pass_when_output_layer_is_modified(data, modify_model):
    model = TokenModel()
    modify_model(model)
    losses, _ = compute_center_losses(model, data)
    expected = F.cross_entropy(model(data[0]), data[1], reduction="none").sum(1)
    np.testing.assert_allclose(losses.sums[0], expected.detach(), rtol=1e-5)


def test_token_losses_score_next_token_when_targets_repeat_input(data):
    model = TokenModel()
    token_ids = data[0]
    losses, _ = compute_center_losses(model, (token_ids, token_ids.clone()))
    logits = model(token_ids).detach()[..., :-1]
    expected = F.cross_entropy(logits, token_ids[:, 1:], reduction="none").sum(1)
    np.testing.assert_allclose(losses.sums[0], expected, rtol=1e-5)
    np.testing.assert_array_equal(losses.weights, 11)
    np.testing.assert_array_equal(losses.correct[0], (logits.argmax(1) == token_ids[:, 1:]).sum(1))


def test_batch_size_is_independent_of_vocabulary_size():
    data = tuple(torch.randint(CLASS_COUNT, (2, 8, 128)))
    small, large = (compute_center_losses(TokenModel(class_count=count), data)[1] for count in (50, 5000))
    assert large.batch_sizes.forward == small.batch_sizes.forward


def test_hessian_matches_that_of_unchunked_loss(data):
    def compute_batch_loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses.sum(1), (batch[1] >= 0).sum(1)

    model = TokenModel()
    expected = sharpscape.hessian(model, data, trace=False, batch_loss=compute_batch_loss)
    assert sharpscape.hessian(model, data, trace=False).eigenvalues == pytest.approx(
        expected.eigenvalues, rel=1e-3
    )
