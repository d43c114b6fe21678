import importlib.metadata
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcray.core.errors import UserError
from arcray.retrieval.engine import check_faiss, load_faiss
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.rerank import Votes, assign_labels, soft_scores
from arcray.retrieval.search import Searcher, rank
from arcray.retrieval.shard import LocalShards, Shard
from arcray.retrieval.vectors import ArrayVectors
from tests.retrieval.cases import best, dense_soft, dense_votes, tied_vectors, unit

cases = given(seed=st.integers(0, 999), count=st.integers(2, 150), k=st.integers(1, 40), shards=st.integers(1, 7))


@pytest.mark.parametrize("same_set", [False, True])
@cases
def test_shards_equal_brute_force_with_ties(same_set, seed, count, k, shards):
    rng = np.random.default_rng(seed)
    gallery = tied_vectors(rng, count)
    queries = gallery if same_set else tied_vectors(rng, 9)
    found = rank(queries, gallery, k, same_set=same_set, shards=shards)
    np.testing.assert_array_equal(found.rows, best(queries @ gallery.T, k, same_set))
    np.testing.assert_array_equal(found.scores, np.take_along_axis(queries @ gallery.T, found.rows, 1))


def test_rounding_depends_on_neither_shards_nor_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    distinct, queries = rng.normal(size=(20, 131)), rng.normal(size=(50, 131))
    copies = rng.integers(20, size=700)
    whole = rank(queries, distinct[copies], 110)
    np.testing.assert_array_equal(whole.rows, best((unit(queries) @ unit(distinct).T)[:, copies], 110))
    monkeypatch.setattr("arcray.retrieval.search._CHUNK_QUERIES", 7)
    monkeypatch.setattr("arcray.retrieval.cpu_index._LONG_VECTOR", 131)
    split = rank(queries, distinct[copies], 110, shards=3)
    np.testing.assert_array_equal(split.rows, whole.rows)
    np.testing.assert_array_equal(split.scores, whole.scores)


def test_some_dozens_of_queries_share_one_pass_and_faiss_keeps_its_settings(monkeypatch):
    faiss, thresholds = load_faiss(), []
    usual, knn = faiss.cvar.distance_compute_blas_threshold, faiss.knn

    def watched(*args, **options):
        thresholds.append(faiss.cvar.distance_compute_blas_threshold)
        return knn(*args, **options)

    monkeypatch.setattr(faiss, "knn", watched)
    vectors = np.random.default_rng(0).normal(size=(400, 8))
    alone, together = (rank(queries, vectors, 3) for queries in (vectors[:1], vectors))
    np.testing.assert_array_equal(alone.scores, together.scores[:1])
    assert thresholds == [usual, 0] and faiss.cvar.distance_compute_blas_threshold == usual > 0


def test_memory_stays_flat_beyond_the_budget():
    rng, peaks = np.random.default_rng(0), []
    queries = unit(rng.normal(size=(4, 64))).astype(np.float32)
    for count in (5_000, 50_000):
        gallery = rng.normal(size=(count, 64))
        source, searcher = ArrayVectors(gallery), Searcher(LocalShards(memory=2**20))
        tracemalloc.start()
        searcher.load(source)
        found = [searcher.nearest(queries, 10) for _ in range(2)]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        np.testing.assert_array_equal([each.rows for each in found], [best(queries @ unit(gallery).T, 10)] * 2)
    assert peaks[0] / 2 < peaks[1] < 2**20


def test_k_has_a_limit_unless_the_gallery_is_smaller():
    assert rank(np.ones((1, 1)), np.ones((3, 1)), 10**9).rows.tolist() == [[0, 1, 2]]
    with pytest.raises(UserError, match="100,000 at most"):
        rank(np.ones((1, 1)), np.ones((100_001, 1)), 100_001)


def test_two_near_votes_beat_the_nearest_and_a_tie_goes_to_the_nearest():
    nearest = Ranking(np.array([[0, 1, 2], [2, 0, 3]]), np.array([[0.9, 0.8, 0.7], [0.5, 0.25, 0.25]], np.float32))
    votes = assign_labels(nearest, np.array([0, 1, 1, 0]))
    assert votes.labels.tolist() == [1, 1]
    np.testing.assert_allclose(votes.confidence, [0.5, 0.5 / 3])


def test_soft_scores_worked_example():
    found = Votes(np.array([[1, 0, 0]]), np.array([[0.9, 0.3, 0.8]]))
    np.testing.assert_allclose(soft_scores(np.array([[0.7, 0.6, 0.5]]), np.array([0]), found), [[0.61, 0.9, 1.3]])


@pytest.mark.parametrize("classes", [1, 3, 30])
@cases
def test_soft_is_exact_with_negative_confidences_ties_and_huge_classes(classes, seed, count, k, shards):
    rng = np.random.default_rng(seed)
    queries, gallery = tied_vectors(rng, 9), tied_vectors(rng, count)
    votes = Votes(rng.integers(classes, size=count), rng.choice(np.float32([-1, -0.25, 0, 0.5, 1]), count))
    labels = rng.integers(classes + 1, size=9)
    searcher = Searcher(LocalShards(shards, memory=1000 if seed % 2 else None))
    searcher.load(ArrayVectors(gallery))
    searcher.shards.each(Shard.set_votes, votes)
    expected = best(dense_soft(queries @ gallery.T, labels, votes.labels, votes.confidence), k)
    np.testing.assert_array_equal(searcher.soft(queries, labels, k, None).rows, expected)


@pytest.mark.parametrize("same_set", [False, True])
@pytest.mark.parametrize("gallery_is_train", [False, True])
@pytest.mark.parametrize("k", [1, 12, 200])
def test_reranking_follows_the_dense_formulas(same_set, gallery_is_train, k):
    rng = np.random.default_rng(1)
    gallery, train, queries = (rng.normal(size=(count, 8)) for count in (90, 90, 25))
    labels = rng.integers(6, size=90)
    queries, train = gallery if same_set else queries, gallery if gallery_is_train else train
    asked, asked_confidence = dense_votes(queries, train, labels, same_set and gallery_is_train)
    given_labels, confidence = (labels, np.ones(90)) if gallery_is_train else dense_votes(gallery, train, labels)
    cosines = unit(queries) @ unit(gallery).T
    options = {"same_set": same_set, "train": train, "train_labels": labels, "shards": 3}

    soft = best(dense_soft(cosines, asked, given_labels, confidence), k, same_set)
    np.testing.assert_array_equal(rank(queries, gallery, k, rerank="soft", **options).rows, soft)

    hard = []
    for query, top in enumerate(best(cosines, k, same_set).tolist()):
        same = given_labels == asked[query]
        sure = same & (confidence + asked_confidence[query] > 0.6)
        missed = [row for row in np.flatnonzero(sure) if row not in top and not (same_set and row == query)]
        missed.sort(key=lambda row: -confidence[row])
        hard.append(([row for row in top if same[row]] + missed + [row for row in top if not same[row]])[: len(top)])
    np.testing.assert_array_equal(rank(queries, gallery, k, rerank="hard", **options).rows, hard)


def test_both_faiss_builds_are_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name in ("faiss-cpu", "faiss-gpu")])
    with pytest.raises(UserError, match="faiss-cpu and faiss-gpu are both installed"):
        check_faiss()
