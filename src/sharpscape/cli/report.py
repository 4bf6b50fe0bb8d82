"""The command `report`, and the printing of a study's findings."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sharpscape.core.errors import InputError
from sharpscape.rendering.terminal import JsonOption

if TYPE_CHECKING:
    from sharpscape.report.tables import Results


def _create_column_option(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Columns of a table")


def create_report(
    source: Annotated[
        Path, typer.Argument(help="A study's directory, or a table of results from elsewhere.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="For the report.", show_default="the study's, or out/NAME")
    ] = None,
    measures: Annotated[
        str | None, _create_column_option("Measures, such as A,B; the first is compared with the others.")
    ] = None,
    target: Annotated[str | None, _create_column_option("What the measures should predict.")] = None,
    sharpness: Annotated[str | None, _create_column_option("Each model's sharpness.")] = None,
    id: Annotated[
        str | None, _create_column_option("Accuracies on seen domains, such as A,B,C; averaged.")
    ] = None,
    ood: Annotated[str | None, _create_column_option("Accuracies on unseen domains; averaged.")] = None,
    factors: Annotated[
        str | None, _create_column_option("Rows equal in all of these are one configuration.")
    ] = None,
    sd: Annotated[
        str | None, _create_column_option("The standard deviation of sharpness between planes.")
    ] = None,
    planes: Annotated[
        int, _create_column_option("How many planes that is over; with 1 it is a standard error.")
    ] = 1,
    higher_is_better: Annotated[
        str | None, _create_column_option("Measures or the target whose higher values are better.")
    ] = None,
    lower_is_better: Annotated[
        str | None, _create_column_option("Measures or the target whose lower values are better.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write the statistics, figures and page for a finished study or a table. It never runs a model."""
    from sharpscape.report.external_table import read_external_table
    from sharpscape.report.table_columns import TableColumns
    from sharpscape.report.tables import Results
    from sharpscape.report.writer import write_report
    from sharpscape.storage.files import lock_directory
    from sharpscape.study.outputs import require_report_directory

    columns = TableColumns(
        sharpness, id, ood, factors, sd, planes, measures, target, higher_is_better, lower_is_better
    )
    if source.is_dir() and columns != TableColumns():
        raise InputError(f"{source} is a directory; to choose columns, give a table such as its results.csv")
    if sharpness or measures:
        results = read_external_table(source, columns)
        output_directory = out or Path("out", source.stem)
    elif source.is_file() or columns != TableColumns():
        raise InputError(
            "for a table, name its columns with --measures and --target, or with --sharpness, --id and --ood"
        )
    else:
        results = Results.read(source)
        output_directory = out or source
    require_report_directory(output_directory, source)
    with lock_directory(output_directory):
        write_report(results, output_directory)
    print_results(results, output_directory, as_json)


def print_results(results: "Results", output_directory: Path, as_json: bool) -> None:
    from sharpscape.report.findings import build_findings
    from sharpscape.report.outputs import PAGE_FILENAME, RUN_TABLE_FILENAME, SUMMARY_FILENAME
    from sharpscape.storage.serialization import to_json_value

    table_path = output_directory / (RUN_TABLE_FILENAME if results.record else SUMMARY_FILENAME)
    report_path = output_directory / PAGE_FILENAME
    findings = build_findings(results)
    if as_json:
        output = {"table": str(table_path), "report": str(report_path), "findings": findings}
        print(json.dumps(to_json_value(output | results.to_dict())))
    else:
        print(*findings, f"Table:  {table_path}", f"Report: {report_path}", sep="\n")
