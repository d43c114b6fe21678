"""Faults that one process can meet. Each ends with the weights and figures of an undisturbed run."""

import errno
import os
import pickle
import re
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from arcray.core.compute import Compute
from arcray.core.errors import UserError
from arcray.core.storage import StorageError, TakenOverError, copy_files, list_files
from arcray.datasets.blocks import load_in_process
from arcray.datasets.sources import open_sets
from arcray.ray_jobs.train import prepared
from arcray.training import checkpoint
from arcray.training.job import Note, StageOpened, StepsDone, Worker
from arcray.training.loop import StageLoop
from arcray.training.run_folder import RunFolder
from arcray.training.saver import Regroup
from tests.tiny import Interrupted, claimed, learnt, tiny_recipe, train_stages
from tests.workers import on_workers

RECIPE = tiny_recipe("stages.one.epochs=3")
OFTEN = tiny_recipe("stages.one.epochs=3", "runtime.checkpoint_minutes=1e-9")


@pytest.fixture(scope="module")
def assert_undisturbed(photos, tmp_path_factory):
    train_stages(whole := claimed(RECIPE, photos, tmp_path_factory.mktemp("whole")).job)

    def check(job, tolerance=0):
        copy_files(job.folder.stage("one"), ours := tmp_path_factory.mktemp("ours"))
        torch.testing.assert_close(learnt(ours), learnt(whole.folder.stage("one")), atol=tolerance, rtol=0)
        assert tolerance or checkpoint.read_state(ours) == checkpoint.read_state(whole.folder.stage("one"))

    return check


def train_with(job, at_steps=(), notices=()):
    """Calls `at_steps[step]` as each step is reported, and has `notices[step]` for it."""
    steps = [0]

    def report(event):
        if isinstance(event, StageOpened | StepsDone):
            steps.append(event.step)
        if isinstance(event, StepsDone) and event.step in at_steps:
            at_steps[event.step]()

    StageLoop(
        job, Worker(torch.device("cpu"), load_in_process, report, lambda: dict(notices).get(steps[-1] + 1)), "one"
    ).run()


def saved_steps(job):
    return [checkpoint.read_state(folder).step for folder in job.folder.checkpoints("one")]


def interrupt():
    raise Interrupted


def test_steps_and_epochs_go_on_while_a_checkpoint_is_written(photos, tmp_path, monkeypatch, assert_undisturbed):
    job, let_go, publish = claimed(RECIPE, photos, tmp_path).job, threading.Event(), checkpoint.publish_folder
    monkeypatch.setattr(checkpoint, "publish_folder", lambda *args: (let_go.wait(60), publish(*args)))
    steps = len(job.corpus.stage_data(RECIPE.stages["one"]).rows) // 10 * 2 + 3  # past the end of the second epoch

    def release():
        assert not job.folder.checkpoints("one")
        let_go.set()
        next(thread for thread in threading.enumerate() if thread.name == "checkpoint").join()

    with pytest.raises(Interrupted):
        train_with(job, {steps: release, steps + 2: interrupt})
    assert saved_steps(job)[1:] == [steps + 1]  # the second epoch's was put off, not dropped
    train_stages(job)
    assert_undisturbed(job)


def test_a_preemption_notice_brings_a_checkpoint_and_training_goes_on(photos, tmp_path, assert_undisturbed):
    job = claimed(RECIPE, photos, tmp_path).job
    with pytest.raises(Interrupted):
        train_with(job, {4: interrupt}, {2: "preemption"})
    assert saved_steps(job) == [2]
    train_stages(job)
    assert_undisturbed(job)


def regroup(job):
    train_with(job, notices={} if torch.distributed.get_rank() else {3: "more workers"})


def test_workers_stop_at_a_checkpoint_for_others_to_join(photos, tmp_path, assert_undisturbed):
    job = claimed(RECIPE, photos, tmp_path).job
    with pytest.raises(Regroup):
        on_workers(2, regroup, job)
    assert saved_steps(job) == [3]
    train_stages(job)
    assert_undisturbed(job, 1e-5)


def test_a_full_disk_stops_the_run_and_loses_no_checkpoint(photos, tmp_path, monkeypatch, assert_undisturbed):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = claimed(RECIPE, photos, tmp_path).job
    with pytest.raises(Interrupted):
        train_with(job, {3: interrupt}, {2: "preemption"})
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="is full"):
        patch.setattr("arcray.core.atomic._sync", full)
        train_stages(job)
    assert saved_steps(job) == [2] and not list(tmp_path.glob("checkpoints/.*"))
    train_stages(job)
    assert_undisturbed(job)


