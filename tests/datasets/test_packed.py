import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from arcray.core.errors import ArcrayError, UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import StorageError
from arcray.datasets import plan, row_groups, tars
from arcray.datasets.corpus import StageData, build_corpus
from arcray.datasets.decode import load_resized
from arcray.datasets.folders import list_images
from arcray.datasets.manifest import Data, image_table, join_splits, survey_images
from arcray.datasets.packed import gldv2_paths, is_packed, packed_table
from arcray.datasets.plan import EpochPlan, Layout
from arcray.datasets.reading import read_all
from arcray.datasets.references import Reference, parse, with_boxes
from arcray.datasets.sources import open_data, open_images
from arcray.datasets.tally import Tally
from arcray.recipes.schema import Stage
from tests.datasets.photos import recipe
from tests.datasets.shards import jpeg, put, write_parquet, write_tar

PHOTOS = [jpeg(seed) for seed in range(40)]


def contents(paths):
    return [found if isinstance(found, bytes) else str(found) for found in read_all(paths.to_pylist())]


@settings(max_examples=50)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.tuples(*[st.floats(allow_nan=False)] * 4))
def test_any_name_and_box_come_back(name, box):
    boxed, plain = with_boxes(pa.array([name] * 2), *(pa.array([side, None]) for side in box)).to_pylist()
    assert (parse(boxed), parse(plain), plain) == (Reference(name, box=box), Reference(name), name)


def test_webdataset(place):
    write_tar(
        place / "train-0.tar", {"a.jpg": PHOTOS[0], "a.cls": b"007\n", "b.json": b'{"label": 1.10}', "b.png": PHOTOS[1]}
    )
    write_tar(place / "val-0.tar", {"./c.cls": b"x", "./c.jpg": PHOTOS[2], "./._c.jpg": b"fork", "c.npy": b"other"})
    write_parquet(place / "train-0.parquet", {"key": ["a"], "sha256": [b"1234"]})
    assert is_packed(place) and is_packed(place / "val-0.tar") and not is_packed(place / "train-0.parquet")
    table = packed_table(place)
    assert table.drop_columns("path").to_pydict() == {
        "id": ["a", "b", "c"],
        "label": ["007", "1.10", "x"],
        "split": ["train", "train", "val"],
    }
    assert contents(table["path"]) == PHOTOS[:3]
    assert contents(table["path"].take([1, 0, 0])) == [PHOTOS[1], PHOTOS[0], PHOTOS[0]]


def test_the_label_can_be_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "_WORTH_KEEPING", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shards = tmp_path / "shards"
    write_tar(shards / "train-0.tar", {"a.jpg": PHOTOS[0], "a.json": b'{"label": "x", "Brand": 7}', "a.cls": b"x"})
    write_tar(shards / "train-1.tar", {"y/b.jpg": PHOTOS[1]})
    write_parquet(shards / "val-0.parquet", {"image": PHOTOS[2:3], "label": ["z"], "brand": ["7"]})
    assert open_images(shards)["label"].to_pylist() == ["x", "y", "z"]
    assert open_images(f"{shards}#label=brand")["label"].to_pylist() == ["7", None, "7"]
    assert open_images(f"{shards}#query,label=brand")["label"].to_pylist() == ["7"]
    assert open_data(f"{shards}#label=brand", 0).train["label"].to_pylist() == ["7"]
    assert open_images(f"{shards}/val-0.parquet#label=")["label"].to_pylist() == [None]
    with pytest.raises(UserError, match="has no 'bramd' to be the label"):
        open_data(f"{shards}#label=bramd", 0)
    with pytest.raises(UserError, match="'lable=' after the # means nothing"):
        open_images(f"{shards}#lable=brand")


