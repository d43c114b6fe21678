from pathlib import Path

import pytest

from arcray.core.errors import UserError
from arcray.recipes.loader import load_members, load_recipe, shipped_recipes
from arcray.recipes.reference import reference


def written(tmp_path, text, name="mine.yaml", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    return tmp_path / name


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_resolved_recipe_loads_back_the_same(name, tmp_path):
    recipe = load_recipe(name)
    again = load_recipe(written(tmp_path, recipe.as_yaml()))
    assert (again, list(again.stages)) == (recipe, list(recipe.stages))


def test_bases_then_stage_defaults_then_overrides(tmp_path):
    written(tmp_path, "stage_defaults: {lr: 3e-4}\nstages: {a: {data: {x: 2}}, b: {lr: 1}, c: {}}", "parent.yaml")
    child = written(tmp_path, "base: parent.yaml\nmodel: {weights: w.pt}\nstages: {a: {data: y}, c: null, d: {}}")
    recipe = load_recipe(
        child,
        [
            "stages.e={}",
            "stages.e=null",
            "stages.*.epochs=2",
            "stages.1.size=64",
            "stages.d.lr=1e-2",
            "loss.min_margin=null",
        ],
    )
    found = {name: (stage.lr, stage.epochs, stage.size) for name, stage in recipe.stages.items()}
    assert found == {"a": (3e-4, 2, 224), "b": (1, 2, 64), "d": (1e-2, 2, 224)}
    assert (recipe.stages["a"].data, recipe.loss.min_margin) == ({"y": 1}, None)
    assert recipe.model.weights == str(tmp_path / "w.pt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    assert load_recipe(written(tmp_path, "base: demo\r\nseed: 4\r\n", encoding=encoding)) == load_recipe(
        "demo", ["seed=4"]
    )


def test_members_take_their_own_overrides():
    overrides = ["members.*.overrides=[stages.*.epochs=1]", "members.dolg-b6.model=/runs/b6", "members.dolg-b7=null"]
    members = load_members(load_recipe("landmark-2021", overrides))
    assert len(members) == 6
    assert {stage.epochs for member in members.values() for stage in member.stages.values()} == {1}


def test_members_take_the_ensembles_seed_and_runtime_and_nothing_is_ignored():
    members = load_members(load_recipe("landmark-2021-small", ["seed=7", "runtime.compile=never"])).values()
    assert {(member.seed, member.runtime.compile) for member in members} == {(7, "never")}
    with pytest.raises(UserError, match="no 'loss' of its own"):
        load_recipe("landmark-2021-small", ["loss.scale=3"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.scael=3", "unknown key 'loss.scael'. Did you mean 'scale'"),
        ("stages.small.epoch=3", "Did you mean 'epochs'"),
        ("stages.smal.epochs=3", "Did you mean 'small'"),
        ("modle.dim=3", "Did you mean 'model'"),
        ("augment.transforms=[{name: Blur, arg: {}}]", "Did you mean 'args'"),
        ("stages.small.epochs=2.5", "stages.small.epochs is 2.5"),
        ("model.dim='64 px'", "model.dim is '64 px'"),
        ("loss.scale=.nan", "loss.scale is nan"),
        ("model.pooling=max", "'gem', 'mean', 'token' or 'dolg'"),
        ("loss.margin=0.01", "min_margin 0.05 is above margin 0.01"),
        ("stages.small.cached_views=2", "needs a frozen backbone"),
        ("stages.small.holdout=false", "later ones need holdout: false"),
        ("loss.scale", "KEY=VALUE"),
        ("loss.scale.x=1", "loss.scale is one value"),
    ],
)
def test_mistakes_in_overrides_are_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("dolg-b5", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: demo\nseed: 1\nseed: 2", "line 3 .* 'seed' is given twice"),
        ("base: demo\nmodel:\n\tdim: 3", "line 3 is not valid YAML"),
        ("base: mine.yaml", "its own base"),
        ("base: dmeo", "Did you mean 'demo'"),
        ("", "must hold settings"),
        ("seed: &a [*a]", "nested over"),
        ("seed: " + "[" * 5000, "nested over"),
        ("#" * 300_000, "larger than"),
    ],
    ids=range(8),
)
def test_mistakes_in_files_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(written(tmp_path, text))


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == reference()


def test_a_recipe_in_a_bucket_finds_its_base_and_its_paths_there(bucket):
    (bucket / "base.yaml").write_bytes(b"base: demo\nseed: 4\nruntime: {cache_dir: /scratch}")
    (bucket / "recipes/mine.yaml").write_bytes(b"base: ../base.yaml\ninit: ../runs/old")
    recipe = load_recipe(f"{bucket}/recipes/mine.yaml")
    assert (recipe.seed, recipe.init, recipe.runtime.cache_dir) == (4, f"{bucket}/runs/old", "/scratch")
    with pytest.raises(UserError, match="no recipe file s3://"):
        load_recipe(f"{bucket}/absent.yaml")


def test_quotes_and_empty_settings_mean_what_they_seem_to(tmp_path):
    (tmp_path / "typed.yaml").write_text(
        "base: default\ndescription:\nloss:\nmodel: {pretrained: 'false', dilations: ['3', 6]}\n"
        "stages: {head: {lr: '0.0003', epochs: \"4\"}}\nsearch: {train_subset: '2024'}"
    )
    recipe = load_recipe(tmp_path / "typed.yaml")
    assert (recipe.description, recipe.loss) == ("", load_recipe("default").loss)
    assert (recipe.model.pretrained, recipe.model.dilations, recipe.search.train_subset) == (False, [3, 6], "2024")
    assert (recipe.stages["head"].lr, recipe.stages["head"].epochs) == (0.0003, 4)
