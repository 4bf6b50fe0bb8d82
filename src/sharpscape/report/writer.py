"""Writing a report: its tables, its figures and its self-contained page."""

from pathlib import Path

import pandas as pd

from sharpscape.rendering.figures import write_figures
from sharpscape.rendering.html import write_page
from sharpscape.report import outputs
from sharpscape.report.latex import write_latex_table
from sharpscape.report.page import build_page_values
from sharpscape.report.plots import FIGURES
from sharpscape.report.summary import (
    build_correlation_table,
    build_measure_correlation_table,
    build_ranking_table,
    build_summary_table,
    format_summary_table,
)
from sharpscape.report.tables import Results
from sharpscape.storage.csv_writing import write_csv
from sharpscape.storage.outputs import require_replaceable


def write_report(results: Results, output_directory: Path) -> None:
    """Write all outputs, and delete those of an earlier report for which `results` has no data.

    Raises:
        InputError: An output would replace a file that sharpscape did not write.
    """
    # Commands check this before their work too, but a study may have run for days since.
    require_replaceable(outputs.list_report_outputs(output_directory, is_study=results.record is not None))
    figure_uris = _write_figures(results, output_directory)
    _write_tables(results, output_directory)
    page_values = build_page_values(results, figure_uris)
    write_page(output_directory / outputs.PAGE_FILENAME, "report/page.html", **page_values)


def _write_figures(results: Results, output_directory: Path) -> dict[str, str]:
    """Write each figure as a PDF file, and return it as a data URI under its name."""
    figures = {}
    for name, draw_figure in FIGURES:
        outputs.get_figure_path(output_directory, name).unlink(missing_ok=True)
        figure = None if results.analysis.usable_runs.empty else draw_figure(results)
        if figure is not None:
            figures[name] = figure
    write_figures({outputs.get_figure_path(output_directory, name): figures[name] for name in figures})
    for figure in figures.values():
        figure.set_layout_engine("none")  # the SVG reuses the layout of the PDF
    return {name: figure.to_data_uri() for name, figure in figures.items()}


def _write_tables(results: Results, output_directory: Path) -> None:
    def replace_table(filename: str, table: pd.DataFrame | None) -> None:
        if table is None:
            (output_directory / filename).unlink(missing_ok=True)
        else:
            write_csv(table, output_directory / filename)

    has_runs = not results.analysis.usable_runs.empty
    if results.record is not None:
        replace_table(outputs.RUN_TABLE_FILENAME, results.table)
        replace_table(outputs.GROUP_TABLE_FILENAME, None if results.groups.empty else results.groups)
        measure_table = (
            build_measure_correlation_table(results) if has_runs and results.other_measures else None
        )
        replace_table(outputs.MEASURE_CORRELATIONS_FILENAME, measure_table)
    replace_table(
        outputs.CORRELATIONS_FILENAME, build_correlation_table(results.analysis) if has_runs else None
    )
    replace_table(outputs.RANKING_FILENAME, build_ranking_table(results))
    replace_table(outputs.SUMMARY_FILENAME, build_summary_table(results))
    write_latex_table(format_summary_table(results), output_directory / outputs.LATEX_SUMMARY_FILENAME)
