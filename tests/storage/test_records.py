from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sharpscape
from sharpscape import InputError, Recipe
from sharpscape.core.errors import CorruptFileError
from sharpscape.report.tables import Results
from sharpscape.storage.records import dump_record, parse_record
from sharpscape.study.config import read_study

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('aé"\n'),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text("ab"), values, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("depth", [100, 5000, 500_000])
@pytest.mark.parametrize(
    "load",
    [Recipe.load, sharpscape.Surface.load, sharpscape.Sharpness.load, lambda path: Results.read(path.parent)],
    ids=["recipe", "surface", "sharpness", "study"],
)
def test_load_rejects_deep_nesting(tmp_path, load, depth):
    path = tmp_path / "results.json"
    path.write_text(f'{{"format_version": 1, "checksum": "", "epochs": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(InputError, match="nested more than 64 levels"):
        load(path)


def test_dump_record_keeps_stored_layout():
    expected = '{"format_version": 1, "b": 0.5, "a": [1, "inf"], "checksum": "5c8b43a4c6a29eff"}'
    assert dump_record({"b": 0.5, "a": (1, float("inf"))}, with_checksum=True) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Expecting property name"),
        ("[1]", "no format_version"),
        ('{"format_version": true}', "format_version is True"),
        ('{"format_version": 1, "b": 0.6, "checksum": "5c8b43a4c6a29eff"}', "checksum differs"),
    ],
)
def test_parse_record_raises_corrupt_file_error(text, message):
    with pytest.raises(CorruptFileError, match=message):
        parse_record(text, Path("record.json"))


@given(record=st.dictionaries(st.text("ab"), JSON_VALUES, max_size=3), with_checksum=st.booleans())
def test_parse_record_inverts_dump_record(record, with_checksum):
    assert parse_record(dump_record(record, with_checksum), Path("record.json")) == record


@pytest.mark.parametrize(
    ("load", "text", "name"),
    [
        (read_study, 'title =\xa0"Tones"', "NO-BREAK SPACE"),
        (read_study, "title = “Tones”", "LEFT DOUBLE QUOTATION MARK"),
        (Recipe.load, '{"epochs":\u200b5}', "ZERO WIDTH SPACE"),
    ],
)
def test_syntax_error_names_non_ascii_character(tmp_path, load, text, name):
    (tmp_path / "file").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"line 1.*{name}"):
        load(tmp_path / "file")
