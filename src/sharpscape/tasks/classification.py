"""A classifier's predictions, and its accuracy by metadata field."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.devices import use_float32_precision
from sharpscape.data.examples import Examples
from sharpscape.data.units import make_fixed_batches, unstack_batches
from sharpscape.tasks.base import Evaluation
from sharpscape.tasks.data import NO_DOMAIN
from sharpscape.training.metrics import compute_balanced_accuracy

_BATCH_INPUT_VALUES = 1 << 19  # the first layers' activations are some hundred times larger
_MAX_BATCH_SIZE = 256  # examples; empirical
_PROBABILITY_DECIMALS = 6  # in tables of predictions
_MIN_PROBABILITY = np.finfo(np.float64).eps  # in the log loss, as in scikit-learn


def select_batch_size(input_shape: Sequence[int]) -> int:
    """Return the batch size for predicting float32 inputs of `input_shape`."""
    return int(np.clip(_BATCH_INPUT_VALUES // math.prod(input_shape), 1, _MAX_BATCH_SIZE))


def list_batch_indices(example_count: int, batch_size: int, fixed_batch_size: int | None) -> list[Indices]:
    """With `fixed_batch_size`, for a network that uses batch statistics, the batches mix the classes."""
    indices = np.arange(example_count)
    if fixed_batch_size:
        return unstack_batches(make_fixed_batches(indices, fixed_batch_size))
    return np.split(indices, indices[batch_size::batch_size])


@torch.no_grad()
def compute_probabilities(model: nn.Module, batches: Iterable[Tensor], device: torch.device) -> Floats:
    """Return a row for each input. The model is left on `device`, in eval mode."""

    def predict_batch(inputs: Tensor) -> Tensor:
        # A model that calls squeeze() fails on a batch of one.
        padded_inputs = inputs if len(inputs) > 1 else torch.cat([inputs, inputs])
        return model(padded_inputs)[: len(inputs)].softmax(1)

    model.eval().to(device)
    with use_float32_precision(device, tf32=False):
        probabilities = [predict_batch(inputs.to(device)) for inputs in batches]
    return torch.cat(probabilities or [torch.zeros(0)]).cpu().double().numpy()


def predict_items(
    model: nn.Module,
    examples: Examples,
    item_indices: Indices,
    device: torch.device,
    batch_size: int,
    fixed_batch_size: int | None,
) -> Floats:
    """Return each item's mean probabilities over the examples that `item_indices` assigns to it."""
    batch_indices = list_batch_indices(len(examples), batch_size, fixed_batch_size)
    batches = (examples.read_batches(batch, len(batch))[0][0] for batch in batch_indices)
    probabilities = pd.DataFrame(compute_probabilities(model, batches, device))
    return probabilities.groupby(item_indices[np.concatenate(batch_indices)]).mean().to_numpy()


def build_prediction_table(
    metadata: pd.DataFrame, probabilities: Floats, classes: Sequence[str]
) -> pd.DataFrame:
    """Return `metadata` with the columns `predicted` and `p_CLASS`."""
    predicted_classes = np.array(classes)[probabilities.argmax(1)]
    probability_columns = pd.DataFrame(
        probabilities.round(_PROBABILITY_DECIMALS), columns=[f"p_{name}" for name in classes]
    )
    return pd.concat([metadata.assign(predicted=predicted_classes), probability_columns], axis=1)


def evaluate_probabilities(
    metadata: Sequence[Mapping[str, str | None]],
    probabilities: Floats,
    classes: Sequence[str],
    other_fields: Sequence[str] = (),
) -> Evaluation:
    """Add the log loss to `evaluate_predictions`. `metadata` has each item's fields, with its `label`."""
    table = build_prediction_table(pd.DataFrame(metadata).dropna(axis=1, how="all"), probabilities, classes)
    label_indices = pd.Index(classes).get_indexer(table["label"])
    losses = -np.log(probabilities[np.arange(len(table)), label_indices].clip(_MIN_PROBABILITY))
    domains = [item.get("domain") or NO_DOMAIN for item in metadata]
    log_loss = pd.Series(losses).groupby(np.array(domains)).mean().to_dict()
    return replace(evaluate_predictions(table, other_fields), log_loss=log_loss)


def evaluate_predictions(table: pd.DataFrame, other_fields: Sequence[str] = ()) -> Evaluation:
    """Compute the accuracy by domain, by each of `other_fields` and by class.

    `table` has the columns `predicted` and `label`. A field that it lacks has the one value `NO_DOMAIN`.
    """
    columns = {"domain": "domain", **{name: name for name in other_fields}, "class": "label"}
    fields = table.reindex(columns=list(columns.values())).astype(object).fillna(NO_DOMAIN)
    is_correct = table["predicted"] == table["label"]
    accuracy = {name: is_correct.groupby(fields[column]).mean().to_dict() for name, column in columns.items()}
    balanced_accuracy = {
        domain: compute_balanced_accuracy(
            group.to_numpy(), np.ones(len(group)), fields["label"][group.index].to_numpy()
        )
        for domain, group in is_correct.groupby(fields["domain"])
    }
    return Evaluation(accuracy, balanced_accuracy, table)
