"""The number of threads that decode files. Only the decoding itself releases the GIL."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

_SIZE_SAMPLE_COUNT = 100  # files from which the mean file size is estimated
_MAX_THREAD_COUNT = 16  # each may hold some 50 MB of decoded values


def estimate_file_size(root: Path, paths: Sequence[str]) -> float:
    """Return the mean size in bytes of an evenly spaced sample of `paths`."""
    return fmean((root / path).stat().st_size for path in paths[:: 1 + len(paths) // _SIZE_SAMPLE_COUNT])


def choose_thread_count(bytes_per_file: float, bytes_per_thread: int) -> int:
    """For each `bytes_per_thread` of a file, use one thread. More would add contention and no speed."""
    return max(
        1, min(int(bytes_per_file // bytes_per_thread), os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    )
