from fractions import Fraction
from typing import Literal

import numpy as np
import pytest
from pydantic import field_validator

from sharpscape import InputError
from sharpscape.core.validation import (
    Config,
    PositiveFloat,
    PositiveInteger,
    SampleSize,
    Seed,
    create_config,
    validate_value,
)


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (np.int64(3), PositiveInteger, 3),
        (np.uint64(2**64 - 1), Seed, 2**64 - 1),
        (np.float32(0.5), PositiveFloat, 0.5),
        (Fraction(1, 4), PositiveFloat, 0.25),
        (2, PositiveFloat, 2.0),
    ],
)
def test_validate_value_converts_numbers_to_builtin_types(value, annotation, expected):
    result = validate_value("x", value, annotation)
    assert result == expected
    assert type(result) is type(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        ("3", PositiveInteger, "x must be a valid integer, got '3'"),
        (True, PositiveInteger, "x must be a valid integer, got True"),
        (2.0, PositiveInteger, "x must be a valid integer, got 2.0"),
        (1, SampleSize, "x must be greater than or equal to 2, got 1"),
        (2**64, Seed, f"x must be less than {2**64}, got {2**64}"),
        (0.0, PositiveFloat, "x must be greater than 0, got 0.0"),
        (float("inf"), PositiveFloat, "x must be a finite number, got inf"),
        ("c", Literal["a", "b"], "x must be 'a' or 'b', got 'c'"),
    ],
)
def test_validate_value_names_parameter_and_value_in_error(value, annotation, message):
    with pytest.raises(InputError) as error:
        validate_value("x", value, annotation)
    assert str(error.value) == message


class ExampleConfig(Config):
    count: PositiveInteger
    radii: tuple[PositiveFloat, ...] = ()

    @field_validator("count")
    @classmethod
    def _require_even(cls, count):
        if count % 2:
            raise InputError(f"count must be even, got {count}")
        return count


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "count is missing"),
        ({"count": 3}, "count must be even, got 3"),
        ({"count": 2, "radii": [1, -1.0]}, "radii must be greater than 0, got -1.0"),
        ({"count": 2, "radius": 1}, "unknown option 'radius'"),
    ],
)
def test_create_config_names_field_in_error(values, message):
    with pytest.raises(InputError) as error:
        create_config(ExampleConfig, **values)
    assert str(error.value) == message