def test_archived_folders(tmp_path):
    name = f"set/train/猫, b/{'long' * 40}.v2.JPG"
    write_tar(tmp_path / "all.tar", {name: PHOTOS[0], "set/test/dog/bare": PHOTOS[1], "set/README.txt": b"notes"})
    with tarfile.open(tmp_path / "all.tar", "a") as archive:
        link = tarfile.TarInfo("set/test/cat/again.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, name
        archive.addfile(link)
    table = packed_table(tmp_path / "all.tar")
    assert table["id"][0].as_py() == name
    assert table.select(["label", "split"]).to_pydict() == {
        "label": ["猫, b", "dog", "cat"],
        "split": ["train", "test", "test"],
    }
    assert contents(table["path"]) == [PHOTOS[0], PHOTOS[1], PHOTOS[0]]


def test_loose_images_beside_an_archive_are_not_packed(tmp_path, capsys):
    write_tar(tmp_path / "backup.tar", {"a.jpg": PHOTOS[0]})
    put(tmp_path / "cat/a.jpg", PHOTOS[0])
    assert not is_packed(tmp_path)
    assert len(list_images(tmp_path)) == 1 and "'backup.tar'" in capsys.readouterr().err


@pytest.mark.parametrize(("form", "options"), [("JPEG2000", {}), ("PPM", {}), ("TIFF", {"big_tiff": True})])
def test_rarer_formats_need_no_extension(tmp_path, form, options):
    Image.new("RGB", (8, 8)).save(tmp_path / "scan", form, **options)
    assert load_resized(list_images(tmp_path)["path"].to_pylist(), [4])[1] == [None]


def test_gldv2_archives_are_listed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "_WORTH_KEEPING", 1)
    write_tar(tmp_path / "images_000.tar", {"0/0/1/001a.jpg": PHOTOS[0], "0/0/2/002b.jpg": PHOTOS[1]})
    gldv2_paths(tmp_path, pa.array(["001a"]))
    with monkeypatch.context() as patch:
        patch.delattr(tars, "_list")
        paths = gldv2_paths(tmp_path, pa.array(["002b", "none", "001a"]))
    assert paths.null_count == 1 and contents(paths.drop_null()) == PHOTOS[1::-1]
    write_tar(tmp_path / "images_000.tar", {"0/0/1/001a.jpg": PHOTOS[2] + bytes(20_000)})
    assert contents(gldv2_paths(tmp_path, pa.array(["001a"]))) == [PHOTOS[2] + bytes(20_000)]


def test_compressed_archives_are_refused(tmp_path):
    with pytest.raises(UserError, match="decompress it"):
        packed_table(write_tar(tmp_path / "a.tar.gz", {"a.jpg": PHOTOS[0]}, "w:gz"))


@pytest.fixture(scope="module")
def whole_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    tar = write_tar(folder / "a.tar", {f"{number}.jpg": PHOTOS[number] for number in range(3)})
    return [(shard, shard.read_bytes()) for shard in (tar, write_parquet(folder / "a.parquet", {"image": PHOTOS[:3]}))]


@settings(max_examples=120)
@given(st.integers(0, 1), st.integers(0, 6000) | st.sampled_from(range(0, 6000, 512)), st.binary(max_size=3))
def test_a_damaged_shard_never_loses_an_image_in_silence(whole_shards, which, place, written):
    shard, data = whole_shards[which]
    shard.write_bytes(data[:place] + written + data[place + len(written) :] if written else data[:place])
    try:
        table = packed_table(shard)
    except UserError as error:
        assert str(shard) in str(error)
    else:
        assert len(contents(table["path"])) == 3


