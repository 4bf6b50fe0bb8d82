"""Validation of arguments and settings with pydantic: the shared types, and errors as `InputError`."""

from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from sharpscape.core.errors import InputError


def _convert_scalar(value: object) -> object:
    """Convert a NumPy scalar to the built-in type, which pydantic's strict mode accepts."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    return value


# Neither accepts a string or a bool. `Float` converts an integer to a float.
Integer = Annotated[int, Strict(), BeforeValidator(_convert_scalar)]
Float = Annotated[float, Strict(), Field(allow_inf_nan=False), BeforeValidator(_convert_scalar)]

PositiveInteger = Annotated[Integer, Field(ge=1)]
SampleSize = Annotated[Integer, Field(ge=2, le=2**62)]  # a variance needs two examples; NumPy needs an int64
PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegativeFloat = Annotated[Float, Field(ge=0)]
Seed = Annotated[Integer, Field(ge=0, lt=2**64)]  # the range of torch.Generator.manual_seed


class Config(BaseModel):
    """Base class of immutable, validated settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def create_config[T](config_class: Callable[..., T], /, **values: Any) -> T:
    """Call the constructor of a pydantic model or dataclass.

    Raises:
        InputError: A value is invalid. The message names the field and the value.
    """
    try:
        return config_class(**values)
    except ValidationError as error:
        raise InputError(format_validation_error(error.errors()[0])) from None


def validate_value(name: str, value: object, annotation: Any) -> Any:
    """Return the argument `name` as an instance of `annotation`, such as `PositiveFloat` or a `Literal`.

    Raises:
        InputError: `value` is invalid. The message names the argument and the value.
    """
    try:
        return _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(format_validation_error(error.errors()[0], name)) from None


def format_validation_error(error: ErrorDetails, name: str | None = None) -> str:
    """Format one error as "planes must be a valid integer, got 'a'". `name` defaults to the field's path."""
    if name is None:
        name = ".".join(part for part in error["loc"] if isinstance(part, str))
    context: Mapping[str, Any] = error.get("ctx", {})
    if error["type"] == "value_error":
        return str(context["error"])
    if error["type"] == "missing":
        return f"{name} is missing"
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown option {name!r}"
    requirement = error["msg"].replace("Input should", "must", 1)
    if requirement == error["msg"]:
        return f"{name}: {requirement}, got {error['input']!r}"
    upper_bound = context.get("lt", context.get("le"))
    if isinstance(upper_bound, int):  # pydantic's message rounds it to a float
        requirement = f"{requirement.rpartition(' ')[0]} {upper_bound}"
    return f"{name} {requirement}, got {error['input']!r}"


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
