"""Execution of a fusion plan, without changing the model.

A fusion group is computed completely when the model calls its convolution. Its other operations are
skipped when the model reaches them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharpscape.engine.fusion.tracer import (
    CONVOLUTIONS,
    FUSIBLE_OPERATIONS,
    FusionGroup,
    FusionPlan,
    Operation,
)

# Computes the output of a fusion group from its input and its residual.
Kernel = Callable[[Tensor, Tensor | None], Tensor]


class PlanMismatchError(RuntimeError):
    """The model's control flow differs from that of the traced pass."""


class ConvolutionCall(NamedTuple):
    """The arguments of torch's convolutions."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1


class _PendingGroup(NamedTuple):
    """A computed group, with the operations that the model has yet to call."""

    output: Tensor
    residual: Tensor | None
    operations: list[Operation]


class FusionMode(TorchFunctionMode, ABC):
    """Runs each group of `plan` as one kernel in `dtype`. A subclass builds the kernels."""

    def __init__(self, plan: FusionPlan, dtype: torch.dtype) -> None:
        super().__init__()
        self.plan = plan
        self._dtype = dtype
        self._kernels: dict[int, Kernel] = {}  # by the id of the weight
        self._residuals: dict[int | None, Tensor] = {}  # by slot
        self._pending_groups: dict[int, _PendingGroup] = {}  # by the id of the output

    def run_forward[T](self, forward: Callable[[], T]) -> T:
        """Call `forward` with fusion.

        Raises:
            PlanMismatchError: The model did not call the operations of the plan.
        """
        self._pending_groups.clear()
        self._residuals.clear()
        with self:
            result = forward()
        if self._pending_groups:
            raise PlanMismatchError(
                "a convolution was not followed by the operations that were fused with it"
            )
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS and len(args) > 1 and id(args[1]) in self.plan:
            return self._run_group(func, *args, **kwargs)
        if func in FUSIBLE_OPERATIONS:
            output = self._skip_operation(FUSIBLE_OPERATIONS[func], args[:2])
            if output is not None:
                return output
        if func is Tensor.view:
            try:
                return func(*args, **kwargs)
            except RuntimeError:  # flattening a channels-last tensor needs a copy
                return func(args[0].contiguous(), *args[1:], **kwargs)
        return func(*args, **kwargs)

    @abstractmethod
    def _build_kernel(self, func: Any, group: FusionGroup, call: ConvolutionCall) -> Kernel:
        """Return the kernel of `group` at the current weights. `func` is the convolution that was called."""

    def _skip_operation(self, operation: Operation, operands: tuple[Any, ...]) -> Tensor | None:
        """Return the output of the group that has already computed this call, if there is one."""
        for operand in operands:
            if id(operand) not in self._pending_groups:
                continue
            output, residual, operations = self._pending_groups[id(operand)]
            if operations[0] != operation:
                continue
            if operation == "add" and not any(other is residual for other in operands):
                continue
            del operations[0]
            if not operations:
                del self._pending_groups[id(operand)]
            return output
        return None

    def _run_group(self, func: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        group = self.plan[id(weight)]
        kernel = self._kernels.get(id(weight))
        if kernel is None:
            kernel = self._build_kernel(func, group, ConvolutionCall(input, weight, *args, **kwargs))
            # The calls that share a weight may differ in their stride or bias.
            if not group.has_shared_weight:
                self._kernels[id(weight)] = kernel
        if "input" in group.stored_slots:
            self._residuals[group.stored_slots["input"]] = input
        residual = self._residuals.pop(group.residual_slot, None)
        if "add" in group.operations and residual is None:
            raise PlanMismatchError("a residual was not computed before the convolution that it is added to")
        output = kernel(input.to(self._dtype), None if residual is None else residual.to(self._dtype))
        if group.operations:
            self._pending_groups[id(output)] = _PendingGroup(output, residual, list(group.operations))
        if "output" in group.stored_slots:
            self._residuals[group.stored_slots["output"]] = output
        return output


def append_add_and_relu(group: FusionGroup, convolve: Callable[[Tensor], Tensor]) -> Kernel:
    """Return the kernel that calls `convolve`, and then the addition and the ReLU of `group`."""

    def run_kernel(input: Tensor, residual: Tensor | None) -> Tensor:
        output = convolve(input)
        if residual is not None:
            output = output.add_(residual)
        return output.relu_() if "relu" in group.operations else output

    return run_kernel


def expand_to_pair(value: Any) -> list[int]:
    """Return a stride, padding or dilation with one entry for each of two axes."""
    if isinstance(value, int):
        return [value, value]
    return list(value) * (2 // len(value))
