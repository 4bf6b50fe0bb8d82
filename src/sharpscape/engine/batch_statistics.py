"""`batch_norm="batch"`: normalization by each batch's statistics, with the model in eval mode."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharpscape.core.errors import InputError


class BatchStatisticsMode(TorchFunctionMode):
    """Removes the running statistics from each call of `F.batch_norm`, so that none is read or updated.

    Enter it after any other mode. Those then see a batch norm in training mode, and do not fold it.

    Attributes:
        has_replaced_statistics: Whether any call so far would have used running statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_replaced_statistics = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._normalize_batch if func is F.batch_norm else func
        return function(*args, **(kwargs or {}))

    def _normalize_batch(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Take the arguments of `F.batch_norm`."""
        self.has_replaced_statistics |= not training
        if input.numel() == input.shape[1]:
            raise InputError(
                "batch_norm='batch' needs more than one value per channel, but a batch norm got the shape "
                f"{tuple(input.shape)}; every batch, and every group of by, must have at least 2 examples"
            )
        return F.batch_norm(input, None, None, weight, bias, True, momentum, eps)


def require_eager_batch_norm(model: nn.Module) -> None:
    """Raise InputError for a batch norm inside TorchScript, whose calls no `TorchFunctionMode` sees."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in getattr(module, "original_name", ""):
            raise InputError(
                f"batch_norm='batch' cannot change the TorchScript layer {name!r}; "
                "pass the model before scripting or tracing, or use batch_norm='running'"
            )
