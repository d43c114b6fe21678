"""The shards of one process, which search an approximate index by its codes or graphs, and anything else exactly."""

from collections.abc import Callable
from functools import partial

import numpy as np

from arcray.core.progress import say
from arcray.retrieval.approximate import ApproximateIndex
from arcray.retrieval.engine import FaissEngine
from arcray.retrieval.hnsw import HnswIndex
from arcray.retrieval.index_files import IndexVectors
from arcray.retrieval.ivf import IvfIndex
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.shard import Approximate, LocalShards, Search, default_memory
from arcray.retrieval.vectors import STREAMED_BYTES, VectorSource


def open_approximate(vectors: IndexVectors, start: int, stop: int, *, gpu: bool = False) -> ApproximateIndex:
    return HnswIndex(vectors, start, stop) if vectors.method == "hnsw" else IvfIndex(vectors, start, stop, gpu=gpu)


class HostedShards(LocalShards):
    """What an approximation cannot answer, such as a soft re-rank, is done exactly."""

    def __init__(
        self,
        count: int = 1,
        *,
        gpu: bool = False,
        only: range | None = None,
        threads: int | None = None,
        memory: int | None = None,
        share: float = 0,
        tell: Callable[[str], None] = say,
    ) -> None:
        """`share` is the bytes that holding all their rows would take; infinite if each row is needed only once."""
        if memory is None and not gpu and share > (usual := default_memory(FaissEngine(threads=threads))):
            memory = min(usual, STREAMED_BYTES)
        self._here, self._gpu = only or range(count), gpu
        super().__init__(count, gpu=gpu, only=only, threads=threads, memory=memory, tell=tell)

    def _approximate(self, index: int) -> Approximate:
        """One approximate search is cheaper than several, so the first shard takes the rows of all that are here."""
        return partial(_open_share, self._here if index == self._here.start else range(0), self.count, self._gpu)


def _open_share(shards: range, count: int, gpu: bool, source: VectorSource) -> Search | None:
    if not (isinstance(source, IndexVectors) and source.approximation):
        return None
    start, stop = (source.count * edge // count for edge in (shards.start, shards.stop))
    if source.method == "hnsw":
        between = np.cumsum([0, *source.counts])  # a graph cannot be divided
        start, stop = (int(between[np.abs(between - edge).argmin()]) for edge in (start, stop))
    if start == stop:
        return lambda queries, k: Ranking.empty(len(queries))
    return open_approximate(source, start, stop, gpu=gpu).search
