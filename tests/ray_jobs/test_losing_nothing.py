"""Commands leave alone what they cannot make again, and notice what has been damaged. None of this starts Ray."""

import os
import shutil
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import arcray
import arcray.data
from arcray.cli import app
from arcray.core.compute import Cluster
from arcray.core.errors import UserError
from arcray.core.storage import list_files
from arcray.datasets.sources import open_images
from arcray.ray_jobs.session_folders import own_session
from arcray.retrieval.embeddings import open_embeddings
from arcray.training import features
from tests.inference.stored import stored
from tests.retrieval.cases import embeddings_folder
from tests.tiny import claimed, tiny_recipe, train_stages

VECTORS = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
RECIPE = tiny_recipe("stages.one.epochs=1", "search.rerank=none", "search.score_untrained=false")


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("arcray.ray_jobs.run.logged_session", lambda *_: nullcontext())


def numbered(folder, rows, **options):
    return embeddings_folder(folder, VECTORS[rows], ids=list(map(str, rows)), **options)


def visible(folder):
    files = (name for name in list_files(folder) if not name.startswith(".") and "/." not in name)
    return {name: (folder / name).read_bytes() for name in files}


def test_sync_refuses_a_large_removal_and_keeps_what_could_not_be_read(tmp_path, capsys):
    index = arcray.index(numbered(tmp_path / "all", range(90)), out=tmp_path / "index").path
    few = numbered(tmp_path / "few", range(89, 99))
    with pytest.raises(UserError, match=r"remove 89 of the 90.*--allow-removal"):
        arcray.index_add(index, few, sync=True)
    pq.write_table(pa.table({"id": ["1"] * 10, "embedding": VECTORS[:10].tolist()}), tmp_path / "one.parquet")
    with pytest.raises(UserError, match="repeats the id"):
        arcray.index_add(index, tmp_path / "one.parquet", sync=True, allow_removal=True)
    patchy = numbered(tmp_path / "patchy", range(88), reasons=["missing"] * 15 + [None] * 73)
    done = arcray.index_add(index, patchy, sync=True)
    assert (done.count, done.removed) == (88, 2)
    assert "Removed 2 image(s)" in capsys.readouterr().err
    arcray.index_add(index, few)
    said = CliRunner().invoke(app, ["index", "add", str(index), str(few), "--sync", "--allow-removal"]).stdout
    assert "removed 88" in said


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(bytes(data))


def test_a_damaged_row_is_refused_and_never_copied(tmp_path, place):
    source = numbered(tmp_path / "source", range(100))
    index = arcray.index(source, out=place / "index").path
    flip(next(index.glob("*.f32")), 41 * 32 + 3)
    for use in (
        lambda: arcray.search(index, index, out=tmp_path / "results.parquet"),
        lambda: arcray.open_gallery(index).vectors([41]),
        lambda: arcray.index(index, out=index),
    ):
        with pytest.raises(UserError, match="damaged: row 42"):
            use()
    arcray.index(source, out=index)
    assert arcray.open_gallery(index).search(VECTORS[41:42], 1)[0][0].id == "41"


@pytest.mark.parametrize("suffix", [".f32", ".codes", ".parquet"])
def test_damage_to_an_approximate_index_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("arcray.ray_jobs.index.tune", lambda built, *_: built)
    vectors = np.random.default_rng(0).normal(size=(10_000, 8)).astype(np.float32)
    source = embeddings_folder(tmp_path / "source", vectors)
    index = arcray.index(source, out=tmp_path / "index", recall=0.9, k=5, method="ivf-pq").path
    flip(next(index.glob(f"*{suffix}")), 500)
    with pytest.raises(UserError, match=r"damaged|checksum"):
        arcray.search(source, index, out=tmp_path / "results.parquet", k=5)


@pytest.mark.parametrize(("command", "header"), [("search", "id,images"), ("recognize", "id,landmarks")])
def test_a_csv_is_replaced_only_if_it_is_as_we_wrote_it(tmp_path, place, command, header):
    source, out = numbered(tmp_path / "source", range(9), labels=list("abcabcabc")), place / "truth.csv"
    call = getattr(arcray, command)
    for _ in range(2):
        call(source, source, out=out)
    for own in (out.read_bytes() + b"9,1\n", f"{header}\n0,3 6\n".encode(), b"\nnotes"):
        out.write_bytes(own)
        with pytest.raises(UserError, match="stays as it is"):
            call(source, source, out=out)
        assert out.read_bytes() == own


