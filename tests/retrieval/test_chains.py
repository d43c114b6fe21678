import numpy as np
import pytest

from arcray.retrieval.rerank import Votes, label_evidence
from arcray.retrieval.search import Labelled, Ranker, Searcher, rank
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.vectors import ArrayVectors

ALL = "shortlist:k=20+whiten+dba+qe+diffuse+superglobal+labels:at=0.5,bonus=0.1+keep+hold"


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


RNG = np.random.default_rng(0)
QUERIES, GALLERY, TRAIN = (unit(RNG.normal(0.3, 1, (count, 8))).astype(np.float32) for count in (12, 60, 40))
LABELS = RNG.integers(5, size=40)
LABELLED = {"train": TRAIN, "train_labels": LABELS}


def nearest(vectors, k):
    """Each row's k nearest others."""
    return np.argsort(-vectors @ vectors.T + 9 * np.eye(len(vectors)), axis=1)[:, :k]


def expanded(vectors, among, rows, alpha):
    return unit(
        np.array([v + np.maximum(among[r] @ v, 0) ** alpha @ among[r] for v, r in zip(vectors, rows, strict=True)])
    )


def whitened(power):
    variances, axes = np.linalg.eigh(np.cov(GALLERY.T, bias=True))
    scaled = axes / (variances + 0.1 * variances.mean()) ** power
    return (unit((each - GALLERY.mean(0)) @ scaled) for each in (QUERIES, GALLERY))


def with_dba_and_qe(queries, gallery):
    gallery = expanded(gallery, gallery, nearest(gallery, 2), 3)
    return expanded(queries, gallery, np.argsort(-queries @ gallery.T)[:, :4], 2) @ gallery.T


def superglobal(query):
    weights = 0.15 * np.maximum(np.take_along_axis(GALLERY @ GALLERY.T, rows := nearest(GALLERY, 9), 1), 0)
    refined = (GALLERY + (weights[..., None] * GALLERY[rows]).sum(1)) / (1 + weights.sum(1, keepdims=True))
    return refined @ (query + refined[np.argsort(-refined @ query)[:10]].max(0)) / 2


def diffused(query):
    """By iteration, where the product solves a system."""
    nodes = np.vstack([query, GALLERY])
    weights = np.zeros((61, 61))
    for row, others in enumerate(nearest(nodes, 3)):
        weights[row, others] = np.maximum(nodes[others] @ nodes[row], 0) ** 2
    weights, spread = (weights + weights.T) / 2, nodes
    for _ in range(200):
        spread = (0.5 * nodes + weights @ spread) / (0.5 + weights.sum(1, keepdims=True))
    return unit(spread[1:]) @ unit(spread[0])


@pytest.mark.parametrize(
    ("chain", "dense"),
    [
        ("whiten:power=0.5", lambda: np.inner(*whitened(0.5))),
        ("dba+qe:k=4,alpha=2", lambda: with_dba_and_qe(QUERIES, GALLERY)),
        ("whiten+dba+qe:k=4,alpha=2", lambda: with_dba_and_qe(*whitened(0.25))),
        ("superglobal", lambda: [superglobal(query) for query in QUERIES]),
        ("diffuse:k=3,alpha=2,anchor=0.5", lambda: [diffused(query) for query in QUERIES]),
    ],
)
def test_steps_follow_the_dense_formulas(chain, dense):
    found = rank(QUERIES, GALLERY, 60, rerank=chain, shards=3)
    np.testing.assert_allclose(found.scores, np.take_along_axis(np.array(dense()), found.rows, 1), atol=1e-5)
    assert (np.diff(found.scores) <= 0).all()


def test_expansion_searches_the_whole_gallery_again():
    asked = expanded(QUERIES, GALLERY, np.argsort(-QUERIES @ GALLERY.T)[:, :3], 3)
    found = rank(QUERIES, GALLERY, 10, rerank="shortlist:k=10+qe")
    np.testing.assert_array_equal(found.rows, np.argsort(-asked @ GALLERY.T)[:, :10])


