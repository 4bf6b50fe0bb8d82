"""Undoing the renaming and splitting that transformers applies to a model's tensors when it saves them."""

import copy
import importlib
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.core.tensor_names import normalize_name


class ConversionError(InputError):
    """The stored tensors cannot be assembled into one of the model's."""


def find_pretrained_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost `PreTrainedModel`s with their key prefixes, without importing transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    # Before version 5, transformers saves tensors under their names in the model.
    if modeling is None or not find_spec("transformers.conversion_mapping"):
        return
    if isinstance(model, modeling.PreTrainedModel):
        yield normalize_name(prefix), model
        return
    for name, child in model.named_children():
        yield from find_pretrained_modules(child, f"{prefix}{name}.")


def convert_pretrained_tensors(model: nn.Module, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the tensors of each `PreTrainedModel` in `model` as `from_pretrained` does."""
    for prefix, module in find_pretrained_modules(model):
        module_tensors = {}
        other_tensors = {}
        for key, tensor in stored.items():
            name = normalize_name(key)
            if name.startswith(prefix):
                module_tensors[name.removeprefix(prefix)] = tensor
            else:
                other_tensors[key] = tensor
        converted = _convert_tensors(module, module_tensors)
        stored = other_tensors | {prefix + name: tensor for name, tensor in converted}
    return stored


def _convert_tensors(model: Any, stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    loading = importlib.import_module("transformers.core_model_loading")
    conversion_mapping = importlib.import_module("transformers.conversion_mapping")
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    converter_by_pattern = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }
    state = {normalize_name(name): tensor for name, tensor in model.state_dict().items()}
    obsolete_patterns = model._keys_to_ignore_on_load_unexpected or ()

    pending: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # experts are stacked in numerical order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if normalize_name(name) not in state:
            if key in state or not any(re.search(obsolete, name) for obsolete in obsolete_patterns):
                yield key, stored[key]
        elif pattern is None:
            yield name, stored[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(converter_by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, stored[key])
    for name, converter in pending.items():
        try:
            converted = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise ConversionError(
                f"transformers cannot assemble {name} from its stored parts: {error}"
            ) from error
        for target, tensor in converted.items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor
