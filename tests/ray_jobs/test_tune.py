"""Searches on a real Ray. Each trial costs seconds, so the tests share their searches."""

import csv
import json
import time

import pytest
import ray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import arcray
from arcray.ray_jobs import tune_ledger, tune_search
from tests.tiny import tiny_recipe

pytestmark = pytest.mark.usefixtures("cluster")

EPOCHS = 5
TWO = f"stages.two={{size: 32, epochs: {EPOCHS}, batch_size: 20, optimizer: sgd, lr: 0.002, weight_decay: 1}}"


def reserved_cpus():
    """Once Ray's own count has caught up."""
    for _ in range(100):
        if not (reserved := ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)):
            break
        time.sleep(0.1)
    return reserved


def stamps(*folders):
    """Without the feature cache's marks of use, which each reader renews."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.name != "used"]
    return {path: path.stat().st_mtime_ns for path in files}


def logged(out, number, stage, name):
    curves = EventAccumulator(str(out / f"trials/{number:03d}/logs/tensorboard/{stage}")).Reload()
    return [point.value for point in curves.Scalars(name)]


class Search:
    """First the base alone. Then, continued, one trial that cannot match it and one that diverges."""

    def __init__(self, photos, folder):
        self.photos, self.space, self.out = photos, folder / "space.yaml", folder / "out"
        self.space.write_text("parameters: {stages.two.lr: [0.005, 1.0e+38]}")
        self.run(trials=1)
        record = self.out / "trials/000/trial.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"scores": [1.0] * EPOCHS}))
        self.finished = stamps(self.out / "shared/checkpoints", self.out / "trials/000")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tune_search._Reservations, "free", lambda *_: None)  # trials must clear up by themselves
            self.result = self.run(trials=9, concurrent=2)
        self.reserved = reserved_cpus()
        self.by_rate = {trial.values["stages.two.lr"]: trial for trial in self.result.trials[1:]}

    def run(self, **options):
        return arcray.tune(self.space, self.photos, out=self.out, base=tiny_recipe(TWO), **options)


@pytest.fixture(scope="module")
def search(cluster, photos, tmp_path_factory):
    return Search(photos, tmp_path_factory.mktemp("search"))


def test_a_stopped_trial_trains_no_further_and_frees_what_it_held(search):
    stopped = search.by_rate[0.005]
    assert (stopped.status, len(stopped.scores)) == ("stopped early", 2)
    assert logged(search.out, stopped.number, "two", "validation/map_at_100") == pytest.approx(stopped.scores)
    assert 0.004 < max(logged(search.out, stopped.number, "two", "step/rate")) <= 0.005
    assert search.reserved == 0
    assert [path.parent.name for path in search.out.glob("trials/*/checkpoints")] == ["000"]


def test_a_failing_trial_is_recorded_and_the_search_goes_on(search):
    rows = list(csv.DictReader((search.out / "trials.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["finished", "stopped early", "diverged"]
    assert "not finite" in rows[2]["error"] and "Lower" in rows[2]["error"]
    assert arcray.load_recipe(search.result.recipe) == tiny_recipe(TWO)
    assert (search.out / "plots/stages.two.lr.png").exists()


def test_nothing_finished_is_trained_again(search, monkeypatch):
    assert stamps(search.out / "shared/checkpoints", search.out / "trials/000") == search.finished
    assert not list(search.out.glob("trials/*/logs/tensorboard/one"))
    monkeypatch.setattr("arcray.ray_jobs.tune.logged_session", None)
    assert search.run(trials=9) == search.result


@pytest.mark.slow
def test_an_interrupted_trial_continues_from_its_checkpoint_on_the_shared_features(photos, tmp_path, monkeypatch):
    (tmp_path / "space.yaml").write_text("parameters: {model.dropout: [0.3]}\ngrace_epochs: 99")
    base = tiny_recipe("stages.one={train: [neck, head], cached_views: 1, epochs: 4}", f"runtime.cache_dir={tmp_path}")
    out, save = tmp_path / "out", tune_ledger.Ledger.save

    def interrupt(ledger, trial):
        save(ledger, trial)
        if len(trial.scores) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tune_ledger.Ledger, "save", interrupt)
        arcray.tune(tmp_path / "space.yaml", photos, out=out, base=base, trials=1)
    assert reserved_cpus() == 0
    earlier, features = json.loads((out / "trials/000/trial.json").read_text()), stamps(tmp_path / "features")
    heard = []
    monkeypatch.setattr(tune_ledger.Ledger, "save", lambda *args: (heard.append(args[1].scores[:]), save(*args)))
    done = arcray.tune(tmp_path / "space.yaml", photos, out=out, base=base, concurrent=2)
    first, second = done.trials
    assert first.scores[:3] == earlier["scores"] and first.scores[:1] not in heard
    assert [(trial.status, len(trial.scores)) for trial in done.trials] == [("finished", 4)] * 2
    assert logged(out, 0, "one", "loss")[-1] != logged(out, 1, "one", "loss")[-1]
    assert features and stamps(tmp_path / "features") == features
    assert arcray.load_recipe(done.recipe).model.dropout == (0.3 if second.score > first.score else 0)
