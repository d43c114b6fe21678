"""The GPU's search: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

from arcray.core.fast_paths import Mismatch
from arcray.retrieval.rerank import Votes
from arcray.retrieval.vectors import ArrayVectors, normalise
from tests.retrieval.cases import best, dense_soft, tied_vectors


def index_of(gallery, start=0):
    from arcray.retrieval.gpu_index import GpuIndex

    return GpuIndex(
        ArrayVectors(gallery), start, len(gallery), "cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda"
    )


def ties_offsets_and_soft_scores(rng):
    for count, k in ((1, 3), (70, 200), (1300, 5)):
        queries, gallery = tied_vectors(rng, 3), tied_vectors(rng, count)
        index, cosines = index_of(gallery), queries @ gallery.T
        found = index.search(queries, k)
        np.testing.assert_array_equal(found.rows, best(cosines, k))
        np.testing.assert_array_equal(found.scores, np.take_along_axis(cosines, found.rows, 1))
        votes = Votes(rng.integers(3, size=count), rng.choice(np.float32([-1, -0.25, 0, 0.5, 1]), count))
        index.set_offsets(votes.confidence)
        np.testing.assert_array_equal(index.search(queries, k, offsets=True).rows, best(cosines + votes.confidence, k))
        index.set_votes(votes)
        soft = dense_soft(cosines, np.arange(3), votes.labels, votes.confidence)
        np.testing.assert_array_equal(index.search_soft(queries, np.arange(3), k).rows, best(soft, k))


def near_duplicates_that_half_precision_misorders(rng):
    gallery, queries = rng.normal(size=(1500, 70)), normalise(rng.normal(size=(3, 70)))[0]
    gallery[100:400] = gallery[0] + 8 * queries[0] + 3e-4 * rng.normal(size=(300, 70))
    gallery[200:210] += 1e-4 * np.arange(8, 18)[:, None] * queries[0] * 3
    gallery = normalise(gallery)[0]
    cosines = queries.astype(float) @ gallery[7:].T
    halved = queries.astype(np.half).astype(float) @ gallery[7:].astype(np.half).T
    assert (best(halved, 8) != best(cosines, 8)).any()
    np.testing.assert_array_equal(index_of(gallery, 7).search(queries, 8).rows, 7 + best(cosines, 8))


def large_groups_several_batches_and_negative_scores(rng):
    from arcray.retrieval import gpu_index

    gpu_index._MIN_GROUPS, gpu_index._BATCH_QUERIES = 16, 4
    if os.environ["TRITON_INTERPRET"] == "1":
        gpu_index._tiles = lambda device: gpu_index.Tiles()  # Hopper's
    gallery, queries = rng.normal(size=(4001, 130)), rng.normal(size=(6, 130))
    gallery[:, 0], queries[0, 0] = 3, -1000
    gallery, queries = normalise(gallery)[0], normalise(queries)[0]
    np.testing.assert_array_equal(
        index_of(gallery).search(queries, 10).rows, best(queries.astype(float) @ gallery.T, 10)
    )


def wrong_candidates_are_noticed(rng):
    gallery, queries = (normalise(rng.normal(size=(count, 16)))[0] for count in (1500, 3))
    index = index_of(gallery)
    index._rough.neg_()
    index._rounding.fill_(-9)  # or its own proof would widen the search until it is right
    with pytest.raises(Mismatch, match="from those of fp32's best rows"):
        index.search(queries, 5)


def test_the_kernels_equal_brute_force():
    pytest.importorskip("triton")
    # Triton reads the variable when it is imported, so this takes a process of its own.
    interpret = "0" if pytest.importorskip("torch").cuda.is_available() else "1"
    command = [sys.executable, "-m", "tests.retrieval.test_gpu_index"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": interpret}, check=True)


if __name__ == "__main__":
    ties_offsets_and_soft_scores(np.random.default_rng(0))
    near_duplicates_that_half_precision_misorders(np.random.default_rng(0))
    wrong_candidates_are_noticed(np.random.default_rng(0))
    large_groups_several_batches_and_negative_scores(np.random.default_rng(0))
