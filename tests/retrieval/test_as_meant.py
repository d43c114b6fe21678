"""Filters and truth files are taken as their authors meant them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arcray
from arcray.core.errors import UserError
from arcray.retrieval.embeddings import open_embeddings
from arcray.retrieval.narrowing import Narrowing, matching, parse_where
from arcray.retrieval.results import read_results
from arcray.retrieval.truth import read_truth
from tests.datasets.photos import write_photos
from tests.inference.stored import stored
from tests.saved import save_table


def embeddings(path, **columns):
    pq.write_table(pa.table({"embedding": [[1.0, 0.0]] * len(columns["id"]), **columns}), path)
    return open_embeddings(path)


def test_a_filter_takes_its_value_exactly(tmp_path):
    gallery = embeddings(tmp_path / "g.parquet", id=["a", "b"], label=["milk", "milk "])
    found = [matching(gallery, parse_where([text])).tolist() for text in ("label=milk ", "label=milk", "label = milk")]
    assert found == [[False, True], [True, False], [True, False]]


def test_a_filter_reads_the_gallerys_own_columns(tmp_path):
    queries = embeddings(tmp_path / "q.parquet", id=["a", "b", "c"], stock=["yes", "no", "no"])
    gallery = embeddings(tmp_path / "g.parquet", id=["c", "a", "b"], stock=["no", "no", "yes"])
    assert Narrowing.of(queries, {"stock": "yes"}, False, None, gallery).allowed.tolist() == [False, True, False]


def test_search_filters_the_gallery_when_the_queries_are_the_same_photos(tmp_path):
    names, model = ["a.jpg", "b.jpg"], stored(tmp_path / "model")
    write_photos(tmp_path, names)
    for side, stock in {"q": ["yes", "no"], "g": ["no", "yes"]}.items():
        table = save_table(tmp_path / f"{side}.csv", {"path": names, "stock": stock})
        arcray.embed(model, table, out=tmp_path / side)
    found = arcray.search(tmp_path / "q", tmp_path / "g", out=tmp_path / "r.csv", where={"stock": "yes"})
    assert read_results(found.path).item_ids.to_pylist() == ["b.jpg"]


PAIRS = {"query_id": ["q1", "q1"], "id": ["a", "b"]}


def test_a_truth_file_may_have_remarks(tmp_path, capsys):
    truth = read_truth(save_table(tmp_path / "t.csv", PAIRS | {"Remarks": ["blurry, but right", ""], "by": ["A", "B"]}))
    assert truth.relevant.tolist() == [2] and "not used: remarks, by" in capsys.readouterr().err


@pytest.mark.parametrize("cells", [["1", "0"], ["yes", "no"], ["Public", "Ignored"], ["good", "junk"]])
def test_a_column_that_may_say_what_counts_is_asked_about(tmp_path, cells):
    with pytest.raises(UserError, match=r"column match, with values.*#usage="):
        read_truth(save_table(tmp_path / "t.csv", PAIRS | {"match": cells}))


@pytest.mark.parametrize(
    ("header", "cells"),
    [("keep", ["x", ""]), ("validated", ["yes", "no"]), ("review", ["correct", "wrong"]), ("relevant", ["ja", "nein"])],
)
def test_a_tick_or_a_verdict_is_no_remark(tmp_path, header, cells):
    with pytest.raises(UserError, match=f"column {header}, with values"):
        read_truth(save_table(tmp_path / "t.csv", PAIRS | {header: cells}))


def test_a_column_may_be_empty(tmp_path):
    assert read_truth(save_table(tmp_path / "t.csv", PAIRS | {"by": ["", ""]})).relevant.tolist() == [2]


def test_confidences_may_have_a_decimal_comma(tmp_path):
    (tmp_path / "r.csv").write_text("id;label;confidence\nq1;mug;0,125\nq2;mug;12,5\n")
    assert read_results(tmp_path / "r.csv").confidence.tolist() == [0.125, 12.5]