@pytest.mark.parametrize("chain", [ALL, "soft", "hard"])
def test_a_result_depends_on_no_other_query_and_no_sharding(chain):
    together = rank(QUERIES, GALLERY, 30, rerank=chain, shards=4, **LABELLED)
    ranker = Ranker(
        Searcher(LocalShards(memory=1000)), ArrayVectors(GALLERY), [chain], Labelled(ArrayVectors(TRAIN), LABELS)
    )
    for query, rows, scores in zip(QUERIES, together.rows, together.scores, strict=True):
        alone = ranker.rank(query[None], 30)[chain]
        np.testing.assert_array_equal(alone.rows[0], rows)
        np.testing.assert_allclose(alone.scores[0], scores, atol=1e-5)


def test_only_the_shortlist_moves_and_k_changes_no_order():
    plain = rank(QUERIES, GALLERY, 40)
    deep, shallow = (rank(QUERIES, GALLERY, k, rerank="shortlist:k=20+whiten+diffuse+keep:k=3") for k in (40, 5))
    np.testing.assert_array_equal(deep.rows[:, :3], plain.rows[:, :3])
    np.testing.assert_array_equal(deep.rows[:, 20:], plain.rows[:, 20:])
    np.testing.assert_array_equal(deep.rows[:, :5], shallow.rows)
    assert (deep.rows != plain.rows).any()


@pytest.mark.parametrize("chain", ["diffuse:alpha=1", "shortlist:k=12+qe:k=12,alpha=0", "shortlist:k=4+whiten"])
def test_held_results_only_change_places_with_each_other(chain):
    plain, free = rank(QUERIES, GALLERY, 12), rank(QUERIES, GALLERY, 12, rerank=f"{chain}+keep")
    held = rank(QUERIES, GALLERY, 12, rerank=f"{chain}+keep+hold:k=9")
    for first, order, rows in zip(plain.rows[:, :9].tolist(), free.rows.tolist(), held.rows.tolist(), strict=True):
        leading = [row for row in order if row in first]
        assert rows[: len(leading)] == leading
        assert sorted(rows[:9]) == sorted(first)
        assert rows[9:] == [row for row in order if row not in first][:3]
    np.testing.assert_array_equal(held.scores[:, :9], plain.scores[:, :9])
    assert (np.diff(held.scores) < 0).all()
    assert (held.rows != plain.rows).any()


@pytest.mark.parametrize("count", [1, 2, 3, 30])
@pytest.mark.parametrize("copies", [False, True])
def test_tiny_galleries_and_copies_are_listed_once_each(count, copies):
    gallery = GALLERY[[0] * count] if copies else GALLERY[:count]
    found = rank(gallery, gallery, 50, rerank=ALL, same_set=count > 1, **LABELLED)
    assert np.isfinite(found.scores).all()
    for query, rows in enumerate(found.rows):
        assert sorted(rows) == [row for row in range(count) if row != query or count == 1]


def test_labels_act_only_where_a_class_is_known():
    found = Votes(np.array([[7, 8, 7]] * 2), np.array([[1.0, 1, 0]] * 2))
    agree, differ = label_evidence(Votes(np.array([7, 7]), np.array([1.0, 0])), found)
    assert (agree.tolist(), differ.tolist()) == ([[1, 0, 0], [0, 0, 0]], [[0, 1, 1], [1, 1, 0]])
    doubted = rank(QUERIES, GALLERY, 60, rerank="labels:at=5,bonus=1", **LABELLED)
    np.testing.assert_array_equal(doubted.rows, rank(QUERIES, GALLERY, 60).rows)


def test_mixed_evidence_equals_mixing_whole_distributions():
    labels, known, mixing = LABELS[:6], RNG.random(6), RNG.dirichlet(np.ones(6), 6)
    chances = mixing @ np.c_[np.eye(5)[labels] * known[:, None], 1 - known]
    agree, differ = label_evidence(Votes(labels[:1], known[:1]), Votes(labels[None, 1:], known[None, 1:]), mixing[None])
    np.testing.assert_allclose(agree[0], chances[1:, :5] @ chances[0, :5])
    np.testing.assert_allclose(differ[0], 1 - chances[1:] @ chances[0])


def test_the_labels_of_a_labelled_gallery_are_not_doubted():
    found = rank(TRAIN[:5], TRAIN, 40, rerank="labels:at=-5,bonus=5", **LABELLED)
    soft = rank(TRAIN[:5], TRAIN, 1, rerank="hard", **LABELLED)
    for rows, label in zip(found.rows, LABELS[soft.rows[:, 0]], strict=True):
        assert (LABELS[rows[: (label == LABELS).sum()]] == label).all()
