"""Matching of a model's tensors to the keys of checkpoints and directions."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from torch import Tensor, nn

from sharpscape.core.torch_internals import CHECKPOINTED_MODULE_NAME, COMPILED_MODULE_NAME

# Submodules that torch.compile, activation checkpointing and DataParallel insert into a tensor's name.
_WRAPPER_NAMES = (COMPILED_MODULE_NAME, CHECKPOINTED_MODULE_NAME, "module")
_WEIGHT_NORM_PATTERN = re.compile(r"\bparametrizations\.(\w+)\.original([01])$")
_WEIGHT_NORM_SUFFIXES = {"0": "g", "1": "v"}


def normalize_name(name: str) -> str:
    """Remove wrappers from `name`, and spell weight norm's tensors as `weight_g` and `weight_v`."""
    *modules, leaf = name.split(".")
    unwrapped = ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), leaf])
    return _WEIGHT_NORM_PATTERN.sub(lambda match: f"{match[1]}_{_WEIGHT_NORM_SUFFIXES[match[2]]}", unwrapped)


class NameResolver:
    """Finds the one of `names` that a key refers to, whichever wrappers either was saved under."""

    def __init__(self, names: Iterable[str]) -> None:
        self._normalized = {name: normalize_name(name) for name in names}
        counts = Counter(self._normalized.values())
        self._aliases = {alias: name for name, alias in self._normalized.items() if counts[alias] == 1}

    def resolve_name(self, key: str) -> str | None:
        return key if key in self._normalized else self._aliases.get(normalize_name(key))

    def rename_keys(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replace each key by its name. A key is kept if it has none, or if that name is already a key."""
        renamed: dict[str, Tensor] = {}
        for key, tensor in tensors.items():
            name = self.resolve_name(key)
            is_unused = name not in tensors and name not in renamed
            renamed[name if name and is_unused else key] = tensor
        return renamed


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return each parameter and buffer once, under its name in `named_parameters` or `named_buffers`."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def get_state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict's tensors. A copy that a hook stored is replaced by the parameter or buffer."""
    named_tensors = get_named_tensors(model)
    tensor_ids = {id(tensor) for tensor in named_tensors.values()}
    resolver = NameResolver(named_tensors)
    return {
        key: value if id(value) in tensor_ids else named_tensors.get(resolver.resolve_name(key) or key, value)
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
