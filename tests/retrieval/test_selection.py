import json

import numpy as np
import pyarrow as pa
import pytest

from arcray.recipes.chain import parse_chain
from arcray.retrieval import selection
from arcray.retrieval.calibration import logistic
from arcray.retrieval.metrics import PROTOCOLS
from arcray.retrieval.search import rank
from arcray.retrieval.selection import choose_rerank, validation_scores
from arcray.retrieval.trials import Trial, scores_of


def test_scores_by_group_leave_out_lone_photos():
    angles = np.array([0.0, 0.1, 1.0, 1.5, 1.2])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    unseen = np.array([False, False, True, True, True])
    scores = validation_scores(vectors, pa.array(list("aabbc")), unseen, pa.array(list("xxyyy")))
    assert (scores["map@100"], scores["recall@1"], scores["mp@5"]) == (0.75, 0.5, 0.5)
    assert (scores["map@100/seen"], scores["map@100/unseen"], scores["map@100/domain/y"]) == (1, 0.5, 0.5)
    assert validation_scores(vectors, np.arange(5), unseen) == {}


NO_REFERENCES = np.empty((0, 16)), []


def walks(classes, photos, length=2.0):
    """Each object's photos lie along a path, so its far views are linked only through the others."""
    rng = np.random.default_rng(0)
    start, end = rng.normal(size=(2, classes, 1, 16))
    angles = np.linspace(0, length, photos)[:, None]
    vectors = np.cos(angles) * start + np.sin(angles) * end + rng.normal(0, 0.05, (classes, photos, 16))
    return vectors.reshape(-1, 16), np.repeat(np.arange(classes), photos)


def choose(vectors, labels, unseen=None, references=NO_REFERENCES, **options):
    unseen = np.ones(len(labels), bool) if unseen is None else unseen
    return json.loads(json.dumps(choose_rerank(vectors, labels, unseen, *references, **options)))


def test_diffusion_is_chosen_where_it_helps_and_the_gain_is_told():
    choice = choose(*walks(4, 24))
    chain = parse_chain(choice["rerank"])
    before, after = choice["scores"].values()
    assert list(chain.steps) == ["diffuse", "keep", "hold", "match"]
    assert after["map@100"] - before["map@100"] == pytest.approx(choice["gain"]["mean"])
    assert choice["gain"]["low"] > 0.05
    assert f"from {before['map@100']:.3f} to {after['map@100']:.3f}" in choice["reason"]


def test_the_chosen_chain_changes_no_early_metric_even_where_it_is_wrong():
    chain, labels = choose(*walks(4, 24))["rerank"], np.arange(60) // 4
    noise = np.random.default_rng(0).normal(size=(60, 16))
    before, after = (
        scores_of(rank(noise, noise, 100, same_set=True, rerank=each).rows, labels, labels, own=True)
        for each in ("none", chain)
    )
    unchanged = {name for name in PROTOCOLS["plain"] if (before[name] == after[name]).all()}
    assert unchanged == set(PROTOCOLS["plain"]) - {"map@100"}


