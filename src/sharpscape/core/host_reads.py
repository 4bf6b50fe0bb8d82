"""Detection of the torch calls that give a tensor's values to Python, and so wait for its device."""

from typing import Any

from torch.overrides import TorchFunctionMode

_HOST_READ_NAMES = frozenset(
    {"cpu", "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
    | {"nonzero", "masked_select", "unique"}  # the shape of their result depends on the values
)


class HostReadRecorder(TorchFunctionMode):
    """Appends the name of each such call to `names`."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _HOST_READ_NAMES:
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))
