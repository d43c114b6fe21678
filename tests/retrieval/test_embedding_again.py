"""An embeddings folder follows its images, at the cost of only those that are new or changed."""

import json
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arcray.core.errors import UserError
from arcray.core.storage import list_files
from arcray.datasets.sources import open_catalogue
from arcray.ray_jobs.embed import _writer
from arcray.retrieval.embeddings import open_embeddings
from tests.retrieval.cases import unit

MODEL = SimpleNamespace(fingerprint="model", dim=4, rerank="none", members=())


def vector_of(path):
    return np.random.default_rng(zlib.crc32(Path(path).read_bytes())).normal(size=4)


def embed(images, out, *, model=MODEL, stop_after=None, fail=None, allow_removal=False):
    """The ids that the model had to see."""
    table = open_catalogue(images)
    with _writer(model, out, table, "auto", str(images), allow_removal) as writer:
        rows = writer.pending[:stop_after]
        vectors = np.array([vector_of(path) for path in table["path"].take(rows).to_pylist()], np.float32)
        writer.add(rows, vectors.reshape(-1, 4), [fail] * len(rows))
        if stop_after is None:
            done = writer.finish()
            assert done.ids.to_pylist() == table["id"].to_pylist()
            np.testing.assert_allclose(done.read(), unit([vector_of(p) for p in table["path"].to_pylist()]), atol=1e-6)
    return table["id"].take(rows).to_pylist()


def photos(folder, numbers, content=""):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"{number:02d}.jpg").write_text(f"{folder.name} {number} {content}")
    return folder


def test_only_new_and_changed_files_are_embedded(tmp_path, place):
    images, out = photos(tmp_path / "photos", range(0, 40, 2)), place / "out"
    assert len(embed(images, out)) == 20
    before = open_embeddings(out).read()
    photos(images, [1, 7, 21, 10], "new")
    (images / "04.jpg").unlink()
    assert embed(images, out) == ["01.jpg", "07.jpg", "10.jpg", "21.jpg"]
    np.testing.assert_array_equal(open_embeddings(out).read()[-8:], before[-8:])
    files = list_files(out)
    assert len([name for name in files if name.endswith(".parquet")]) == 2  # one part, and the files' stamps
    assert embed(images, out) == []
    assert list_files(out).keys() == files.keys()
    for path in sorted(images.iterdir())[3:]:
        path.unlink()
    assert embed(images, out, allow_removal=True) == []
    if out == tmp_path / "out":
        assert pq.read_table(out)["id"].to_pylist() == ["00.jpg", "01.jpg", "02.jpg"]


def test_any_series_of_changes_and_interruptions_loses_no_work(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.retrieval.embeddings_writer._FLUSH_BYTES", 100)
    monkeypatch.setattr("arcray.retrieval.embeddings_writer.BLOCK_VALUES", 12)
    rng, images, out = np.random.default_rng(0), photos(tmp_path / "photos", range(30)), tmp_path / "out"
    due = {path.name for path in images.iterdir()}
    for turn in range(1, 16):
        seen = embed(images, out, stop_after=None if turn % 3 == 0 else int(rng.integers(1, 4)) + 20 * (turn == 1))
        assert set(seen) <= due
        due -= set(seen)
        if turn % 3 == 0:
            assert pq.read_table(out)["id"].to_pylist() == sorted(path.name for path in images.iterdir())
        numbers = rng.choice(40, 6, replace=False)
        photos(images, numbers[:4], "x" * turn)
        due |= {f"{number:02d}.jpg" for number in numbers[:4]}
        for number in numbers[4:]:
            (images / f"{number:02d}.jpg").unlink(missing_ok=True)


def test_other_images_and_other_models_are_refused(tmp_path):
    images, out = photos(tmp_path / "photos", range(10)), tmp_path / "out"
    embed(images, out)
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    for mistake in (photos(tmp_path / "same_names", range(10)), images / "03.jpg"):
        with pytest.raises(UserError, match="another set of images"):
            embed(mistake, out)
    with pytest.raises(UserError, match="another model"):
        embed(photos(images, [10]), out, model=SimpleNamespace(**vars(MODEL) | {"fingerprint": "other"}))
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_an_update_in_which_nothing_can_be_read_keeps_the_old_vectors(tmp_path):
    images, out = photos(tmp_path / "photos", range(4)), tmp_path / "out"
    embed(images, out)
    images.rename(tmp_path / "away")
    with pytest.raises(UserError, match="None of the"):
        embed(photos(images, range(4), "stub"), out, fail="not an image")
    images.rename(tmp_path / "stubs")
    assert embed((tmp_path / "away").rename(images), out) == []


def test_a_table_brings_its_columns_and_an_edit_costs_no_embedding(tmp_path):
    images, out, table = photos(tmp_path / "photos", range(3)), tmp_path / "out", tmp_path / "list.csv"
    rows = "photos/00.jpg,007,Acme,train\n,,,\nphotos/01.jpg,b,,query\nphotos/02.jpg,b,{},gallery\n"
    table.write_text("File,SKU,Brand Name,split\n" + rows.format("Bolt"))
    embed(table, out)
    assert pq.read_table(out).column_names == ["id", "embedding", "label", "path", "sku", "brand_name", "split"]
    table.write_text("File,SKU,Brand Name,split\n" + rows.format("Nut"))
    assert embed(table, out) == []
    assert open_embeddings(out).column("brand_name").to_pylist() == ["Acme", None, "Nut"]
    assert open_catalogue(f"{table}#gallery")["brand_name"].to_pylist() == ["Nut"]
    table.write_text("File,Remark\nphotos/01.jpg,\n,checked in May\nphotos/00.jpg,ok\n")
    assert embed(table, out) == []
    assert open_embeddings(out).columns == ("id", "path", "remark")
    odd = pa.table({"path": [str(images / "00.jpg")], "tags": [["red wine"]], "year": [2020]})
    pq.write_table(odd, tmp_path / "list.parquet")
    assert open_catalogue(tmp_path / "list.parquet").to_pylist()[0].keys() == {"id", "path", "label", "year"}


def test_a_folder_without_stamps_is_recognised_and_then_follows_its_images(tmp_path):
    photos(tmp_path / "photos", range(4))
    table, out = tmp_path / "list.csv", tmp_path / "out"
    table.write_text("path,shop\n" + "".join(f"photos/0{number}.jpg,north\n" for number in range(4)))
    listed = open_catalogue(table)
    with _writer(MODEL, out, listed, "auto", None) as writer:
        writer.add(writer.pending, np.array([vector_of(path) for path in listed["path"].to_pylist()]), [None] * 4)
        writer.finish()
    assert json.loads((out / "_meta.json").read_text()).keys().isdisjoint({"origin", "columns"})
    for part in out.glob("part-*"):
        pq.write_table(pq.read_table(part).replace_schema_metadata({"arcray.skipped": "[]"}), part)
    assert embed(table, out) == []
    photos(tmp_path / "photos", [2], "new")
    assert embed(table, out) == ["photos/02.jpg"]
