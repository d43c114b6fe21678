"""Labels that are not simply the name of a photo's folder."""

import json

import pytest

from arcray.core.errors import UserError
from arcray.datasets import row_groups, tars
from arcray.datasets.reading import read_all
from arcray.datasets.sources import open_data, open_images
from arcray.datasets.splits import NO_DRAW
from tests.datasets.shards import jpeg, put, write_parquet, write_tar

PHOTO = jpeg(0)
KINDS = ["mug", "lamp", "vase"] * 2
DAYS = [f"day{number // 3}/p{number}.jpg" for number in range(6)]


def photos(names):
    return dict.fromkeys(names, PHOTO)


def listing(header, rows):
    return "\n".join([header, *map(",".join, rows)]).encode()


def in_folder(root, files):
    for name, content in files.items():
        put(root / name, content)
    return root


@pytest.fixture(params=["folder", "tar"])
def stored(request, tmp_path):
    """Stores files loose, or in a tar."""
    if request.param == "tar":
        return lambda files: write_tar(tmp_path / "set.tar", files)
    return lambda files: in_folder(tmp_path / "set", files)


def labels(spec):
    return open_data(spec, NO_DRAW).manifest["label"].to_pylist()


@pytest.mark.parametrize("suffix", [".cls", ".json", ".jpg.json"])
def test_names_with_dots_keep_their_own_sidecars(stored, suffix):
    files = photos(f"2023.05.0{day}.jpg" for day in range(7))
    for day, kind in enumerate(KINDS):
        files[f"2023.05.0{day}{suffix}"] = (kind if suffix == ".cls" else json.dumps({"label": kind})).encode()
    assert open_images(stored(files))["label"].to_pylist() == [*KINDS, None]


def test_a_sample_may_have_several_images_and_notes(tmp_path):
    files = photos(["a.left.jpg", "a.right.jpg", "b.jpg"]) | {"a.cls": b"1", "b.meta.json": b'{"label": 2}'}
    assert labels(write_tar(tmp_path / "a.tar", files)) == ["1", "1", "2"]


def test_img2dataset_folders_are_not_classes(place):
    files = {"00000_stats.json": b"{}", "00001_stats.json": b"{}"}
    for number, kind in enumerate(KINDS):
        name = f"0000{number // 3}/{number}"
        files |= {f"{name}.jpg": PHOTO, f"{name}.json": json.dumps({"Brand": kind}).encode()}
    in_folder(place, files)
    assert labels(f"{place}#label=brand") == KINDS
    assert open_images(place)["label"].null_count == 6


def test_metadata_gives_the_labels(stored):
    path = stored(photos(DAYS) | {"metadata.csv": listing("file_name,label", zip(DAYS, KINDS, strict=True))})
    assert labels(path) == open_images(path)["label"].to_pylist() == KINDS
    assert "read from 'metadata.csv'" in open_data(path, NO_DRAW).notes[0]
    assert labels(f"{path}#folders=merge") == ["day0"] * 3 + ["day1"] * 3


def test_each_split_may_have_its_metadata(stored):
    files = photos(["train/1.jpg", "test/1.jpg"])
    files["train/metadata.jsonl"] = files["test/metadata.jsonl"] = b'{"file_name": "1.jpg", "label": 7}'
    data = open_data(stored(files), 0)
    assert data.train["label"].to_pylist() == data.queries["label"].to_pylist() == ["7"]


@pytest.mark.parametrize(("header", "values"), [("label", "0011"), ("category", "xxxx")])
def test_class_folders_keep_their_names_beside_numbers_or_groups(stored, header, values):
    names = ["cat/1.jpg", "cat/2.jpg", "dog/3.jpg", "dog/4.jpg"]
    path = stored(photos(names) | {"metadata.csv": listing(f"file_name,{header}", zip(names, values, strict=True))})
    assert labels(path) == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize("written", [DAYS, [name[5:7] for name in DAYS]], ids=["paths", "bare names"])
def test_a_table_that_contradicts_the_folders_is_asked_about(stored, written, capsys):
    path = stored(photos(DAYS) | {"train.csv": listing("image,class", zip(written, KINDS, strict=True))})
    with pytest.raises(UserError, match=r"labels in 'train\.csv' are not the names.*give that table"):
        open_data(path, 0)
    assert len(open_images(path)) == 6 and "'train.csv'" in capsys.readouterr().err


