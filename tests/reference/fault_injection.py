"""Killing a study at random times, and comparing its results with those of an uninterrupted one."""

import multiprocessing
import random
import signal
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

from sharpscape.results.status import read_status
from sharpscape.study.runner import run_study
from tests.reference.profiling import time_call

_MAX_KILLS_PER_STUDY = 5
_MAX_DELAY_FRACTION = 0.3  # of an uninterrupted study's time, before a kill


class KillOutcome(NamedTuple):
    activities: list[str]  # what the study was doing at each kill
    max_relative_difference: float  # from the uninterrupted study
    state_file_count: int  # kills that left the state of a Hessian, adaptive or Keskar measure


def compute_max_relative_difference(first_directory, second_directory):
    """Compare two studies' results.csv, without timings. Asserts that they agree within 0.1%."""
    tables = [
        pd.read_csv(directory / "results.csv").drop(columns=["seconds_per_epoch", "peak_memory_mb"])
        for directory in (first_directory, second_directory)
    ]
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)
    first, second = (table.select_dtypes("number").to_numpy() for table in tables)
    return np.nanmax(np.abs(first - second) / np.abs(first).clip(1e-9))


def kill_and_resume(study_file, directory, kills):
    """Run the study in new subdirectories of `directory` until that many kills have interrupted it.

    Returns:
        A `KillOutcome` for each subdirectory.
    """
    context = multiprocessing.get_context("forkserver")
    # So that the kills interrupt the study, and not its imports.
    context.set_forkserver_preload([__name__, "torch._dynamo"])

    def run_until_timeout(output_directory, timeout=None):
        """Return whether the study finished before it was killed."""
        process = context.Process(target=_run_study_with_frequent_saves, args=(study_file, output_directory))
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode == 0

    reference_directory = directory / "uninterrupted"
    run_until_timeout(reference_directory, 0)  # starts the fork server, which must not be timed
    study_seconds, _ = time_call(run_until_timeout, reference_directory)

    generator = random.Random(0)
    outcomes = []
    remaining_kill_count = kills
    while remaining_kill_count:
        output_directory = directory / f"killed-{len(outcomes)}"
        activities = []
        state_file_count = 0
        for _ in range(min(remaining_kill_count, _MAX_KILLS_PER_STUDY)):
            if run_until_timeout(output_directory, generator.uniform(0, _MAX_DELAY_FRACTION * study_seconds)):
                break
            activities.append(_read_interrupted_activity(output_directory))
            state_file_count += any(output_directory.glob("runs/*/unfinished-*.safetensors"))
        else:
            run_until_timeout(output_directory)
        difference = compute_max_relative_difference(reference_directory, output_directory)
        outcomes.append(KillOutcome(activities, difference, state_file_count))
        remaining_kill_count -= len(activities)
    return outcomes


def _run_study_with_frequent_saves(study_file, output_directory):
    """A small study's measures end before the default interval, and would start again instead of resuming."""
    with patch("sharpscape.measures.state_file.SAVE_INTERVAL_SECONDS", 0):
        run_study(study_file, output_directory)


def _read_interrupted_activity(output_directory):
    if not (output_directory / "progress.jsonl").exists():
        return "start"
    runs = read_status(output_directory).runs
    for run in runs:
        if run.state == "stopped":
            return run.detail.partition(",")[0]
    return "report" if runs[-1].state == "done" else "start"
