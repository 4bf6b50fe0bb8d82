"""Matching a checkpoint's tensors to a model's, whichever keys other code saved them under."""

import re
from collections import defaultdict
from os import PathLike

import torch
from torch import nn

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.core.models import require_model, unwrap_model
from sharpscape.core.tensor_names import NameResolver, get_named_tensors, get_state_tensors, normalize_name
from sharpscape.core.torch_internals import COMPILED_MODULE_NAME
from sharpscape.storage.checkpoint_files import (
    Checkpoint,
    find_adapter_directory,
    is_pretrained_directory,
    read_weights,
)
from sharpscape.storage.peft_adapters import apply_adapter, record_merge
from sharpscape.storage.pretrained import ConversionError, convert_pretrained_tensors, find_pretrained_modules
from sharpscape.storage.tensor_files import Tensors

# Weights under these prefixes are preferred to a second copy, such as a moving average.
_CONVENTIONAL_PREFIX = re.compile(
    rf"((state_dict|model_state_dict|model|module|net|{COMPILED_MODULE_NAME})\.)*"
)
_CRITERION_PREFIXES = ("criterion.", "loss")  # of class weights that were saved with the model
_MAX_LISTED_NAMES = 8  # for each kind of mismatch in an error message


def load_weights(model: nn.Module, checkpoint: Checkpoint, new_head: str | None = None) -> nn.Module:
    """Load a checkpoint's weights and buffers into a model.

    The weights may be stored under any key or prefix, next to any other data.

    Args:
        model: The model to modify.
        checkpoint: A file of `torch.save` or safetensors, a directory of `save_pretrained` (also of a peft
            adapter), a state dict or another model.
        new_head: For fine-tuning, the name of a layer to leave unchanged. Top-level modules that only the
            checkpoint has, such as its previous head, are then ignored.

    Returns:
        `model`.

    Raises:
        InputError: The checkpoint is unreadable or does not fit. The message lists the mismatched keys,
            and the model is unchanged.
    """
    require_model(model)
    unwrapped_model = unwrap_model(model)
    tensors = get_named_tensors(unwrapped_model)
    values = match_checkpoint(unwrapped_model, checkpoint, new_head)
    if find_adapter_directory(checkpoint) is not None:
        record_merge(unwrapped_model, values)
    for name, value in values.items():
        tensors[name].detach().copy_(value)
    return model


def match_checkpoint(model: nn.Module, checkpoint: Checkpoint, new_head: str | None = None) -> Tensors:
    """Return a checkpoint's tensors under the names in the model's `named_parameters` and `named_buffers`."""
    source = str(checkpoint) if isinstance(checkpoint, str | PathLike) else "the checkpoint"
    unwrapped_model = unwrap_model(model)
    adapter_directory = find_adapter_directory(checkpoint)
    if adapter_directory is not None:
        checkpoint = apply_adapter(unwrapped_model, checkpoint, adapter_directory)
    expected, optional_names = _list_expected_tensors(unwrapped_model)
    stored = _select_tensors(unwrapped_model, expected, checkpoint, source)
    if new_head is not None:
        head_prefix = normalize_name(f"{new_head}.")
        head_names = {name for name in expected | stored if normalize_name(name).startswith(head_prefix)}
        if head_names.isdisjoint(expected):
            raise InputError(f"the model has no layer {new_head!r} with weights")
        expected = {name: tensor for name, tensor in expected.items() if name not in head_names}
        stored = {name: tensor for name, tensor in stored.items() if name not in head_names}
    # By identity, since a file may hold tied weights under only one of their names.
    values_by_id = {id(expected[name]): value for name, value in stored.items() if name in expected}
    mismatches = {
        "it lacks": [
            name for name in expected.keys() - optional_names if id(expected[name]) not in values_by_id
        ],
        "the model lacks": _find_unexpected_names(unwrapped_model, expected, stored, bool(new_head)),
        "the shapes differ for": [
            f"{name} ({list(value.shape)} instead of {list(expected[name].shape)})"
            for name, value in stored.items()
            if name in expected and value.shape != expected[name].shape
        ],
    }
    descriptions = [
        f"{description} {format_truncated_list(sorted(names), _MAX_LISTED_NAMES)}"
        for description, names in mismatches.items()
        if names
    ]
    if descriptions:
        raise InputError(f"{source} does not fit the model: {'; '.join(descriptions)}")
    return {
        name: values_by_id[id(tensor)].detach()
        for name, tensor in get_named_tensors(model).items()
        if id(tensor) in values_by_id
    }


