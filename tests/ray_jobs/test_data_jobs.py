import csv
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import arcray
from arcray import data
from arcray.cli import app
from arcray.core.errors import ArcrayError, UserError
from arcray.datasets import plan
from arcray.datasets.decode import decode, load_resized
from arcray.datasets.packing import ShardBlocks
from arcray.datasets.reading import read_all
from arcray.datasets.sources import open_data, open_images
from arcray.ray_jobs import chores
from tests.datasets.photos import class_names, picture, save, write_photos
from tests.datasets.shards import jpeg, write_parquet
from tests.tiny import Interrupted, claimed, learnt, tiny_recipe, train_stages

BAD = {"train/c000/empty.jpg": "empty", "train/c001/=page.jpg": "not an image"}


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "set"
    write_photos(root, class_names([8] * 5, "train/") + class_names([2] * 5, "test/"))
    for name, reason in BAD.items():
        (root / name).write_bytes(b"" if reason == "empty" else b"<html>")
    return root


def assert_same_images(packed, source):
    assert packed.manifest.drop_columns("path").equals(source.manifest.drop_columns("path"))
    found, wanted = (load_resized(each.manifest["path"].to_pylist(), [16]) for each in (packed, source))
    assert found[1] == wanted[1] and np.array_equal(found[0][16], wanted[0][16])


def test_a_pack_is_the_same_data_set(folder, place):
    done = data.pack(folder, out=place / "pack", shard_images=14)
    assert (done.images, done.shards, done.skipped) == (50, 4, BAD)
    assert (done.path / "skipped.csv").is_file()
    assert_same_images(open_data(done.path, 0), open_data(folder, 0))


def test_shards_are_shuffled_webdataset_and_can_move(folder, tmp_path):
    data.pack(folder / "train", out=tmp_path / "pack", shard_images=14)
    moved = (tmp_path / "pack").rename(tmp_path / "moved")
    assert_same_images(open_data(moved, 3), open_data(folder / "train", 3))
    with tarfile.open(moved / "train-000000.tar") as archive:
        labels = [json.load(archive.extractfile(name))["label"] for name in archive.getnames()[1::2]]
    assert len(set(labels)) >= 4
    assert open_images(moved / "train-000000.tar")["label"].to_pylist() == labels


def test_a_pack_keeps_subsets_and_truth(tmp_path):
    root, ids = tmp_path / "gldv2", {"train": ["aaa1", "aaa2"], "index": ["bbb1", "bbb2"], "test": ["ccc1", "ccc2"]}
    write_photos(root, [f"{split}/{'/'.join(name[:3])}/{name}.jpg" for split, names in ids.items() for name in names])
    (root / "train.csv").write_text("id,url,landmark_id\naaa1,u,1\naaa2,u,2\n")
    (root / "train_clean.csv").write_text("landmark_id,images\n1,aaa1\n")
    (root / "retrieval_solution_v2.1.csv").write_text("id,images,Usage\nccc1,bbb1,Public\nccc2,None,Ignored\n")
    packed, source = open_data(data.pack(root, out=tmp_path / "pack").path, 0), open_data(root, 0)
    assert_same_images(packed, source)
    assert packed.is_gldv2 and packed.truth.read_bytes() == source.truth.read_bytes()
    assert data.check(root).ok
    (root / "index/b/b/b/bbb1.jpg").write_bytes(b"")
    assert [(each.kind, each.id) for each in data.check(root).findings] == [
        ("unreadable", "bbb1"),
        ("no_match", "ccc1"),
    ]


def test_only_larger_images_shrink(tmp_path):
    large = picture(0, (300, 200))
    large.getexif()[274] = 6
    save(large, tmp_path / "flat/large.png", exif=large.getexif())
    save(picture(1), tmp_path / "flat/small.png")
    done = data.pack(tmp_path / "flat", out=tmp_path / "pack", short_side=40)
    shrunk, kept = read_all(open_images(done.path)["path"].to_pylist())
    wanted = np.asarray(large.transpose(Image.ROTATE_270).resize((40, 60)), float)
    assert np.abs(decode(shrunk, least=99) - wanted).mean() < 10
    assert kept == (tmp_path / "flat/small.png").read_bytes()


