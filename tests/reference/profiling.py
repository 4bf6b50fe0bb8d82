"""The time and peak memory of a call, on Linux."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def time_call(function, *arguments):
    """Return the seconds that the call took, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def profile_call(function, *arguments):
    """Return the seconds that the call took, and its peak increase of the resident set in megabytes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
    initial_megabytes = _read_status_megabytes("VmRSS")
    seconds, _ = time_call(function, *arguments)
    return seconds, _read_status_megabytes("VmHWM") - initial_megabytes


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _read_status_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000
