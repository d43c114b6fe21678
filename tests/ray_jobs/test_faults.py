"""Processes that die under real jobs. Each ends with the result of an undisturbed job."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray  # it provides psutil
import ray.train
import torch

import arcray
from arcray.datasets.blocks import ImageBlocks, TrainingBlocks, load_in_process
from arcray.datasets.sources import open_images
from arcray.inference.device_jpeg import DecoderChoice
from arcray.inference.embedder import open_model
from arcray.models import collectives
from arcray.ray_jobs import feed, infer, infer_actors
from arcray.ray_jobs.restarts import Restarts
from arcray.ray_jobs.trainer import fit
from arcray.training import batches
from arcray.training.checkpoint import read_state
from arcray.training.job import StepsDone
from tests.tiny import claimed, learnt, tiny_recipe, train_stages

psutil = pytest.importorskip("psutil")

RECIPE = tiny_recipe("stages.one.epochs=3")


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    training = claimed(RECIPE, photos, tmp_path_factory.mktemp("whole"))
    train_stages(training.job)
    training.finish()
    return training.folder


def assert_same_training(folder, whole):
    torch.testing.assert_close(learnt(folder), learnt(whole), atol=1e-5, rtol=0)
    for ours, theirs in zip(read_state(folder).epochs, read_state(whole).epochs, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)  # a photo more or less would move it
        assert ours == pytest.approx(theirs, abs=5e-3)  # rounding can swap two validation photos that nearly tie


def killer(marks):
    """A function that kills its process the first time it hears a name. It travels to workers by value."""

    def die_once(name):
        with suppress(FileExistsError):
            (marks / f"killed {name}").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    return die_once


def test_training_restarts_after_a_worker_and_a_data_worker_are_killed(cluster, photos, tmp_path, whole, capsys):
    die_once, job = killer(tmp_path), claimed(RECIPE, photos, tmp_path / "run").job

    class Dying(TrainingBlocks):
        def load(self, index):
            if index == 1:
                die_once("data worker")
            return super().load(index)

    def steer(event):
        batches.TrainingBlocks = Dying
        if isinstance(event, StepsDone) and event.step == 9 and collectives.rank() == 1:
            while not job.folder.checkpoints("one"):
                time.sleep(0.05)
            die_once("worker")

    fit(replace(job, steer=steer), ["one"], replace(cluster, workers=2))
    assert len(list(tmp_path.glob("killed *"))) == 2
    assert "Stage one continues from step" in capsys.readouterr().err
    assert_same_training(job.folder.stage("one"), whole.stage("one"))


def test_restarts_last_as_long_as_checkpoints_advance_and_never_follow_a_lack_of_memory(photos, tmp_path):
    job = claimed(tiny_recipe("runtime.restarts=2"), photos, tmp_path).job
    restarts, died = Restarts(job, ["one"], 0), ray.train.WorkerGroupError("The actor died.", {})
    for step in range(3):
        job.folder.checkpoint("one", step).mkdir()
        restarts.allow(died)
        restarts.allow(died)
    with pytest.raises(arcray.ArcrayError, match=r"2 restart\(s\) reached no new checkpoint"):
        restarts.allow(died)
    with pytest.raises(arcray.ArcrayError, match="worker_batch"):
        Restarts(job, ["one"], 0).allow(ray.train.WorkerGroupError("torch.OutOfMemoryError: CUDA out of memory.", {}))


@pytest.mark.slow
def test_a_worker_that_always_dies_ends_the_job(cluster, photos, tmp_path):
    job = claimed(tiny_recipe("runtime.restarts=1"), photos, tmp_path).job
    with pytest.raises(arcray.ArcrayError, match=r"1 restart\(s\) reached no new checkpoint"):
        fit(replace(job, steer=lambda event: os.kill(os.getpid(), signal.SIGKILL)), ["one"], cluster)


@pytest.mark.slow
def test_a_block_that_kills_every_data_worker_is_given_up(cluster, photos, monkeypatch):
    class Fatal(ImageBlocks):
        def load(self, index):
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(feed, "_TASK_RETRIES", 1)
    with pytest.raises(ray.exceptions.RayError):
        list(feed.stream(Fatal(open_images(photos)["path"], np.arange(4), (32,))))


def embed_with(actor, monkeypatch):
    """Its base class keeps its name, so that it is not pickled by value."""
    monkeypatch.setattr(infer_actors, "mapped", lambda pixels, _, **options: feed.mapped(pixels, actor, **options))


def test_embedding_goes_on_after_its_actor_is_killed_and_with_jpegs_decoded_there(
    cluster, photos, tmp_path, whole, monkeypatch, capsys
):
    die_once, table, choices = killer(tmp_path), open_images(photos), []
    last = len(table) - 1

    class Dying(infer_actors._Model):
        def __call__(self, block):
            (tmp_path / ("encoded" if "data" in block else "decoded")).touch()
            if block["row"][-1] == last:
                for _ in range(400):  # until the driver has stored something
                    time.sleep(0 if list(tmp_path.glob("out/part-*")) else 0.05)
                die_once("actor")
            return super().__call__(block)

    def say(message):
        choices[0].on_gpu = True  # for the start that follows
        print(message)

    embed_with(Dying, monkeypatch)
    monkeypatch.setattr(infer_actors, "say", say)
    monkeypatch.setattr(
        infer_actors, "DecoderChoice", lambda *a, **k: choices.append(DecoderChoice(*a, **k)) or choices[0]
    )
    monkeypatch.setattr("arcray.retrieval.embeddings_writer._FLUSH_SECONDS", 0)
    done = arcray.embed(whole.model, photos, out=tmp_path / "out", workers=1)
    assert int(re.search(r"Starting again at image (\d+)", capsys.readouterr().out)[1]) > 1
    assert {"encoded", "decoded", "killed actor"} <= {path.name for path in tmp_path.iterdir()}
    assert done.ids.to_pylist() == table["id"].to_pylist()
    model, blocks = open_model(whole.model), load_in_process(ImageBlocks(table["path"], np.arange(len(table)), (32,)))
    expected = np.concatenate([model.embed({32: block["pixels_32"]}) for block in blocks])
    assert (done.read() * expected).sum(1).min() > 0.999


@pytest.mark.slow
def test_embedding_starts_again_at_the_next_image_when_decoding_moves(cluster, photos, whole, monkeypatch):
    class OnlyCounted(type(cluster)):
        def place(self, count=None):
            return cluster.place()

    class OnCpu(infer_actors._Model):
        def __init__(self, embedder, on_gpu, *rest):
            super().__init__(embedder, False, *rest)

    def switches(choice, *news):
        moves.append(choice.on_gpu)
        choice.on_gpu = len(moves) == 1
        return len(moves) <= 2

    moves, table, model = [], open_images(photos), open_model(whole.model)
    embed_with(OnCpu, monkeypatch)
    monkeypatch.setattr(DecoderChoice, "switches", switches)
    source = ImageBlocks(table["path"], np.arange(len(table)), (32,))
    with closing(infer.infer(model, [source], OnlyCounted(**vars(cluster) | {"on_gpu": True}), "")) as results:
        found = list(results)
    assert moves[:3] == [False, True, False]
    np.testing.assert_array_equal(np.concatenate([each.rows for each in found]), source.rows)
    expected = np.concatenate([model.embed({32: block["pixels_32"]}) for block in load_in_process(source)])
    assert (np.concatenate([each.vectors for each in found]) * expected).sum(1).min() > 0.999


def running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def is_agent(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()[:1] in (["ray::DashboardAgent"], ["ray::RuntimeEnvAgent"])


def stop_in(phase, number, command, recipe, data, out):
    """Send a signal to a command in `phase`, and see all its processes end. Its exit status and output."""
    mark, file, log = (out.with_name(name) for name in (phase, "recipe.yaml", "log"))
    file.write_text(recipe.as_yaml())
    words = [sys.executable, "-P", Path(__file__).with_name("stalled.py"), phase, mark, command, file, "--data", data]
    with log.open("w") as output:
        driver = subprocess.Popen([*words, "--out", out], stdout=output, stderr=output, start_new_session=True)
    family, deadline = [psutil.Process(driver.pid)], time.monotonic() + 300
    try:
        while not mark.exists():
            assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        family += family[0].children(recursive=True)
        # Once its node is killed, each of Ray's two agents spends an idle minute trying to report that.
        awaited = [each for each in family if number == signal.SIGINT or not is_agent(each)]
        (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)  # a terminal tells the whole group
        deadline = time.monotonic() + 90
        while left := running(awaited):
            assert time.monotonic() < deadline, [process.cmdline() for process in left]
            time.sleep(0.1)
    finally:
        for process in running(family):
            process.kill()
    return driver.wait(), log.read_text()


@pytest.mark.slow
def test_a_driver_killed_as_a_checkpoint_is_written_leaves_the_one_before(photos, tmp_path, whole):
    stop_in("checkpoint", signal.SIGKILL, "train", RECIPE, photos, out := tmp_path / "run")
    assert list(out.glob("checkpoints/.*.tmp"))
    opened, *_ = train_stages(claimed(RECIPE, photos, out).job)
    assert opened.step == opened.steps // 3 and not list(out.glob("checkpoints/.*"))
    assert_same_training(out / "checkpoints/one", whole.stage("one"))


@pytest.mark.slow
def test_ctrl_c_stops_training_cleanly(photos, tmp_path, whole):
    status, output = stop_in("training", signal.SIGINT, "train", RECIPE, photos, out := tmp_path / "run")
    assert status == 130 and "Traceback" not in output, output
    train_stages(claimed(RECIPE, photos, out).job)
    assert_same_training(out / "checkpoints/one", whole.stage("one"))


def ranking(done):
    return pq.read_table(done.results, columns=["query_id", "id"]).to_pylist()


def head_first(cache):
    two = "stages.two={size: 32, epochs: 2, batch_size: 10, optimizer: sgd, lr: 0.002}"
    return tiny_recipe("stages.one={train: [neck, head], cached_views: 1}", two, f"runtime.cache_dir={cache}")


@pytest.fixture(scope="module")
def finished(cluster, photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    return arcray.run(head_first(root / "cache"), shutil.copytree(photos, root / "photos"), out=root / "run")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "Ctrl-C"])
def test_a_run_stopped_in_each_phase_ends_with_the_same_ranking(finished, photos, tmp_path, number):
    recipe, out = head_first(tmp_path / "cache"), tmp_path / "run"
    phases = ["features", "training", "model", "embedding", "search", "scoring"]
    for phase in phases if number == signal.SIGKILL else ["features", "embedding"]:
        status, output = stop_in(phase, number, "run", recipe, photos, out)
        assert status == (130 if number == signal.SIGINT else -number) and "Traceback" not in output, output
    done = arcray.run(recipe, photos, out=out)
    assert_same_training(out / "checkpoints/two", finished.training.out / "checkpoints/two")
    assert ranking(done) == ranking(finished)
    assert not [*out.rglob(".*.tmp"), *(tmp_path / "cache").rglob(".*.tmp")]


@pytest.mark.slow
def test_a_finished_run_never_answers_for_another_recipe_model_or_photos(finished, tmp_path, whole):
    root = finished.training.out.parent
    recipe, data, out = head_first(root / "cache"), root / "photos", shutil.copytree(root / "run", tmp_path / "run")
    with pytest.raises(arcray.UserError, match="other settings"):
        arcray.run(recipe, data, out=out, overrides=["stages.two.lr=0.001"])
    with pytest.raises(arcray.UserError, match="another model"):
        arcray.embed(whole.model, data / "test", out=out / "embeddings/queries")
    first, *_, last = sorted(data.glob("test/*/*"))
    shutil.copyfile(last, first)
    assert (other_photo := ranking(arcray.run(recipe, data, out=out))) != ranking(finished)
    shutil.copytree(whole.model, out / "model", dirs_exist_ok=True)
    assert ranking(arcray.run(recipe, data, out=out)) != other_photo
