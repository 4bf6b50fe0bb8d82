"""Batch size policy: estimation from activation sizes, and selection by timing."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from sharpscape.core.devices import synchronize_device
from sharpscape.engine.cpu.allocator import get_activation_budget
from sharpscape.engine.execution import ExecutionLog

_MAX_ESTIMATED_BATCH_SIZE = 2048  # examples; empirical

# Bytes of a batch's largest activation on a GPU. Empirical.
_GPU_ACTIVATION_BYTES = 256 << 20

# Bytes of all the activations of a batch. A graph keeps them, and a second derivative several times as
# much. Empirical.
_CPU_GRAPH_BYTES = 128 << 20
_GPU_GRAPH_BYTES = 1 << 30

# The candidates are timed in turn, so that a drifting clock speed affects all of them.
_TIMING_ROUND_COUNT = 3

# Factor on the time of every candidate but the estimate, so that noise alone seldom changes the choice.
_TIMING_PENALTY = 1.05


@dataclass(frozen=True)
class BatchSizes:
    """The batch sizes with which the engines start.

    Attributes:
        forward: For losses in full precision.
        low_precision: For losses in bfloat16. It is never timed, because the rounding that depends on the
            batch size could change which point is selected.
        autograd: For losses that are differentiated.
        minimum: The smallest size that gives an example its loss.
        is_adjustable: Whether the sizes are estimates, which an engine may change for speed.
    """

    forward: int
    low_precision: int
    autograd: int
    minimum: int
    is_adjustable: bool

    @classmethod
    def from_size(cls, batch_size: int, minimum: int) -> Self:
        """Use `batch_size` throughout, because the user or the loss requires it."""
        return cls(batch_size, batch_size, batch_size, minimum, is_adjustable=False)


def estimate_batch_sizes(
    max_activation_bytes: float,
    total_activation_bytes: float,
    weight_bytes: int,
    minimum: int,
    device: torch.device,
) -> BatchSizes:
    """Estimate batch sizes from the activations of one example."""
    if device.type == "cpu":
        activation_budget = get_activation_budget(weight_bytes)
        graph_budget = _CPU_GRAPH_BYTES
    else:
        activation_budget = _GPU_ACTIVATION_BYTES
        graph_budget = _GPU_GRAPH_BYTES
    forward = max(_round_batch_size(activation_budget / max_activation_bytes), minimum)
    autograd = max(_round_batch_size(graph_budget / total_activation_bytes), minimum)
    # A bfloat16 activation takes half the memory.
    return BatchSizes(forward, 2 * forward, autograd, minimum, is_adjustable=True)


def select_fastest_batch_size(
    run_examples: Callable[[int, int], None],
    estimate: int,
    minimum: int,
    example_count: int,
    device: torch.device,
    log: ExecutionLog,
) -> int:
    """Time `run_examples(count, batch_size)` at sizes around `estimate`, and return the fastest size."""
    candidates = (estimate // 2, estimate, 2 * estimate, 4 * estimate)
    seconds_per_example = {size: math.inf for size in candidates if minimum <= size <= example_count}
    for batch_size in list(seconds_per_example) * _TIMING_ROUND_COUNT:
        if batch_size not in seconds_per_example:
            continue
        timed_count = min(max(batch_size, 2 * estimate), example_count)
        synchronize_device(device)
        start_time = time.perf_counter()
        try:
            run_examples(timed_count, batch_size)
        except RuntimeError as error:  # an error at every size recurs in the request, which handles it
            del seconds_per_example[batch_size]
            log.record_fallback("batch_size_timing", f"Batch size {batch_size} was not timed", error)
            continue
        penalty = 1.0 if batch_size == estimate else _TIMING_PENALTY
        seconds = penalty * (time.perf_counter() - start_time) / timed_count
        seconds_per_example[batch_size] = min(seconds_per_example[batch_size], seconds)
    return min(seconds_per_example, key=seconds_per_example.__getitem__, default=estimate)


def _round_batch_size(example_count: float) -> int:
    """Round down to a power of two, from 1 to `_MAX_ESTIMATED_BATCH_SIZE`."""
    return min(1 << max(0, int(math.log2(example_count))), _MAX_ESTIMATED_BATCH_SIZE)