def test_an_interrupted_pack_writes_only_what_is_left(folder, tmp_path, monkeypatch):
    load, out, written = ShardBlocks.load, tmp_path / "pack", []

    def failing_once(self, index):
        written.append(self.shards[index].name)
        if written[-1] == "query-000000" and written.count(written[-1]) == 1:
            raise KeyboardInterrupt
        return load(self, index)

    monkeypatch.setattr(ShardBlocks, "load", failing_once)
    with pytest.raises(KeyboardInterrupt):
        data.pack(folder, out=out, shard_images=14)
    with pytest.raises(UserError, match="only partly packed"):
        open_data(out, 0)
    for _ in range(2):
        assert data.pack(folder, out=out, shard_images=14).skipped == BAD
    assert sorted(written) == ["query-000000"] * 2 + [f"train-00000{number}" for number in range(3)]
    assert_same_images(open_data(out, 0), open_data(folder, 0))
    write_photos(folder, ["train/c000/new.jpg"])
    with pytest.raises(UserError, match="other images"):
        data.pack(folder, out=out, shard_images=14)


def test_a_pack_of_mostly_bad_files_fails(folder, tmp_path):
    for path in folder.glob("train/*/*.jpg"):
        path.write_bytes(b"")
    with pytest.raises(ArcrayError, match="too many to go on"):
        data.pack(folder, out=tmp_path / "pack")


def test_a_pack_never_merges_splits_that_it_cannot_read(folder, tmp_path):
    (folder / "list.csv").write_text("path,label,split\ntrain/c000/000.jpg,a,train\ntest/c000/000.jpg,a,tset\n")
    with pytest.raises(UserError, match="unknown split 'tset'"):
        data.pack(folder / "list.csv", out=tmp_path / "pack")
    assert data.pack(f"{folder}#query", out=tmp_path / "pack").images == 10


def test_ray_gives_the_same_pack_and_report(cluster, folder, tmp_path, monkeypatch):
    report, here = data.check(folder), data.pack(folder, out=tmp_path / "here", shard_images=14).path
    monkeypatch.setattr(chores, "RAY_IMAGES", 1)
    there = data.pack(folder, out=tmp_path / "there", shard_images=14).path
    assert all(shard.read_bytes() == (there / shard.name).read_bytes() for shard in here.glob("*.tar"))
    assert data.check(there).findings == report.findings


