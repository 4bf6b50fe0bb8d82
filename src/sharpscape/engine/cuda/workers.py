"""A stream with its own inputs and graphs, which evaluates one batch at one point at a time."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharpscape.core.batches import Batch, iterate_leaves, map_tensors
from sharpscape.core.torch_internals import foreach_copy_
from sharpscape.engine.base import LossRequest
from sharpscape.engine.cuda.streams import Graph, GraphStream
from sharpscape.engine.fusion.inference import FusedInferenceMode
from sharpscape.engine.runner import Chunk
from sharpscape.engine.session import EngineContext


class _CapturedPass(NamedTuple):
    """A graph and the tensors that it reads."""

    graph: Graph
    coefficients: Tensor
    directions: Sequence[Mapping[str, Tensor]]
    batch: Batch
    operands: list[Tensor | None]  # referenced, since a model may drop one, such as a cached mask


class _PendingOutput(NamedTuple):
    destination: Tensor
    source: Tensor


class _OperandRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.references: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = iterate_leaves((args, kwargs))
        self.references += [weakref.ref(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        return func(*args, **(kwargs or {}))


class ReplayWorker:
    """Its stream writes only the worker's own tensors, and reads θ* and the model's buffers besides.

    All copies run on the current stream.
    """

    def __init__(self, context: EngineContext, stream: GraphStream) -> None:
        self._context = context
        self._stream = stream
        self._passes: dict[Hashable, _CapturedPass] = {}  # by signature
        self._direction_inputs: dict[Hashable, Sequence[Mapping[str, Tensor]]] = {}  # by their names
        self._loaded_directions: Sequence[Mapping[str, Tensor]] | None = None
        self._pending_output: _PendingOutput | None = None

    def capture_pass(self, signature: Hashable, request: LossRequest, chunk: Chunk) -> None:
        """Capture the forward pass of a chunk of one batch, for requests and batches with this signature."""
        context = self._context
        names = get_direction_names(request)
        if names not in self._direction_inputs:
            self._direction_inputs[names] = map_tensors(Tensor.clone, request.directions)
        directions = self._direction_inputs[names]
        coefficients = torch.zeros(len(directions), dtype=context.weights.dtype, device=context.device)
        chunk = map_tensors(Tensor.clone, chunk)
        runner = context.runner
        if runner.fusion is not None:  # its buffers for folded weights cannot be shared
            runner = replace(runner, fusion=FusedInferenceMode(runner.fusion.plan, context.device))
        recorder = _OperandRecorder()

        def run_pass() -> Tensor:
            with context.weights.use_separate_point(coefficients, directions), recorder:
                return runner.run_chunk(chunk, request.low_precision, keeps_norms=not request.moves_vectors())

        graph = self._stream.capture_graph(run_pass)
        operands = [reference() for reference in recorder.references]
        self._passes[signature] = _CapturedPass(
            graph, coefficients, directions, chunk.batches[0].batch, operands
        )

    def get_output_template(self, signature: Hashable) -> Tensor:
        """Return a tensor with the shape and dtype of one pass's losses."""
        return self._passes[signature].graph.output

    def submit_pass(
        self,
        signature: Hashable,
        coefficients: Tensor,
        directions: Sequence[Mapping[str, Tensor]],
        batch: Batch,
        destination: Tensor,
    ) -> None:
        """Queue one pass. The next call, or `release_inputs`, writes its losses to `destination`."""
        self._write_output()
        captured = self._passes[signature]
        if directions is not self._loaded_directions:
            _copy_tensors(captured.directions, directions)
            self._loaded_directions = directions
        captured.coefficients.copy_(coefficients)
        _copy_tensors(captured.batch, batch)
        captured.graph.replay()
        self._pending_output = _PendingOutput(destination, captured.graph.output)

    def release_inputs(self) -> None:
        """Write the last pass's losses, and drop the reference to the caller's directions."""
        self._write_output()
        self._loaded_directions = None

    def _write_output(self) -> None:
        if self._pending_output is not None:
            self._stream.join()
            self._pending_output.destination.copy_(self._pending_output.source)
            self._pending_output = None


def get_direction_names(request: LossRequest) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(direction) for direction in request.directions)


def _copy_tensors(destinations: Batch, sources: Batch) -> None:
    """Copy between two nested structures of the same layout."""
    destination_tensors = [leaf for leaf in iterate_leaves(destinations) if leaf is not None]
    if destination_tensors:
        foreach_copy_(destination_tensors, [leaf for leaf in iterate_leaves(sources) if leaf is not None])
