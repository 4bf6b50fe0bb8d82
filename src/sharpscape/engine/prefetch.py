"""Draws the directions of planes on other threads, ahead of their use and within a memory budget."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from sharpscape.core.memory import get_spare_bytes
from sharpscape.core.random_state import derive_seed
from sharpscape.engine.directions import Direction, DirectionSampler
from sharpscape.engine.parameters import Weights

# For all the directions that exist at a time, unless one plane needs more or CUDA has more spare memory.
MEMORY_BUDGET_BYTES = 1 << 30
_MIN_BUDGET_BYTES = 16 << 20
_MAX_PLANE_COUNT = 256  # for tiny models, whose directions take less memory than their Python objects


class PlanePrefetcher:
    """The directions of the planes of one seed, by plane index. Call `close` to end its threads.

    Attributes:
        capacity: The number of planes that fit in the memory budget, and at least 1.
    """

    def __init__(self, sampler: DirectionSampler, weights: Weights, device: torch.device, seed: int) -> None:
        plane_bytes = 2 * sum(weights.center[name].nbytes for name in sampler.names)
        budget_bytes = max(MEMORY_BUDGET_BYTES, get_spare_bytes(device) if device.type == "cuda" else 0)
        unselected_bytes = weights.size_bytes - weights.copied_bytes
        if unselected_bytes:  # so that measuring an adapter takes little more memory than inference
            budget_bytes = min(budget_bytes, max(unselected_bytes // 16, 3 * plane_bytes, _MIN_BUDGET_BYTES))
        self.capacity = min(max(budget_bytes // plane_bytes, 1), _MAX_PLANE_COUNT)
        self._sampler = sampler
        self._weights = weights
        self._device = device
        self._seed = seed
        thread_count = torch.get_num_threads()
        # While an accelerator evaluates, the cores are free to draw planes that may turn out to be unused.
        self._lookahead_count = 0 if device.type == "cpu" else thread_count
        # A copy on the engine's stream would wait for all its queued kernels. Each copy ends before its
        # thread continues, and planes are released only after the engine's wait, so no event is needed.
        self._upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._executor = ThreadPoolExecutor(thread_count, "sharpscape-directions")
        self._futures: dict[int, Future[list[Direction]]] = {}

    def schedule_planes(self, plane_indices: Sequence[int]) -> None:
        """Start drawing the first `capacity` of these planes, and release all earlier planes."""
        next_index = max(plane_indices) + 1
        self._keep_planes([*plane_indices, *range(next_index, next_index + self._lookahead_count)])

    def get_planes(self, plane_indices: list[int]) -> dict[int, list[Direction]]:
        """Wait for at most `capacity` planes, and return their directions on the device of the weights."""
        self._keep_planes([*plane_indices, *self._futures])
        return {plane_index: self._futures[plane_index].result() for plane_index in plane_indices}

    def halve_capacity(self) -> bool:
        """Release all planes, and hold half as many from now on. Return False if there is only one."""
        if len(self._futures) < 2:
            return False
        self.capacity = len(self._futures) // 2
        self._keep_planes(())
        return True

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._futures.clear()

    def _keep_planes(self, plane_indices: Iterable[int]) -> None:
        kept_indices = list(dict.fromkeys(plane_indices))[: self.capacity]
        for plane_index in self._futures.keys() - kept_indices:
            self._release_plane(plane_index)
        for plane_index in kept_indices:
            if plane_index not in self._futures:
                self._futures[plane_index] = self._executor.submit(self._draw_plane, plane_index)

    def _release_plane(self, plane_index: int) -> None:
        future = self._futures.pop(plane_index)
        if not future.cancel():
            future.exception()  # waits, since a running draw holds its memory

    def _draw_plane(self, plane_index: int) -> list[Direction]:
        with nullcontext() if self._upload_stream is None else torch.cuda.stream(self._upload_stream):
            plane = self._sampler.draw_plane(derive_seed(self._seed, plane_index), self._device)
        return [self._weights.move_to_device(direction) for direction in plane]
