from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpscape import InputError
from sharpscape.storage.csv_numbers import parse_measurements, parse_settings

PATH = Path("table.csv")


def parse_as_measurements(cells, has_decimal_comma=False):
    columns, _ = parse_measurements(PATH, {"value": dict(enumerate(cells))}, has_decimal_comma)
    return list(columns["value"].values())


def parse_as_settings(cells, has_decimal_comma=False):
    return list(parse_settings(PATH, "value", dict(enumerate(cells)), has_decimal_comma, True).values())


parametrize_parsers = pytest.mark.parametrize("parse_cells", [parse_as_measurements, parse_as_settings])


@parametrize_parsers
@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    decimal_mark=st.sampled_from(".,"),
    minus_sign=st.sampled_from("-−"),
)
def test_parser_inverts_repr(parse_cells, values, decimal_mark, minus_sign):
    cells = [repr(value).replace(".", decimal_mark).replace("-", minus_sign) for value in values]
    assert parse_cells(cells, has_decimal_comma=decimal_mark == ",") == values


@parametrize_parsers
@given(
    small=st.integers(100, 999),
    large=st.integers(1000, 999_999),
    sign=st.sampled_from([1, -1]),
    separator=st.sampled_from(",."),
)
def test_parser_rejects_thousands_separator(parse_cells, small, large, sign, separator):
    cells = [f"{sign * value:,}".replace(",", separator) for value in (small, large)]
    with pytest.raises(InputError, match=f"ambiguous.*write {sign * large} or"):
        parse_cells(cells)


@given(st.lists(st.integers(-(2**64), 2**64), min_size=1))
def test_parse_settings_keeps_every_digit_of_integer(seeds):
    assert parse_as_settings(map(str, seeds)) == seeds


@parametrize_parsers
@settings(max_examples=100)
@given(cells=st.lists(st.text("019.,-−+e%_ nai²１", max_size=6), max_size=3))
def test_parser_raises_only_input_error(parse_cells, cells):
    with suppress(InputError):
        assert len(parse_cells(cells)) == len(cells)
