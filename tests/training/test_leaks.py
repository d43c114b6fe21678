"""Splits that leak: a given one is scored with the leak stated, and so is a drawn one that a run began on."""

import shutil
from contextlib import nullcontext

import pyarrow as pa
import pytest
from PIL import Image

import arcray
from arcray.core.sheets import read_skipped
from arcray.core.storage import read_record
from arcray.datasets import query_draw
from arcray.datasets.sources import open_sets
from arcray.ray_jobs.evaluate import domains_of
from arcray.ray_jobs.leaks import state_leaks
from arcray.ray_jobs.train import sets_for
from arcray.retrieval.pooling import pool_scores
from arcray.tables import show_run
from arcray.training import leaks
from arcray.training.run_folder import RunFolder
from tests.datasets.photos import class_names, save, write_photos
from tests.tiny import claimed, tiny_recipe, train_stages
from tests.web.runs import search

NAMES = ["train/a/1.jpg", "train/b/1.jpg", "test/a/1.jpg", "test/a/2.jpg", "test/b/1.jpg", "test/b/2.jpg"]
# Only the last query is answered wrongly at first.
RANKED = dict.fromkeys(NAMES[2:], "train/a/1.jpg train/b/1.jpg") | {"test/b/1.jpg": "train/b/1.jpg train/a/1.jpg"}


def shop(root, *copies):
    """`copies` are pairs of a photo and the one that a larger copy of it replaces."""
    write_photos(root, NAMES)
    for photo, copy in copies:
        save(Image.open(root / photo).resize((96, 72)), root / copy, quality=90)
    return root


def finished(out, *specs, final=RANKED):
    """What `arcray run` returns for these rankings."""
    sets = open_sets(specs, 0, training=False)
    domains = domains_of(tiny_recipe(), sets, out)
    scores = {
        each.data.name: search(each.folder, each.queries, each.gallery, truth=each.truth, final=final)
        for each in domains
    }
    metrics = scores[None] if None in scores else pool_scores(list(scores.values())) | {"domains": scores}
    return state_leaks(metrics, domains, sets, RunFolder(out))


@pytest.mark.parametrize("small_set", [100, 0], ids=["small", "large"])
def test_a_given_split_that_leaks_is_scored_and_the_leak_stated(tmp_path, capsys, monkeypatch, small_set):
    monkeypatch.setattr(leaks, "SMALL_SET", small_set)
    root = shop(tmp_path / "shop", ("train/a/1.jpg", "test/a/1.jpg"), ("train/b/1.jpg", "test/b/1.jpg"))
    metrics = finished(tmp_path / "run", root)
    assert (metrics["recall@1"], metrics["leaked"]) == (0.75, 2)
    assert (metrics["without_leaked"]["recall@1"], metrics["without_leaked"]["queries"]) == (0.5, 2)
    assert read_record(tmp_path / "run/metrics.json", "metrics") == metrics
    assert read_skipped(tmp_path / "run/leaked.csv") == [
        (f"test/{label}/1.jpg", f"a copy of the training photo train/{label}/1.jpg") for label in "ab"
    ]
    show_run(metrics)
    printed = capsys.readouterr()
    assert "The split leaks: 2 of 4 queries" in printed.err and "trained, without leaked" in printed.out


def test_a_clean_split_says_nothing(tmp_path, capsys):
    metrics = finished(tmp_path / "run", shop(tmp_path / "shop"))
    assert metrics["leaked"] == 0 and "without_leaked" not in metrics
    assert not capsys.readouterr().err and not (tmp_path / "run/leaked.csv").exists()


def test_a_query_leaks_through_another_sets_training_photos(tmp_path):
    first, second = shop(tmp_path / "first"), tmp_path / "second"
    for name in NAMES:
        save(Image.open(first / name).rotate(180), second / name)
    shutil.copy(first / "train/b/1.jpg", second / "test/a/1.jpg")
    metrics = finished(tmp_path / "run", f"first={first}", f"second={second}")
    assert [each["leaked"] for each in (metrics, *metrics["domains"].values())] == [1, 0, 1]
    assert metrics["without_leaked"]["queries"] == 7
    assert metrics["without_leaked"]["recall@1"] == pytest.approx(5 / 7)


def test_photos_that_query_each_other_leak_by_a_copy_but_not_by_themselves(tmp_path):
    names = [f"index/a/{number}.jpg" for number in range(3)]
    paths = write_photos(tmp_path / "shop", names)
    shutil.copy(paths[0], paths[1])
    final = {name: " ".join(other for other in names if other != name) for name in names}
    assert finished(tmp_path / "run", tmp_path / "shop", final=final)["leaked"] == 2
    assert read_skipped(tmp_path / "run/leaked.csv")[0] == (names[0], f"a copy of the gallery photo {names[1]}")


def test_the_score_command_states_a_leak_where_it_is_given_photos(tmp_path, capsys):
    root = shop(tmp_path / "shop", *(("train/a/1.jpg", f"test/a/{number}.jpg") for number in (1, 2)))
    finished(tmp_path / "run", root)
    capsys.readouterr()
    results = tmp_path / "run/results.parquet"
    for scores in (
        arcray.score(results, root, "recall@1"),
        arcray.score(results, f"{root}#query", "recall@1", gallery=f"{root}#gallery"),
    ):
        assert (scores["leaked"], scores["without_leaked"]) == (2, {"recall@1": 0.5, "queries": 2})
    assert capsys.readouterr().err.count("For example, test/a/1.jpg is a copy of") == 2


def test_a_run_begun_on_a_leaking_draw_keeps_it_and_states_the_leak(tmp_path, monkeypatch):
    root, recipe = tmp_path / "photos", tiny_recipe("stages.one.epochs=1", "search.score_untrained=false")
    for path in write_photos(root, class_names([5] * 4)):
        shutil.copy(path, path.replace(".jpg", " copy.jpg"))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("arcray.ray_jobs.run.logged_session", lambda *_: nullcontext())
    with monkeypatch.context() as patch:  # 0.4.0 drew as if no photo could be read
        read = query_draw.read_marks
        patch.setattr(query_draw, "read_marks", lambda paths: read(pa.chunked_array([["absent"] * len(paths)])))
        train_stages(claimed(recipe, root, tmp_path / "old").job)
        claimed(recipe, root, tmp_path / "untrained")
        (blind,) = open_sets(root, 0)
    train_stages(claimed(recipe, root, tmp_path / "new").job)

    (sound,) = sets = open_sets(root, 0)
    assert sets_for(RunFolder(tmp_path / "old"), recipe, sets)[0].manifest.equals(blind.manifest)
    assert sets_for(RunFolder(tmp_path / "untrained"), recipe, sets) == [sound]
    assert arcray.run(recipe, root, out=tmp_path / "old").metrics["leaked"] > 0
    assert arcray.run(recipe, root, out=tmp_path / "new").metrics["leaked"] == 0


def test_a_run_records_the_data_that_it_trained_on(tmp_path):
    write_photos(tmp_path / "shoes", class_names([4, 4, 1], "train/") + class_names([1], "test/"))
    (tmp_path / "shoes/train/c000/broken.jpg").write_text("no image")
    recipe = tiny_recipe("stages.one.epochs=1", "stages.one.min_photos=2", "validation={photos: 0.0, classes: 0.0}")
    training = claimed(recipe, tmp_path / "shoes", tmp_path / "run")
    train_stages(training.job)
    training.finish()
    assert read_record(training.folder.summary, "training")["data"] == [{"name": "shoes", "photos": 8, "classes": 2}]
