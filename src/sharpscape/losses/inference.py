"""Selection of a loss adapter from one batch."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.batches import Batch, iterate_leaves, map_tensors, repeat_examples
from sharpscape.core.errors import InputError
from sharpscape.losses.adapters import BatchFunctionAdapter, BatchLoss, Criterion, LossAdapter, LossSpec
from sharpscape.losses.broadcasting import BroadcastDetector, BroadcastError, is_elementwise
from sharpscape.losses.criteria import (
    CLASSIFICATION_CRITERIA,
    ArgumentTransform,
    ClassificationAdapter,
    ScalarCriterionAdapter,
    UnreducedCriterionAdapter,
    copy_criterion,
    get_reduction,
    remove_reduction,
)
from sharpscape.losses.ctc import create_ctc_loss
from sharpscape.losses.model_calls import call_model, extract_logits, get_target
from sharpscape.losses.model_loss import compute_model_loss, detect_token_shift, probe_model_loss
from sharpscape.losses.next_token import needs_token_shift, reads_first_target
from sharpscape.losses.output_layer import find_output_layer
from sharpscape.losses.tokens import TokenClassificationAdapter

# Relative difference from twice the loss that rounding explains. A mean would differ by 0.5.
_DOUBLING_TOLERANCE = 1e-3
# Absolute difference from 1 in the sum of an example's class probabilities that rounding explains.
_PROBABILITY_SUM_TOLERANCE = 1e-2


def infer_loss_adapter(
    spec: LossSpec,
    model: nn.Module,
    batch: Batch,
    example_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> LossAdapter:
    """Run `model` and its loss on `batch`, and return the adapter that splits the loss by example.

    Args:
        spec: The user's loss arguments.
        model: The model, in eval mode.
        batch: A batch on `device`. It is not modified.
        example_count: The number of examples in `batch`.
        device: The device for the tensors of a criterion, such as its class weights.
        dtype: The dtype for those tensors.

    Raises:
        InputError: The loss does not fit the model's output or the targets.
    """
    batch = map_tensors(Tensor.clone, batch)  # a model may write to its input
    if spec.batch_loss is not None:
        adapter = _infer_batch_function_adapter(spec.batch_loss, model, batch, example_count)
    elif isinstance(spec.loss, nn.CTCLoss):
        ctc_loss = create_ctc_loss(spec.loss, model, batch, example_count)
        adapter = BatchFunctionAdapter(function=ctc_loss, has_scalar_output=False)
    else:
        criterion = copy_criterion(F.cross_entropy if spec.loss is None else spec.loss, device, dtype)
        adapter = _infer_adapter_from_model_loss(
            spec, criterion, model, batch, example_count
        ) or _infer_criterion_adapter(spec, criterion, model, batch, example_count)
    if adapter.returns_scalar:
        is_summed = adapter.is_summed or _doubles_with_batch(adapter, model, batch, example_count)
        adapter = replace(adapter, is_whole_batch=True, is_summed=is_summed)
    if isinstance(adapter, ClassificationAdapter):
        adapter = _specialize_for_tokens(adapter, model, batch)
    if spec.normalize_logits and adapter.chance_loss is None:
        raise InputError("normalize_logits needs a classifier with a cross-entropy loss")
    return adapter


def _infer_batch_function_adapter(
    batch_loss: BatchLoss, model: nn.Module, batch: Batch, example_count: int
) -> LossAdapter:
    with BroadcastDetector(model.parameters(), iterate_leaves(batch), example_count):
        value = batch_loss(model, batch)
    losses = value if isinstance(value, Tensor) else value[0]
    return BatchFunctionAdapter(function=batch_loss, has_scalar_output=losses.ndim == 0)


def _infer_adapter_from_model_loss(
    spec: LossSpec, criterion: Criterion, model: nn.Module, batch: Batch, example_count: int
) -> LossAdapter | None:
    """Return the adapter for a model that takes its labels and returns `.loss`, or None for another model.

    A plain cross-entropy is computed from the logits, so that it can be split by token. A cross-entropy that
    the user passed is kept, and the model's loss only shows whether the targets must be shifted.
    """
    if type(criterion) not in CLASSIFICATION_CRITERIA or not isinstance(batch, Mapping):
        return None
    try:
        model_loss, references = probe_model_loss(model, batch)
    except TypeError, ValueError:  # the model takes other arguments, or its labels under another key
        return None
    if model_loss is None:
        return None
    has_criterion = spec.loss is not None
    is_packed = references is not None and len(batch["labels"]) != example_count  # several to a row
    if references is not None and not is_packed:
        shifts_tokens = detect_token_shift(model, batch, model_loss, references)
        if shifts_tokens is None and has_criterion:
            raise InputError(
                "the model's outputs do not show whether it predicts the next token; "
                "omit loss to use the loss that the model returns, or pass batch_loss"
            )
        if shifts_tokens is not None and (has_criterion or references.matches(model_loss, shifts_tokens)):
            transform = replace(_create_transform(spec, criterion), shifts_tokens=shifts_tokens)
            adapter = _create_unreduced_adapter(criterion, transform, references.class_count)
            return replace(adapter, chance_loss=math.log(references.class_count))
    if has_criterion:
        return None
    couples_examples = is_packed or (references is not None and references.has_auxiliary_loss)
    return BatchFunctionAdapter(
        function=compute_model_loss, has_scalar_output=True, couples_examples=couples_examples
    )


def _infer_criterion_adapter(
    spec: LossSpec, criterion: Criterion, model: nn.Module, batch: Batch, example_count: int
) -> LossAdapter:
    whole_output, target = call_model(model, batch)
    if _takes_whole_output(criterion, whole_output, target):
        batch_loss = partial(_apply_to_whole_output, criterion)
        return _infer_batch_function_adapter(batch_loss, model, batch, example_count)
    output = extract_logits(whole_output, target)
    transform = _create_transform(spec, criterion)
    if is_elementwise(criterion):
        return _create_unreduced_adapter(criterion, replace(transform, aligns_output=True))

    is_classifier = type(criterion) in CLASSIFICATION_CRITERIA
    if is_classifier:
        _require_classification_shapes(output, target)
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        ignore_index = getattr(criterion, "ignore_index", -1)
        if needs_token_shift(model, batch, output, target, ignore_index):
            shifts_tokens = is_classifier or reads_first_target(criterion, *transform(output, target))
            transform = replace(transform, shifts_tokens=shifts_tokens)

    if is_classifier:
        adapter = _create_unreduced_adapter(criterion, transform, output.shape[1])
        adapter = replace(adapter, chance_loss=math.log(output.shape[1]))
    else:
        adapter = _infer_custom_criterion_adapter(criterion, transform, output, target, example_count)
    return replace(adapter, infers_token_shift=transform.shifts_tokens)


def _takes_whole_output(criterion: Criterion, output: Any, target: Any) -> bool:
    """Return whether a custom criterion accepts an output that is not a tensor. One for logits does not."""
    if isinstance(output, Tensor) or type(criterion) in CLASSIFICATION_CRITERIA or is_elementwise(criterion):
        return False
    try:
        criterion(output, target)
    except Exception:  # a library may raise anything for an argument of the wrong type
        return False
    return True


def _apply_to_whole_output(criterion: Criterion, model: nn.Module, batch: Batch) -> Tensor:
    return criterion(*call_model(model, batch))


def _infer_custom_criterion_adapter(
    criterion: Criterion, transform: ArgumentTransform, output: Any, target: Any, example_count: int
) -> LossAdapter:
    """Test whether a user-defined criterion broadcasts, and whether it can return a loss per example."""

    def compute_unreduced(output: Any, target: Any) -> Tensor:
        with BroadcastDetector(iterate_leaves(output), iterate_leaves(target), example_count):
            return unreduced_criterion(output, target)

    unreduced_criterion = remove_reduction(criterion)
    try:
        losses = compute_unreduced(*transform(output, target))
    except BroadcastError:
        transform = replace(transform, aligns_output=True)
        losses = compute_unreduced(*transform(output, target))
    if losses.shape[:1] == (example_count,):
        has_class_axis = isinstance(output, Tensor) and output.ndim > 1
        return _create_unreduced_adapter(criterion, transform, output.shape[1] if has_class_axis else None)
    reduction = get_reduction(criterion)
    return ScalarCriterionAdapter(
        criterion=criterion, reduction=reduction, transform=transform, is_summed=reduction == "sum"
    )


def _create_transform(spec: LossSpec, criterion: Criterion) -> ArgumentTransform:
    return ArgumentTransform(
        takes_class_indices=isinstance(criterion, CLASSIFICATION_CRITERIA),
        normalizes_logits=spec.normalize_logits,
    )


def _create_unreduced_adapter(
    criterion: Criterion, transform: ArgumentTransform, class_count: int | None = None
) -> LossAdapter:
    reduction = get_reduction(criterion)
    fields: dict[str, Any] = {
        "unreduced_criterion": remove_reduction(criterion),
        "reduction": reduction,
        "transform": transform,
        "is_summed": reduction == "sum",
    }
    if isinstance(criterion, CLASSIFICATION_CRITERIA) and class_count is not None:
        return ClassificationAdapter(criterion=criterion, class_count=class_count, **fields)
    return UnreducedCriterionAdapter(criterion=criterion, **fields)


def _specialize_for_tokens(adapter: ClassificationAdapter, model: nn.Module, batch: Batch) -> LossAdapter:
    """Return the adapter for sequences of class indices, or `adapter` for other targets."""
    target = get_target(batch)
    if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point():
        return adapter
    output_layer = find_output_layer(model, map_tensors(Tensor.clone, batch), adapter.class_count)
    return TokenClassificationAdapter(**vars(adapter), output_layer=output_layer)


def _doubles_with_batch(adapter: LossAdapter, model: nn.Module, batch: Batch, example_count: int) -> bool:
    """Return whether a scalar loss is a sum, which doubles when the batch holds each example twice."""
    value = adapter.compute_batch_value(model, map_tensors(Tensor.clone, batch))
    if not isinstance(value, Tensor) or not value:
        return False
    try:
        doubled_value: Any = adapter.compute_batch_value(model, repeat_examples(batch, example_count))
    except RuntimeError, ValueError, IndexError, AssertionError:  # this batch format cannot be repeated
        return False
    return bool(torch.isclose(doubled_value, 2 * value, rtol=_DOUBLING_TOLERANCE, atol=0))


def _require_classification_shapes(output: Any, target: Tensor) -> None:
    if not isinstance(output, Tensor):
        raise InputError(f"the model returns a {type(output).__name__} without logits; pass batch_loss")
    if target.is_floating_point():
        is_valid = output.shape == target.shape and _holds_class_probabilities(target)
    else:
        is_valid = output.ndim > 1 and output.shape[:1] + output.shape[2:] == target.shape
    if not is_valid:
        raise InputError(
            f"cross-entropy does not fit outputs of shape {tuple(output.shape)} and {target.dtype} targets "
            f"of shape {tuple(target.shape)}; it needs the classes on axis 1 and a class index for each "
            "output, and another task needs another criterion, such as loss=nn.MSELoss()"
        )


def _holds_class_probabilities(target: Tensor) -> bool:
    if target.ndim < 2 or target.shape[1] < 2:
        return False
    return bool(((target.sum(1) - 1).abs() < _PROBABILITY_SUM_TOLERANCE).all())
