"""The names of the files that a report writes or deletes, and the signatures that identify them."""

from pathlib import Path

from sharpscape.report.plots import FIGURES
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.outputs import (
    FileSignature,
    build_figure_signature,
    build_page_signature,
    build_record_signature,
)

PAGE_FILENAME = "report.html"
RUN_TABLE_FILENAME = "results.csv"
GROUP_TABLE_FILENAME = "groups.csv"
SUMMARY_FILENAME = "summary.csv"
LATEX_SUMMARY_FILENAME = "summary.tex"
CORRELATIONS_FILENAME = "correlations.csv"
RANKING_FILENAME = "ranking.csv"
MEASURE_CORRELATIONS_FILENAME = "measure_correlations.csv"

STUDY_RESULTS_SIGNATURE = build_record_signature("title")

_PAGE_SIGNATURE = build_page_signature(rb"[^<]*")
_SUMMARY_SIGNATURES = {
    SUMMARY_FILENAME: FileSignature(
        rb'(?:(?:"[^"]*"|[^"\n])*,)?runs'  # the factors and the run count, and then either
        rb"(?:,(?:sharpness_mean,sharpness_sd"  # the default primary measure,
        rb"|(?P<measure>[^,\n]+)_mean,(?P=measure)_sd,(?:id|ood)_accuracy_mean)"  # or another one,
        rb'(?:,[^\n]*_sd"?)?\r?\n'  # with the remaining statistics,
        rb"|\r?\n\Z"  # or the end of the file, if no run has a result, all as in release 0.1.0;
        rb"|(?:,[^\n]*)?,configuration_id\r?\n)"  # or any statistics, and the last column of this release
    ),
    LATEX_SUMMARY_FILENAME: FileSignature(
        rb"% Mean and standard deviation over seeds(?: and folds)?\. Needs "
    ),
    RANKING_FILENAME: FileSignature(rb"target,measure,configurations,pearson,pearson_low,"),
    CORRELATIONS_FILENAME: FileSignature(rb"method,held_fixed,accuracy,value,low,high,configurations\b"),
}
_STUDY_SIGNATURES = {
    MEASURE_CORRELATIONS_FILENAME: FileSignature(rb"measure,method,held_fixed,accuracy,value,low,high,"),
    RUN_TABLE_FILENAME: FileSignature(
        rb"run,name,configuration,.*?,sharpness_status,saturated,lower_point_found,"
    ),
    GROUP_TABLE_FILENAME: FileSignature(rb"run,name,group,sharpness,sharpness_stderr,sharpness_low,"),
}


def get_figure_path(directory: Path, figure_name: str) -> Path:
    return directory / "figures" / f"{figure_name}.pdf"


def list_report_outputs(directory: Path, is_study: bool) -> dict[Path, FileSignature]:
    """Map each output to its signature. The report on an external table has no tables of runs and groups."""
    page_path = directory / PAGE_FILENAME
    table_signatures = _SUMMARY_SIGNATURES | _STUDY_SIGNATURES if is_study else _SUMMARY_SIGNATURES
    has_study = STUDY_RESULTS_SIGNATURE.matches_file(StudyDirectory(directory).results_path)
    figure_signature = build_figure_signature(has_study or _PAGE_SIGNATURE.matches_file(page_path))
    return {
        page_path: _PAGE_SIGNATURE,
        **{directory / filename: signature for filename, signature in table_signatures.items()},
        **{get_figure_path(directory, figure.name): figure_signature for figure in FIGURES},
    }