def _find_unexpected_names(
    model: nn.Module, expected: Tensors, stored: Tensors, has_new_head: bool
) -> list[str]:
    """Return the names of stored weights that the model lacks, but not of data such as a best accuracy."""
    top_modules = {normalize_name(name).partition(".")[0] for name in expected}
    # Older versions of a model may have saved buffers that it now computes, such as position_ids.
    buffer_resolver = NameResolver(name for name, _ in model.named_buffers(remove_duplicate=False))
    unexpected_names = []
    for name in stored.keys() - expected.keys():
        if name.startswith(_CRITERION_PREFIXES) or buffer_resolver.resolve_name(name):
            continue
        is_in_model = normalize_name(name).partition(".")[0] in top_modules
        if is_in_model or (name.endswith((".weight", ".bias")) and not has_new_head):
            unexpected_names.append(name)
    return unexpected_names


def _list_expected_tensors(model: nn.Module) -> tuple[Tensors, set[str]]:
    """Return the model's tensors by their keys in a checkpoint, and the keys that a checkpoint may lack."""
    state = get_state_tensors(model)
    state_ids = {id(tensor) for tensor in state.values()}
    omitted = {name: tensor for name, tensor in model.named_parameters() if id(tensor) not in state_ids}
    optional_names = {name for name in state if name.endswith("num_batches_tracked")}  # absent from old files
    # A state dict may omit parameters, such as frozen ones. If it also has tensors that are not the
    # model's, it may hold those parameters in another form, which only the model could decode.
    if state_ids <= {id(tensor) for tensor in get_named_tensors(model).values()}:
        optional_names.update(omitted)
    return state | omitted, optional_names


def _select_tensors(model: nn.Module, expected: Tensors, checkpoint: Checkpoint, source: str) -> Tensors:
    """Return the checkpoint's tensors for this model, renamed where they match one of `expected`."""
    stored = read_weights(checkpoint)
    resolver = NameResolver(expected)
    prefix = _find_prefix(stored, resolver, source)
    unconverted = resolver.rename_keys(_remove_prefix(stored, prefix))
    is_converted = is_pretrained_directory(checkpoint)
    if not any(find_pretrained_modules(model)) or (
        expected.keys() <= unconverted.keys() and not is_converted
    ):
        return unconverted
    try:
        # What looks like a prefix may be a part of the keys that transformers renames.
        converted = [
            resolver.rename_keys(convert_pretrained_tensors(model, _remove_prefix(stored, candidate)))
            for candidate in dict.fromkeys([prefix, ""])
        ]
    except ConversionError as error:
        raise InputError(f"{source} does not fit the model: {error}") from error
    # The first of equal matches is taken: a conversion may change a tensor and keep its name.
    candidates = [*converted, unconverted] if is_converted else [unconverted, *converted]
    return max(candidates, key=lambda tensors: len(tensors.keys() & expected.keys()))


def _remove_prefix(stored: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}


def _find_prefix(stored: Tensors, resolver: NameResolver, source: str) -> str:
    """Return the prefix under which most of the model's names are stored."""
    matches: dict[str, Tensors] = defaultdict(dict, {"": {}})
    for key, tensor in stored.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            name = resolver.resolve_name(key[start:])
            if name and (name == key[start:] or name not in matches[key[:start]]):
                matches[key[:start]][name] = tensor
    highest_count = max(map(len, matches.values()))
    prefixes = [prefix for prefix, tensors in matches.items() if len(tensors) == highest_count]
    prefixes = [prefix for prefix in prefixes if _CONVENTIONAL_PREFIX.fullmatch(prefix)] or prefixes
    if not all(_have_equal_tensors(matches[prefixes[0]], matches[prefix]) for prefix in prefixes):
        raise InputError(
            f"{source} holds the weights more than once, under {format_truncated_list(prefixes)}; "
            "save only one copy"
        )
    return max(prefixes, key=len)


def _have_equal_tensors(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        tensor is second[name] or torch.equal(tensor, second[name]) for name, tensor in first.items()
    )
