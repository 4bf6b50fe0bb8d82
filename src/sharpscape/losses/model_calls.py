"""Calls of a model on a batch, by the conventions of torch and of Hugging Face."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from sharpscape.core.batches import Batch, iterate_leaves
from sharpscape.core.devices import is_out_of_memory
from sharpscape.core.errors import InputError, format_truncated_list

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def compute_output_and_target(model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Call `model` on the inputs of `batch`. Return its logits, with classes on axis 1, and the target."""
    output, target = call_model(model, batch)
    return extract_logits(output, target), target


def call_model(model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Call `model` on the inputs of `batch`, and return its whole output and the target."""
    target_key = _find_target_key(batch)
    if target_key is not None:
        target = batch[target_key]
        inputs = {key: item for key, item in batch.items() if key != target_key}
        output = _call_with_keywords(model, inputs | _get_decoder_labels(model, target), target_key, target)
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        *positional_inputs, target = batch
        output = _call_with_positionals(model, positional_inputs, _get_decoder_labels(model, target))
    else:
        actual = f"has only {format_truncated_list(batch)}" if isinstance(batch, Mapping) else "is neither"
        raise InputError(
            f"a batch must be (inputs, targets) or a dict with one of the keys {', '.join(TARGET_KEYS)}, "
            f"and this {actual}; add the targets, or pass batch_loss, a function of model and batch"
        )
    return output, target


def extract_logits(output: Any, target: Any) -> Any:
    """Return the part of a model's output that a criterion takes, or else all of it."""
    logits = get_output_field(output, "logits")
    if logits is None:
        if isinstance(output, Mapping):
            return output.get("out", output)  # of torchvision's segmentation models
        return output[0] if isinstance(output, tuple) else output
    # Hugging Face's models have the classes on the last axis.
    is_per_token = logits.ndim > 2 and logits.shape[:-1] == target.shape
    return logits.movedim(-1, 1) if is_per_token else logits


def get_target(batch: Batch) -> Any:
    """Return the target that `compute_output_and_target` uses, or None if a dict has none."""
    target_key = _find_target_key(batch) if isinstance(batch, Mapping) else -1
    return None if target_key is None else batch[target_key]


def get_class_labels(batch: Batch) -> Tensor:
    """Return the class index of each example. Raises InputError for other targets."""
    target = get_target(batch)
    if not isinstance(target, Tensor) or target.ndim != 1 or target.is_floating_point():
        raise InputError("balanced accuracy needs one integer label for each example")
    return target


def _find_target_key(batch: Batch) -> str | None:
    if not isinstance(batch, Mapping):
        return None
    return next((key for key in TARGET_KEYS if key in batch), None)


def _get_decoder_labels(model: nn.Module, target: Any) -> dict[str, Any]:
    """Return the keyword `labels` for a Hugging Face encoder-decoder model, which feeds it to its decoder."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return {"labels": target} if is_encoder_decoder and getattr(target, "ndim", 0) == 2 else {}


def _call_with_positionals(model: nn.Module, inputs: list[Any], keywords: dict[str, Any]) -> Any:
    """Call `model`. A single dict is unpacked if it has all arguments that `forward` requires."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        parameters = inspect.signature(model.forward).parameters
        accepted_inputs = _select_accepted_inputs(parameters, inputs[0])
        if accepted_inputs and _get_required_names(parameters) <= accepted_inputs.keys():
            return model(**accepted_inputs | keywords)
    return model(*inputs, **keywords)


def _call_with_keywords(model: nn.Module, inputs: dict[str, Any], target_key: str, target: Any) -> Any:
    """Pass the entries of `inputs` that `forward` accepts, or else the only entry or the dict by position."""
    parameters = inspect.signature(model.forward).parameters
    if len(inputs) == 1 and len(parameters) == 1:
        return model(*inputs.values())
    accepted_inputs = _select_accepted_inputs(parameters, inputs)
    if accepted_inputs:
        if target_key in parameters:
            accepted_inputs[target_key] = target
        return model(**accepted_inputs)
    if len(parameters) == 1:
        return model(inputs)
    raise InputError(
        f"the model takes {', '.join(parameters)} but the batch has {', '.join(inputs)}; "
        "rename its keys, or pass batch_loss"
    )


def _select_accepted_inputs(
    parameters: Mapping[str, inspect.Parameter], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    accepts_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: item for name, item in inputs.items() if accepts_any or name in parameters}


def _get_required_names(parameters: Mapping[str, inspect.Parameter]) -> set[str]:
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind not in variadic_kinds
    }


def get_output_field(output: Any, name: str) -> Any:
    """Return the key or attribute `name` of a model's output, or None if it has none."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


@contextmanager
def explain_call_errors(batch: Batch) -> Iterator[None]:
    """Convert an error of the user's model or loss into an InputError that describes `batch`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        descriptions = [
            f"{leaf.dtype} {tuple(leaf.shape)}" for leaf in iterate_leaves(batch) if isinstance(leaf, Tensor)
        ]
        batch_description = format_truncated_list(descriptions) or "no tensors"
        cause = " ".join(str(error).split())
        raise InputError(
            f"the model or its loss fails on a batch of {batch_description} "
            f"({type(error).__name__}: {cause}); check that the data is what the model takes"
        ) from error
