"""Tracking of the tensors that a forward pass computes from given source tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sharpscape.core.batches import iterate_leaves

# These functions take only a shape, dtype or device from their second argument.
_UNARY_FUNCTIONS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


class ProvenanceTracker(TorchFunctionMode):
    """Gives each tensor that torch computes the union of its operands' tags."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = WeakIdKeyDictionary()

    def add_tag(self, tensors: Iterable[Any], tag: str) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                self._tags[tensor] = self.get_tags(tensor) | {tag}

    def get_tags(self, tensor: Tensor) -> frozenset[str]:
        return self._tags.get(tensor, frozenset())

    def observe_call(self, function_name: str, operands: list[Tensor], outputs: list[Tensor]) -> None:
        """Called for each torch function that returns tensors, with the operands whose values it read."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        function_name = getattr(func, "__name__", "")
        destination = args[0] if function_name == "__setitem__" else result
        outputs = [leaf for leaf in iterate_leaves(destination) if isinstance(leaf, Tensor)]
        if not outputs:
            return result
        operands = [leaf for leaf in iterate_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if function_name in _UNARY_FUNCTIONS:
            operands = operands[:1]
        elif function_name.startswith("new") or function_name.endswith("_like"):
            operands = []
        self.observe_call(function_name, operands, outputs)
        tags = frozenset[str]().union(*map(self.get_tags, operands))
        for output in outputs:
            self._tags[output] = tags
        return result
