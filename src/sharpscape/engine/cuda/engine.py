"""The engine for small models, whose kernels take less time than launching them does."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.batches import iterate_leaves, map_tensors
from sharpscape.core.devices import copy_to_device, is_dense_tensor
from sharpscape.engine.base import Losses, LossRequest
from sharpscape.engine.cuda.streams import CudaGraphStream, GraphStream
from sharpscape.engine.cuda.workers import ReplayWorker, get_direction_names
from sharpscape.engine.model_checks import are_losses_close, get_rounding_tolerance
from sharpscape.engine.runner import Chunk
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.engine.session import EngineContext

WORKER_COUNT = 4  # points in flight
# The passes that capturing and validating one signature takes. It is captured once it has had as many.
_CAPTURE_PASS_COUNT = 4 * WORKER_COUNT
# These bound the memory, since each graph has its own copy of the weights.
_MAX_SIGNATURE_COUNT = 16
_MAX_WEIGHT_BYTES = 64 << 20
_MAX_VALIDATION_COEFFICIENT = 0.2  # arbitrary; the graphs are captured at 0


class CudaGraphEngine(SequentialEngine):
    """Replays recurring forward passes as CUDA graphs, on several streams, and runs the others sequentially.

    A graph is used only after it has reproduced the sequential losses at other coefficients than those of its
    capture. If it has not, or on any error, the engine records a fallback and continues without graphs.

    Args:
        context: From `create_engine`.
        create_stream: A replacement for `CudaGraphStream`. Without it, only a CUDA device uses graphs.
    """

    def __init__(
        self, context: EngineContext, create_stream: Callable[[torch.device, int], GraphStream] | None = None
    ) -> None:
        super().__init__(context.runner, context.profile)
        self._weights = context.weights
        self._pass_counts: Counter[Hashable] = Counter()
        self._captured_signatures: set[Hashable] = set()
        self._workers: list[ReplayWorker] = []
        if create_stream is None and context.device.type == "cuda":
            create_stream = CudaGraphStream
        # A replay runs no Python, so it cannot reset the attributes of a model that caches its weights.
        is_eligible = context.weights.size_bytes <= _MAX_WEIGHT_BYTES and not context.weights.resets_modules
        if create_stream is not None and is_eligible:
            streams = [create_stream(context.device, index) for index in range(WORKER_COUNT)]
            self._workers = [ReplayWorker(context, stream) for stream in streams]
        self._worker_indices = cycle(range(WORKER_COUNT))

    def _submit_chunk(self, request: LossRequest, chunk: Chunk) -> Tensor:
        if not self._weights.center.keys() >= set().union(*request.directions):
            return self._submit_with_moved_buffers(request, chunk)
        signatures = self._compute_signatures(request, chunk) if self._workers else []
        if signatures:
            try:
                self._capture_recurring_passes(request, chunk, signatures)
                if self._captured_signatures.issuperset(signatures):
                    return self._replay_chunk(request, chunk, signatures)
            except RuntimeError as error:
                self._release_inputs()
                self._workers = []
                self._runner.log.record_fallback("cuda_graphs", "CUDA graphs were disabled", error)
        self._pass_counts.update(signatures * len(request.coefficients))
        return super()._submit_chunk(request, chunk)

    def _submit_with_moved_buffers(self, request: LossRequest, chunk: Chunk) -> Tensor:
        """All graphs read the model's buffers, so none may be running while those are perturbed."""
        self._release_inputs()
        try:
            return super()._submit_chunk(request, chunk)
        finally:
            self._weights.apply_perturbation(())

    def _collect_losses(self, submissions: Sequence[Sequence[Tensor]]) -> list[Losses]:
        self._release_inputs()
        return super()._collect_losses(submissions)

    def _release_inputs(self) -> None:
        for worker in self._workers:
            worker.release_inputs()

    def _compute_signatures(self, request: LossRequest, chunk: Chunk) -> list[Hashable]:
        """Return what a graph must match for each batch, or nothing if graphs cannot take these inputs."""
        names = get_direction_names(request)
        leaves = iterate_leaves([device_batch.batch for device_batch in chunk.batches])
        if not all(leaf is None or self._is_graph_input(leaf) for leaf in leaves):
            return []
        return [
            (names, request.low_precision, chunk.sums_batches, repr(map_tensors(_describe_tensor, batch)))
            for batch in chunk.batches
        ]

    def _is_graph_input(self, leaf: object) -> bool:
        is_on_device = isinstance(leaf, Tensor) and leaf.device.type == self._runner.device.type
        return is_on_device and is_dense_tensor(leaf)

    def _capture_recurring_passes(
        self, request: LossRequest, chunk: Chunk, signatures: list[Hashable]
    ) -> None:
        for signature, batch in zip(signatures, chunk.batches, strict=True):
            if signature in self._captured_signatures or self._pass_counts[signature] < _CAPTURE_PASS_COUNT:
                continue
            if len(self._captured_signatures) == _MAX_SIGNATURE_COUNT:
                return
            single_batch = chunk._replace(batches=[batch])
            self._weights.apply_perturbation(())
            for worker in self._workers:
                worker.capture_pass(signature, request, single_batch)
            self._validate_graphs(request, single_batch, signature)
            self._runner.log.add_evaluations(_CAPTURE_PASS_COUNT * batch.example_count)
            self._captured_signatures.add(signature)

    def _validate_graphs(self, request: LossRequest, chunk: Chunk, signature: Hashable) -> None:
        """Evaluate one point on each worker, concurrently. Raises RuntimeError if a loss is wrong."""
        shape = (WORKER_COUNT, len(request.directions))
        coefficients = np.random.default_rng(0).uniform(-1, 1, shape) * _MAX_VALIDATION_COEFFICIENT
        request = request._replace(coefficients=coefficients)
        # The replays come first, so that a graph that reads the working weights does not find them perturbed.
        (actual,) = self._collect_losses([[self._replay_chunk(request, chunk, [signature])]])
        (expected,) = self._collect_losses([[super()._submit_chunk(request, chunk)]])
        profile = self._profile
        tolerance = get_rounding_tolerance(
            bool(request.low_precision or profile.half_dtype or profile.precision == "tf32")
        )
        if not are_losses_close(actual, expected, tolerance):
            raise RuntimeError(
                f"the replayed losses differ by more than the relative tolerance {tolerance:g}"
            )

    def _replay_chunk(self, request: LossRequest, chunk: Chunk, signatures: list[Hashable]) -> Tensor:
        """Return the result of `ModelRunner.submit_chunk`. It is complete after `_release_inputs`."""
        coefficients = copy_to_device(
            torch.tensor(request.coefficients), self._runner.device, self._weights.dtype
        )
        templates = [self._workers[0].get_output_template(signature) for signature in signatures]
        unit_counts = [template.shape[1] for template in templates]
        losses = templates[0].new_empty((len(coefficients), len(Losses._fields), sum(unit_counts)))
        for point_coefficients, point_losses in zip(coefficients, losses, strict=True):
            destinations = point_losses.split(unit_counts, 1)
            for signature, (batch, _), destination in zip(
                signatures, chunk.batches, destinations, strict=True
            ):
                worker = self._workers[next(self._worker_indices)]
                worker.submit_pass(signature, point_coefficients, request.directions, batch, destination)
        return losses


def _describe_tensor(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype
