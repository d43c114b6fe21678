"""Copies and near-copies: finding them, and keeping them on one side of each drawn split."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageEnhance

from arcray.datasets import query_draw
from arcray.datasets.copies import MARK, originals, read_marks
from arcray.datasets.corpus import build_corpus
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.datasets.sources import open_data
from arcray.recipes.schema import Stage
from arcray.training.answers import truth_of
from tests.datasets.photos import class_names, picture, recipe, save, training_set, write_photos

EDITS = [
    lambda image: image.resize((image.width * 2, image.height * 2)),
    lambda image: ImageEnhance.Brightness(image).enhance(0.9),
    lambda image: image,
]


def copy_each(root):
    """Beside each NAME.jpg, a NAME.v2.jpg that was edited and saved again."""
    for number, file in enumerate(sorted(root.rglob("*.jpg"))):
        save(EDITS[number % 3](Image.open(file)), file.with_suffix(".v2.jpg"), quality=85)


def photos_in(table):
    return {name.replace(".v2", "") for name in table["id"].to_pylist()}


def scored(data):
    truth = truth_of(data)
    return truth.query_ids.filter(truth.scored).to_pylist()


def found_among(paths, labels):
    return originals(read_marks(pa.chunked_array([list(map(str, paths))])), np.array(labels)).tolist()


def test_edited_copies_of_real_photos_are_found_and_other_photos_are_not(tmp_path):
    photos = sorted(DEMO_PHOTOS.glob("test/*/*.jpg"))[:60]
    copies = [save(EDITS[n % 3](Image.open(each)), tmp_path / each.name, quality=50) for n, each in enumerate(photos)]
    assert found_among(photos + copies, [0] * 120) == [*range(60)] * 2


def test_flat_pictures_and_unreadable_files_are_not_copies_of_each_other(tmp_path):
    flat = [save(Image.new("RGB", (40, 40), colour), tmp_path / f"{colour}.png") for colour in ("red", "blue", "black")]
    assert found_among([*flat, tmp_path / "absent", tmp_path / "gone", flat[0]], [0] * 6) == [0, 1, 2, 3, 4, 0]


def test_products_that_look_alike_are_told_apart_but_a_replaced_file_is_seen(tmp_path):
    plain = picture(0)
    tinted = Image.blend(plain, Image.new("RGB", plain.size, "red"), 0.05)
    paths = [save(plain, tmp_path / "a.png"), save(tinted, tmp_path / "b.png")]
    assert (found_among(paths, [0, 0]), found_among(paths, [0, 1])) == ([0, 0], [0, 1])
    save(picture(1), tmp_path / "b.png")
    assert found_among(paths, [0, 0]) == [0, 1]


def test_near_copies_are_found_among_many():
    rng, marks = np.random.default_rng(0), np.zeros(20_000, MARK)
    bits = rng.integers(2, size=(len(marks), 128), dtype=np.uint8)
    bits[1000:2000] = bits[:1000] ^ rng.permuted(np.tile(np.arange(128) < 8, (1000, 1)), axis=1)
    marks["digest"], marks["hash"] = np.arange(1, len(marks) + 1)[:, None], np.packbits(bits, axis=1).view("<u8")
    expected = np.r_[:1000, :1000, 2000 : len(marks)]
    assert (originals(marks, np.zeros(len(marks), int)) == expected).all()


def test_without_copies_the_draws_are_those_of_earlier_releases(tmp_path):
    """A run continues only on the photos that it began with. These are 0.4.0's."""
    write_photos(tmp_path, class_names([8] * 4))
    data = open_data(tmp_path, 0)
    assert scored(data) == [
        "c000/002.jpg",
        "c000/004.jpg",
        "c002/000.jpg",
        "c002/005.jpg",
        "c003/001.jpg",
        "c003/005.jpg",
    ]
    assert build_corpus([data], recipe(photos=0.2, classes=0.0)).holdout.withheld.tolist() == [0, 4, 21, 23]


@pytest.mark.parametrize("seed", range(3))
def test_with_a_copy_of_each_photo_the_same_queries_are_drawn(tmp_path, seed):
    write_photos(tmp_path, class_names([10, 10, 5, 2, 1]))
    before = open_data(tmp_path, seed)
    copy_each(tmp_path)
    after = open_data(tmp_path, seed)
    assert scored(after) == scored(before) and len(after.manifest) == 2 * len(before.manifest)
    assert photos_in(after.train) == photos_in(before.train) and not photos_in(after.train) & photos_in(after.queries)
    assert "copies of queries are neither trained on nor scored" in after.notes[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_copy_under_another_label_stays_with_its_photo_and_no_class_is_emptied(tmp_path, seed):
    for number, path in enumerate(write_photos(tmp_path, class_names([20, 20]))):
        label = "c002" if number % 2 else f"alone{number}"
        save(Image.open(path), tmp_path / label / f"{number}.png")
    data = open_data(tmp_path, seed)
    marks = read_marks(data.manifest["path"])
    original = originals(marks, np.full(len(marks), -1))
    assert scored(data) and not set(original[: len(data.train)]) & set(original[len(data.train) :])
    assert set(data.queries["label"].to_pylist()) <= set(data.train["label"].to_pylist())


def test_a_rare_leak_only_costs_its_query(tmp_path):
    write_photos(tmp_path, class_names([10] * 55))
    before = open_data(tmp_path, 0)
    shutil.copy(before.queries["path"][0].as_py(), before.train["path"][0].as_py())
    assert scored(open_data(tmp_path, 0)) == scored(before)[1:]


def test_a_large_set_is_only_partly_decoded_and_still_does_not_leak(tmp_path, monkeypatch):
    decoded = []
    monkeypatch.setattr(query_draw, "SMALL_SET", 10)
    monkeypatch.setattr(query_draw, "MOST_COMPARED", 45)
    monkeypatch.setattr(query_draw, "read_marks", lambda paths: decoded.append(len(paths)) or read_marks(paths))
    write_photos(tmp_path, class_names([10] * 8))
    assert len(scored(open_data(tmp_path, 0))) == 16
    copy_each(tmp_path)
    data = open_data(tmp_path, 0)
    assert decoded == [40, 40] and scored(data) and not photos_in(data.train) & photos_in(data.queries)


def test_labels_that_hold_only_copies_give_no_queries(tmp_path):
    write_photos(tmp_path, class_names([1] * 5))
    copy_each(tmp_path)
    data = open_data(tmp_path, 0)
    assert data.queries is None and "that are not copies of each other" in data.notes[0]


def test_validation_scores_no_copy_of_another_validation_photo_or_of_a_training_photo(tmp_path):
    data, settings = training_set([6] * 8, tmp_path), recipe(photos=0.0, classes=0.25)
    paths, before = data.train["path"].to_pylist(), build_corpus([data], settings)
    first, second, third, *rest = before.holdout.rows.tolist()
    trained = before.stage_data(Stage()).rows
    shutil.copy(paths[first], paths[second])
    save(Image.open(paths[third]).resize((96, 72)), tmp_path / paths[trained[-1]], quality=90)
    after = build_corpus([data], settings)
    assert after.holdout.rows.tolist() == [first, *rest] and after.holdout.unseen.all()
    assert after.stage_data(Stage()).rows.tolist() == trained.tolist()
