"""A small job is embedded by the process that asks for it."""

import shutil
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import arcray
from arcray.core.compute import Cluster, Compute
from arcray.datasets.blocks import ImageBlocks, load_in_process, load_in_threads
from arcray.datasets.sources import open_images
from arcray.inference.embedder import from_network
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.infer import runs_here
from tests.models.tiny import B0, make

LAPTOP = Cluster((8,), 0, False, private=True)


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("arcray.ray_jobs.embed.logged_session", None)


def sources(*counts, size=224):
    return [ImageBlocks(None, np.arange(count), (size,)) for count in counts]


def test_only_a_small_job_that_names_no_workers_stays_off_ray(monkeypatch):
    assert runs_here(sources(10_000, 9999), LAPTOP)
    assert not runs_here(sources(10_000, 10_000), LAPTOP)
    assert not runs_here(sources(5000, size=448), LAPTOP)
    assert not runs_here(sources(9), replace(LAPTOP, workers=1))
    assert not runs_here(sources(9), replace(LAPTOP, private=False))
    for up in (False, True):
        monkeypatch.setattr("ray.is_initialized", lambda up=up: up)
        assert runs_here(sources(5000, size=448), replace(LAPTOP, gpus=1, on_gpu=True)) != up
        assert not runs_here(sources(5000, size=448), replace(LAPTOP, gpus=8, on_gpu=True))


def test_threads_keep_the_order_and_stay_just_ahead(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    assert list(load_in_threads(lambda index: index, 50)) == list(range(50))
    begun = []
    with closing(load_in_threads(begun.append, 50, cores=2)) as blocks:
        next(blocks)
        time.sleep(0.1)
    assert 0 < len(begun) <= 3


def test_each_set_gets_its_own_vectors_and_the_model_stays_as_it_was(photos, tmp_path, without_ray):
    (shutil.copytree(photos / "train", tmp_path / "photos") / "page.jpg").write_text("<html>")
    model, tables = (
        from_network(make(backbone=B0, size=32)),
        [open_images(photos / "test"), open_images(photos / "train")],
    )
    layers = list(model.descriptor.modules())
    sets = {tmp_path / "test": tables[0], tmp_path / "train": open_images(tmp_path / "photos")}
    done = embed_sets(model, sets, Compute(device="cpu"), "", "fp32")
    assert list(model.descriptor.modules()) == layers
    assert done[tmp_path / "train"].skipped["id"].to_pylist() == ["page.jpg"]
    for found, table in zip(done.values(), tables, strict=True):
        blocks = load_in_process(ImageBlocks(table["path"], np.arange(len(table)), (32,)))
        expected = np.concatenate([model.embed({32: block["pixels_32"]}) for block in blocks])
        np.testing.assert_allclose(found.read(), expected, atol=1e-4)


def test_a_gpu_that_is_not_there_is_refused(photos, tmp_path, without_ray, monkeypatch):
    monkeypatch.setattr("arcray.ray_jobs.cluster.local_gpus", lambda: 0)
    with pytest.raises(arcray.UserError, match="needs 1 GPU"):
        embed_sets(
            from_network(make(backbone=B0, size=32)), {tmp_path / "out": open_images(photos)}, Compute(device="gpu"), ""
        )
