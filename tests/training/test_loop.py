import shutil

import pytest
import torch

from arcray.core.errors import ArcrayError, UserError
from arcray.datasets.blocks import load_in_process
from arcray.models.head_store import head_labels
from arcray.training import loop
from arcray.training.checkpoint import read_state
from arcray.training.job import EpochDone, StageOpened, StepsDone, Worker
from tests.tiny import WITH_BATCH_NORM, Interrupted, claimed, learnt, tiny_recipe, train_stages
from tests.workers import on_workers

EVERY_STEP = "runtime.checkpoint_minutes=1e-9"


def trained(photos, out, *overrides):
    training = claimed(tiny_recipe(*overrides), photos, out)
    train_stages(training.job)
    return training


@pytest.fixture(scope="module")
def alone(photos, tmp_path_factory):
    return learnt(trained(photos, tmp_path_factory.mktemp("alone")).folder.stage("one"))


@pytest.mark.parametrize("world", [2, 3])
def test_several_workers_train_the_same_model_as_one(photos, tmp_path, alone, world):
    job = claimed(tiny_recipe("stages.one.worker_batch=3"), photos, tmp_path).job
    on_workers(world, train_stages, job)
    torch.testing.assert_close(learnt(job.folder.stage("one")), alone, atol=1e-5, rtol=0)


