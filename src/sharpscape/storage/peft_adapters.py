"""The conversion of a peft adapter's directory to the state dict of a whole model."""

import copy
import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from sharpscape.core.batches import compute_tensors_digest
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.core.random_state import fork_random_state
from sharpscape.storage.checkpoint_files import Checkpoint, read_weights
from sharpscape.storage.tensor_files import Tensors

_PEFT_PREFIX = "base_model.model."
# The options that change what an adapter's tensors compute, but not their names or shapes.
_SCALING_OPTIONS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")


class _Merge(NamedTuple):
    unmerged: Tensors
    digest: str  # of the same tensors after the merge


_merges: WeakKeyDictionary[nn.Module, _Merge] = WeakKeyDictionary()


def apply_adapter(model: nn.Module, checkpoint: Checkpoint, directory: Path) -> Tensors:
    """Return the state dict that `model` has with the adapter in `directory`. The model is not changed.

    The adapter replaces the model's active one. For a model without adapters it is merged into the weights,
    in place of one that `record_merge` has seen.

    Raises:
        InputError: peft is not installed, or the adapter does not fit the model.
    """
    if not find_spec("peft"):
        raise InputError(f"{directory} holds a peft adapter; pip install peft to read it")
    peft = importlib.import_module("peft")
    stored = {key.removeprefix(_PEFT_PREFIX): value for key, value in read_weights(checkpoint).items()}
    try:
        config = peft.PeftConfig.from_pretrained(str(directory))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{directory / 'adapter_config.json'} is not a peft configuration: {error}"
        ) from None
    adapted_model = _find_adapted_model(model)
    if adapted_model is not None:
        return _replace_adapter_tensors(peft, model, adapted_model, config, stored, directory)

    base_model = copy.deepcopy(model)
    base_model.load_state_dict(_get_unmerged_tensors(model), strict=False)
    try:
        with fork_random_state(0):
            peft_model = peft.get_peft_model(base_model, config)
    except ValueError as error:
        raise InputError(f"{directory} does not fit the model: {error}") from None
    peft_model.load_state_dict(
        _replace_adapter_tensors(peft, peft_model, peft_model, config, stored, directory)
    )
    if not hasattr(peft_model, "merge_and_unload"):
        raise InputError(f"the adapter in {directory} cannot be merged into weights; pass a peft model")
    try:
        return dict(peft_model.merge_and_unload().state_dict())
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the adapter in {directory} cannot be merged into weights: {error}") from None


def record_merge(model: nn.Module, new_tensors: Tensors) -> None:
    """Keep the tensors that merging an adapter is about to replace, so that the next one starts from them."""
    if _find_adapted_model(model) is not None:
        return
    state = model.state_dict()
    replaced = {
        name: state[name].clone()
        for name, value in new_tensors.items()
        if name in state and not torch.equal(state[name], value)
    }
    unmerged = replaced | _get_unmerged_tensors(model)
    _merges[model] = _Merge(unmerged, compute_tensors_digest(new_tensors[name] for name in unmerged))


def _get_unmerged_tensors(model: nn.Module) -> Tensors:
    """Return what the last merge replaced, unless the weights have changed since."""
    if model not in _merges:
        return {}
    unmerged, digest = _merges[model]
    state = model.state_dict()
    return unmerged if compute_tensors_digest(state.get(name) for name in unmerged) == digest else {}


def _find_adapted_model(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if getattr(module, "peft_config", None)), None)


def _replace_adapter_tensors(
    peft: Any, model: nn.Module, adapted_model: Any, config: Any, stored: Tensors, directory: Path
) -> Tensors:
    """`adapted_model` is `model` or the submodule with the adapters."""
    active_names = adapted_model.active_adapters
    adapter_name = (active_names() if callable(active_names) else active_names)[0]
    for option in _SCALING_OPTIONS:
        stored_value = getattr(config, option, None)
        model_value = getattr(adapted_model.peft_config[adapter_name], option, None)
        if stored_value != model_value:
            raise InputError(
                f"{directory} has {option}={stored_value}, but the model's adapter has {model_value}"
            )

    def get_saved_tensors(includes_embeddings: bool) -> Tensors:
        state = adapted_model.state_dict(keep_vars=True)
        tensors = peft.get_peft_model_state_dict(
            adapted_model, state, adapter_name, save_embedding_layers=includes_embeddings
        )
        return {key.removeprefix(_PEFT_PREFIX): tensor for key, tensor in tensors.items()}

    expected = get_saved_tensors(includes_embeddings=False)
    if not stored.keys() <= expected.keys() and hasattr(adapted_model, "get_input_embeddings"):
        expected |= {
            key: tensor
            for key, tensor in get_saved_tensors(includes_embeddings=True).items()
            if key in stored
        }
    if "prompt_embeddings" in expected:  # peft saves the prompt encoder's output
        encoder_parameters = list(adapted_model.prompt_encoder[adapter_name].parameters())
        if len(encoder_parameters) > 1:
            raise InputError(f"{directory} holds only the output of its prompt encoder; save a state dict")
        expected["prompt_embeddings"] = encoder_parameters[0]
    model_state = model.state_dict(keep_vars=True)
    state_ids = set(map(id, model_state.values()))
    mismatched_keys = sorted(stored.keys() ^ expected.keys()) or [
        key
        for key, tensor in expected.items()
        if tensor.shape != stored[key].shape or id(tensor) not in state_ids
    ]
    if mismatched_keys:
        raise InputError(
            f"{directory} and the model's adapter differ in {format_truncated_list(mismatched_keys)}"
        )
    values_by_id = {id(tensor): stored[key] for key, tensor in expected.items()}
    return {key: values_by_id.get(id(tensor), tensor).detach() for key, tensor in model_state.items()}
