"""The `--json` option and the printing of results, for the commands of `cli` and of the tasks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_result(
    result: Any, as_json: bool, names: Sequence[str] = (), **files: Path | list[Path] | None
) -> None:
    """Print a command's result, and the files that it wrote, on standard output.

    Args:
        result: An object with `to_dict`, or a list of them.
        as_json: Whether to print one JSON value in place of text.
        names: The prefix of each result's text, if there are several results.
        **files: The paths that were written, by their label. None and empty lists are omitted.
    """
    paths_by_label = {
        label: [str(path) for path in _as_list(paths)] for label, paths in files.items() if paths
    }
    results = _as_list(result)
    if as_json:
        files_record = {"files": paths_by_label} if paths_by_label else {}
        records = [item.to_dict() | files_record for item in results]
        print(json.dumps(records if isinstance(result, list) else records[0]))
        return
    if len(names) > 1:
        results = [f"{name}: {item}" for name, item in zip(names, results, strict=True)]
    file_lines = [f"{label.capitalize()}: {', '.join(paths)}" for label, paths in paths_by_label.items()]
    print(*results, *file_lines, sep="\n")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