def test_noise_chooses_nothing():
    for seed in range(12):
        choice = choose(np.random.default_rng(seed).normal(size=(40, 16)), np.arange(40) // 4)
        assert not parse_chain(choice["rerank"]).reorders


def test_no_gain_means_no_reranking():
    labels = np.arange(40) // 4
    choice = choose(np.eye(16)[labels] + np.random.default_rng(0).normal(0, 0.1, (40, 16)), labels)
    assert choice["rerank"].startswith("none+match")
    assert "shows no clear gain" in choice["reason"]


def test_a_gain_that_sparse_galleries_pay_for_is_refused(monkeypatch):
    monkeypatch.setattr(selection, "_LABEL_FREE", ["diffuse:k=4,alpha=0,anchor=0.001"])
    monkeypatch.setattr(selection, "_PROTECTION", "keep:k=1")
    choice = choose(*walks(8, 10, length=1.4))
    assert not parse_chain(choice["rerank"]).reorders
    assert "one or two photos of each object" in choice["reason"]


@pytest.mark.parametrize(
    ("metric", "loss", "queries", "chains", "why"),
    [
        ("map@100", 0.008, 48, "hold", "map@100 by 0.008 on trained classes"),
        ("map@100", 0.02, 48, "keep:k=2", "on trained classes when only two results are kept"),
        ("map@r", 0.02, 48, "hold", "map@r by 0.020"),
        ("recall@20", 1, 4, "hold", "recall@20 by 0.125"),
        ("recall@20", 1, 3, "hold", None),
    ],
)
def test_new_classes_cannot_make_up_for_a_loss_on_trained_ones(monkeypatch, metric, loss, queries, chains, why):
    def gains(trial, chain, base="none", name="map@100"):
        losing = ~trial.unseen & trial.unseen.any() & (np.arange(trial.queries) >= trial.queries - queries)
        return 0.2 * trial.unseen - loss * losing * (name == metric and chains in chain)

    monkeypatch.setattr(Trial, "gains", gains)
    vectors, labels = walks(6, 8)
    choice = choose(vectors, labels, labels < 2)
    assert parse_chain(choice["rerank"]).reorders == (why is None)
    assert why is None or why in choice["reason"]


def test_two_large_classes_alone_displace_no_chain(monkeypatch):
    def gains(trial, chain, base="none", metric="map@100"):
        return trial.unseen * (0.1 if base == "none" else 0.04)

    monkeypatch.setattr(Trial, "gains", gains)
    labels = np.repeat(np.arange(12), [20, 20, *[2] * 10])
    choice = choose(walks(1, 60)[0], labels, labels < 2)
    assert choice["rerank"].startswith(selection._LABEL_FREE[0])


def two_looks(new_class):
    """Four known classes with two looks each, which only labels can join, and one new class."""
    rng, axes = np.random.default_rng(0), np.eye(16)
    looks = np.repeat(np.arange(8), 12)
    new = axes[[8] * 24] + 0.3 * axes[0]
    if new_class == "mistaken":
        new = axes[[8] * 24] + 0.7 * axes[np.arange(24) % 4 * 2]
    vectors = np.vstack([axes[looks], new]) + rng.normal(0, 0.02, (120, 16))
    labels = np.concatenate([looks // 2, np.full(24, 9)])
    return vectors, labels, labels == (-1 if new_class == "unmarked" else 9), (axes[looks], looks // 2)


@pytest.mark.parametrize(("new_class", "used"), [("apart", True), ("unmarked", False), ("met before", False)])
def test_labels_need_held_out_classes_to_show_that_they_are_safe(new_class, used):
    choice = choose(*two_looks(new_class), by_labels=new_class != "met before")
    assert parse_chain(choice["rerank"]).needs_train == used
    if used:
        after = list(choice["scores"].values())[1]
        assert min(after["map@100/seen"], after["map@100/unseen"]) > 0.95


def test_labels_that_split_a_new_class_are_refused(monkeypatch):
    monkeypatch.setattr(selection, "vote_curve", lambda *photos: (-1, 0.05))
    monkeypatch.setattr(selection, "_LABEL_FREE", ["qe"])
    choice = choose(*two_looks("mistaken"))
    assert not parse_chain(choice["rerank"]).needs_train
    assert any("on held-out classes" in why for chain, why in choice["refused"].items() if "labels" in chain)


def test_the_match_threshold_lies_between_own_and_other_classes():
    labels = np.arange(24) // 2
    vectors = np.eye(16)[labels] + 0.5 * np.eye(16)[15]  # a cosine of 1 within a class, and 0.2 across
    choice = choose(vectors, labels)
    assert parse_chain(choice["rerank"]).threshold == pytest.approx(0.6, abs=0.002)
    assert (choice["match"]["missed"], choice["match"]["false"]) == (0, 0)


def test_too_few_photos_choose_nothing():
    assert choose(np.eye(16)[:3], [0, 1, 2])["rerank"] == "none"
    assert choose(np.eye(16)[[0, 0, 1, 1]], [0, 0, 1, 1])["rerank"] == "none"


def test_the_logistic_fit_finds_its_curve():
    rng = np.random.default_rng(0)
    values = rng.random(4000)
    right = rng.random(4000) < 1 / (1 + np.exp((0.6 - values) / 0.08))
    assert logistic(values, right) == pytest.approx((0.6, 0.08), abs=0.01)
    assert logistic(values, values > 0.3)[0] == pytest.approx(0.3, abs=0.01)
    assert logistic(values, ~right) is None
