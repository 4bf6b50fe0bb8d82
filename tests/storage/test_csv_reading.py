import csv
import io
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sharpscape import InputError
from sharpscape.storage.csv_reading import read_rows, require_consistent_spelling

CELLS = st.text("ab1 ,;|\t\"'\né音", max_size=6).map(lambda text: text.strip(" ,;|\t\n")) | st.sampled_from(
    ["path", "label"]
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("csv_reading") / "table.csv"


@settings(max_examples=100)
@given(
    rows=st.lists(st.tuples(CELLS.filter(bool), CELLS), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;|\t"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "\n", "Clips, by label\n", "Path\n\n"]),
    has_index=st.booleans(),
)
@example([("a", "path")], ",", "\n", csv.QUOTE_MINIMAL, "", True)
def test_read_rows_inverts_csv_writer(path, rows, delimiter, line_ending, quoting, title, has_index):
    lines = [("Path", "Label"), *rows]
    if has_index:  # as pandas writes it
        lines = [(index, *line) for index, line in zip(["", *range(len(rows))], lines, strict=True)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(lines)
    path.write_text(title + text.getvalue(), encoding="utf-8-sig", newline=line_ending)
    _, numbered_rows = read_rows(path, ["path"])
    assert [(row["path"], row["label"]) for _, row in numbered_rows] == rows
    assert numbered_rows[0][0] == title.count("\n") + 2


@settings(max_examples=100)
@given(tokens=st.lists(st.sampled_from(["path", "a", *',;\t" \n\r\0\x0c\u2028\ufeff']), max_size=12))
def test_read_rows_raises_only_input_error(path, tokens):
    path.write_text("".join(tokens), encoding="utf-8", newline="")
    with suppress(InputError):
        header, rows = read_rows(path, ["path"])
        assert "path" in header
        assert all(row.keys() == set(header) for _, row in rows)


@pytest.mark.parametrize(
    "spelling",
    ["Dog bark", "dog\xa0bark", "dog  bark", "dog bark.", "dog bark\0", "\u200bdog bark", "ｄog bark"],
)
def test_require_consistent_spelling_rejects_variant(spelling):
    with pytest.raises(InputError, match="a label is spelled both"):
        require_consistent_spelling("label", {"dog bark", spelling})


def test_require_consistent_spelling_accepts_distinct_values():
    require_consistent_spelling("label", {"dog bark", "dogbark", "1.5", "15", ".", "..", " ", "e", "é"})
