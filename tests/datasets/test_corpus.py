import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from arcray.core.errors import UserError
from arcray.datasets.corpus import build_corpus
from arcray.datasets.plan import EpochPlan, Layout
from arcray.recipes.schema import Stage
from tests.datasets.photos import recipe, save, training_set

SIZES = [1, 2, 3, 4, 5, 6, 8, 8, 9, 10, 12, 12, 14, 20, 30]
NO_HOLDOUT = {"photos": 0.0, "classes": 0.0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return training_set(SIZES, tmp_path_factory.mktemp("photos"))


def column(corpus, name, rows):
    return corpus.table[name].take(rows).to_pylist()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cap", [20, 4000])
def test_holdout_can_be_searched_and_leaves_training_whole(photos, seed, cap):
    corpus = build_corpus([photos], recipe(seed=seed, photos=0.2, max_images=cap))
    holdout, stage = corpus.holdout, corpus.stage_data(Stage())
    seen, unseen = (Counter(column(corpus, "label", holdout.rows[mask])) for mask in (~holdout.unseen, holdout.unseen))
    trained = Counter(column(corpus, "label", stage.rows))
    assert len(holdout.rows) <= cap and len(unseen) == 2 and min(unseen.values()) >= 2
    assert not unseen.keys() & trained.keys()
    assert seen and all(count >= 2 and trained[label] >= 2 for label, count in seen.items())
    assert cap < 4000 or seen.total() == pytest.approx(0.2 * sum(SIZES), abs=2)
    assert sorted([*holdout.rows, *stage.rows]) == list(range(sum(SIZES)))
    assert len(holdout.references) == min(5 * cap, len(stage.rows)) and np.isin(holdout.references, stage.rows).all()
    assert seen.keys() <= set(column(corpus, "label", holdout.references))
    assert stage.labels.take(stage.targets).to_pylist() == column(corpus, "label", stage.rows)
    assert list(zip(stage.labels.to_pylist(), stage.class_sizes, strict=True)) == sorted(trained.items())
    assert len(corpus.stage_data(Stage(holdout=False)).rows) == sum(SIZES)


def test_holdout_is_seeded(photos):
    first, again, other = (build_corpus([photos], recipe(seed=seed)).holdout.rows.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_near_duplicates_stay_on_one_side(tmp_path):
    data = training_set([12] * 4, tmp_path)
    paths = data.train["path"].to_pylist()
    for original, copy in zip(paths[::2], paths[1::2], strict=True):
        save(Image.open(original).resize((96, 72)), tmp_path / copy, quality=80)
    corpus = build_corpus([data], recipe(photos=0.3, classes=0.0))
    rows = np.setdiff1d(np.arange(48), corpus.stage_data(Stage()).rows)
    assert len(rows) >= 8 and set(rows) == set(rows ^ 1)
    assert corpus.holdout.rows.tolist() == rows[::2].tolist()  # both would find each other under any model


@pytest.mark.parametrize("sizes", [[1, 1], [2, 2, 3], [5, 5]])
def test_tiny_data_holds_nothing_out(tmp_path, sizes):
    corpus = build_corpus([training_set(sizes, tmp_path)], recipe())
    assert len(corpus.holdout.rows) == len(corpus.holdout.unseen) == len(corpus.holdout.references) == 0
    assert len(corpus.stage_data(Stage()).rows) == sum(sizes)


def test_domains_share_the_cap():
    sets = [training_set([4] * 500, name="big"), training_set([4] * 20, name="small")]
    corpus = build_corpus(sets, recipe(photos=0.0, max_images=40))
    assert Counter(column(corpus, "domain", corpus.holdout.rows)) == {"small": 8, "big": 32}


def test_a_corpus_travels_smaller_than_its_table():
    corpus = build_corpus([training_set([4] * 500)], recipe(**NO_HOLDOUT))
    sent = pickle.dumps(corpus)
    assert len(sent) < corpus.table.nbytes / 2 and pickle.loads(sent).table == corpus.table


def test_named_sets_are_disjoint_and_weighted():
    sets = [training_set([2, 2, 2], name="b", clean=4), training_set([1, 1], name="a")]
    corpus = pickle.loads(pickle.dumps(build_corpus(sets, recipe(**NO_HOLDOUT))))
    assert corpus.table["id"][0].as_py() == "a/c000/000.jpg"
    assert corpus.stage_data(Stage()).labels.to_pylist() == ["a/c000", "a/c001", "b/c000", "b/c001", "b/c002"]
    stage = corpus.stage_data(Stage(data={"a": 3.0, "b/clean": 0.5}))
    assert (stage.rows.tolist(), stage.passes.tolist()) == ([0, 1, 2, 3, 4, 5], [3, 3, 0.5, 0.5, 0.5, 0.5])


@pytest.mark.parametrize(
    ("data", "count", "note"),
    [({"gld/clean": 2.0}, 4, "its subset 'clean'"), ({"x": 2.0, "y/extended": 0.5}, 6, "'y/extended' means all of it")],
)
def test_one_unnamed_set_stands_in_for_every_name(data, count, note):
    corpus = build_corpus([training_set([2, 2, 2], clean=4)], recipe(data, **NO_HOLDOUT))
    assert corpus.stage_data(Stage(data=data)).passes.tolist() == [1] * count
    assert note in corpus.notes[0]


@pytest.mark.parametrize(
    ("names", "data", "message"),
    [
        (["shop"], {"shoq": 1.0}, "'shoq'.*Did you mean 'shop'"),
        (["shop"], {"shop/extended": 1.0}, "'shop/extended'"),
        (["shop"], {"shop/clean": 1.0}, "2 or more classes, but 'shop/clean'"),
        (["shop", None], {}, "each needs a name"),
        (["shop", "shop"], {}, "Two data sets are named 'shop'"),
    ],
)
def test_recipes_that_do_not_fit_the_data(names, data, message):
    with pytest.raises(UserError, match=message):
        build_corpus([training_set([2, 2], name=name, clean=2) for name in names], recipe(data))


def shares(sizes, **stage):
    """Each class's images in an epoch."""
    data = build_corpus([training_set(sizes)], recipe(**NO_HOLDOUT)).stage_data(Stage(**stage))
    return np.bincount(data.targets, data.passes)


def test_balance_moves_draws_to_small_classes_but_not_to_lone_photos():
    assert shares([1, 4, 16, 100], balance=1.0) == pytest.approx([1, 40, 40, 40])
    assert shares([1, 4, 16, 100], balance=0.5) == pytest.approx([1, 15, 30, 75])
    assert shares([1, 1], balance=1.0) == pytest.approx([1, 1])


def test_balance_keeps_the_weights_of_the_sets():
    sets = [training_set([2, 18], name="a"), training_set([5, 95], name="b")]
    data = build_corpus(sets, recipe(**NO_HOLDOUT)).stage_data(Stage(data={"a": 2.0, "b": 1.0}, balance=1.0))
    assert np.bincount(data.targets, data.passes) == pytest.approx([20, 20, 50, 50])


def test_min_photos_leaves_out_small_classes():
    assert shares([1, 4, 2, 3], min_photos=3).tolist() == [4, 3]
    with pytest.raises(UserError, match="Lower min_photos from 4"):
        shares([1, 4, 2, 3], min_photos=4)


@pytest.mark.parametrize(("photos", "steps"), [(7, 40), (300, 120), (5000, 200)])
def test_steps_follow_the_data_within_their_limits(photos, steps):
    stage = Stage(epochs=4, batch_size=10, min_steps=40, max_steps=200)
    data = build_corpus([training_set([photos - 3, 3])], recipe(**NO_HOLDOUT)).stage_data(stage)
    assert stage.epochs * EpochPlan(data, Layout(10, 1, 1), 0, "s").steps_per_epoch == steps
