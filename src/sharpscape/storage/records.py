"""JSON files with a format version and an optional checksum."""

import json
import tomllib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sharpscape.core.errors import CorruptFileError, InputError
from sharpscape.storage.files import write_atomically
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record, to_json_value

FORMAT_VERSION = 1
MAX_NESTING_DEPTH = 64  # levels of JSON or TOML; far below what would overflow the stack of recursive code


def write_record(path: Path, record: Record, with_checksum: bool = False) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(dump_record(record, with_checksum), encoding="utf-8")


def read_record(path: Path) -> Record:
    return parse_record(path.read_bytes(), path)


def dump_record(record: Record, with_checksum: bool = False) -> str:
    """Serialize `record` after its format version. It is indented for editing unless it has a checksum."""
    content = to_json_value({key: value for key, value in record.items() if key != "format_version"})
    versioned = {"format_version": FORMAT_VERSION, **content}
    if with_checksum:
        return json.dumps(versioned | {"checksum": compute_fingerprint(content)})
    return json.dumps(versioned, indent=1)


def parse_record(text: str | bytes, source: Path) -> Record:
    """Parse the output of `dump_record`, and verify and remove its format version and checksum.

    Raises:
        CorruptFileError: `text` is not a record, or its checksum differs.
        InputError: A later release wrote it.
    """
    try:
        record = parse_json(text)
    except ValueError as error:
        raise CorruptFileError(source, str(error)) from None
    if not isinstance(record, dict) or "format_version" not in record:
        raise CorruptFileError(source, "it has no format_version, so sharpscape may not have written it")
    version = record.pop("format_version")
    if type(version) is not int or version < 1:
        raise CorruptFileError(source, f"its format_version is {version!r}")
    if version != FORMAT_VERSION:
        raise InputError(f"{source} has format version {version}; upgrade sharpscape to read it")
    if "checksum" in record:
        checksum = record.pop("checksum")
        if checksum != compute_fingerprint(record):
            raise CorruptFileError(source, "its checksum differs")
    return record


def parse_json(text: str | bytes) -> Any:
    return parse_with_depth_limit(json.loads, text)


def parse_with_depth_limit[T](parse: Callable[[T], Any], text: T) -> Any:
    """Call a JSON or TOML parser. Raises `ValueError` if the value exceeds `MAX_NESTING_DEPTH`."""
    depth_error = ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")
    try:
        value = parse(text)
    except RecursionError:
        raise depth_error from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        character = error.doc[error.pos : error.pos + 1]
        if character.isascii():
            raise
        # Copied text often has a no-break space or a typographic quote, which an editor does not reveal.
        name = unicodedata.name(character, ascii(character))
        raise ValueError(f"{error}; the character there is {name}") from None
    containers: list[Any] = [[value]]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if type(child) in (dict, list)
        ]
    if containers:
        raise depth_error
    return value
