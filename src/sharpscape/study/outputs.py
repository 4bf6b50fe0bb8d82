"""Checks of the output directory of a study or its report, before any work."""

from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.report.outputs import STUDY_RESULTS_SIGNATURE, list_report_outputs
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.status import PROGRESS_LOG_SIGNATURE
from sharpscape.storage.files import LOCK_FILENAME
from sharpscape.storage.outputs import LOCK_SIGNATURE, FileSignature, require_replaceable, require_writable


def require_study_directory(output_directory: Path, input_paths: list[Path]) -> None:
    study = StudyDirectory(output_directory)
    outputs = _list_study_outputs(study) | {study.lock_path: LOCK_SIGNATURE}
    require_replaceable(outputs | list_report_outputs(output_directory, is_study=True), input_paths)
    require_writable(study.runs_directory / LOCK_FILENAME)


def require_report_directory(output_directory: Path, source: Path) -> None:
    """`source` is a study's directory or a table. The report of another study is never replaced."""
    study = StudyDirectory(output_directory)
    outputs = list_report_outputs(output_directory, is_study=source.is_dir())
    require_replaceable(outputs | {study.lock_path: LOCK_SIGNATURE}, [source])
    has_study = any(signature.matches_file(path) for path, signature in _list_study_outputs(study).items())
    if has_study and not output_directory.samefile(source):
        raise InputError(f"{output_directory} is a study's directory; choose another --out")


def _list_study_outputs(study: StudyDirectory) -> dict[Path, FileSignature]:
    return {
        study.results_path: STUDY_RESULTS_SIGNATURE,
        study.partial_results_path: STUDY_RESULTS_SIGNATURE,
        study.progress_path: PROGRESS_LOG_SIGNATURE,
    }
