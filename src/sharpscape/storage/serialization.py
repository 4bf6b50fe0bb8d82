"""Conversion between objects and JSON records, with the keys that each class declares as literals."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sharpscape.core.errors import CorruptFileError
from sharpscape.core.fallbacks import Fallback

if TYPE_CHECKING:
    from pydantic import TypeAdapter

type Record = dict[str, Any]

_MAX_DETAIL_LENGTH = 200  # characters of a validation error, which may quote a whole record


@dataclasses.dataclass(frozen=True)
class _RecordFormat:
    attributes: Mapping[str, str]  # by stored key, in stored order
    unstored: frozenset[str]
    omitted_defaults: Mapping[str, Any]  # by stored key


_EMPTY_FORMAT = _RecordFormat({}, frozenset(), {})


def declare_keys[T](
    *keys: str | tuple[str, str], unstored: Iterable[str] = (), omit_if_default: Iterable[str] = ()
) -> Callable[[type[T]], type[T]]:
    """Return a decorator that declares the stored keys of a dataclass or a pydantic model.

    Args:
        keys: In stored order, after those of the base class. Each is `"key"`, if the attribute has that
            name, or `("key", "attribute")`. A key may name a property, which is written but not read.
            A pydantic class is read by its own validation, so a pair also needs `Field(alias="key")`.
        unstored: The fields that are not written. They need defaults if the class is read.
        omit_if_default: The keys that are not written while their field has its default. A new option
            is listed here so that it does not change existing hashes.

    Raises:
        TypeError: A key names no attribute, or a field is neither stored nor in `unstored`. A renamed
            or added field therefore fails at import, and cannot change a file or a hash.
    """

    def decorate_class(cls: Any) -> type[T]:
        inherited = getattr(cls, "__record_format__", _EMPTY_FORMAT)
        attributes = dict(inherited.attributes)
        attributes.update((key, key) if isinstance(key, str) else key for key in keys)
        defaults = _get_field_defaults(cls)
        record_format = _RecordFormat(
            attributes=attributes,
            unstored=inherited.unstored.union(unstored),
            omitted_defaults={
                **inherited.omitted_defaults,
                **{key: defaults[attributes[key]] for key in omit_if_default},
            },
        )
        _check_format(cls, record_format, defaults.keys())
        cls.__record_format__ = record_format
        if dataclasses.is_dataclass(cls):
            _set_aliases(cls, attributes)
        return cls

    return decorate_class


def to_record(value: object) -> Record:
    """Convert an instance of a class with `declare_keys` to strict JSON."""
    record_format: _RecordFormat | None = getattr(type(value), "__record_format__", None)
    if record_format is None:
        raise TypeError(f"{type(value).__name__} has no stored keys; decorate it with declare_keys")
    defaults = record_format.omitted_defaults
    record = {}
    for key, attribute in record_format.attributes.items():
        item = getattr(value, attribute)
        if key not in defaults or item != defaults[key]:
            record[key] = to_json_value(item)
    return record


def to_json_value(value: Any) -> Any:
    """Convert arrays, tuples and classes with `declare_keys` to lists and dicts, at any depth.

    JSON has no infinity or NaN, so they become the strings that `float` parses.
    """
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if hasattr(value, "__record_format__") or dataclasses.is_dataclass(value):
        return to_record(value)
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return to_json_value(value.tolist())
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return value


def decode_float(value: float | str | None) -> float | None:
    """Convert a JSON number, or the string that `to_json_value` writes for infinity or NaN, to a float."""
    return None if value is None else float(value)


def from_record[T](record_type: type[T], record: object, source: Path) -> T:
    """Validate `record`, which was read from `source`, against the annotations of `record_type`.

    Unknown keys are ignored, and a missing key takes its field's default.

    Raises:
        CorruptFileError: A key is missing or has an invalid value.
    """
    # Importing pydantic is slow, and many commands only write records.
    from pydantic import ValidationError

    from sharpscape.core.validation import format_validation_error

    try:
        return _get_type_adapter(record_type).validate_python(record)  # type: ignore[arg-type]
    except ValidationError as error:
        detail = format_validation_error(error.errors()[0])
        raise CorruptFileError(source, textwrap.shorten(detail, _MAX_DETAIL_LENGTH)) from None


@cache
def _get_type_adapter(record_type: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(record_type)


def _get_field_defaults(cls: Any) -> dict[str, Any]:
    """Return the default of each field, or a sentinel for a required one."""
    pydantic_fields = getattr(cls, "__pydantic_fields__", None)
    if pydantic_fields is not None:
        return {name: field.get_default(call_default_factory=True) for name, field in pydantic_fields.items()}
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
    }


def _set_aliases(cls: Any, attributes: Mapping[str, str]) -> None:
    """Put each stored key in its field's metadata, from which pydantic takes the alias."""
    keys = {attribute: key for key, attribute in attributes.items() if attribute != key}
    for field in dataclasses.fields(cls):
        if field.name in keys:
            field.metadata = MappingProxyType({**field.metadata, "alias": keys[field.name]})


def _check_format(cls: type, record_format: _RecordFormat, field_names: Iterable[str]) -> None:
    declared_names = record_format.unstored.union(record_format.attributes.values())
    unknown_names = [name for name in declared_names.difference(field_names) if not hasattr(cls, name)]
    if unknown_names:
        raise TypeError(
            f"declare_keys names {sorted(unknown_names)}, which {cls.__name__} lacks; "
            'after renaming an attribute, keep its stored key with ("key", "attribute")'
        )
    undeclared_names = [name for name in field_names if name not in declared_names]
    if undeclared_names:
        raise TypeError(
            f"{cls.__name__} has the fields {undeclared_names}, which declare_keys does not name; "
            "give each a key, or list it in unstored"
        )


declare_keys("kind", "action", "cause")(Fallback)  # core cannot import this module
