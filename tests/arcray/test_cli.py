import json
import subprocess
import sys

import pytest
import ray

import arcray
from arcray.cli import main
from arcray.inference.embedder import open_model
from tests.tiny import claimed, tiny_recipe, train_stages


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, where it must not need Ray; gives the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray, "is_initialized", lambda: pytest.fail("Ray was about to start"))

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["arcray", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    training = claimed(tiny_recipe("stages.one.epochs=1"), photos, tmp_path_factory.mktemp("model"))
    train_stages(training.job)
    return training.finish().out


def test_help_loads_no_heavy_library():
    code = "import sys, arcray.cli; print({'torch', 'ray', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("words", ["embed model nowhere", "train default --data shop=nowhere"])
def test_a_wrong_path_is_refused_before_torch_is_imported(words, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from arcray.cli import main; main()"
    command = [sys.executable, "-c", code, *words.replace("nowhere", str(tmp_path / "nowhere")).split(), "--out", "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "nowhere does not exist" in done.stderr


def test_every_public_name_resolves():
    assert all(callable(getattr(arcray, name)) for name in dir(arcray))


def test_recipes_lists_and_prints(cli, tmp_path):
    assert all(name in cli("recipes")[1] for name in ("default", "landmark-2021", "universal-2022"))
    (tmp_path / "printed.yaml").write_text(cli("recipes", "default", "--set", "seed=7")[1])
    assert arcray.load_recipe("printed.yaml") == arcray.load_recipe("default", ["seed=7"])


def test_score_prints_a_table_or_json(cli, tmp_path):
    (tmp_path / "results.csv").write_text("id,images\nq1,a x a b\nq2,x y d\n")
    (tmp_path / "truth.csv").write_text("id,images,Usage\nq1,a b c,Public\nq2,d,Public\nq3,e,Private\n")
    assert json.loads(cli("score", "results.csv", "truth.csv", "--json")[1])["map@100"] == pytest.approx(5 / 18)
    assert "0.278" in cli("score", "results.csv", "truth.csv")[1]


def test_score_by_the_labels_of_folders(cli, photos, tmp_path):
    query, match = (min((photos / split).glob("*/*")).relative_to(photos / split) for split in ("test", "train"))
    (tmp_path / "results.csv").write_text(f"id,images\n{query},{match}\n")
    scores = json.loads(cli("score", "results.csv", photos / "test", "--gallery", photos / "train", "--json")[1])
    assert (scores["recall@1"], scores["map@100"], scores["unanswered"]) == pytest.approx((1 / 27, 1 / 8 / 27, 26))


def test_plan_counts_steps_and_times_them(cli, photos, tmp_path):
    (tmp_path / "tiny.yaml").write_text(tiny_recipe("validation={photos: 0, classes: 0}").as_yaml())
    (stage,) = arcray.plan("tiny.yaml", photos, workers=2)
    assert (stage.classes, stage.steps, stage.layout.share) == (9, 16, 5)
    assert 0 < stage.hours < 1
    assert "316,094" in cli("plan", "tiny.yaml")[1]


def test_models_made_from_models(cli, model, tmp_path):
    assert cli("reduce", model, "--dim", 4, "--entries", 2, "--out", "narrow")[0] == 0
    assert cli("ensemble", model, "narrow", "--weight", 1, "--weight", 2, "--out", "both")[0] == 0
    assert open_model("both").members == (16, 4)
    assert cli("export", "both", "--format", "guie", "--out", "submission.zip")[0] == 0
    assert (tmp_path / "submission.zip").stat().st_size > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run defualt --data {photos} --out out", "Did you mean 'default'"),
        ("run default --data nowhere --out out", "nowhere does not exist"),
        ("train default --data {photos} --out out --set loss.margn=1", "Did you mean 'margin'"),
        ("train default --data {photos} --out out --workers 0", "--workers is 0"),
        ("train default --data {photos} --out out --workers 9", "each of 9 workers must own one"),
        ("train default --data {photos} --out {photos}", "already holds other files"),
        ("plan hybrid-swin-b3 --set stages.large.size=800", "Stage 'large'"),
        ("embed nothing {photos} --out out", "There is no model at nothing"),
        ("embed {model} {photos} --out {model}", "already holds other files"),
        ("search nothing nothing --out out.csv", "nothing does not exist"),
        ("ensemble {model} {model}/checkpoints/one --out {model}/checkpoints/_start/model", "could not be made again"),
        ("reduce {model} --method random --seed -1 --out out", "--seed is -1"),
        ("reduce {model} --method pca --out out", "needs --data"),
        ("export {model} --format guie --out model.pt", ".zip"),
    ],
)
def test_a_mistake_exits_2_before_ray_starts(cli, photos, model, tmp_path, command, message):
    code, _, error = cli(*command.format(photos=photos, model=model).split())
    assert (code, message in error) == (2, True), error
    assert not list(tmp_path.iterdir())
