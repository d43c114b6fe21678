import shutil

import pytest
import torch

from arcray.core.errors import UserError
from arcray.core.storage import copy_files
from arcray.models.head_store import head_labels
from arcray.training import validation
from tests.tiny import claimed, learnt, tiny_recipe, train_stages


def finished(photos, out, *overrides):
    training = claimed(
        tiny_recipe("stages.one.epochs=1", "validation={photos: 0, classes: 0}", *overrides), photos, out
    )
    train_stages(training.job)
    training.finish()
    return training


def centres(run):
    return dict(zip(head_labels(run / "head").to_pylist(), learnt(run)["centres"], strict=True))


@pytest.fixture(scope="module")
def old(photos, tmp_path_factory):
    """A run on all classes but the first."""
    root = tmp_path_factory.mktemp("old")
    for label in sorted((photos / "train").iterdir())[1:]:
        shutil.copytree(label, root / "photos" / label.name)
    return finished(root / "photos", root / "run").folder.path


def test_the_network_and_the_centres_of_known_labels_carry_over(photos, old, tmp_path, place):
    copy_files(old, place / "moved")
    frozen = ["stages.one.train=[neck]", "loss.centre_init=embedding", "model.dropout=0.2"]
    new = finished(photos, tmp_path / "new", f"init={place / 'moved'}", *frozen)
    before, after = centres(old), centres(new.folder.path)
    assert len(after) == len(before) + 1
    assert all(torch.equal(after[label], value) for label, value in before.items())
    weights = learnt(new.folder.path)
    assert all(torch.equal(weights[key], value) for key, value in learnt(old).items() if key.startswith("backbone"))
    assert any("8 classes keep their centres, 1 are new and 0 are gone" in note for note in new.notes)


def test_new_head_forgets_the_centres_and_frees_their_number(photos, old, tmp_path):
    new = finished(photos, tmp_path, f"init={old}", "loss.sub_centers=1", "stages.one={new_head: true, size: 48}")
    assert learnt(new.folder.path, sub_centers=1)["centres"].shape[:2] == (9, 1)


def test_classes_that_the_old_model_may_know_do_not_calibrate_labels(photos, old, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(validation, "choose_rerank", lambda *photos, by_labels: asked.append(by_labels))
    finished(photos, tmp_path, f"init={old}", "validation.classes=0.25", "search.rerank=auto")
    assert asked == [False]


def test_a_run_is_tied_to_the_model_and_not_to_its_place(photos, old, tmp_path):
    finished(photos, tmp_path / "new", f"init={old}")
    shutil.copytree(old, tmp_path / "copy")
    assert not finished(photos, tmp_path / "new", f"init={tmp_path / 'copy'}").unfinished
    shutil.rmtree(tmp_path / "copy")
    finished(photos, tmp_path / "copy", "seed=1")
    with pytest.raises(UserError, match="other settings"):
        finished(photos, tmp_path / "new", f"init={tmp_path / 'copy'}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dim=8", "trained with model.dim=16"),
        ("loss.sub_centers=1", "trained with loss.sub_centers=3"),
        ("stages.one.train=[neck]", "1 of its classes have no centre"),
        ("init=nowhere", "no model at"),
    ],
)
def test_what_cannot_continue_is_refused_before_anything_is_written(photos, old, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        finished(photos, tmp_path / "new", f"init={old}", override)
    assert not (tmp_path / "new").exists()
