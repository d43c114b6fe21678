import csv

import pyarrow as pa
import pytest

from arcray.core.errors import UserError
from arcray.datasets.cleaned import write_cleaned
from arcray.datasets.manifest import Data, image_table, join_splits
from arcray.datasets.references import at_fault, in_cells, in_span, parse, with_box
from arcray.datasets.sources import open_data
from arcray.datasets.splits import NO_DRAW
from tests.datasets.photos import picture, save


def changes(**labels):
    return pa.array(list(labels), pa.string()), pa.array(list(labels.values()), pa.string())


@pytest.mark.parametrize("searched", ["query", "gallery"])
def test_the_manifest_reads_back_with_only_the_changes(tmp_path, searched):
    save(picture(0), tmp_path / "p.jpg")
    rows = ["a,x,train,1,2,30,20.5", "b,x,train,,,,", "c,=1+1,train,,,,", "d,y,train,,,,", "e,007 é,train,,,,"]
    rows += [f"b,y,{searched},,,,", f"f,x,{searched},,,,"]
    lines = ["path,id,label,split,left,top,right,bottom", *(f"p.jpg,{row}" for row in rows)]
    (tmp_path / "list.csv").write_text("\n".join(lines), encoding="utf-8")
    data = open_data(tmp_path / "list.csv", 0)

    cleaned = open_data(write_cleaned(data, tmp_path, changes(b=None, a="y"), changes(y="z")), 0)
    assert cleaned.train.select(["id", "label"]).to_pydict() == {"id": [*"acde"], "label": ["z", "=1+1", "z", "007 é"]}
    assert cleaned.train["path"][0] == data.train["path"][0]
    assert cleaned.queries["label"].to_pylist() == ["z", "x"]
    assert (cleaned.same_set, cleaned.gallery_is_train) == (data.same_set, data.gallery_is_train)

    with (tmp_path / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)][:4] == ["z", "'=1+1", "z", "007 é"]
    assert open_data(tmp_path / "manifest.csv", 0).train["path"] == cleaned.train["path"]


@pytest.mark.parametrize("name", ["manifest.parquet", "manifest.csv"])
def test_photos_inside_shards_keep_their_places(tmp_path, name):
    shard = tmp_path / "shard"
    shard.touch()
    file = str(shard)
    cell = in_cells(file, pa.array([3]), pa.array([17]), "image")[0].as_py()
    paths = [with_box(in_span(file, 512, 9), (1.0, 2.0, 30.0, 20.0)), cell, at_fault(file, "truncated"), file, file]
    table = image_table(pa.array([*"abcde"]), pa.array(paths), pa.array([*"vwxyz"]))
    write_cleaned(Data(None, join_splits({"train": table})), tmp_path, changes(e=None), changes())
    read = open_data(tmp_path / name, NO_DRAW).train["path"].to_pylist()
    assert list(map(parse, read)) == list(map(parse, paths[:4]))


def test_a_spoilt_place_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,in_shard\ns.tar,x,bytes=512")
    with pytest.raises(UserError, match=r"row 1 .* in_shard"):
        open_data(tmp_path / "list.csv", 0)