def test_annotations_that_are_not_read_are_named(tmp_path):
    in_folder(tmp_path, photos(["images/train/1.jpg", "images/val/2.jpg"]) | {"labels/train/1.txt": b"0 .5 .5 1 1"})
    with pytest.raises(UserError, match="name a split and not a label"):
        open_data(tmp_path, 0)
    in_folder(tmp_path / "voc", photos(["a/1.jpg"]) | {"a/1.xml": b"<annotation/>"})
    assert "such as 'a/1.xml'" in open_data(tmp_path / "voc", 0).notes[0]


def notes(spec):
    return " ".join(open_data(spec, NO_DRAW).notes)


@pytest.mark.parametrize(
    ("name", "content"),
    [("data.csv", listing("file,identity", zip(DAYS, KINDS, strict=True))), ("gt.json", b"{}"), ("a/b/c.txt", b"")],
)
def test_any_file_that_may_hold_labels_is_named(stored, name, content):
    path = stored(photos(DAYS) | {name: content, "README.txt": b"Hello"})
    assert f"read from 1 file(s) beside the photos, such as '{name}'" in notes(path)


def test_a_named_column_is_read_from_every_table(stored):
    rows = list(zip(DAYS, KINDS, strict=True))
    tables = {"train.csv": listing("file,who", rows[:4]), "test.csv": listing("file,who", rows[4:])}
    assert labels(f"{stored(photos(DAYS) | tables)}#label=who") == KINDS


@pytest.mark.parametrize(("table", "start"), [("meta/metadata.csv", "../caf\xe9/"), ("metadata.csv", "cafe\u0301/")])
def test_metadata_may_spell_its_paths_in_another_way(stored, table, start):
    rows = listing("file_name,label", zip((start + name for name in DAYS), KINDS, strict=True))
    assert labels(stored(photos(f"caf\xe9/{name}" for name in DAYS) | {table: rows})) == KINDS


@pytest.mark.parametrize("table", ["train.csv", "old/metadata.csv"])
def test_a_table_that_fits_only_the_ends_of_paths_is_asked_about(stored, table):
    names = [f"day{number // 3}/{number if 'old' in table else number % 3}.jpg" for number in range(6)]
    rows = listing("file,label", zip(names, KINDS, strict=True))
    path = stored(photos(f"images/{name}" for name in names) | {table: rows})
    with pytest.raises(UserError, match=f"labels in '{table}' are not the names"):
        labels(path)
    assert labels(f"{path}#label=label") == KINDS


def test_a_cls_file_overrules_a_json_file(stored):
    assert labels(stored(photos(["a.jpg"]) | {"a.cls": b"7", "a.json": b'{"class": "product"}'})) == ["7"]


def test_a_group_in_sidecars_does_not_replace_class_folders(stored):
    path = stored(photos(DAYS) | {name.replace("jpg", "json"): b'{"category": "shoe"}' for name in DAYS})
    assert labels(path) == ["day0"] * 3 + ["day1"] * 3 and "#label=category" in notes(path)
    assert labels(f"{path}#label=category") == ["shoe"] * 6


def test_one_label_for_all_does_not_replace_class_folders(tmp_path):
    in_folder(tmp_path, photos(DAYS) | {name.replace("jpg", "json"): b'{"label": "approved"}' for name in DAYS})
    assert labels(tmp_path) == ["day0"] * 3 + ["day1"] * 3


