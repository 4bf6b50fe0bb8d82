import pickle
from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sharpscape import InputError
from sharpscape.losses.adapters import BatchFunctionAdapter, LossSpec
from sharpscape.losses.criteria import (
    ClassificationAdapter,
    ScalarCriterionAdapter,
    UnreducedCriterionAdapter,
)
from sharpscape.losses.inference import infer_loss_adapter

EXAMPLE_COUNT = 6


def infer_adapter(spec, model, batch):
    return infer_loss_adapter(spec, model, batch, EXAMPLE_COUNT, torch.device("cpu"), torch.float32)


def compute_summed_loss(output, target):
    return F.cross_entropy(output, target, reduction="sum")


def compute_example_losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


class PenalizedModel(nn.Linear):
    """Returns a `.loss` that is not the cross-entropy of its logits."""

    def forward(self, inputs, labels):
        logits = super().forward(inputs)
        return SimpleNamespace(logits=logits, loss=F.cross_entropy(logits, labels) + 1)


@pytest.fixture
def batch():
    return torch.randn(EXAMPLE_COUNT, 3), torch.randint(4, (EXAMPLE_COUNT,))


@pytest.mark.parametrize(
    ("spec", "adapter_class", "is_summed", "likelihood"),
    [
        (LossSpec(), ClassificationAdapter, False, "categorical"),
        (LossSpec(nn.CrossEntropyLoss(reduction="sum")), ClassificationAdapter, True, "categorical"),
        (LossSpec(nn.MultiMarginLoss()), UnreducedCriterionAdapter, False, None),
        (LossSpec(compute_summed_loss), ScalarCriterionAdapter, True, None),
        (LossSpec(batch_loss=compute_example_losses), BatchFunctionAdapter, False, None),
    ],
)
def test_infer_loss_adapter_selects_picklable_adapter(batch, spec, adapter_class, is_summed, likelihood):
    model = nn.Linear(3, 4)
    adapter = infer_adapter(pickle.loads(pickle.dumps(spec)), model, batch)
    assert (type(adapter), adapter.is_summed, adapter.likelihood) == (adapter_class, is_summed, likelihood)
    losses = pickle.loads(pickle.dumps(adapter)).compute_losses(model, batch, EXAMPLE_COUNT)
    expected = (spec.loss or F.cross_entropy)(model(batch[0]), batch[1])
    torch.testing.assert_close(losses.sums.sum() if is_summed else losses.sums.mean(), expected)
    with pytest.raises(FrozenInstanceError):
        adapter.is_summed = False


def test_infer_loss_adapter_uses_model_loss_unless_criterion_is_given(batch):
    model = PenalizedModel(3, 4)
    batch = {"inputs": batch[0], "labels": batch[1]}
    model_loss = model(**batch).loss
    for spec, expected in [(LossSpec(), model_loss), (LossSpec(nn.CrossEntropyLoss()), model_loss - 1)]:
        adapter = pickle.loads(pickle.dumps(infer_adapter(spec, model, batch)))
        total, weight, _ = adapter.compute_batch_totals(model, batch)
        torch.testing.assert_close(total / weight, expected)


def test_classification_adapter_accepts_probabilities_after_inference_on_indices(batch):
    model = nn.Linear(3, 4)
    probabilities = 0.6 * F.one_hot(batch[1], 4) + 0.1
    adapter = infer_adapter(LossSpec(), model, batch)
    total, weight, _ = adapter.compute_batch_totals(model, (batch[0], probabilities))
    torch.testing.assert_close(total / weight, F.cross_entropy(model(batch[0]), probabilities))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": nn.MSELoss(), "batch_loss": compute_example_losses}, "not both"),
        ({"loss": "mse"}, "^loss must be a criterion .* got 'mse'"),
        ({"batch_loss": "mse"}, "^batch_loss must be a function .* got 'mse'"),
    ],
)
def test_loss_spec_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        LossSpec(**arguments)
