"""Capture and replay of CUDA graphs on a stream. This is the only module that calls their API."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sharpscape.core.torch_internals import stop_allocating_to_pool


class Graph(NamedTuple):
    replay: Callable[[], None]  # queues the captured kernels, after the work so far on the current stream
    output: Tensor  # valid from `GraphStream.join` until the next replay of any graph of that stream


class GraphStream(Protocol):
    """A queue of replays that runs concurrently with the current stream."""

    def capture_graph(self, function: Callable[[], Tensor]) -> Graph:
        """Call `function` as a warm-up, and then record its kernels with the addresses that they use.

        Raises:
            RuntimeError: `function` cannot be captured, for example since it reads a value on the host.
        """

    def join(self) -> None:
        """Order the current stream's later work after the queued replays. The host does not wait."""


class CudaGraphStream:
    """The `GraphStream` number `index` of a CUDA device. Its graphs share one memory pool."""

    def __init__(self, device: torch.device, index: int) -> None:
        device_index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", device_index)
        self._stream = _get_stream(self._device, index)
        self._pool = torch.cuda.graph_pool_handle()

    def capture_graph(self, function: Callable[[], Tensor]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                function()  # cuDNN and cuBLAS create their plans and workspaces for each stream
                with self._record_kernels(graph):
                    output = function()
        finally:
            torch.cuda.synchronize(self._device)
        return Graph(partial(self._replay_graph, graph), output)

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _replay_graph(self, graph: torch.cuda.CUDAGraph) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            graph.replay()

    @contextmanager
    def _record_kernels(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, keep the allocator's cache, and clean up after a failed capture."""
        # Other threads upload directions meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._reset_capture_state()
                raise

    def _reset_capture_state(self) -> None:
        """After a failed capture, the allocator and the random generator still behave as during one."""
        stop_allocating_to_pool(self._device.index, self._pool)
        empty_graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(action="ignore"):  # that the graph is empty
            empty_graph.capture_begin(capture_error_mode="thread_local")
            empty_graph.capture_end()


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Streams are reused, since cuBLAS keeps a workspace for each one that it has run on."""
    return torch.cuda.Stream(device)
