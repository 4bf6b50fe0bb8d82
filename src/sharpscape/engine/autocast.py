"""Override of an autocast region inside a model, such as `Trainer(bf16=True)` leaves around `forward`.

bfloat16 rounds a weight by up to 0.4%, which is more than many perturbations change it.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class AutocastOverride(TorchFunctionMode):
    """Disables autocast, or sets it to `dtype` if that is given, at the first torch call in each region.

    The region restores the earlier state when it ends. Activation checkpointing records the overridden
    state, so its recomputation needs no override.
    """

    def __init__(self, device_type: str, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._device_type = device_type
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._dtype is None:
            torch.set_autocast_enabled(self._device_type, False)
        elif torch.is_autocast_enabled(self._device_type):
            torch.set_autocast_dtype(self._device_type, self._dtype)
        return func(*args, **(kwargs or {}))
