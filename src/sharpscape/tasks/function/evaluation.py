"""The test results of a function's model: its accuracy, the user's metric, or else its mean loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import move_batch_to_device
from sharpscape.core.devices import use_float32_precision
from sharpscape.core.errors import InputError
from sharpscape.data.examples import Examples
from sharpscape.engine.validator import compute_example_losses
from sharpscape.losses.adapters import to_full_precision
from sharpscape.losses.model_calls import compute_output_and_target, explain_call_errors
from sharpscape.tasks.base import Evaluation
from sharpscape.tasks.classification import evaluate_probabilities, list_batch_indices
from sharpscape.tasks.data import NO_DOMAIN, TaskData
from sharpscape.tasks.function.contract import FunctionResult, Metric

_DEFAULT_BATCH_SIZE = 32  # for data that is not a loader; the size of its examples is unknown

type _Scorer = Callable[[Indices], float]  # of some examples of one split


def evaluate_function_model(
    model: nn.Module,
    data: TaskData,
    result: FunctionResult,
    device: torch.device,
    fixed_batch_size: int | None,
) -> Evaluation:
    test = data.splits["test"]
    train_examples = data.splits["train"].examples
    table = pd.DataFrame({"path": list(test.item_digests), **test.fields})
    if not (data.classes or result.metric):
        losses = compute_example_losses(model, test.examples, result.loss, device)
        sums = losses.sums[0]
        scores = _score_domains(
            table, lambda indices: float(sums[indices].sum() / losses.weights[indices].sum())
        )
        return Evaluation(scores, {}, table.assign(loss_sum=sums, loss_weight=losses.weights))

    outputs, targets = _compute_outputs(model, test.examples, device, fixed_batch_size)
    if data.classes:
        evaluation = _evaluate_logits(table, outputs, data.classes)
    else:
        evaluation = Evaluation({}, {}, _add_output_columns(table, outputs, targets))
    metric = result.metric
    if metric is None:
        return evaluation
    return replace(
        evaluation,
        accuracy=_score_domains(
            table, lambda indices: _compute_metric(metric, outputs[indices], targets[indices])
        ),
        balanced_accuracy={},
        train_metric=_compute_metric(
            metric, *_compute_outputs(model, train_examples, device, fixed_batch_size)
        ),
    )


@torch.no_grad()
def _compute_outputs(
    model: nn.Module, examples: Examples, device: torch.device, fixed_batch_size: int | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets of all examples on the CPU. The model is left on `device`."""
    dtype = next(model.eval().to(device).parameters()).dtype
    batch_size = examples.loader_batch_size or _DEFAULT_BATCH_SIZE
    batch_indices = list_batch_indices(len(examples), batch_size, fixed_batch_size)
    outputs = []
    targets = []
    with use_float32_precision(device, tf32=False):
        for indices in batch_indices:
            # A model that calls squeeze() fails on a batch of one.
            batch = examples.read_fixed_batch(np.resize(indices, max(len(indices), 2)))
            with explain_call_errors(batch):
                output, target = compute_output_and_target(model, move_batch_to_device(batch, device, dtype))
            if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
                raise InputError("a metric needs a model whose output and target are tensors; remove metric")
            outputs.append(output[: len(indices)].cpu())
            targets.append(target[: len(indices)].cpu())
    if (
        len({(output.shape[1:], target.shape[1:]) for output, target in zip(outputs, targets, strict=True)})
        > 1
    ):
        raise InputError(
            "a metric needs outputs of one shape in all batches; pad them to one length, or remove metric"
        )
    order = torch.from_numpy(np.argsort(np.concatenate(batch_indices)))
    return to_full_precision(torch.cat(outputs)[order]), to_full_precision(torch.cat(targets)[order])


def _evaluate_logits(table: pd.DataFrame, logits: Tensor, classes: Sequence[str]) -> Evaluation:
    if logits.ndim != 2 or logits.shape[1] < len(classes):
        raise InputError(
            f"the data has {len(classes)} classes, so the model must return logits of shape (batch, "
            f"{len(classes)}), got {tuple(logits.shape[1:])} for each example"
        )
    unused_classes = [f"output {index}" for index in range(len(classes), logits.shape[1])]
    probabilities = logits.double().softmax(1).numpy()
    return evaluate_probabilities(table.to_dict("records"), probabilities, [*classes, *unused_classes])


def _add_output_columns(table: pd.DataFrame, outputs: Tensor, targets: Tensor) -> pd.DataFrame:
    """Store single numbers, as in a regression. Larger outputs do not belong in a table."""
    if outputs[0].numel() > 1 or targets[0].numel() > 1:
        return table
    return table.assign(target=targets.flatten().numpy(), output=outputs.flatten().numpy())


def _score_domains(table: pd.DataFrame, score_examples: _Scorer) -> dict[str, dict[str, float]]:
    domains = table.reindex(columns=["domain"], fill_value=NO_DOMAIN)
    indices_by_domain = domains.groupby("domain").indices
    return {"domain": {domain: score_examples(indices) for domain, indices in indices_by_domain.items()}}


def _compute_metric(metric: Metric, outputs: Tensor, targets: Tensor) -> float:
    try:
        return float(metric.compute(outputs, targets))
    except Exception as error:
        raise InputError(
            f"the metric {metric.summary.name} must return a number for outputs of shape "
            f"{tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}: {error!r}"
        ) from error
