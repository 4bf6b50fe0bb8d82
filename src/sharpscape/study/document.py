"""A study file as a TOML document, before it is validated."""

import tomllib
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.core.validation import validate_value
from sharpscape.results.schema import DEFAULT_TASK
from sharpscape.storage.files import read_text
from sharpscape.storage.records import parse_with_depth_limit
from sharpscape.storage.serialization import Record


def read_document(path: Path) -> Record:
    text = read_text(path)
    try:
        return parse_with_depth_limit(tomllib.loads, text)
    except ValueError as error:
        hint = "; write paths with / in place of \\" if _is_escape_error(error) else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None


def _is_escape_error(error: ValueError) -> bool:
    """Only the text of tomllib's error identifies an invalid backslash escape, as in a Windows path."""
    return "'\\'" in str(error) or "hex" in str(error)


def get_task_name(document: Record) -> str:
    data_section = document.get("data")
    has_function = isinstance(data_section, dict) and "function" in data_section
    return validate_value("task", document.get("task", "function" if has_function else DEFAULT_TASK), str)
