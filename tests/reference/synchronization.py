"""A count of the times that the host waits for a device."""

import warnings
from contextlib import contextmanager

import torch

from sharpscape.core.host_reads import HostReadRecorder


@contextmanager
def record_waits(device):
    """Yield a list that has an entry for each wait in the block, once that has ended.

    On CUDA these are the waits that torch detects. Elsewhere they are the calls that would wait on CUDA.
    """
    if device.type != "cuda":
        with HostReadRecorder() as recorder:
            yield recorder.names
        return
    waits = []
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # The threads that draw directions wait for their own uploads, which does not stop the engine.
    waits += [
        f"{record.filename}:{record.lineno}"
        for record in records
        if "called a synchronizing" in str(record.message) and not record.filename.endswith("directions.py")
    ]
