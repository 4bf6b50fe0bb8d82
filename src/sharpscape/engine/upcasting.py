"""Float32 arithmetic on half-precision weights that are not perturbed, without a float32 copy of them all."""

from collections.abc import Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Methods that read no values, besides the attributes.
_METADATA_METHODS = frozenset(
    {"size", "dim", "numel", "stride", "is_floating_point", "untyped_storage", "data_ptr"}
)
_AUTOCAST_FUNCTIONS = frozenset({F.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d})


class UpcastMode(TorchFunctionMode):
    """Makes the tensors with `tensor_ids` behave as if they had `dtype`, by converting them at each use."""

    def __init__(self, tensor_ids: Set[int], dtype: torch.dtype, device_type: str) -> None:
        super().__init__()
        self._tensor_ids = tensor_ids
        self._dtype = dtype
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_autocast = func in _AUTOCAST_FUNCTIONS and torch.is_autocast_enabled(self._device_type)
        if name in _METADATA_METHODS or name == "__set__" or is_autocast:
            return func(*args, **kwargs)
        if name == "__get__" and id(args[0]) in self._tensor_ids:  # an attribute, such as `dtype` or `T`
            value = func(*args)
            if isinstance(value, Tensor):
                return value.to(self._dtype)
            return self._dtype if isinstance(value, torch.dtype) else value
        if func is F.embedding and id(args[1]) in self._tensor_ids:  # only the selected rows
            return func(*args, **kwargs).to(self._dtype)
        return func(
            *self._convert_value(args), **{key: self._convert_value(item) for key, item in kwargs.items()}
        )

    def _convert_value(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._convert_value, value))
        return value.to(self._dtype) if id(value) in self._tensor_ids else value
