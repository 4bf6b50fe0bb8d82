"""The table of studies that are killed and resumed."""

import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.small_study import write_image_study, write_small_study
from tests.reference.fault_injection import kill_and_resume

_KILL_COUNT = 50  # for each kind of study
_STUDY_WRITERS = {"audio": write_small_study, "images, 3 folds, all measures": write_image_study}


def benchmark_kills(data_directory):
    """Studies that are killed at random times, against an uninterrupted one"""
    for study_name, write_study in _STUDY_WRITERS.items():
        with tempfile.TemporaryDirectory() as name:
            outcomes = kill_and_resume(write_study(Path(name)), Path(name), _KILL_COUNT)
        kill_counts = Counter(activity for outcome in outcomes for activity in outcome.activities)
        max_difference = max(outcome.max_relative_difference for outcome in outcomes)
        yield {
            "study": study_name,
            "kills during": ", ".join(f"{activity} {count}" for activity, count in kill_counts.items()),
            "kills that left an iteration's state": sum(outcome.state_file_count for outcome in outcomes),
            "studies": len(outcomes),
            "largest relative difference in a table": f"{max_difference:.0e}",
        }
