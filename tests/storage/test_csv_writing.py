import csv

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from sharpscape.storage.csv_writing import unescape_cell, write_csv


@given(cells=st.lists(st.text("'=+-@\t,\"a", min_size=1, max_size=3), min_size=10, max_size=20))
def test_unescape_cell_inverts_write_csv(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "escaped.csv"
    write_csv(pd.DataFrame({"label": cells}), path)
    with path.open(encoding="utf-8", newline="") as file:
        written_cells = [row["label"] for row in csv.DictReader(file)]
    assert not any(cell.startswith(tuple("=+-@\t")) for cell in written_cells)
    assert list(map(unescape_cell, written_cells)) == cells
