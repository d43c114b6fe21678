"""Which GPUs a job counts, and how it steps down when its workers fail."""

import os
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import ray.train

import arcray
from arcray.core.compute import Compute
from arcray.core.supply import Nodes, Supply
from arcray.datasets.blocks import ImageBlocks, load_in_process
from arcray.datasets.sources import open_images
from arcray.inference.embedder import Embedder, from_network
from arcray.ray_jobs import attach, feed, infer, infer_actors
from arcray.ray_jobs import cluster as clusters
from arcray.ray_jobs.restarts import Restarts
from arcray.training.job import Activity
from tests.models.tiny import VIT, make
from tests.tiny import claimed, tiny_recipe

DIED = ray.train.WorkerGroupError("The actor died.", {})


def with_nvidia_gpus(monkeypatch, count):
    monkeypatch.setattr(clusters.NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: count)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)


@pytest.mark.parametrize(
    ("visible", "count"), [("-1", 0), ("", 0), ("none", 0), ("7", 0), ("1,-1,0", 1), ("1,0", 2), ("GPU-8932f937", 1)]
)
def test_hidden_gpus_do_not_count(monkeypatch, visible, count):
    with_nvidia_gpus(monkeypatch, 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert clusters.local_gpus() == count
    assert clusters.unstarted(Compute()).on_gpu == bool(count)


def test_apples_gpu_does_not_count(monkeypatch):
    with_nvidia_gpus(monkeypatch, 0)
    monkeypatch.setattr(clusters, "private_ray", started := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError), clusters.session(Compute(), None):
        pass
    started.assert_called_once_with(0)  # left to count, Ray would find one
    for chip, usable in (("M2", False), ("M1-Pro", False), ("M60", True), ("T4", True)):
        node = Nodes.of({"CPU": 8, "GPU": 1, f"accelerator_type:{chip}": 1})
        assert Supply((node,)).on_gpu(Compute()) == usable


def test_a_gpu_that_torch_cannot_use_is_refused_before_ray_starts(monkeypatch):
    with_nvidia_gpus(monkeypatch, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-00000000")
    monkeypatch.setattr(clusters, "private_ray", None)
    with pytest.raises(arcray.UserError, match=r"finds no GPU .* --device cpu"), clusters.session(Compute(), None):
        pass


def test_windows_is_refused_in_a_sentence(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(arcray.UserError, match="Linux and macOS"):
        arcray.train  # noqa: B018


def test_the_switch_reaches_recipes_and_workers(monkeypatch):
    monkeypatch.setenv("ARCRAY_FAST_PATHS", "off")
    runtime = arcray.load_recipe("default", ["runtime.compile=always"]).runtime
    assert (runtime.precision, runtime.compile) == ("fp32", "never")
    assert attach.worker_variables()["ARCRAY_FAST_PATHS"] == "off"
    monkeypatch.setenv("ARCRAY_FAST_PATHS", "0")
    with pytest.raises(arcray.UserError, match="ARCRAY_FAST_PATHS value '0'"):
        arcray.load_recipe("default")


def test_each_restart_that_makes_no_progress_steps_down(photos, tmp_path, capsys):
    restarts, forms = Restarts(claimed(tiny_recipe(), photos, tmp_path).job, ["one"], 0), []
    with pytest.raises(arcray.ArcrayError, match="reached no new checkpoint"):
        for _ in range(9):
            forms.append(restarts.job.fastest.get("one", "graphs"))
            restarts.allow(DIED, Activity("one", forms[-1]))
    assert forms == ["graphs", "graphs", "kernels", "compile", "eager"]
    assert "Stage one steps down from CUDA graphs to fused kernels" in capsys.readouterr().err


def test_progress_and_lost_nodes_keep_the_fast_form(photos, tmp_path):
    restarts = Restarts(job := claimed(tiny_recipe(), photos, tmp_path).job, ["one"], 0)
    for step in range(3):
        job.folder.checkpoint("one", step).mkdir()
        restarts.allow(DIED, Activity("one", "graphs"))
        restarts.allow(DIED, None)
    assert restarts.job is job


def test_a_failure_in_validation_does_not_repeat_for_ever(photos, tmp_path):
    restarts = Restarts(claimed(tiny_recipe(), photos, tmp_path).job, ["one"], 0)
    restarts.allow(DIED, Activity("one", "validation"))
    assert not restarts.job.unvalidated
    restarts.allow(DIED, Activity("one", "validation"))
    assert restarts.job.unvalidated == {"one"}


def embedded(model, source, cluster):
    with closing(infer.infer(model, [source], cluster, "")) as results:
        return list(results)


def test_a_long_embedding_keeps_one_pool_and_goes_on_eagerly_after_a_compiled_actor_fails(
    cluster, photos, tmp_path, monkeypatch, capsys
):
    class Counted(infer_actors._Model):
        def __init__(self, *settings):
            *rest, self.long = settings
            super().__init__(*rest, False)
            (tmp_path / f"actor {os.getpid()}").touch()

        def __call__(self, block):
            if self.long:
                raise RuntimeError("CUDA error: an illegal memory access")
            return super().__call__(block)

    class Small(ImageBlocks):
        block_images = 8

    monkeypatch.setattr(infer_actors, "mapped", lambda pixels, _, **options: feed.mapped(pixels, Counted, **options))
    monkeypatch.setattr(infer, "runs_here", lambda *_: False)
    monkeypatch.setattr(Embedder, "repays_compiling", lambda *_, **__: True)
    monkeypatch.setattr(feed, "_LISTED_BLOCKS", 2)
    monkeypatch.setattr(feed, "_SPAN_BLOCKS", 5)
    paths, model = open_images(photos)["path"], from_network(make(VIT, pooling="token"))
    source = Small(paths, np.arange(len(paths)), (32,))
    found = embedded(model, source, cluster)
    assert "steps down from compiled blocks to eager PyTorch: RuntimeError: CUDA error" in capsys.readouterr().err
    assert len(list(tmp_path.glob("actor *"))) == 2
    np.testing.assert_array_equal(np.concatenate([each.rows for each in found]), source.rows)
    wanted = np.concatenate([model.embed({32: block["pixels_32"]}) for block in load_in_process(source)])
    assert (np.concatenate([each.vectors for each in found]) * wanted).sum(1).min() > 0.999


def test_an_error_of_ours_in_a_worker_reaches_the_user_as_it_is(cluster, photos):
    class Refusing(ImageBlocks):
        def load(self, index):
            raise arcray.UserError("Use --device cpu.")

    with pytest.raises(ray.exceptions.RayTaskError) as raised:
        list(feed.stream(Refusing(open_images(photos)["path"], np.arange(4), (32,))))
    assert str(feed.explained(raised.value)) == "Use --device cpu."


def test_vectors_that_are_not_finite_count_towards_the_limit_on_bad_images(photos, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    network, paths = make(VIT), open_images(photos)["path"]
    network.neck[0].bias.data[0] = np.nan
    source = ImageBlocks(paths, np.arange(len(paths)), (32,))
    with pytest.raises(arcray.ArcrayError, match="not finite, in fp32 too"):
        embedded(from_network(network), source, clusters.unstarted(Compute(device="cpu")))