def test_a_users_parquet_file_is_not_taken_for_results(tmp_path):
    source, out = numbered(tmp_path / "source", range(9)), tmp_path / "labels.parquet"
    pq.write_table(pa.table({"id": ["0"], "label": ["a"], "confidence": [1.0]}), out)
    with pytest.raises(UserError, match="stays as it is"):
        arcray.search(source, source, out=out)


@pytest.mark.parametrize("record", ["audit.json", "derived.json", "pack.json", "_meta.json", "_index.json"])
def test_a_users_file_with_our_records_name_does_not_make_a_folder_ours(photos, tmp_path, record):
    model, out = stored(tmp_path / "model"), tmp_path / "mine"
    out.mkdir()
    (out / record).write_text('{"mine": true}')
    (out / "manifest.csv").write_text("path,label\n")
    before = visible(out)
    commands = {
        "audit.json": lambda: arcray.data.audit(model, photos, out=out),
        "derived.json": lambda: arcray.reduce(model, out=out, method="random", dim=4),
        "pack.json": lambda: arcray.data.pack(photos, out=out),
        "_meta.json": lambda: arcray.embed(model, photos, out=out),
        "_index.json": lambda: arcray.index(numbered(tmp_path / "source", range(9)), out=out),
    }
    with pytest.raises(UserError, match="already holds other files"):
        commands[record]()
    assert visible(out) == before


def test_an_audit_keeps_a_manifest_that_was_edited(photos, tmp_path):
    model, out = stored(tmp_path / "model"), tmp_path / "audit"
    for _ in range(2):
        arcray.data.audit(model, photos, out=out)
    (out / "manifest.csv").write_text("path,label\ncorrected.jpg,by hand\n")
    before = visible(out)
    with pytest.raises(UserError, match=r"manifest\.csv .* edited"):
        arcray.data.audit(model, photos, out=out, relabel=True)
    assert visible(out) == before


def test_a_pack_writes_a_lost_or_truncated_shard_again(photos, place):
    out = arcray.data.pack(photos / "test", out=place / "pack", shard_images=9).path
    before, paths = {name: (out / name).read_bytes() for name in list_files(out) if ".tar" in name}, open_images(out)
    lost, cut, _ = before
    (out / lost).unlink()
    (out / cut).write_bytes(before[cut][:20480])
    arcray.data.pack(photos / "test", out=out, shard_images=9)
    assert {name: (out / name).read_bytes() for name in before} == before
    assert open_images(out) == paths


@pytest.fixture
def shop(photos, tmp_path):
    """A folder of photos with its own queries and gallery, and a trained run on it."""
    data = tmp_path / "shop"
    for split, source in {"train": "train", "query": "test", "gallery": "train"}.items():
        shutil.copytree(photos / source, data / split)
    training = claimed(RECIPE, data, tmp_path / "run")
    train_stages(training.job)
    return data, tmp_path / "run"


def test_a_repeated_run_keeps_its_results_until_new_ones_are_ready(shop, tmp_path, monkeypatch):
    data, out = shop
    first, before = arcray.run(RECIPE, data, out=out), visible(out)
    away = [folder.rename(tmp_path / folder.name) for folder in sorted((data / "gallery").iterdir())[:4]]
    with pytest.raises(UserError, match="remove 32 of the 72"):
        arcray.run(RECIPE, data, out=out)
    assert visible(out) == before

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("arcray.ray_jobs.evaluate.score", lambda *_: 1 / 0)
        arcray.run(RECIPE, data, out=out, allow_removal=True)
    assert all(visible(out)[name] == before[name] for name in ("metrics.json", "results.parquet", "truth.parquet"))
    for folder in away:
        folder.rename(data / "gallery" / folder.name)
    assert arcray.run(RECIPE, data, out=out).metrics["map@100"] == pytest.approx(first.metrics["map@100"])
    assert open_embeddings(out / "embeddings/gallery").count == 72


def swap_unseen(first, second):
    """Pad two photos to one size and time, and return a function that puts the second in the place of the first."""
    size = max(first.stat().st_size, second.stat().st_size)

    def write(source):
        first.write_bytes(source.read_bytes().ljust(size, b"\0"))
        os.utime(first, (1e9, 1e9))

    write(first)
    return lambda: write(second)


