"""Command options that take their defaults and help text from a config class."""

import re
from typing import Any

import typer
from pydantic import BaseModel


def create_option(
    config_class: type[BaseModel], field_name: str, *flags: str, repeatable: bool = False, **settings: Any
) -> Any:
    """Return the typer option for one field, to be used as the default of a command's parameter.

    A field name in backticks in the description is displayed as its flag. `repeatable` is for a parameter
    that is a list. `flags` and `settings` are passed to `typer.Option`, and override the field's.
    """
    field = config_class.model_fields[field_name]
    help_text = re.sub(r"`(\w+)`", lambda match: "--" + match[1].replace("_", "-"), field.description or "")
    default = settings.pop("default", field.default)
    if repeatable:
        help_text += " May be repeated."
        default = None if default is None else [default]
    settings.setdefault("help", help_text)
    return typer.Option(default, *flags, **settings)
