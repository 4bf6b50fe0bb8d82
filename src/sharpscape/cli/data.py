"""The commands `init` and `data`."""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sharpscape.core.errors import InputError
from sharpscape.rendering.terminal import JsonOption, print_result
from sharpscape.tasks import registry
from sharpscape.tasks.datasets.options import DataOption, DatasetArgument, PatternOption, TableOption

if TYPE_CHECKING:
    from sharpscape.tasks.datasets.manifests.discovery import AmbiguousClassError
    from sharpscape.tasks.datasets.manifests.source import Source

logger = logging.getLogger(__name__)

_TaskOption = Annotated[str | None, typer.Option(help="audio or image.", show_default="by the files")]


def write_study_file(
    directory: Annotated[Path, typer.Argument(help="The directory of recordings or images.")],
    out: Annotated[Path, typer.Option(help="The study file to write.")] = Path("study.toml"),
    pattern: PatternOption = None,
    table: TableOption = None,
    label: Annotated[str | None, typer.Option(help="The column of --table that holds the classes.")] = None,
    parallel: Annotated[
        bool | None,
        typer.Option(
            help="Whether paths that differ only in their domain are one take.",
            show_default="if they may be",
        ),
    ] = None,
    task: _TaskOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented study file for a directory of recordings or images."""
    from sharpscape.tasks.datasets.manifests.discovery import AmbiguousClassError
    from sharpscape.tasks.datasets.study_template import write_study_template

    task_name = registry.detect_directory_task(directory, task)
    format_sections = registry.load_section_formatter(task_name)
    source = registry.load_source_class(task_name)(
        table=table, columns={"label": label} if label else {}, pattern=pattern, parallel=parallel
    )
    try:
        notes = write_study_template(directory, out, source, task_name, format_sections)
    except AmbiguousClassError as error:
        notes = write_study_template(directory, out, _prompt_for_source(error), task_name, format_sections)
    if as_json:
        print(json.dumps({"study": str(out), "notes": notes}))
    else:
        print(f"Check [data] in {out}, and then run: sharpscape study {out}")


def show_inventory(
    dataset: DatasetArgument,
    data: DataOption = None,
    pattern: PatternOption = None,
    table: TableOption = None,
    task: _TaskOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count the files by split, class and domain, and list problems; any gives exit status 1."""
    from sharpscape.tasks.datasets.inspection import inspect_dataset

    root, source = _resolve_source(dataset, data, pattern, table, task)
    if dataset.is_dir() and not (pattern or table):
        _log_default_layout(dataset, source)
    inventory = inspect_dataset(root, source)
    print_result(inventory, as_json)
    raise typer.Exit(1 if inventory.problems else 0)


def create_data_app() -> typer.Typer:
    app = typer.Typer(help="Check, fetch and simulate datasets.", no_args_is_help=True)
    for name, command in {"info": show_inventory, **registry.load_data_commands(_resolve_source)}.items():
        app.command(name)(command)
    return app


def _resolve_source(
    dataset: Path, data_directory: Path | None, pattern: str | None, table: str | None, task_name: str | None
) -> tuple[Path, "Source"]:
    """Return the dataset's root directory and its source. `pattern` and `table` override a study file."""
    from sharpscape.tasks.datasets.manifests.source import Source

    if not dataset.is_file():
        source_class = registry.load_source_class(registry.detect_directory_task(dataset, task_name))
        return dataset, source_class(pattern=pattern, table=table)

    from sharpscape.study.data_section import read_data_section

    study_task, source = read_data_section(dataset, data_directory)
    if not isinstance(source, Source) or task_name not in (None, study_task):
        raise InputError(f"{dataset} is a study of the task {study_task!r}, which this command does not take")
    return Path(source.path), replace(source, pattern=pattern or source.pattern, table=table or source.table)


def _log_default_layout(root: Path, source: "Source") -> None:
    """Log how `root` is read without a pattern or table, and which options would read it differently."""
    from sharpscape.tasks.datasets.manifests.discovery import require_default_source
    from sharpscape.tasks.datasets.manifests.manifest import load_manifest

    try:
        manifest = load_manifest(root, source)
    except InputError:
        require_default_source(
            root, source
        )  # Its error is more useful: it lists the options that read `root`.
        raise
    for note in manifest.notes:
        logger.info("%s", note)
    try:
        require_default_source(root, source)
    except InputError as error:
        logger.info("Each top directory is read as a class, but %s", error)


def _prompt_for_source(error: "AmbiguousClassError") -> "Source":
    """List the candidates and return the one that the user selects. Raise `InputError` without a terminal."""
    from rich.prompt import Prompt

    from sharpscape.core.progress import console

    candidates = {str(index + 1): candidate for index, candidate in enumerate(error.candidates)}
    console.print("The class could be read with:")
    for choice, candidate in candidates.items():
        console.print(f"  {choice}. {candidate}")
    no_choice_error = InputError(f"{error.reason}; run init again with the options of one candidate above")
    if not _is_interactive():
        raise no_choice_error
    console.print(f"A choice is needed: {error.reason}.")
    try:
        choice = Prompt.ask("Which is right?", console=console, choices=list(candidates))
    except EOFError:
        raise no_choice_error from None
    return candidates[choice].source


def _is_interactive() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))
