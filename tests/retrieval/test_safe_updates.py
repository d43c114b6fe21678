"""An update of an embeddings folder loses no vector by accident, and the old set stays searchable until it ends."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import arcray
from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import list_files
from arcray.datasets.sources import open_catalogue
from arcray.ray_jobs.embed import _writer
from arcray.retrieval import embeddings, part_files
from arcray.retrieval.embeddings import open_embeddings
from arcray.retrieval.shard import Shard
from tests.retrieval.cases import results_of
from tests.retrieval.test_embedding_again import MODEL, embed, photos, vector_of


def update(images, out, unreadable=None, allow_removal=False):
    """The names of the files that the model was given. Those in `unreadable` fail, each for its reason."""
    table = open_catalogue(images)
    with _writer(MODEL, out, table, "auto", str(images), allow_removal) as writer:
        files = [Path(path.partition("\0")[0]) for path in table["path"].take(writer.pending).to_pylist()]
        reasons = [(unreadable or {}).get(file.name) if file.exists() else "missing" for file in files]
        vectors = [np.ones(4) if reason else vector_of(file) for file, reason in zip(files, reasons, strict=True)]
        writer.add(writer.pending, np.array(vectors, np.float32).reshape(-1, 4), reasons)
        writer.finish()
    return [file.name for file in files]


def contents(out):
    found = open_embeddings(out)
    return dict(zip(found.ids.to_pylist(), found.read().round(5).tolist(), strict=True))


def listed(images, header="path", cells=""):
    table = images.parent / "list.csv"
    table.write_text(header + "\n" + "".join(f"{file}{cells}\n" for file in sorted(images.iterdir())))
    return table


def replace_unseen(file):
    """Give a file other contents under the same size and modification time."""
    before = file.stat()
    time.sleep(0.02)  # the system's clock for files ticks this slowly
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_large_removal_needs_the_flag_and_every_removal_is_counted(tmp_path, capsys):
    images, out = photos(tmp_path / "photos", range(8)), tmp_path / "out"
    share = photos(images / "nas", range(112))
    update(images, out)
    before = contents(out)
    share.rename(tmp_path / "away")
    with pytest.raises(UserError, match=r"remove 112 of the 120 images.*--allow-removal"):
        update(images, out)
    assert contents(out) == before
    (tmp_path / "away").rename(share)
    assert update(images, out) == []
    for file in sorted(share.iterdir())[:12]:
        file.unlink()
    update(images, out)
    assert "Removed 12 image(s)" in capsys.readouterr().err
    shutil.rmtree(share)
    update(images, out, allow_removal=True)
    assert "Removed 100 image(s)" in capsys.readouterr().err
    assert len(contents(out)) == 8


def test_listed_photos_that_are_away_keep_their_vectors(tmp_path, place, capsys):
    images, out = photos(tmp_path / "photos", range(2)), place / "out"
    share, table = photos(tmp_path / "nas", range(2, 8)), tmp_path / "list.csv"
    table.write_text("path\n" + "".join(f"{file}\n" for file in [*images.iterdir(), *share.iterdir()]))
    update(table, out)
    before = contents(out)
    share.rename(tmp_path / "away")
    for _ in range(2):
        assert update(table, out) == []
        assert contents(out) == before
        assert "6 image(s) could not be read, and keep their embeddings" in capsys.readouterr().err
    photos((tmp_path / "away").rename(share), [3], "changed meanwhile")
    assert update(table, out) == ["03.jpg"]


@pytest.mark.parametrize("others_change", [False, True])
def test_a_changed_photo_that_cannot_be_read_keeps_its_vector_until_it_can(tmp_path, others_change):
    images, out, denied = photos(tmp_path / "photos", range(4)), tmp_path / "out", {"01.jpg": "permission denied"}
    update(images, out)
    before = contents(out)
    photos(images, [1], "new")
    for _ in range(2):
        assert update(images, out, denied) == ["01.jpg"]
        assert contents(out) == before
    photos(images, [4] * others_change)
    assert embed(images, out) == ["01.jpg", "04.jpg"][: 1 + others_change]
    assert embed(images, out) == []


def test_ids_whose_new_files_cannot_be_read_count_as_removed(tmp_path):
    images, out, table = photos(tmp_path / "photos", range(20)), tmp_path / "out", tmp_path / "list.csv"
    table.write_text("id,path\n" + "".join(f"{n},photos/{n:02}.jpg\n" for n in range(20)))
    update(table, out)
    before, stubs = contents(out), photos(images, range(21, 40))
    table.write_text("id,path\n0,photos/00.jpg\n" + "".join(f"{n},photos/{n + 20}.jpg\n" for n in range(1, 20)))
    with pytest.raises(UserError, match="remove 19 of the 20"):
        update(table, out, {file.name: "not an image" for file in stubs.iterdir()})
    assert contents(out) == before


def test_a_cropped_photo_that_was_missing_is_embedded_when_it_comes(tmp_path):
    images, out = photos(tmp_path / "photos", range(3)), tmp_path / "out"
    table = listed(images, "path,left,top,right,bottom", ",1,1,9,9")
    assert "\0" in open_catalogue(table)["path"][0].as_py()
    (images / "01.jpg").unlink()
    update(table, out)
    assert update(table, out) == []
    photos(images, [1])
    assert update(table, out) == ["01.jpg"]


def test_a_photo_replaced_under_its_size_and_time_is_embedded_again(tmp_path, place):
    images, out = photos(tmp_path / "photos", range(4)), place / "out"
    embed(images, out)
    replace_unseen(images / "02.jpg")
    assert embed(images, out) == ["02.jpg"]
    files = {name: stat for name, stat in list_files(out).items() if name != ".lock"}
    assert embed(images, out) == []
    assert files.items() <= list_files(out).items()


@pytest.mark.parametrize("stamped", [True, False], ids=["embed's", "a run's"])
@pytest.mark.parametrize("complete", [True, False])
def test_a_folder_without_change_times_keeps_all_but_the_files_changed_since(tmp_path, stamped, complete):
    images, out = photos(tmp_path / "photos", range(4)), tmp_path / "out"
    embed(images, out)
    record = json.loads((out / "_meta.json").read_text())
    del record["version"]
    (out / "_meta.json").write_text(json.dumps(record | {"complete": complete}))
    (stamps,), (part,) = out.glob("_files-*"), out.glob("part-*")
    if stamped:
        pq.write_table(pq.read_table(stamps, columns=["id", "stamp"]), out / f"_files-{record['inputs']}.parquet")
    stamps.unlink()
    source = fingerprint({key: record[key] for key in ("model", "inputs", "dim", "images")})
    pq.write_table(pq.read_table(part).replace_schema_metadata({"arcray.source": source}), part)
    replace_unseen(images / "02.jpg")
    assert embed(images, out) == ["02.jpg"]


def test_an_interrupted_update_leaves_the_old_set_to_every_reader(tmp_path):
    images, out = photos(tmp_path / "photos", range(4)), tmp_path / "out"
    embed(images, out)
    before = contents(out)
    assert embed(photos(images, [1, 5, 6], "new"), out, stop_after=2) == ["01.jpg", "05.jpg"]
    assert contents(out) == before
    assert pq.read_table(out)["id"].to_pylist() == list(before)
    assert embed(images, out) == ["06.jpg"]


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_a_swap_that_stops_at_any_step_shows_one_whole_set_and_loses_no_work(tmp_path, place):
    images, out = photos(tmp_path / "photos", range(3)), place / "out"
    embed(images, out)
    for fatal in itertools.count():
        old, steps = contents(out), itertools.count()
        photos(images, [1, 3 + fatal], "x" * fatal + "new")

        def failing(action, fatal=fatal, steps=steps):
            return lambda *args: 1 / 0 if next(steps) == fatal else action(*args)

        with pytest.MonkeyPatch.context() as patch:
            for name in ("move_file", "write_meta", "remove_files"):
                patch.setattr(part_files, name, failing(getattr(part_files, name)))
            try:
                embed(images, out)
                break
            except ZeroDivisionError:
                meanwhile = contents(out)
        assert embed(images, out) == []
        assert meanwhile in (old, contents(out))
        assert not [name for name in list_files(out) if name.startswith(".update")]
    assert fatal >= 6


def test_a_reader_that_a_swap_overtakes_opens_the_new_set(tmp_path, monkeypatch):
    images, out = photos(tmp_path / "photos", range(3)), tmp_path / "out"
    embed(images, out)
    listing = embeddings._parquet_files

    def overtaken(path):
        monkeypatch.undo()
        files = listing(path)
        embed(photos(images, [3]), out)
        return files

    monkeypatch.setattr(embeddings, "_parquet_files", overtaken)
    assert len(contents(out)) == 4


@pytest.mark.parametrize(("step", "found"), [("load", 4), ("search", 3)])
def test_a_search_that_a_swap_overtakes_gives_one_whole_set(tmp_path, monkeypatch, step, found):
    images, out, queries = photos(tmp_path / "photos", range(3)), tmp_path / "out", tmp_path / "queries"
    embed(images, out)
    embed(photos(tmp_path / "asked", [9]), queries)
    plain = getattr(Shard, step)

    def overtaken(*args, **options):
        if len(contents(out)) == 3:
            embed(photos(images, [3]), out)
        return plain(*args, **options)

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr(Shard, step, overtaken)
    done = arcray.search(queries, out, out=tmp_path / "results.parquet")
    assert [len(hits) for hits in results_of(done.path).values()] == [found]


def test_a_damaged_part_is_refused_and_never_copied(tmp_path):
    images, out = photos(tmp_path / "photos", range(3)), tmp_path / "out"
    embed(images, out)
    before, (part,) = contents(out), out.glob("part-*")
    value = pq.read_table(part)["embedding"][1].values.to_numpy().tobytes()
    part.write_bytes(part.read_bytes().replace(value, value[4:] + value[:4]))
    for use in (lambda: contents(out), lambda: embed(photos(images, [3]), out)):
        with pytest.raises(UserError, match=r"checksum.*delete it"):
            use()
    part.unlink()
    embed(images, out)
    assert before.items() < contents(out).items()
