"""Rendering self-contained HTML pages from Jinja templates, with all values escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sharpscape.storage.files import write_atomically


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template`, a path relative to the `sharpscape` package, to `path`."""
    loader = PackageLoader("sharpscape", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["format_value"] = _format_value
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(environment.get_template(template).render(**values), encoding="utf-8")


def _format_value(value: Any, spec: str = "") -> str:
    """Apply the format `spec`, or return a dash for None, NaN and pandas' NA."""
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")
    return "–" if is_missing else format(value, spec)
