"""Validation costs no training when it fails, and spreads its work over the workers."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from arcray.models import collectives
from arcray.retrieval.search import rank
from arcray.retrieval.vectors import normalise
from arcray.training import saver, validation
from arcray.training.checkpoint import Snapshot, read_state
from arcray.training.job import StageOpened, StepsDone
from tests.tiny import Interrupted, claimed, learnt, tiny_recipe, train_stages
from tests.workers import on_workers


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    job = claimed(tiny_recipe(), photos, tmp_path_factory.mktemp("whole")).job
    train_stages(job)
    return job.folder.stage("one")


@pytest.mark.parametrize(
    ("failing", "call", "epochs_kept"), [("scores", 1, 1), ("scores", 2, 2), ("rerank_choice", 1, 2)]
)
def test_a_failure_in_validation_loses_no_step_and_no_score(photos, tmp_path, whole, failing, call, epochs_kept):
    job, calls, usual = claimed(tiny_recipe(), photos, tmp_path).job, [], getattr(validation.Validator, failing)

    def fail(validator):
        calls.append(failing)
        if len(calls) == call:
            raise Interrupted
        return usual(validator)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(validation.Validator, failing, fail)
        patch.setattr(saver, "_WORTH_SECURING_SECONDS", 0)
        train_stages(job)
    opened = next(event for event in train_stages(job) if isinstance(event, StageOpened))
    assert opened.step == opened.steps * epochs_kept // 2
    assert read_state(job.folder.stage("one")) == read_state(whole)
    torch.testing.assert_close(learnt(job.folder.stage("one")), learnt(whole), atol=0, rtol=0)


def test_a_long_epochs_checkpoint_is_whole_before_validation_starts(photos, tmp_path, monkeypatch):
    job, found, write = claimed(tiny_recipe(), photos, tmp_path).job, [], Snapshot.write
    monkeypatch.setattr(saver, "_WORTH_SECURING_SECONDS", 0)
    monkeypatch.setattr(Snapshot, "write", lambda *args, **kwargs: time.sleep(0.5) or write(*args, **kwargs))
    monkeypatch.setattr(
        validation.Validator, "scores", lambda _: found.append(len(job.folder.checkpoints("one"))) or {}
    )
    train_stages(job)
    assert found == [1, 2]


def test_a_stage_can_go_on_without_validation(photos, tmp_path, whole, monkeypatch):
    monkeypatch.setattr(validation.Validator, "_own_vectors", None)
    job = replace(claimed(tiny_recipe(), photos, tmp_path).job, unvalidated=frozenset({"one"}))
    assert any(isinstance(event, StepsDone) for event in train_stages(job))
    assert [sorted(epoch) for epoch in read_state(job.folder.stage("one")).epochs] == [["epoch", "loss"]] * 2
    torch.testing.assert_close(learnt(job.folder.stage("one")), learnt(whole), atol=0, rtol=0)


GALLERY = normalise(np.random.default_rng(0).standard_normal((230, 8)))[0]
EDGES = [0, 160, 160, 230]  # one part is empty, and one has fewer rows than a ranking


def rank_own_part():
    validation._RESULTS_AT_ONCE, collectives._GATHERED_BYTES = 20_000, 1000
    part = GALLERY[EDGES[collectives.rank()] : EDGES[collectives.rank() + 1]]
    queries = np.concatenate(collectives.gather_arrays(part, to_all=True))
    return [validation.rank_across_workers(queries, part, same, on_gpu=False).rows for same in (False, True)]


def test_workers_that_each_hold_a_part_of_the_gallery_rank_as_one_does():
    for found, same in zip(on_workers(3, rank_own_part)[0], (False, True), strict=True):
        np.testing.assert_array_equal(found, rank(GALLERY, GALLERY, 100, same_set=same).rows)


def work_on_the_first():
    collectives._HEARTBEAT_SECONDS, gather, calls = 0.01, collectives.gather_objects, []
    collectives.gather_objects = lambda value: calls.append(value) or gather(value)

    def work():
        while len(calls) < 3:  # it ends only if the workers go on meeting meanwhile
            time.sleep(0.01)
        return "done"

    return collectives.on_first(work)


def test_the_others_keep_meeting_while_the_first_works():
    assert on_workers(2, work_on_the_first) == ["done", None]
