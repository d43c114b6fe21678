import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arcray.core.errors import UserError
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.datasets.manifest import image_table, survey_images
from arcray.datasets.references import parse
from arcray.datasets.sources import open_data, open_images, open_sets
from tests.datasets.photos import class_names, write_photos


def ids(table):
    return table["id"].to_pylist()


def test_label_folders_get_a_seeded_split(tmp_path):
    names = class_names([10, 10, 5, 1])
    write_photos(tmp_path, names)
    data = open_data(str(tmp_path), 0)
    assert sorted(ids(data.train) + ids(data.queries)) == names
    assert sorted(data.queries["label"].to_pylist()) == ["c000", "c000", "c001", "c001", "c002"]
    assert data.gallery_is_train and not data.same_set and data.gallery.equals(data.train)
    assert "seed 0" in data.notes[0]
    assert ids(open_data(str(tmp_path), 0).queries) == ids(data.queries) != ids(open_data(str(tmp_path), 1).queries)


@pytest.mark.parametrize("gallery", ["index", "Gallery"])
def test_train_gallery_query(tmp_path, gallery):
    write_photos(tmp_path, ["train/a/1.jpg", f"{gallery}/b/1.jpg", "query/b/1.jpg", "other/b/1.jpg"])
    data = open_data(f"shop={tmp_path}", 0)
    assert (data.name, data.same_set, data.gallery_is_train, data.truth) == ("shop", False, False, None)
    assert data.queries.to_pylist() == [{"id": "query/b/1.jpg", "path": str(tmp_path / "query/b/1.jpg"), "label": "b"}]
    assert ids(data.gallery) == [f"{gallery}/b/1.jpg"]
    assert "other/b/1.jpg" in data.notes[0]


@pytest.mark.parametrize("split", ["test", "val"])
@pytest.mark.parametrize(("label", "same_set"), [("a", False), ("new", True)])
def test_test_split_queries_train_unless_its_labels_are_new(tmp_path, split, label, same_set):
    write_photos(tmp_path, ["train/a/1.jpg", f"{split}/{label}/1.jpg", f"{split}/{label}/2.jpg"])
    data = open_data(str(tmp_path), 0)
    assert (data.same_set, data.gallery_is_train) == (same_set, not same_set)
    assert data.gallery.equals(data.queries if same_set else data.train)


def test_train_can_be_a_label(tmp_path):
    write_photos(tmp_path, ["train/1.jpg", "car/1.jpg"])
    data = open_data(str(tmp_path), 0)
    assert data.train["label"].to_pylist() == ["car", "train"]
    assert data.queries is None and data.gallery is None


def test_unlabelled_photos_are_reported(tmp_path):
    write_photos(tmp_path, ["loose.jpg", "x/front/1.jpg", "y/back/1.jpg"])
    assert "'loose.jpg'" in " ".join(open_data(str(tmp_path), 0).notes)