def test_shards_say_once_what_they_guess_and_pass_over(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", {f"{number}.jpg": PHOTO, f"{number}.json": b'{"category": "\\ud800"}'})
    write_tar(tmp_path / "folders.tar", photos(DAYS))
    write_parquet(tmp_path / "a.parquet", {"image": [PHOTO], "target": ["mug"], "bbox": [[0, 0, 9, 9]]})
    put(tmp_path / "metadata.csv", b"file_name,label")
    said = notes(tmp_path)
    assert said.count("the field category") == 1 and "with target as the label, and not bbox" in said
    assert "such as 'metadata.csv'" in said and "some shards are labelled by their folders" in said


def test_folders_that_share_a_name_across_splits_are_reported(stored):
    path = stored(photos(["train/acme/1001/a.jpg", "val/bolt/1001/a.jpg"]))
    assert "'train/acme/1001' and 'val/bolt/1001' are taken for one class" in notes(path)


def test_folders_that_share_a_name_are_asked_about(stored, capsys):
    path = stored(photos(["train/acme/1001/a.jpg", "train/bolt/1001/a.jpg", "val/bolt/1001/a.jpg"]))
    for opening in (labels, lambda spec: open_images(spec, scored=True)):
        with pytest.raises(UserError, match=r"'train/acme/1001' and 'train/bolt/1001'.*#folders=apart"):
            opening(path)
    assert labels(f"{path}#folders=apart") == ["acme/1001", "bolt/1001", "bolt/1001"]
    assert labels(f"{path}#folders=merge") == ["1001"] * 3
    assert len(open_images(path)) == 3 and "#folders=apart" in capsys.readouterr().err


@pytest.mark.parametrize("other", ["Café", "café ", "cafe\u0301", "caf\u200bé"])
def test_labels_that_differ_unseen_are_reported(stored, other, capsys):
    path = stored(photos(["café/1.jpg", f"{other}/1.jpg", "tea/1.jpg"]))
    assert ascii(other) in open_data(path, NO_DRAW).notes[0]
    assert len(open_images(path)["label"].unique()) == 3 and ascii(other) in capsys.readouterr().err


def test_folders_that_link_to_each_other_are_listed_once(tmp_path):
    classes = [f"c{number}" for number in range(7)]
    in_folder(tmp_path / "store", photos(f"{name}/1.jpg" for name in classes))
    for name in classes:
        for other in set(classes) - {name}:
            (tmp_path / "store" / name / f"see-{other}").symlink_to(f"../{other}")
        for split in ("train", "test"):
            (tmp_path / "set" / split).mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / split / name).symlink_to(tmp_path / "store" / name)
    assert labels(tmp_path / "store") == classes
    assert labels(tmp_path / "set") == classes * 2


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["index-cards-0.tar", "photos-0.tar"], ["train", "train"]),
        (["test-tubes-0.tar", "test-tubes-1.tar"], ["train", "train"]),
        (["shop-train-0.tar", "shop-val-0.tar"], ["train", "query"]),
        (["train/index-cards-0.tar", "val/index-cards-0.tar"], ["train", "query"]),
        (["test_unseen-0.tar", "train_seen-0.tar"], ["train", "query"]),
    ],
)
def test_a_word_in_a_shards_name_is_not_always_its_split(tmp_path, names, splits):
    for number, name in enumerate(names):
        write_tar(tmp_path / name, {f"{number}.jpg": PHOTO, f"{number}.cls": b"a"})
    assert open_data(tmp_path, NO_DRAW).manifest["split"].to_pylist() == splits


def test_a_split_that_a_name_suggests_is_printed_and_can_be_declined(tmp_path):
    shard = write_tar(tmp_path / "card-index-0.tar", {"a.jpg": PHOTO, "a.cls": b"a"})
    assert "is in the index split" in open_data(shard, NO_DRAW).notes[0]
    assert len(open_data(f"{shard}#split=", NO_DRAW).train) == 1


def test_parquet_may_point_to_files(tmp_path):
    in_folder(tmp_path, {"photos/1.jpg": jpeg(1), "lists/2": jpeg(2)})
    images = [{"bytes": None, "path": str(tmp_path / "photos/1.jpg")}, {"bytes": None, "path": "2"}]
    shard = write_parquet(
        tmp_path / "lists/a.parquet", {"image": [*images, {"bytes": PHOTO, "path": "3.jpg"}]}, group=2
    )
    assert list(read_all(open_images(shard)["path"].to_pylist())) == [jpeg(1), jpeg(2), PHOTO]


def test_the_listings_of_tars_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tars, "_WORTH_KEEPING", 1)
    monkeypatch.setattr(tars, "_KEPT_BYTES", 40_000)
    monkeypatch.setattr(row_groups, "_IDLE_SECONDS", -1)
    for number in range(5):
        open_images(write_tar(tmp_path / f"{number}.tar", photos(["a.jpg"])))
    assert len(list(row_groups.cache_folder("tars").glob("[!.]*"))) == 2
