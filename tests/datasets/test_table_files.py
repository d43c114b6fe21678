import csv
import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arcray.core import table_formats
from arcray.core.errors import UserError
from arcray.core.tables import MAX_TEXT_BYTES, TableFile, source_of
from tests.saved import save_table

CLEAN = "id,landmark_id\n007,NA\n1e5,\n"


def read_table(path):
    file = TableFile(source_of(path), {})
    return file.read_columns(file.names)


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
        ("t.csv", b"id,label\n" + b"1,a\n" * 300_000 + b"2,caf\xe9\n", "not UTF-8"),
        ("t.xlsx", CLEAN.encode(), "not an Excel workbook"),
        ("t.jsonl", b'{"id": 1}\n{"id": \n', "line 2 is not one whole JSON object"),
        ("t.jsonl", b"[" * 100_000, "line 1 is not one whole JSON object"),
        ("t.jsonl", b'{"images": ["my photo.jpg"]}', "'my photo.jpg', which has a space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / name)


HEADERS = {"id": ["id"], "label": ["label", "class"]}


def by_role(spec):
    return TableFile(source_of(spec), HEADERS).read().to_pydict()


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(*[st.sampled_from(["007", "1e5", "NA", "null", "2024-01-02", "a, b", "东京", "True"])] * 2),
        min_size=1,
    ),
    st.sampled_from([".csv", ".jsonl", ".xlsx", ".parquet"]),
)
def test_text_stays_text_in_every_format(tmp_path_factory, rows, suffix):
    columns = dict(zip(HEADERS, map(list, zip(*rows, strict=True)), strict=True))
    assert by_role(save_table(tmp_path_factory.getbasetemp() / f"text{suffix}", columns)) == columns


@settings(max_examples=60)
@given(st.sampled_from([".csv", ".jsonl", ".xlsx", ".parquet"]), st.integers(0, 5000), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_in_words(tmp_path_factory, suffix, at, damage):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    save_table(path, {"id": ["1", "2"], "label": ["a", "b"]})
    whole = path.read_bytes()
    at %= len(whole)
    path.write_bytes(whole[:at] + damage + (whole[at + len(damage) :] if damage else b""))
    try:
        assert all(column.type == pa.string() and not column.null_count for column in read_table(path).columns)
    except UserError as error:
        assert str(path) in str(error)


def test_json_numbers_stay_as_written(tmp_path):
    lines = '\ufeff{"id": 12345678901234567890, "label": 7.0}\r\n\n{"label": NaN, "id": 1e5, "more": {"a": 1}}'
    (tmp_path / "t.jsonl").write_bytes(lines.encode())
    assert by_role(tmp_path / "t.jsonl") == {"id": ["12345678901234567890", "1e5"], "label": ["7", ""]}


def test_a_title_may_have_several_cells(tmp_path):
    (tmp_path / "t.csv").write_text("Photos, May 2024, final\nBy:;me\n\nID;Class\n1;a\n")
    assert by_role(tmp_path / "t.csv") == {"id": ["1"], "label": ["a"]}


def test_a_workbook_as_people_keep_it(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet("May")
    for row in [[], [None, "Stock"], [None, "ID", "Label"], [None, 1, 4006381333931], [None, 2], [], [None, 3, 1.5]]:
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    book.save(path)
    expected = {"id": ["1", "2", "3"], "label": ["4006381333931", "4006381333931", "1.5"]}
    assert by_role(path) == expected
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UserError, match="#sheet=May"):
        by_role(path)
    assert by_role(f"{path}#sheet=May") == expected


def test_any_column_can_be_named(tmp_path):
    path = save_table(tmp_path / "t.csv", {"Nr": ["1"], "label": ["x"], "Brand, short": ["b"], "SKU": ["7"]})
    assert by_role(f"{path}#id=nr,label=Brand, short") == {"id": ["1"], "label": ["b"]}
    assert by_role(f"{path}#label=label+SKU") == {"label": ["x/7"]}
    assert by_role(f"{path}#id=label") == {"id": ["x"]}
    assert by_role(f"{path}#label=,id=SKU") == {"id": ["7"]}
    with pytest.raises(UserError, match=r"no column 'SKO' to be the label\. Did you mean 'sku'"):
        by_role(f"{path}#label=SKO")
    with pytest.raises(UserError, match="each NAME=VALUE once"):
        by_role(f"{path}#label=SKU,label=Nr")
    odd = save_table(tmp_path / "t.csv#label=SKU.csv", {"label": ["odd"], "n": ["1"]})
    assert (by_role(odd), by_role(f"{odd}#label=n")) == ({"label": ["odd"]}, {"label": ["1"]})


def test_tables_past_a_limit_are_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)  # sparse: it takes no room
    (tmp_path / "wide.csv").write_text("id,label\n1," + "a" * 3_000_000 + "\n")
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD9000"] = "id"
    book.save(tmp_path / "stray.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2_000_000))
    save_table(tmp_path / "long.parquet", {"id": ["1", "2"]})
    monkeypatch.setattr(table_formats, "MAX_WORKBOOK_BYTES", 1_000_000)
    monkeypatch.setattr(table_formats, "MAX_PARQUET_ROWS", 1)
    causes = {
        "huge.csv": "over 16 GiB",
        "wide.csv": "row of over 1 MiB",
        "stray.xlsx": "reaches XFD9000",
        "packed.xlsx": "unpacks to over",
        "long.parquet": "has 2 rows",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            TableFile(source_of(tmp_path / name), HEADERS, row_bytes=1 << 20).read()


def test_a_blank_row_far_down_loses_and_repeats_no_other(tmp_path):
    ids = [str(number) for number in range(300_000)]
    (tmp_path / "t.csv").write_text("id,label\n" + "".join(f"{name},a\n" for name in ids) + "  \nlast,b\n")
    found = TableFile(source_of(tmp_path / "t.csv"), HEADERS, row_bytes=1 << 20).read()
    assert found["id"].to_pylist() == [*ids, "last"]
