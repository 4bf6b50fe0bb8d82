"""The exchange of values between the processes of a `torch.distributed` group."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from sharpscape.core.errors import InputError


class Ranks:
    """The processes of `group`, or this process alone if that is None. All must make the same calls."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.index = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    def gather_values[T](self, value: T) -> list[T]:
        """Return each rank's `value`, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def broadcast_value[T](self, value: T) -> T:
        """Return the first rank's `value`."""
        return self.gather_values(value)[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with those of the first rank."""
        for tensor in tensors if self.count > 1 else ():
            values = tensor.detach().contiguous()
            dist.broadcast(values, group=self._group, group_src=0)
            tensor.data.copy_(values)

    def gather_results[T](self, compute: Callable[[], T]) -> list[T]:
        """Return each rank's `compute()`. If one raises an error, all do, so that none waits for it."""
        try:
            result = compute()
        except Exception as error:
            self.gather_values(f"{type(error).__name__}: {error}")
            raise
        for index, message in enumerate(self.gather_values("")):
            if message:
                raise InputError(f"rank {index} failed with {message}")
        return self.gather_values(result)


def get_default_group() -> Any:
    """Return the group of all processes in a distributed job, and otherwise None."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
