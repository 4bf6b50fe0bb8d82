"""The names of the files in a study's directory and in each run's directory."""

from dataclasses import dataclass
from pathlib import Path

from sharpscape.storage.files import LOCK_FILENAME
from sharpscape.training.directory import TrainingDirectory


@dataclass(frozen=True)
class RunDirectory(TrainingDirectory):
    """The directory of one run of a study, or the `--out` of `sharpscape train`."""

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def training_path(self) -> Path:
        return self.path / "training.json"

    @property
    def origin_path(self) -> Path:
        return self.path / "origin.json"

    @property
    def training_digests_path(self) -> Path:
        return self.path / "heard.json"

    @property
    def recipe_path(self) -> Path:
        return self.path / "recipe.json"

    @property
    def recipe_report_path(self) -> Path:
        return self.path / "recipe.html"

    @property
    def tuning_progress_path(self) -> Path:
        return self.path / "unfinished-tuning.json"

    @property
    def failure_path(self) -> Path:
        return self.path / "failure.txt"

    @property
    def activity_path(self) -> Path:
        return self.path / "activity.txt"

    @property
    def lock_path(self) -> Path:
        return self.path / LOCK_FILENAME

    @property
    def tensorboard_directory(self) -> Path:
        return self.path / "tensorboard"

    @property
    def history_path(self) -> Path:
        """Written only by `sharpscape train`."""
        return self.path / "run.json"

    @property
    def curves_path(self) -> Path:
        """Written only by `sharpscape train`."""
        return self.path / "curves.png"

    def get_artifact_path(self, kind: str, fingerprint: str) -> Path:
        """Return the path of an evaluation or measurement. `fingerprint` covers all of its inputs."""
        return self.path / f"{kind}-{fingerprint}.json"

    def get_resume_path(self, kind: str, fingerprint: str) -> Path:
        """Return the path of the partial state of the artifact with the same arguments."""
        return self.path / f"unfinished-{kind}-{fingerprint}.json"

    def get_predictions_path(self, fingerprint: str) -> Path:
        return self.path / f"predictions-{fingerprint}.csv"

    @property
    def cache_directory(self) -> Path:
        """The default cache of its study, or else that of the commands."""
        parent = self.path.resolve().parent
        study = StudyDirectory(parent.parent)
        return study.cache_directory if parent == study.runs_directory else COMMAND_CACHE_DIRECTORY

    def is_finished(self) -> bool:
        """Return whether this is a run whose training has ended."""
        return self.training_path.is_file()


@dataclass(frozen=True)
class StudyDirectory:
    """The `--out` of a study. The files of its report are named in `report.outputs`."""

    path: Path

    @property
    def results_path(self) -> Path:
        return self.path / "results.json"

    @property
    def partial_results_path(self) -> Path:
        return self.path / "unfinished-results.jsonl"

    @property
    def progress_path(self) -> Path:
        return self.path / "progress.jsonl"

    @property
    def lock_path(self) -> Path:
        return self.path / LOCK_FILENAME

    @property
    def runs_directory(self) -> Path:
        return self.path / "runs"

    @property
    def cache_directory(self) -> Path:
        """The default location of the task's preprocessed data."""
        return self.path / "features"

    def get_run(self, run_id: str) -> RunDirectory:
        return RunDirectory(self.runs_directory / run_id)

    def find_runs(self) -> list[RunDirectory]:
        """Return the runs on disk, including those that the current grid no longer has."""
        return [RunDirectory(path) for path in sorted(self.runs_directory.glob("*/"))]

    def is_finished(self) -> bool:
        """Return whether a study has completed here at least once."""
        return self.results_path.is_file()


# For the commands that take data outside a study. It is relative to the working directory.
COMMAND_CACHE_DIRECTORY = StudyDirectory(Path("out")).cache_directory


def get_weights_file(path: Path) -> Path:
    """Return the model's file if `path` is a run's directory, and otherwise `path`."""
    return RunDirectory(path).model_path if path.is_dir() else path