def test_hugging_face_parquet(place):
    images = [{"bytes": photo, "path": None} for photo in PHOTOS]
    write_parquet(
        place / "data/train-00000-of-00001.parquet", {"image": images, "label": [0, 1] * 20}, ["cat", "dog"], 16
    )
    tests = [{"bytes": PHOTOS[0], "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}]
    write_parquet(place / "data/test-00000-of-00001.parquet", {"photo": tests, "label": [1, -1]}, ["cat", "dog"])
    table = packed_table(place)
    assert table.slice(0, 3).drop_columns("path").to_pydict() == {
        "id": ["a.jpg", "b.jpg", "data/train-00000-of-00001.parquet/0"],
        "label": ["dog", None, "cat"],
        "split": ["test", "test", "train"],
    }
    assert contents(table["path"]) == [PHOTOS[0], "missing", *PHOTOS]
    order = np.random.default_rng(0).permutation(40)
    assert contents(table["path"].take(order + 2)) == [PHOTOS[row] for row in order]


@pytest.mark.parametrize("header", ["labels", "Class Name", "SKU"])
def test_shards_take_the_label_headers_that_tables_do(tmp_path, header):
    write_parquet(tmp_path / "a.parquet", {"__key__": ["a"], "image": PHOTOS[:1], header: ["007"]})
    write_tar(tmp_path / "b.tar", {"b.jpg": PHOTOS[1], "b.json": b'{"%s": 8}' % header.encode()})
    assert packed_table(tmp_path).drop_columns("path").to_pydict() == {"id": ["a", "b"], "label": ["007", "8"]}


def test_img2dataset_parquet_and_ids_that_restart(tmp_path):
    for name in "01":
        columns = {"url": ["u", "v"], "key": ["000", "001"], "status": ["failed_to_download", "success"]}
        write_parquet(
            tmp_path / f"{name}.parquet", columns | {"error_message": ["404", None], "jpg": [None, PHOTOS[0]]}
        )
    table = packed_table(tmp_path)
    assert table["id"].to_pylist() == ["0.parquet/001", "1.parquet/001"]
    assert "split" not in table.column_names and contents(table["path"]) == [PHOTOS[0]] * 2


def test_a_row_group_is_unpacked_once_and_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = packed_table(write_parquet(tmp_path / "a.parquet", {"image": PHOTOS}, group=10))["path"]
    contents(paths.take([0, 10]))
    with monkeypatch.context() as patch:
        patch.delattr(row_groups, "_values")
        assert contents(paths.take([19, 9])) == [PHOTOS[19], PHOTOS[9]]
    monkeypatch.setattr(row_groups, "_KEPT_BYTES", 0)
    monkeypatch.setattr(row_groups, "_IDLE_SECONDS", -1)
    assert contents(paths.take([25])) == [PHOTOS[25]]
    assert len(list(row_groups.cache_folder("row-groups").glob("[!.]*"))) == 1


def test_row_groups_stay_together_and_classes_still_mix(monkeypatch):
    monkeypatch.setattr(plan, "OPEN_ROWS", 3200)
    rows = np.arange(100_000)
    data = StageData(rows, rows // 20, pa.array([]), np.full(5000, 20), np.ones(len(rows)), rows // 100)
    whole = EpochPlan(data, Layout(100, 1, 1), 0, "s")
    first, second = whole.take(0, 2000, 0).rows.reshape(2, 1000, 100)
    assert np.array_equal(np.sort(first.ravel()), rows) and not np.array_equal(first, second)
    assert max(len(np.unique(steps // 100)) for steps in first.reshape(100, -1)) <= 44
    assert min(len(np.unique(batch // 20)) for batch in first) > 60  # reading in order would give 5
    plan._orders.clear()
    resumed = pickle.loads(pickle.dumps(EpochPlan(data, Layout(100, 2, 1), 0, "s")))
    assert np.array_equal(resumed.take(1500, 1501, 1).rows, second[500, 1::2])


def test_the_corpus_knows_the_row_groups(tmp_path):
    table = packed_table(write_parquet(tmp_path / "a.parquet", {"image": PHOTOS[:4], "label": list("abab")}, group=3))
    plain = image_table(pa.array(["z"]), pa.array(["/z#row=0:0:image"]), pa.array(["a"]))
    corpus = build_corpus([Data(None, join_splits({"train": pa.concat_tables([table, plain])}))], recipe())
    assert corpus.stage_data(Stage()).groups.tolist() == [0, 0, 0, 1, -1]
    assert corpus.stage_data(Stage()) is corpus.stage_data(Stage(size=64))


def test_the_fingerprint_covers_shards_and_boxes(place):
    table = packed_table(write_tar(place / "a.tar", {"a.jpg": PHOTOS[0]}))
    before = survey_images(table)
    boxed = image_table(table["id"], with_boxes(table["path"], *[pa.array([side]) for side in (0, 0, 9, 9)]))
    assert not before.missing and survey_images(boxed).photos != before.photos
    write_tar(place / "a.tar", {"a.jpg": PHOTOS[0] + bytes(20_000)})
    assert survey_images(table).fingerprint != before.fingerprint


def test_the_fingerprint_of_plain_files_is_the_released_one(tmp_path):
    put(tmp_path / "a.jpg", b"photo")
    paths = [str(tmp_path / "a.jpg"), "/absent"]
    survey = survey_images(image_table(pa.array(["a", "é"]), pa.array(paths), pa.array(["x", None])))
    assert survey.photos == fingerprint([fingerprint(["a", "é"], ["x", None], [5, -1])])
    times = [(tmp_path / "a.jpg").stat().st_mtime_ns, -1]
    assert survey.fingerprint == fingerprint(survey.photos, [fingerprint(paths, times)])


def test_a_folder_in_a_bucket(bucket, s3, monkeypatch):
    names = ["a b/1.JPG", "a b/no extension", "猫/1,#%2.jpg", *(f"c/{number}.jpg" for number in range(9))]
    for name, photo in zip(names, PHOTOS, strict=False):
        put(bucket / "set" / name, photo)
    for junk in (".DS_Store", "__MACOSX/a b/1.JPG", "a b/Thumbs.db"):
        put(bucket / "set" / junk, b"junk")
    table = list_images(bucket / "set")
    assert dict(zip(table["id"].to_pylist(), contents(table["path"]), strict=True)) == dict(
        zip(names, PHOTOS, strict=False)
    )
    paths = table["path"].to_pylist()
    (bucket / "set" / names[0]).unlink()
    assert survey_images(table).missing == paths[:1]
    assert load_resized(paths[:2], [8])[1] == ["missing", None]
    monkeypatch.setenv("ARCRAY_STORAGE_PATIENCE", "0")
    s3.intercept = lambda method, path: 503
    with pytest.raises(StorageError):
        load_resized(paths[1:2], [8])


def test_neighbours_in_a_bucket_are_fetched_together(bucket, s3):
    paths = packed_table(write_tar(bucket / "a.tar", {f"{n}.jpg": photo for n, photo in enumerate(PHOTOS)}))["path"]
    s3.requests.clear()
    assert contents(paths) == PHOTOS and len(s3.requests) <= 2


def test_shuffled_reads_fail_past_a_fifth():
    tally = Tally(10_000)
    for epoch in range(3):
        tally.add(100, dict.fromkeys(map(str, range(20)), f"empty {epoch}"))
    with pytest.raises(ArcrayError, match=r"65 images cannot be read.*64: missing"):
        tally.add(20, dict.fromkeys(map(str, range(20, 65)), "missing"))


@pytest.mark.parametrize("bad", [150, 2000])
def test_a_bad_stretch_in_order_is_judged_by_the_whole_set(tmp_path, bad):
    put(tmp_path / "a.jpg", PHOTOS[0])
    tally = Tally(5000, in_order=pa.chunked_array([["/absent"] * bad + [str(tmp_path / "a.jpg")] * (5000 - bad)]))
    failed = dict.fromkeys(map(str, range(150)), "missing")
    if bad < 1000:
        tally.add(150, failed)
        return
    with pytest.raises(ArcrayError, match=r"About \d\d% of the images"):
        tally.add(150, failed)
