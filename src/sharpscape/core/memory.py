"""Memory use and memory budgets."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

# Limits on the memory for cached data, directions and autograd graphs. They are empirical.
_FREE_MEMORY_DIVISOR = 4  # on CUDA, which reports the free memory
# On the CPU and MPS, whose memory other programs share.
_TOTAL_MEMORY_DIVISOR = 8
_MAX_SPARE_BYTES = 2 << 30

_POLL_INTERVAL_SECONDS = 0.05  # empirical; a shorter peak may be missed


@dataclass
class MemoryUsage:
    """The largest value of `get_used_bytes` within `track_peak_memory`. It is final after the block."""

    peak_bytes: int = 0


def get_used_bytes(device: torch.device) -> int:
    """Return the memory that torch has allocated on a GPU, or on the CPU the resident set of the process."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return psutil.Process().memory_info().rss


def get_spare_bytes(device: torch.device, is_training: bool = False) -> int:
    """Return the memory budget for one cache on `device`. The remainder is left for activations.

    During training, the blocks that torch has reserved are those of a step, and so are not free.
    """
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if not is_training:
            free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free_bytes // _FREE_MEMORY_DIVISOR
    total_bytes = (
        torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total
    )
    return min(total_bytes // _TOTAL_MEMORY_DIVISOR, _MAX_SPARE_BYTES)


@contextmanager
def track_peak_memory(device: torch.device) -> Iterator[MemoryUsage]:
    """Measure the peak memory use of the block: exactly on CUDA, and elsewhere by polling."""
    usage = MemoryUsage()
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        yield usage
        usage.peak_bytes = torch.cuda.max_memory_allocated(device)
        return

    finished = threading.Event()

    def poll_memory() -> None:
        while True:
            usage.peak_bytes = max(usage.peak_bytes, get_used_bytes(device))
            if finished.wait(_POLL_INTERVAL_SECONDS):
                return

    thread = threading.Thread(target=poll_memory, daemon=True)
    thread.start()
    try:
        yield usage
    finally:
        finished.set()
        thread.join()
