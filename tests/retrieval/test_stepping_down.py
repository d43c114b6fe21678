"""A shard gives up a half-precision search that fails, and answers as faiss does."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from arcray.retrieval import cpu_index, shard
from arcray.retrieval.cpu_engine import HalfEngine
from arcray.retrieval.shard import LocalShards, Shard
from arcray.retrieval.vectors import ArrayVectors, normalise
from tests.retrieval.cases import best

GALLERY, QUERIES = (normalise(np.random.default_rng(n).standard_normal((n, 16)))[0] for n in (9000, 256))
OFFSETS = np.linspace(0, 0.5, len(GALLERY), dtype=np.float32)


def notices_of_a_right_search(*, gpu=False):
    notices = []
    shards = LocalShards(gpu=gpu, memory=2**30, tell=notices.append)
    shards.each(Shard.load, ArrayVectors(GALLERY))
    shards.each(Shard.set_offsets, OFFSETS)
    for _ in range(2):
        (found,) = shards.each(Shard.search, QUERIES, 3, offsets=True)
        np.testing.assert_array_equal(found.rows, best(QUERIES.astype(float) @ GALLERY.T + OFFSETS, 3))
    return notices


@pytest.fixture
def wrong_bf16(monkeypatch):
    """It proposes the candidates of the opposite query."""
    usual = HalfEngine.candidates

    def opposite(engine, queries, offsets, k):
        found = usual(engine, -queries, offsets, k)
        found.scores[:] -= 5
        return found

    monkeypatch.setattr(cpu_index, "_has_bfloat16", lambda: True)
    monkeypatch.setattr(HalfEngine, "candidates", opposite)


def test_wrong_bf16_candidates_are_noticed(wrong_bf16):
    (notice,) = notices_of_a_right_search()
    assert "from bf16 to faiss in fp32: it finds other rows" in notice


@pytest.mark.parametrize("failing", ["__init__", "search"])
def test_a_gpu_search_that_raises_moves_to_the_cpus(monkeypatch, failing):
    def fail(*_, **__):
        raise RuntimeError("out of resource: shared memory")

    methods = {"__init__": lambda *_: None, "set_offsets": lambda *_: None} | {failing: fail}
    monkeypatch.setitem(sys.modules, "arcray.retrieval.gpu_index", SimpleNamespace(GpuIndex=type("Index", (), methods)))
    monkeypatch.setattr(shard, "_has_tensor_cores", lambda: True)
    (notice,) = notices_of_a_right_search(gpu=True)
    assert "tensor cores to faiss in fp32: RuntimeError: out of resource" in notice


def test_the_switch_leaves_only_faiss(wrong_bf16, monkeypatch):
    monkeypatch.setenv("ARCRAY_FAST_PATHS", "off")
    monkeypatch.setattr(shard, "_has_tensor_cores", None)
    assert notices_of_a_right_search(gpu=True) == []
