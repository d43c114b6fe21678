import numpy as np
import pytest

from arcray.retrieval.cpu_engine import HalfEngine
from arcray.retrieval.engine import FaissEngine
from arcray.retrieval.rerank import Votes
from arcray.retrieval.search import Searcher
from arcray.retrieval.shard import LocalShards, Shard
from arcray.retrieval.vectors import ArrayVectors, normalise


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr("arcray.retrieval.cpu_engine._TILE", 2**12)
    monkeypatch.setattr("arcray.retrieval.cpu_index._HALF_QUERIES", 16)


def vectors(rng, count, dim):
    return normalise(rng.normal(size=(count, dim)))[0]


@pytest.mark.parametrize(("dim", "spread"), [(2, None), (33, None), (33, 1), (33, 0.01), (33, -1)])
@pytest.mark.parametrize("k", [40, 300])
def test_no_row_exceeds_its_bound(dim, spread, k):
    rng = np.random.default_rng(dim)
    queries, gallery = vectors(rng, 20, dim), vectors(rng, 2**15 + 9, dim)
    offsets = None if spread is None else min(spread, 0) - abs(spread) * rng.random(len(gallery), np.float32)
    found = HalfEngine(gallery, None).candidates(queries, offsets, k)
    scores = queries.astype(float) @ gallery.T + (0 if offsets is None else offsets)
    assert (np.take_along_axis(scores, found.rows, 1) <= found.scores).all()
    assert (found.scores[:, 0] - scores.max(1) < 0.05).all()
    np.put_along_axis(scores, found.rows, -np.inf, 1)
    assert (scores.max(1) <= found.scores[:, -1]).all()


@pytest.mark.parametrize("k", [33, 200, 3000])
def test_lists_are_full_in_a_gallery_that_is_sorted_by_class(k):
    rng = np.random.default_rng(k)
    centres = vectors(rng, 32, 64)
    gallery = normalise(centres.repeat(1000, 0) + 2 * vectors(rng, 32_000, 64))[0]
    found = HalfEngine(gallery, None).candidates(centres, None, k)
    assert sum(len(set(rows)) == k for rows in found.rows.tolist()) >= 31


@pytest.mark.parametrize("k", [1, 100])
def test_bfloat16_changes_no_bit_and_leaves_only_near_duplicates_to_faiss(monkeypatch, k):
    rng = np.random.default_rng(0)
    queries, gallery = vectors(rng, 40, 64), vectors(rng, 40_001, 64)
    gallery[5000:7000] = queries[0] + 0.02 * vectors(rng, 2000, 64)
    votes, labels = Votes(rng.integers(999, size=len(gallery)), rng.random(len(gallery), np.float32)), np.arange(40)
    asked, candidates = [], FaissEngine.candidates
    monkeypatch.setattr(FaissEngine, "candidates", lambda *args: asked.append(len(args[1])) or candidates(*args))

    def answers(bfloat16):
        monkeypatch.setattr("arcray.retrieval.cpu_index._has_bfloat16", lambda: bfloat16)
        searcher = Searcher(LocalShards())
        searcher.load(ArrayVectors(gallery))
        asked.clear()
        found = [searcher.nearest(queries, k)]
        assert 0 < asked[0] <= 3 if bfloat16 else asked[0] == 40
        asked.clear()
        found.append(searcher.nearest(queries[20:21], k))
        assert asked == [1]
        searcher.shards.each(Shard.set_votes, votes)
        return [*found, searcher.nearest(queries, k, offsets=True), searcher.soft(queries, labels, k, None)]

    for half, single in zip(answers(True), answers(False), strict=True):
        np.testing.assert_array_equal(half.rows, single.rows)
        np.testing.assert_array_equal(half.scores, single.scores)
