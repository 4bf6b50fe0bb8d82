"""The tables of studies on a local Ray cluster."""

import tempfile
from pathlib import Path

from benchmarks.small_study import write_small_study
from sharpscape.storage.records import read_record
from tests.reference.cluster import ADDRESS, NetworkNamespace, build_study_command
from tests.reference.fault_injection import compute_max_relative_difference
from tests.reference.profiling import time_call

_LINEAR_NETWORK_SOURCE = """
from torch import nn

def build(classes, frames, bands):
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(frames * bands, classes))
"""


def benchmark_workers(data_directory):
    """A whole study of 8 runs on one-core workers, from the command to the report"""
    with tempfile.TemporaryDirectory() as name, NetworkNamespace() as namespace:
        directory = Path(name)
        grid = "width = 0.25\nseed = [0, 1, 2, 3]"
        study_file = write_small_study(directory, bands=32, grid=grid, sharpness="planes = 12")
        namespace.start_head()
        command_seconds = []
        run_seconds = []
        for worker_count in (1, 2):
            namespace.add_worker()
            output_directory = directory / str(worker_count)
            command = build_study_command(study_file, output_directory, "--ray", ADDRESS)
            command_seconds.append(time_call(namespace.run, *command)[0])
            modification_times = [path.stat().st_mtime for path in output_directory.glob("runs/*/*")]
            run_seconds.append(max(modification_times) - min(modification_times))
            difference = compute_max_relative_difference(directory / "1", output_directory)
            yield {
                "workers": worker_count,
                "the whole command": _format_speedup(command_seconds),
                "its runs, first to last": _format_speedup(run_seconds),
                "largest relative difference": f"{difference:.0e}",
            }


def _format_speedup(seconds):
    """Format the last time, with its speedup over the first."""
    return f"{seconds[-1]:.0f} s, {seconds[0] / seconds[-1]:.2f}×"


def benchmark_overhead(data_directory):
    """A study of 1,000 tiny runs: one epoch and one plane of a linear model, with one thread each"""
    with tempfile.TemporaryDirectory() as name, NetworkNamespace() as namespace:
        directory = Path(name)
        grid = f'network = "tiny:build"\nseed = {list(range(500))}'
        study_file = write_small_study(directory, grid=grid, epochs=1, sharpness="planes = 1")
        (directory / "tiny.py").write_text(_LINEAR_NETWORK_SOURCE)
        namespace.start_head()
        namespace.add_worker()
        for mode, options in {"here": [], "on one Ray worker": ["--ray", ADDRESS]}.items():
            output_directory = directory / mode
            command = [
                "env",
                "OMP_NUM_THREADS=1",
                *build_study_command(study_file, output_directory, *options),
            ]
            first_seconds, _ = time_call(namespace.run, *command)
            rerun_seconds, _ = time_call(namespace.run, *command)
            runs = read_record(output_directory / "results.json")["runs"]
            work_seconds = sum(run["history"][0]["seconds"] + run["sharpness"]["seconds"] for run in runs)
            yield {
                "where": mode,
                "time": f"{first_seconds:.0f} s",
                "training and measuring": f"{work_seconds:.0f} s",
                "all else, per run": f"{1000 * (first_seconds - work_seconds) / len(runs):.0f} ms",
                "when all is done already": f"{rerun_seconds:.0f} s",
            }
