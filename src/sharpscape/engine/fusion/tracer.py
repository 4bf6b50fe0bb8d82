"""Tracing of one forward pass, for its activation sizes and the operations to fuse with each convolution.

The tracer observes the calls that a model makes to torch, and needs neither modules nor an exported graph.
So it supports any model as written, with its control flow and functional calls.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharpscape.core.batches import iterate_leaves

type Operation = Literal["norm", "add", "relu"]
type Endpoint = Literal["input", "output"]

CONVOLUTIONS = frozenset({torch.conv1d, torch.conv2d, torch.conv3d})
FUSIBLE_OPERATIONS: dict[Any, Operation] = {
    F.batch_norm: "norm",
    torch.add: "add",
    Tensor.add: "add",
    Tensor.add_: "add",
    F.relu: "relu",
    torch.relu: "relu",
    torch.relu_: "relu",
    Tensor.relu: "relu",
    Tensor.relu_: "relu",
}

_FUSION_ORDER: tuple[Operation, ...] = ("norm", "add", "relu")

# A call that returns one of these reads no values of its operands.
_METADATA_TYPES = (int, torch.Size, torch.dtype, torch.device)


class FrozenBatchNorm(NamedTuple):
    """A batch norm that uses its running statistics."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def fold_into_convolution(
        self, convolution_bias: Tensor | None, weight_ndim: int
    ) -> tuple[Tensor, Tensor]:
        """Return the factor for each filter of the preceding convolution, and its new bias."""
        scale = (self.variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        centered_bias = -self.mean if convolution_bias is None else convolution_bias - self.mean
        folded_bias = centered_bias * scale
        if self.bias is not None:
            folded_bias = folded_bias + self.bias
        return scale.view(-1, *[1] * (weight_ndim - 1)), folded_bias


@dataclass
class FusionGroup:
    """A convolution, and the operations after it whose inputs nothing else reads.

    A residual is the input or the output of an earlier group, which stores it in a numbered slot.

    Attributes:
        operations: A subsequence of norm, add and relu.
        norm: The tensors of "norm".
        residual_slot: The slot from which "add" takes its residual.
        stored_slots: The slots in which this group stores its input and its output, for later groups.
        has_shared_weight: Whether several calls use the weight. Nothing is fused then.
    """

    operations: list[Operation] = field(default_factory=list)
    norm: FrozenBatchNorm | None = None
    residual_slot: int | None = None
    stored_slots: dict[Endpoint, int] = field(default_factory=dict)
    has_shared_weight: bool = False


# By the id of the convolution's weight.
FusionPlan = dict[int, FusionGroup]


@dataclass(eq=False)
class _Node:
    """The value of a tensor between two writes to it. None stands for a value that is not traced."""

    tensor: Tensor  # referenced, so that no other tensor takes its id
    operation: Operation | None = None  # the operation that computed it
    norm: FrozenBatchNorm | None = None
    inputs: list[_Node | None] = field(default_factory=list)
    consumers: list[_Node | None] = field(default_factory=list)


class FusionTracer(TorchFunctionMode):
    """Observes a forward pass of `model`. Matrices with `chunk_width` columns do not grow with the batch.

    Attributes:
        multiplication_count: The multiplications of its convolutions and linear layers.
        half_dtype: float16 or bfloat16, if any operand or result has that dtype.
        max_activation_bytes: The size of its largest activation, at least 1.
        total_activation_bytes: The size of all its activations, at least 1.
    """

    def __init__(self, model: nn.Module, chunk_width: int | None = None) -> None:
        super().__init__()
        self._chunk_width = chunk_width
        self.multiplication_count = 0
        self.half_dtype: torch.dtype | None = None
        self.max_activation_bytes = 1
        self.total_activation_bytes = 1
        self._model_tensor_ids = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._parameter_addresses = {
            parameter.untyped_storage().data_ptr() for parameter in model.parameters()
        }
        self._nodes: dict[int, _Node] = {}  # by the id of the tensor
        self._convolutions: list[tuple[int, _Node]] = []  # the id of the weight, and the output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, _METADATA_TYPES):
            self._record_sizes(func, args, result)
            self._record_dataflow(func, args, kwargs, result)
        return result

    def build_plan(self) -> FusionPlan:
        use_counts = Counter(weight_id for weight_id, _ in self._convolutions)
        plan: FusionPlan = {}
        # The inputs and outputs of the groups so far, each of which can be one later group's residual.
        residual_sources: dict[_Node | None, tuple[FusionGroup, Endpoint]] = {}
        for slot, (weight_id, node) in enumerate(self._convolutions):
            group = FusionGroup(has_shared_weight=use_counts[weight_id] > 1)
            plan[weight_id] = group
            if group.has_shared_weight:
                continue
            residual_sources[node.inputs[0]] = (group, "input")
            for operation in _FUSION_ORDER:
                consumer = node.consumers[0] if len(node.consumers) == 1 else None
                if consumer is None or consumer.operation != operation:
                    continue
                if operation == "add":
                    residual = consumer.inputs[1] if consumer.inputs[0] is node else consumer.inputs[0]
                    if residual is None or residual not in residual_sources:
                        continue
                    if consumer.tensor is residual.tensor:  # added in place, to the residual
                        continue
                    source_group, endpoint = residual_sources.pop(residual)
                    source_group.stored_slots[endpoint] = slot
                    group.residual_slot = slot
                elif operation == "norm":
                    group.norm = consumer.norm
                group.operations.append(operation)
                node = consumer
            residual_sources[node] = (group, "output")
        return plan

    def _record_sizes(self, func: Any, args: Any, result: Any) -> None:
        for leaf in iterate_leaves((args, result)):
            if isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16):
                self.half_dtype = leaf.dtype
        for output in iterate_leaves(result):
            is_dense = isinstance(output, Tensor) and output.layout == torch.strided
            if is_dense and output.untyped_storage().data_ptr() not in self._parameter_addresses:
                self.total_activation_bytes += output.nbytes
                if output.shape[1:] != (self._chunk_width,):
                    self.max_activation_bytes = max(self.max_activation_bytes, output.nbytes)
        if (func in CONVOLUTIONS or func is F.linear) and len(args) > 1:
            weight = args[1]
            self.multiplication_count += result.numel() * weight[0].numel()

    def _record_dataflow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        operands = [
            self._nodes[id(leaf)] for leaf in iterate_leaves((args, kwargs)) if id(leaf) in self._nodes
        ]
        node = self._create_node(func, args, kwargs, result) if operands or func in CONVOLUTIONS else None
        for operand in operands:
            operand.consumers.append(node)
        if node is not None:
            self._nodes[id(result)] = node
        elif args and result is args[0] and func.__name__.endswith("_"):  # written in place
            self._nodes.pop(id(result), None)

    def _create_node(self, func: Any, args: Any, kwargs: Any, result: Any) -> _Node | None:
        """Return the node of a convolution or of an operation that can be fused, else None."""
        if func in CONVOLUTIONS and len(args) > 1 and id(args[1]) in self._model_tensor_ids:
            input_node = self._nodes.setdefault(id(args[0]), _Node(args[0], consumers=[None]))
            node = _Node(result, inputs=[input_node])
            self._convolutions.append((id(args[1]), node))
            return node
        operation = FUSIBLE_OPERATIONS.get(func) if args else None
        if operation == "norm":
            norm = _parse_batch_norm_call(*args, **kwargs)
            if norm is not None and self._belongs_to_model(norm):
                return _Node(result, operation, norm)
        elif operation == "add" and len(args) == 2 and not kwargs:
            inputs = [self._nodes.get(id(operand)) for operand in args]
            if all(inputs) and args[0].shape == args[1].shape:
                return _Node(result, operation, inputs=inputs)
        elif operation == "relu":
            return _Node(result, operation)
        return None

    def _belongs_to_model(self, norm: FrozenBatchNorm) -> bool:
        tensors = (norm.mean, norm.variance, norm.weight, norm.bias)
        return all(tensor is None or id(tensor) in self._model_tensor_ids for tensor in tensors)


def _parse_batch_norm_call(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> FrozenBatchNorm | None:
    """Take the arguments of `F.batch_norm`. Return None if it uses the statistics of the batch."""
    return None if training else FrozenBatchNorm(running_mean, running_var, weight, bias, eps)
