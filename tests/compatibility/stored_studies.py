"""Running a study that release 0.1.0 stored, and comparing its files before and after."""

import pandas as pd

from sharpscape.study.runner import run_study

# Rewritten whenever a study runs.
ADDED_ARTIFACTS = ("log-loss-", "baselines-")  # which a study of release 0.1.0 gains
TRANSIENT_FILENAMES = ("origin.json", "lock", "activity.txt")


def rerun_study(study_directory):
    """Run the study, and return its results.csv."""
    run_study(study_directory / "study.toml", study_directory / "out", device="cpu")
    return read_results_table(study_directory)


def read_results_table(study_directory):
    return pd.read_csv(study_directory / "out/results.csv", dtype={"run": str, "configuration": str})


def get_artifact_times(study_directory):
    """Return each artifact's modification time, which changes if it is recomputed."""
    runs_directory = study_directory / "out/runs"
    return {
        path.relative_to(runs_directory).as_posix(): path.stat().st_mtime_ns
        for path in runs_directory.rglob("*")
        if path.is_file()
        and path.name not in TRANSIENT_FILENAMES
        and not path.name.startswith(ADDED_ARTIFACTS)
    }