def test_a_pack_trains_the_model_that_its_folder_does(folder, tmp_path):
    weights = []
    for source in (folder, data.pack(folder, out=tmp_path / "pack", shard_images=14).path):
        job = claimed(tiny_recipe(), source, tmp_path / f"from-{source.name}").job
        train_stages(job)
        weights.append(learnt(job.folder.stage("one")))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_training_from_parquet_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "OPEN_ROWS", 1)
    monkeypatch.setattr(plan, "OPEN_GROUPS", 2)
    columns = {"image": [jpeg(seed) for seed in range(60)], "label": np.arange(60) // 10}
    shard = write_parquet(tmp_path / "train.parquet", columns, group=10)
    whole, resumed = (
        claimed(tiny_recipe("runtime.checkpoint_minutes=1e-9"), shard, tmp_path / name).job for name in "ab"
    )
    train_stages(whole)
    with pytest.raises(Interrupted):
        train_stages(resumed, stop_at=5)
    train_stages(resumed)
    torch.testing.assert_close(*(learnt(job.folder.stage("one")) for job in (whole, resumed)), rtol=0, atol=0)


def test_bad_files_train_on_two_workers_and_are_listed_exactly(cluster, folder, tmp_path):
    trained = arcray.train(tiny_recipe(), folder, out=tmp_path / "run", workers=2)
    embedded = arcray.embed(trained.model, folder, out=tmp_path / "vectors")
    assert embedded.count == 50
    for listing in ("run/skipped.csv", "vectors/_skipped.csv"):
        with (tmp_path / listing).open() as file:
            assert {row["id"]: row["reason"] for row in csv.DictReader(file)} == BAD


def test_check_fails_on_a_misspelt_split_but_not_on_photos_to_embed(tmp_path):
    write_photos(tmp_path, ["set/train/a/1.jpg", "set/test/a/2.jpg", "flat/3.jpg"])
    (tmp_path / "list.csv").write_text("path,label,split\nset/train/a/1.jpg,a,train\nset/test/a/2.jpg,a,tset\n")
    result = CliRunner().invoke(app, ["data", "check", str(tmp_path / "list.csv")])
    assert result.exit_code == 1 and result.output.count("unknown split 'tset'") == 1
    assert data.check(tmp_path / "flat").ok and data.check(f"{tmp_path}/set#query").ok


def test_check_finds_each_kind_of_problem(folder, tmp_path):
    shutil.copy(folder / "train/c000/000.jpg", folder / "train/c001/copy.jpg")
    shutil.copy(folder / "train/c002/000.jpg", folder / "test/c002/leak.jpg")
    save(picture(99, (400, 300)), folder / "train/c003/original.jpg")
    save(picture(99, (200, 150)), folder / "test/c003/smaller.png")
    save(picture(98), folder / "test/new/alone.jpg")
    report = data.check(folder, out=tmp_path / "report.csv")
    assert {(each.kind, each.id) for each in report.findings} == {
        *(("unreadable", name) for name in BAD),
        ("two_labels", "train/c001/copy.jpg"),
        ("leak", "test/c002/leak.jpg"),
        ("leak_alike", "test/c003/smaller.png"),
        ("no_match", "test/new/alone.jpg"),
    }
    assert report.counts["train"] == {"images": 44, "classes": 5, "unlabelled": 0}
    assert report.class_sizes == {"1": 0, "2": 0, "3-4": 0, "5-9": 4, "10-19": 1}
    with (tmp_path / "report.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == [each.id for each in report.findings]


def test_check_lists_repeated_ids_and_spares_the_users_table(folder):
    table = folder / "list.csv"
    table.write_text("id,path,label\n" + "".join(f"{n // 2},train/c000/00{n}.jpg,a\n" for n in range(5)))
    assert [each.id for each in data.check(table).of("duplicate_id")] == ["0", "1"]
    with pytest.raises(UserError, match="may be your own"):
        data.check(table, out=table)


def test_check_knows_that_a_query_cannot_match_itself_or_its_sequence(folder):
    rows = ["a,1,1,s", "a,1,1,s", "b,1,1,", "c,1,1,s", "c,0,1,t"]
    listed = "".join(f"{n},train/c000/00{n}.jpg,{row}\n" for n, row in enumerate(rows))
    (folder / "list.csv").write_text("id,path,label,is_query,is_gallery,sequence\n" + listed)
    assert [each.id for each in data.check(folder / "list.csv").of("no_match")] == ["0", "1", "2"]


def test_the_commands(folder, tmp_path):
    run = CliRunner().invoke
    assert (
        "10 images in 1 shard(s)"
        in run(app, ["data", "pack", str(folder / "test"), "--out", str(tmp_path / "p")]).stdout
    )
    clean = run(app, ["data", "check", str(tmp_path / "p"), "--json"])
    assert clean.exit_code == 0 and json.loads(clean.stdout)["ok"]
    spoilt = run(app, ["data", "check", str(folder)])
    assert spoilt.exit_code == 1 and "train/c000/empty.jpg: empty" in spoilt.stdout