def test_training_outlasts_an_outage_of_s3(photos, s3, bucket, assert_undisturbed):
    job = claimed(RECIPE, photos, bucket / "run").job
    back = threading.Timer(1, s3.start)
    try:
        train_with(job, {2: lambda: (s3.stop(), back.start())}, {2: "preemption"})
    finally:
        back.join()
    assert_undisturbed(job)


def test_a_longer_outage_stops_the_run_until_the_same_command(photos, s3, bucket, monkeypatch, assert_undisturbed):
    job = claimed(RECIPE, photos, bucket / "run").job
    monkeypatch.setenv("ARCRAY_STORAGE_PATIENCE", "0")
    with pytest.raises(StorageError, match="did not answer"):
        train_with(job, {2: lambda: setattr(s3, "intercept", lambda *_: 503)})
    s3.intercept = None
    train_stages(claimed(RECIPE, photos, bucket / "run").job)
    assert_undisturbed(job)


def test_a_truncated_checkpoint_gives_way_to_the_one_before(photos, place, assert_undisturbed):
    job = claimed(OFTEN, photos, place / "run").job
    with pytest.raises(Interrupted):
        train_stages(job, stop_at=4)
    weights = job.folder.checkpoint("one", 3) / "model/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    note, opened, *_ = train_stages(claimed(RECIPE, photos, place / "run").job)
    assert isinstance(note, Note) and f"{weights} is truncated" in note.message and opened.step == 2
    assert_undisturbed(job)


def test_a_stage_whose_end_is_truncated_is_trained_again(photos, tmp_path, assert_undisturbed):
    train_stages(job := claimed(RECIPE, photos, tmp_path).job)
    assert claimed(RECIPE, photos, tmp_path).unfinished == []
    (job.folder.stage("one") / "head/labels.parquet").write_bytes(b"")
    assert claimed(RECIPE, photos, tmp_path).unfinished == ["one"]
    train_stages(job)
    assert_undisturbed(job)


@pytest.mark.parametrize("overtaken", ["between checkpoints", "as it publishes"])
def test_a_dead_drivers_worker_adds_nothing_to_the_next_job(
    photos, tmp_path, monkeypatch, overtaken, assert_undisturbed
):
    old = claimed(tiny_recipe("loss.scale=20"), photos, tmp_path).job
    old, publish = replace(old, turn=old.folder.new_turn()), checkpoint.publish_folder
    with monkeypatch.context() as patch, pytest.raises((TakenOverError, FileNotFoundError)):
        if overtaken == "as it publishes":
            # Both jobs are in this process, so the old one must not step, and seed torch, while the new one starts.
            patch.setattr("arcray.training.saver._WORTH_SECURING_SECONDS", 0)
            patch.setattr(
                checkpoint, "publish_folder", lambda *args: (claimed(RECIPE, photos, tmp_path), publish(*args))
            )
        train_with(old, {2: lambda: claimed(RECIPE, photos, tmp_path)} if overtaken == "between checkpoints" else {})
    assert all(name.startswith("_start/") for name in list_files(tmp_path / "checkpoints"))
    train_stages(new := claimed(RECIPE, photos, tmp_path).job)
    assert_undisturbed(new)


def holding(photos, out):
    return prepared(RECIPE, open_sets(photos, 0), RunFolder(out), Compute())


def test_a_second_job_on_a_disk_is_refused_and_the_first_goes_on(photos, tmp_path, assert_undisturbed):
    def second():
        with pytest.raises(UserError, match="Another job is writing"), holding(photos, tmp_path):
            pass

    with holding(photos, tmp_path) as first:
        train_with(replace(first.job, turn=first.folder.new_turn()), {2: second})
    assert_undisturbed(first.job)


def train_pickled(job):
    train_stages(pickle.loads(job))


def test_a_second_job_in_a_bucket_takes_over_from_the_first(photos, bucket, assert_undisturbed):
    with holding(photos, bucket / "run") as first:
        pickled = pickle.dumps(first.job)  # as its workers get it, with the claim
    with holding(photos, bucket / "run") as second:
        with pytest.raises(TakenOverError):
            on_workers(1, train_pickled, pickled)
        assert not second.folder.checkpoints("one")
        train_stages(second.job)
    assert_undisturbed(second.job)


def test_the_fault_table_names_tests_that_exist():
    tests = Path(__file__).parents[1]
    written = {name for file in tests.rglob("test_*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    named = set(re.findall(r"`(test_\w+)`", (tests.parent / "docs/faults.md").read_text()))
    assert named and named <= written
