"""Approximate search: something rough proposes a shortlist, which is scored again in float32."""

from abc import ABC, abstractmethod

import numpy as np

from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.engine import products
from arcray.retrieval.index_files import IndexVectors
from arcray.retrieval.mapped import MappedVectors
from arcray.retrieval.ranking import Ranking, ordered

_CANDIDATES_AT_ONCE = 2**20


class ApproximateIndex(ABC):
    """Rows `start` to `stop` of an approximate index, whose float32 vectors it maps."""

    def __init__(self, vectors: IndexVectors, start: int, stop: int) -> None:
        assert vectors.approximation
        self._approximation, self._start, self._most_probes = vectors.approximation, start, vectors.most_probes
        self._exact = MappedVectors(vectors, start, stop)

    @abstractmethod
    def _propose(self, queries: Floats, probes: int, shortlist: int) -> Ints:
        """[queries, shortlist] rows, counted from `start`, and -1 where faiss found too few."""

    def search(self, queries: Floats, k: int) -> Ranking:
        """More results than the index was tuned for get as much more effort."""
        scale = max(1.0, k / self._approximation.k)
        probes, shortlist = (round(scale * n) for n in (self._approximation.probes, self._approximation.shortlist))
        return self.search_with(queries, k, probes, shortlist)

    def search_with(self, queries: Floats, k: int, probes: int, shortlist: int) -> Ranking:
        k, shortlist = min(k, self._exact.count), min(max(k, shortlist), self._exact.count)
        best = Ranking(np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32))
        step = max(1, _CANDIDATES_AT_ONCE // shortlist)
        for start in range(0, len(queries), step):
            some = np.ascontiguousarray(queries[start : start + step], np.float32)
            rows = self._candidates(some, k, probes, shortlist)
            top = ordered(Ranking(np.maximum(rows, 0) + self._start, self._cosines(some, rows)), k)
            best.rows[start : start + step], best.scores[start : start + step] = top.rows, top.scores
        return best

    def _candidates(self, queries: Floats, k: int, probes: int, shortlist: int) -> Ints:
        """At least k rows for each query, and then perhaps -1."""
        if shortlist == self._exact.count:
            return np.tile(np.arange(shortlist), (len(queries), 1))
        rows = self._propose(queries, min(probes, self._most_probes), shortlist)
        if len(short := np.flatnonzero((rows >= 0).sum(axis=1) < k)):
            if probes < self._most_probes:
                rows[short] = self._candidates(queries[short], k, probes * 4, shortlist)
            else:  # faiss drops rows with the lowest rough score that it can express, and rows that no link reaches
                for query in short:
                    everything = np.arange(self._exact.count)[None]
                    rows[query] = np.argsort(-self._cosines(queries[query, None], everything)[0])[:shortlist]
        return rows

    def _cosines(self, queries: Floats, rows: Ints) -> Floats:
        cosines = np.full(rows.size, -np.inf, np.float32)
        real = np.flatnonzero(rows >= 0)
        for which, matrix, places in self._exact.locate(rows.reshape(-1)[real]):
            cosines[real[which]] = products(queries, real[which] // rows.shape[1], matrix, places)
        return cosines.reshape(rows.shape)
