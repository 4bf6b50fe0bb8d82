"""A study's progress log, and its status as another process sees it. Imports stay light for a quick reply."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sharpscape.core.errors import InputError
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.storage.files import is_directory_locked, write_atomically
from sharpscape.storage.outputs import build_record_signature
from sharpscape.storage.records import dump_record, parse_json, parse_record
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys

PROGRESS_LOG_SIGNATURE = build_record_signature("runs")

_MAX_LISTED_RUNS = 60  # about a screen; a larger study lists only its failed and unfinished runs

type RunState = Literal["done", "failed", "running", "stopped", "waiting"]


class ProgressLog:
    """progress.jsonl: a line with the runs' IDs and names, then a line for each run that ends."""

    def __init__(self, study: StudyDirectory, names_by_run_id: Mapping[str, str]) -> None:
        self._path = study.progress_path
        for run_id in names_by_run_id:
            study.get_run(run_id).activity_path.unlink(missing_ok=True)
        header = dump_record({"runs": list(names_by_run_id.items())}, with_checksum=True)
        with write_atomically(self._path) as partial_path:
            partial_path.write_text(header + "\n", encoding="utf-8")

    def append_outcome(self, run_id: str, detail: str, is_failed: bool, seconds_left: float | None) -> None:
        """`detail` is the run's result in a few words, or the cause of its failure."""
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([run_id, detail, is_failed, seconds_left]) + "\n")


@declare_keys(("run", "run_id"), "name", "state", "detail")
@dataclass(frozen=True)
class RunStatus:
    run_id: str
    name: str
    state: RunState
    detail: str

    def __str__(self) -> str:
        line = f"{self.state:8} {self.name}"
        return f"{line}: {self.detail}" if self.detail else line


@declare_keys(("running", "is_running"), "seconds_left", "runs")
@dataclass(frozen=True)
class StudyStatus(Result):
    is_running: bool
    seconds_left: float | None  # as estimated when the last run ended
    runs: tuple[RunStatus, ...]

    def __str__(self) -> str:
        if not self.runs:
            return "The study is preparing its data."
        listed_runs = list(self.runs)
        if len(listed_runs) > _MAX_LISTED_RUNS:
            listed_runs = [run for run in listed_runs if run.state not in ("done", "waiting")]
        state_counts = Counter(run.state for run in self.runs)
        totals = ", ".join(f"{count:,} {state}" for state, count in state_counts.items())
        return "\n".join([*map(str, listed_runs[:_MAX_LISTED_RUNS]), f"{totals}. {self._describe_state()}"])

    def _describe_state(self) -> str:
        if self.is_running and self.seconds_left:
            return f"The study is running, with about {self.seconds_left / 60:.0f} min left."
        if self.is_running:
            return "The study is running."
        if all(run.state == "done" for run in self.runs):
            return "All its runs are finished."
        return "The study is not running; the same command resumes it."


def read_status(study_directory: Path) -> StudyStatus:
    study = StudyDirectory(study_directory)
    is_running = is_directory_locked(study.path)
    if not PROGRESS_LOG_SIGNATURE.matches_file(study.progress_path):
        if is_running:
            return StudyStatus(is_running=True, seconds_left=None, runs=())
        raise InputError(
            f"no study has begun its runs in {study.path}; give the directory that was its --out"
        )

    header, *lines = study.progress_path.read_bytes().split(b"\n")
    outcomes: dict[str, tuple[RunState, str]] = {}
    seconds_left = None
    for line in lines:
        with suppress(ValueError, TypeError):  # the last line may be partly written
            run_id, detail, is_failed, seconds_left = parse_json(line)
            detail = detail.removeprefix("failed: ")  # release 0.1.0 stored this prefix
            outcomes[run_id] = "failed" if is_failed else "done", detail

    runs = []
    for run_id, name in parse_record(header, study.progress_path)["runs"]:
        state, detail = outcomes.get(run_id) or _read_activity(study.get_run(run_id), is_running)
        runs.append(RunStatus(run_id, name, state, detail))
    return StudyStatus(is_running, seconds_left if is_running else None, tuple(runs))


def _read_activity(run: RunDirectory, is_study_running: bool) -> tuple[RunState, str]:
    """Return the state and the activity of a run that has not ended."""
    try:
        activity = run.activity_path.read_text(encoding="utf-8")
    except FileNotFoundError:
        return "waiting", ""
    return "running" if is_study_running else "stopped", activity
