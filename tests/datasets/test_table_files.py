import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcray.core.errors import UserError
from arcray.core.tables import read_table

CLEAN = "id,landmark_id\n007,NA\n1e5,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        " ID , Landmark ID\n 007 , NA\n1e5,",
        "\n\nid,landmark_id\n\n007,NA\n,\n   \n1e5,\n\n",
        "My photos,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",,\n"),
        "id,landmark_id\n007,NA\nid,landmark_id\n1e5,\n",
    ],
)
def test_saved_forms_read_alike(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_table(tmp_path / "t.csv").to_pydict() == {"id": ["007", "1e5"], "landmark_id": ["NA", ""]}


@given(st.lists(st.tuples(*[st.text('07aé,;" ').map(lambda cell: f"<{cell}>")] * 2)), st.sampled_from(",;\t"))
def test_any_cells_survive(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("a", "b"), *rows])
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.values()) for row in read_table(path).to_pylist()] == rows


def test_a_cell_of_megabytes(tmp_path):
    cell = " ".join(["0123456789abcdef"] * 200_000)
    (tmp_path / "t.csv").write_text(f"id,images\nq,{cell}\n")
    assert read_table(tmp_path / "t.csv")["images"].to_pylist() == [cell]


def test_parquet_becomes_text(tmp_path):
    columns = {"ID": [7, None], "label": [1e15, float("nan")], "score": [0.5, 1.0], "images": [["a", "b"], []]}
    pq.write_table(pa.table({**columns, "bytes": [b"\xff", b""], "vector": [[0.5], [1.0]]}), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").to_pydict() == {
        "id": ["7", ""],
        "label": ["1000000000000000", ""],
        "score": ["0.5", "1"],
        "images": ["a b", ""],
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", b"id,ID\n1,2\n", "two columns named 'id'"),
        ("t.csv", b"id,label\n1,2,3\n", "1,2,3"),
        ("t.parquet", CLEAN.encode(), "Cannot read"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / name)