def train_traced(job):
    with torch.compiler.set_stance("default", force_backend="aot_eager"):  # inductor's C++ takes minutes
        train_stages(job)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_the_compiled_step_trains_the_same_model(photos, tmp_path, alone):
    job = claimed(tiny_recipe("runtime.compile=always", "stages.one.worker_batch=3"), photos, tmp_path).job
    assert on_workers(2, train_traced, job) == [3, 3]  # the pixels, the blocks and the head, each traced once
    torch.testing.assert_close(learnt(job.folder.stage("one")), alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("world", [1, 3])
def test_a_checkpoint_from_two_workers_resumes_on_another_count(photos, tmp_path, alone, world):
    job = claimed(tiny_recipe(EVERY_STEP), photos, tmp_path).job
    with pytest.raises(Interrupted):
        on_workers(2, train_stages, job, 4)
    opened = on_workers(world, train_stages, job)[0][0]
    assert (type(opened), opened.step) == (StageOpened, 3)
    torch.testing.assert_close(learnt(job.folder.stage("one")), alone, atol=1e-5, rtol=0)


def test_a_resumed_run_is_bit_identical_with_batch_norm_dropout_and_sampling(photos, tmp_path):
    settings = [*WITH_BATCH_NORM, "model.dropout=0.3", "loss={class_sampling: 0.5, centre_init: embedding}"]
    settings += ["stages.one={optimizer: adam, batch_size: 4}"]
    whole = trained(photos, tmp_path / "whole", *settings).folder.stage("one")
    job = claimed(tiny_recipe(*settings, EVERY_STEP), photos, tmp_path / "resumed").job
    with pytest.raises(Interrupted):
        train_stages(job, stop_at=17)
    assert len(job.folder.checkpoints("one")) == 2
    train_stages(job)
    torch.testing.assert_close(learnt(job.folder.stage("one")), learnt(whole), atol=0, rtol=0)
    assert read_state(job.folder.stage("one")) == read_state(whole)
    assert not job.folder.checkpoints("one")


def test_each_epoch_is_validated_and_the_loss_falls(photos, tmp_path):
    recipe = tiny_recipe("stages.one={epochs: 9, stop_after: 5}", "validation.log_benchmark=true")
    epochs = [e.figures for e in train_stages(claimed(recipe, photos, tmp_path).job) if isinstance(e, EpochDone)]
    assert [each["epoch"] for each in epochs] == [1, 2, 3, 4, 5]
    assert epochs[-1]["loss"] < 0.9 * epochs[0]["loss"]
    assert all(0 < each[key] <= 1 for each in epochs for key in ("validation/map@100/unseen", "benchmark/map@100"))


def test_centres_carry_over_by_label_even_past_a_stage_without_them(photos, tmp_path):
    labels = sorted(path.name for path in (photos / "train").iterdir())
    for name, chosen in (("a", labels[:4]), ("b", labels[4:])):
        for label in chosen:
            shutil.copytree(photos / "train" / label, tmp_path / name / "train" / label)
    stage = "size: 32, epochs: 1, batch_size: 10"
    training = trained(
        [f"a={tmp_path / 'a'}", f"b={tmp_path / 'b'}"],
        tmp_path / "run",
        "stages.one.data=b",
        f"stages.two={{{stage}, data: a}}",
        f"stages.both={{{stage}, train: [backbone]}}",
        f"stages.anew={{{stage}, new_head: true}}",
    )
    one, two, both, anew = (training.folder.stage(name) for name in training.job.recipe.stages)
    assert (
        head_labels(both / "head").to_pylist()
        == head_labels(two / "head").to_pylist() + head_labels(one / "head").to_pylist()
    )
    assert torch.equal(learnt(both)["centres"], torch.cat([learnt(two)["centres"], learnt(one)["centres"]]))
    assert read_state(both).drift == {"projection": 0, "centre_degrees": 0}
    assert "centre_degrees" not in read_state(anew).drift
    assert read_state(anew).drift["projection"] > 0


def test_stages_that_have_not_begun_may_change_and_memory_settings_always(photos, tmp_path):
    two = "stages.two={size: 32, epochs: 1}"
    with pytest.raises(Interrupted):
        train_stages(claimed(tiny_recipe(two), photos, tmp_path).job, stop_at=8)
    claimed(tiny_recipe(two, "stages.two.lr=0.5", "stages.one.worker_batch=2"), photos, tmp_path)
    with pytest.raises(UserError, match=r"stage 'one' had other settings.*delete checkpoints/one"):
        claimed(tiny_recipe(two, "stages.one.lr=0.5"), photos, tmp_path)


def test_training_stops_when_the_storage_goes_away(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.datasets.tally.MAX_UNREADABLE_SHARE", 2)  # as for a set far larger than the outage
    job = claimed(tiny_recipe(), shutil.copytree(photos, tmp_path / "data"), tmp_path / "run").job
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(ArcrayError, match="cannot be read"):
        train_stages(job)
    assert not job.folder.checkpoints("one")


def test_a_last_stage_takes_in_the_validation_classes_after_the_choice(photos, tmp_path):
    training = trained(photos, tmp_path, "stages.all={size: 48, epochs: 1, holdout: false}")
    result = training.finish()
    assert (len(head_labels(training.folder.stage("one") / "head")), len(head_labels(training.folder.head))) == (7, 9)
    assert read_state(training.folder.stage("one")).rerank["reason"] == result.rerank_reason
    assert set(result.stages["all"]["epochs"][0]) == {"epoch", "loss"}


def test_a_repeated_non_finite_loss_stops_the_run_and_says_where(photos, tmp_path):
    job = claimed(tiny_recipe("stages.one.lr=1e30", EVERY_STEP), photos, tmp_path).job
    with pytest.raises(ArcrayError, match=r"not finite 3 times in stage 'one', epoch 1, by step 4.*worker\(s\) 0"):
        train_stages(job)
    assert all(tensor.isfinite().all() for tensor in learnt(job.folder.checkpoints("one")[-1]).values())


def test_unreadable_photos_are_listed_and_too_many_stop_the_run(photos, tmp_path):
    files = sorted((shutil.copytree(photos, tmp_path / "data") / "train").glob("*/*"))
    files[5].write_bytes(b"<html>")
    training = trained(tmp_path / "data", tmp_path / "one-bad", "validation={photos: 0, classes: 0}")
    training.finish()
    (listed,) = training.folder.skipped.read_text().splitlines()[1:]
    assert files[5].name in listed
    for file in files[::2]:
        file.write_bytes(b"")
    with pytest.raises(ArcrayError, match="training photos cannot be read"):
        trained(tmp_path / "data", tmp_path / "half-bad")


def test_a_folder_never_serves_other_settings_or_photos(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    trained(data, tmp_path / "run").finish()
    assert claimed(tiny_recipe("search.k=5", "runtime.compile=never"), data, tmp_path / "run").unfinished == []
    with pytest.raises(UserError, match="other settings"):
        claimed(tiny_recipe("loss.scale=20"), data, tmp_path / "run")
    next(data.glob("train/*/*")).touch()
    with pytest.raises(UserError, match="photos_moved"):
        claimed(tiny_recipe(), data, tmp_path / "run")
    assert claimed(tiny_recipe("runtime.photos_moved=true"), data, tmp_path / "run").unfinished == []
    next(data.glob("train/*/*")).unlink()
    with pytest.raises(UserError, match="other training photos"):
        claimed(tiny_recipe(), data, tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.late={size: 32, cnn_level: 2}"], "Stage 'late': cnn_level 2 needs a CNN"),
        (["stages.one.train=[cnn]"], "nothing would learn"),
        (["stages.one.train=[backbone]"], "freezes the head, but 7 of its classes have no centre"),
        ([*WITH_BATCH_NORM, "stages.one.worker_batch=1"], "BatchNorm needs two"),
        (["augment.transforms=[{name: ColourJitter}]"], "ColorJitter"),
    ],
)
def test_a_recipe_that_cannot_work_fails_before_anything_is_written(photos, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        claimed(tiny_recipe(*overrides), photos, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("seconds", "reported"), [(1e9, [1, 3]), (1e-9, [1, 2])])
def test_slow_steps_are_reported_sooner_than_quick_ones(photos, tmp_path, monkeypatch, seconds, reported):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_REPORTS", seconds)
    job, events = claimed(tiny_recipe("stages.one={epochs: 1, batch_size: 8}"), photos, tmp_path).job, []
    stage = loop.StageLoop(job, Worker(torch.device("cpu"), load_in_process, events.append), "one")
    stage._rarest = 2  # as on a GPU
    stage.run()
    assert [event.step for event in events if isinstance(event, StepsDone)][:2] == reported
