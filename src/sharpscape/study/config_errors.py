"""One-line messages for the validation errors of a study file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from sharpscape.core.errors import format_suggestion
from sharpscape.tasks.base import Task
from sharpscape.tuning.trial import TUNED_SETTINGS

_TOP_LEVEL = ""  # in place of a section's name


def explain_errors(
    errors: Sequence[ErrorDetails],
    file_class: type[BaseModel],
    section_classes: Mapping[str, type[BaseModel]],
    task_class: type[Task],
) -> str:
    """Explain the first error. Unknown keys come first, since a misspelled key also makes one missing."""
    for error in errors:
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            keys_by_section = {
                _TOP_LEVEL: [*file_class.model_fields, *task_class.model_fields],
                **{name: _list_keys(field.annotation) for name, field in task_class.model_fields.items()},
                **{name: _list_keys(section_class) for name, section_class in section_classes.items()},
            }
            return _explain_unknown_key(_get_key_path(error), keys_by_section)
    return _explain_invalid_value(errors[0], task_class)


def _list_keys(section_class: Any) -> list[str]:
    if dataclasses.is_dataclass(section_class):
        return [field.name for field in dataclasses.fields(section_class)]
    return list(getattr(section_class, "model_fields", ()))


def _get_key_path(error: ErrorDetails) -> list[str]:
    """Return the error's location without list indices."""
    return [part for part in error["loc"] if isinstance(part, str)]


def _explain_unknown_key(key_path: list[str], keys_by_section: Mapping[str, list[str]]) -> str:
    *sections, key = key_path
    expected_section = next((name for name, keys in keys_by_section.items() if key in keys), None)
    if expected_section is None:
        advice = format_suggestion(key, keys_by_section.get(".".join(sections), ()))
    elif expected_section == _TOP_LEVEL:
        advice = "it belongs above the first section"
    else:
        advice = f"it belongs under [{expected_section}]"
    return f"unknown key {'.'.join(key_path)!r}; {advice}"


def _explain_invalid_value(error: ErrorDetails, task_class: type[Task]) -> str:
    key_path = _get_key_path(error)
    # Any further parts name the members of a union.
    depth = 3 if key_path[:2] == ["grid", "options"] else 2
    key = ".".join(key_path[:depth])
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return f"[{key}] {message}" if key else message
    if key in task_class.key_requirements:
        return f"{key} {task_class.key_requirements[key]}"
    message = f"{key} is {error['input']!r}: {error['msg'][0].lower()}{error['msg'][1:]}"
    if key in (f"grid.{name}" for name in TUNED_SETTINGS):
        message += ', or "tuned"'
    return message