def test_a_photo_replaced_under_its_size_and_time_is_seen_by_a_run(shop):
    data, out = shop
    first, *_, last = sorted(data.glob("gallery/*/*"))
    swap = swap_unseen(first, last)
    arcray.run(RECIPE, data, out=out)
    swap()
    arcray.run(RECIPE, data, out=out)
    vectors = open_embeddings(out / "embeddings/gallery").read()
    np.testing.assert_allclose(vectors[0], vectors[-1], atol=1e-5)


@pytest.mark.parametrize("short_side", [None, 32])
def test_a_photo_replaced_under_its_size_and_time_is_seen_by_a_pack(photos, tmp_path, short_side):
    data = shutil.copytree(photos / "test", tmp_path / "photos")
    first, *_, last = sorted(data.glob("*/*"))
    swap = swap_unseen(first, last)
    pack = partial(arcray.data.pack, data, out=tmp_path / "pack", short_side=short_side)
    before = visible(pack().path)
    time.sleep(0.02)  # the system's clock for files ticks this slowly
    first.chmod(0o600)
    pack()
    swap()
    with pytest.raises(UserError, match=f"{first.name} has been replaced"):
        pack()
    assert visible(tmp_path / "pack") == before


def test_a_photo_replaced_under_its_size_and_time_misses_the_feature_cache(photos, tmp_path, monkeypatch):
    data = shutil.copytree(photos / "train", tmp_path / "photos")
    recipe, views = tiny_recipe("stages.one={train: [neck, head], cached_views: 1}"), []
    swaps = [swap_unseen(file, next(photos.glob("test/*/*"))) for file in data.glob("*/*")]

    def fit(job, *_):
        views.append(job.features["one"].augmented[0].read().take(np.arange(5))[0])
        raise InterruptedError

    monkeypatch.setattr("arcray.ray_jobs.train.fit", fit)
    monkeypatch.setattr(
        "arcray.ray_jobs.train.logged_session", lambda *_: nullcontext(Cluster((1,), 0, False, None, True))
    )
    for name in ("first", "second"):
        with pytest.raises(InterruptedError):
            arcray.train(recipe, data, out=tmp_path / name)
        for swap in swaps:
            swap()
    assert not np.allclose(*views)


def test_the_feature_cache_drops_its_least_recently_used_views(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_KEPT_BYTES", 35_000)
    views = {}
    for days in (0, 2, 3, 4, 40):
        views[days] = features.View(tmp_path / f"{days:024x}")
        with features.writing_view(views[days], np.arange(1), 2500) as writer:
            writer.add(np.arange(1), np.ones((1, 2500), np.float32), [None])
    (tmp_path / "notes.txt").write_text("mine")
    for file in tmp_path.glob("*/*"):
        os.utime(file, (time.time() - int(file.parent.name, 16) * 86_400,) * 2)

    def left_after(size):
        features.make_room(tmp_path, size)
        return [days for days, view in views.items() if view.folder.exists()]

    views[4].read()
    assert left_after(0) == [0, 2, 4]
    assert left_after(10**6) == [0, 4]  # running jobs may need these
    for file in views[4].folder.iterdir():
        os.utime(file, (0, 0))
    assert left_after(0) == [0]
    assert (tmp_path / "notes.txt").exists()


def test_only_the_sessions_of_the_last_few_failures_stay(tmp_path):
    foreign, live, *failed, sound = folders = [tmp_path / f"session_2026-01-0{day}" for day in range(1, 9)]
    for folder in folders:
        folder.mkdir()
    with own_session(live):
        for folder in failed:
            with pytest.raises(KeyError), own_session(folder):
                raise KeyError
        with own_session(sound):
            pass
        assert sorted(tmp_path.iterdir()) == [foreign, live, *failed[-3:]]


@pytest.mark.parametrize("umask", [0o027, 0o002])
def test_every_file_of_a_run_follows_the_umask(photos, tmp_path, umask):
    before = os.umask(umask)
    try:
        training = claimed(RECIPE, photos, tmp_path)
        train_stages(training.job)
        training.finish()
    finally:
        os.umask(before)
    assert len(list(tmp_path.rglob("*.safetensors"))) > 3
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in visible(tmp_path)} == {0o666 & ~umask}