def test_a_plain_folder_gives_every_image_and_no_junk(tmp_path):
    wanted = ["a/b/东京, 1.JPG", "a/no-extension", "top.jpeg"]
    write_photos(tmp_path, [*wanted, "a/._1.jpg", "__MACOSX/a/1.jpg", ".cache/1.jpg"])
    (tmp_path / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    images = open_images(tmp_path)
    assert (ids(images), images["label"].to_pylist()) == (wanted, ["b", "a", None])
    single = tmp_path / "top.jpeg"
    assert open_images(single).to_pylist() == [{"id": "top.jpeg", "path": str(single), "label": None}]


@pytest.mark.parametrize("name", ["list.csv", "list.parquet"])
def test_tables_keep_text_and_resolve_paths(tmp_path, name):
    paths = write_photos(tmp_path, ["p/1.jpg", "p/2.jpg", "p/3.jpg"])
    columns = {
        "ID": ["007", "1e5", "007"],
        "File Name": ["p/1.jpg", "p\\2.jpg", paths[2]],
        "class": ["NA", "01", "NA"],
        "split": ["train", "Training", "val"],
    }
    if name.endswith("csv"):
        (tmp_path / name).write_text("\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)])))
    else:
        pq.write_table(pa.table(columns), tmp_path / name)
    data = open_data(str(tmp_path / name), 0)
    assert data.train.to_pydict() == {"id": ["007", "1e5"], "path": paths[:2], "label": ["NA", "01"]}
    assert data.queries.to_pydict() == {"id": ["007"], "path": paths[2:], "label": ["NA"]}


def test_labels_that_look_alike_are_one(tmp_path):
    write_photos(tmp_path, ["1.jpg"])
    (tmp_path / "t.csv").write_bytes("path,label\n1.jpg,caf\xe9 a\n2.jpg,cafe\u0301\xa0a\n3.jpg,\n".encode())
    assert open_images(tmp_path / "t.csv")["label"].to_pylist() == ["café a", "café a", None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.jpg,a\n1.jpg,b\n", "id '1.jpg' 2 times"),
        ("path,kind\n1.jpg,a\n", "no label column, only: path, kind"),
        ("url,label\n1.jpg,a\n", "no path column"),
        ("path,label\n", "lists no images"),
        ("path,label\n1.jpg,a\n,b\n", "row 2 .* has no path"),
        ('path,label\n1.jpg,"a\n2.jpg,b"\n', "line break in its label"),
        ('path,label,note\n1.jpg,a,"big\n2.jpg,b,small\n', "quote before 'big.* is never closed"),
        ("path,label\nC:\\photos\\1.jpg,a\n", "drive letter"),
        ("path,label\nelsewhere/1.jpg,a\n", "exists, such as .*elsewhere/1.jpg"),
        ("path,label,split\n1.jpg,a,trian\n", "'trian'. Did you mean 'train'"),
        ("path,label,split\n1.jpg,a,test\n", "no train split"),
        ("path,label\n1.jpg,4.00638E+12\n", "rounded or failed label"),
        ("path,label\n1.jpg,#N/A\n", "rounded or failed label"),
        ("path,label,x1,y1,x2\n1.jpg,a,0,0,9\n", "no bottom column"),
        ("path,label,x1,y1,x2,y2\n1.jpg,a,0,0,9,\n", "not four numbers"),
        ("path;label;x1;y1;x2;y2\n1.jpg;a;0;0;9;1,200\n", "not four numbers"),
        ("path,label,x1,y1,x2,y2\n1.jpg,a,9,0,9,9\n", "empty box"),
        ("path,label,x,y,w,h\n1.jpg,a,0.1,0.1,0.5,0.5\n", "fractions of the image"),
        ("path,label,is_query\n1.jpg,a,1\n", "no is_gallery column"),
        ("path,label,is_query,is_gallery\n1.jpg,a,1,perhaps\n", "is_gallery that is not True"),
        ("path,label,split,is_query,is_gallery\n1.jpg,a,train,1,1\n", "the split train"),
        ("path,label,split,is_query,is_gallery\n1.jpg,a,validation,0,0\n", "has no use"),
    ],
)
def test_bad_lists(tmp_path, text, message):
    write_photos(tmp_path, ["1.jpg"])
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_sets(str(tmp_path / "t.csv"), 0)


@pytest.mark.parametrize(
    ("names", "spec", "message"),
    [
        ([], "", "holds no images"),
        ([], "absent", "does not exist"),
        (["1.jpg"], "1.jpg", "not a data set"),
        (["1.jpg"], "", "have no labels"),
        (["train/1.jpg", "test/1.jpg"], "", "have no labels"),
        (["index/a/1.jpg", "query/a/1.jpg"], "", "no train split"),
        (["train/a/1.jpg", "index/a/1.jpg", "gallery/a/1.jpg"], "", "two folders for the gallery"),
    ],
)
def test_bad_folders(tmp_path, names, spec, message):
    write_photos(tmp_path, names)
    with pytest.raises(UserError, match=message):
        open_sets(str(tmp_path / spec), 0)


def write_gldv2(root, lists, **splits):
    write_photos(root, [f"{split}/{'/'.join(i[:3])}/{i}.jpg" for split, listed in splits.items() for i in listed])
    for name, text in lists.items():
        (root / f"{name}.csv").write_text(text)


def test_official_gldv2(tmp_path):
    lists = {
        "train": "id,url,landmark_id\n0001,u,7\n1e50,u,7\nabc2,u,8\nabc3,u,9\n",
        "train_clean": "landmark_id,images\n7,0001 \n9,abc3 gone\n",
        "index": "id\n00f1\n",
        "index_image_to_landmark": "id,landmark_id\n00f1,7\n",
        "test": "id\neee1\neee2\n",
        "retrieval_solution_v2.1": "id,images,Usage\neee1,00f1,Public\neee2,None,Ignored\n",
    }
    write_gldv2(tmp_path, lists, train=["0001", "1e50", "abc2", "abc3"], index=["00f1"], test=["eee1", "eee2"])
    data = open_data(str(tmp_path), 0)
    assert {name: ids(data.subset(name)) for name in data.subsets} == {
        "clean": ["0001", "abc3"],
        "extended": ["0001", "1e50", "abc3"],
    }
    assert all(Path(path).is_file() for path in data.manifest["path"].to_pylist())
    assert data.gallery["label"].to_pylist() == [None]
    assert ids(data.queries) == ["eee1", "eee2"]
    assert data.truth == tmp_path / "retrieval_solution_v2.1.csv"
    assert data.is_gldv2
    assert "1 photos that train.csv lacks" in data.notes[0]
    assert open_images(tmp_path / "train").equals(data.train) and open_images(tmp_path / "index").equals(data.gallery)
    with pytest.raises(UserError, match="Did you mean 'clean'"):
        data.subset("claen")
    with pytest.raises(UserError, match="one split of GLDv2"):
        open_data(str(tmp_path / "train"), 0)


def test_kaggle_gldv2_lists_only_train(tmp_path):
    write_gldv2(tmp_path, {"train": "id,landmark_id\n0001,7\n0002,8\n"}, train=["0001", "0002"], test=["eee1"])
    data = open_data(str(tmp_path), 0)
    assert data.subset("clean").equals(data.train) and data.subset("extended").equals(data.train)
    assert (ids(data.queries), data.gallery, data.truth) == (["eee1"], None, None)


def test_gldv2_in_its_archives_and_without_train(tmp_path):
    loose, root = tmp_path / "loose", tmp_path / "gldv2"
    write_gldv2(loose, {}, index=["00f1", "00f2"], test=["eee1"])
    for split in ("index", "test"):
        (root / split).mkdir(parents=True)
        with tarfile.open(root / split / "images_000.tar", "w") as archive:
            archive.add(loose / split, ".")
    (root / "index.csv").write_text("id\n00f2\n00f1\n")
    data = open_data(root, 0)
    assert (len(data.train), ids(data.queries), ids(data.gallery)) == (0, ["eee1"], ["00f2", "00f1"])
    file, (start, length) = parse(data.gallery["path"][0].as_py())[:2]
    assert Path(file).read_bytes()[start : start + length] == (loose / "index/0/0/f/00f2.jpg").read_bytes()
    assert open_images(f"{root}#gallery").equals(data.gallery) and open_images(root / "test").equals(data.queries)


def test_fingerprint_follows_labels_and_files(tmp_path):
    first, second = write_photos(tmp_path, ["a/1.jpg", "b/1.jpg"])
    images = open_images(tmp_path)

    def images_fingerprint(table):
        return survey_images(table).fingerprint

    seen = [images_fingerprint(images), images_fingerprint(images.set_column(2, "label", pa.array(["a", "a"])))]
    assert images_fingerprint(pa.concat_tables([images.slice(0, 1), images.slice(1)])) == seen[0]
    os.utime(first, (1, 1))
    seen.append(images_fingerprint(images))
    Path(second).unlink()
    assert len({*seen, images_fingerprint(images)}) == 4


def test_demo_photos():
    data = open_data(str(DEMO_PHOTOS), 0)
    assert (len(data.train), len(data.queries), data.gallery_is_train, data.notes) == (648, 243, True, ())


def test_imports_are_light():
    code = (
        "import sys, arcray.datasets.sources, arcray.datasets.plan, arcray.datasets.augment;"
        "print({'torch', 'ray', 'albumentations'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip() == b"set()"


@pytest.mark.parametrize("odd", ["absent", "photo/inside", "loop", "n" * 300, ".", "link"])
def test_a_survey_has_the_systems_own_sizes_and_times(tmp_path, odd):
    (tmp_path / "photo").write_bytes(b"pixels")
    (tmp_path / "link").symlink_to("photo")
    (tmp_path / "loop").symlink_to("loop")
    paths = [f"{tmp_path}/photo", f"{tmp_path}/{odd}"]
    found = [Path(path).stat() if odd in (".", "link") or path == paths[0] else None for path in paths]
    survey = survey_images(image_table(pa.array(["a", "b"]), pa.array(paths)), each_file=True)
    assert survey.files.tolist() == [[each.st_size, each.st_mtime_ns] if each else [-1, -1] for each in found]
    assert survey.missing == ([] if found[1] else paths[1:])
