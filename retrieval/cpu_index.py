"""Exact search in vectors that this process holds.

An engine only proposes candidates, each with a score that no later one exceeds. They are scored again in float32, and
the list is widened until no row outside it can reach the k-th place. So the choice of engine never changes a result.
"""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from arcray.core.fast_paths import Mismatch
from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.engine import FaissEngine, is_small, products
from arcray.retrieval.ranking import Ranking, merge
from arcray.retrieval.rerank import SOFT_PENALTY, Classes, Votes, soft_scores
from arcray.retrieval.vectors import VectorSource, read_into

if TYPE_CHECKING:
    from arcray.retrieval.cpu_engine import HalfEngine

_CANDIDATES_AT_ONCE = 2**21
_HALF_QUERIES = 256  # in a batch; fewer in all do not repay the bfloat16 copy
_HALF_FEWEST = 16  # a product with fewer queries at once is no faster in bfloat16
_HALF_ROWS = 2**13
_CHECKED_QUERIES = 2
_CANDIDATE_ROWS = 5  # each candidate of that engine costs as much as it saves on so many rows
_LONG_VECTOR = 256  # values that take longer to fetch from memory than their row number takes to sort

Rescore = Callable[[Ints, Ints], Floats]
"""Exact scores [n, width], from n query numbers and their rows [n, width]."""


@functools.cache
def _has_bfloat16() -> bool:
    """Asked of the kernel, since torch takes a second to import."""
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


class CpuIndex:
    """Rows `start` to `stop` of a set, in this process's memory."""

    def __init__(self, source: VectorSource, start: int, stop: int, engine: FaissEngine, *, fast: bool) -> None:
        """With `fast` it may use bfloat16, and raises Mismatch if the first such search differs from float32's."""
        self._engine, self._start, self._whole_set = engine, start, source.count
        self._may_halve, self._checked = fast, False
        self._half: HalfEngine | None = None
        self._asked = 0
        # The vectors and one more column, which lets the engine add an offset to each row's score: [q, 1] . [x, b].
        self._matrix: Floats = np.zeros((stop - start, source.dim + 1), np.float32)
        read_into(self._matrix[:, :-1], source, start)

    def set_offsets(self, offsets: Floats) -> None:
        self._matrix[:, -1] = offsets

    def set_votes(self, votes: Votes) -> None:
        self._votes, self._classes = votes, Classes(votes)
        self.set_offsets(-SOFT_PENALTY * votes.confidence)

    def search(self, queries: Floats, k: int, *, offsets: bool = False) -> Ranking:
        """The best k rows by cosine, numbered within the whole set."""

        def rescore(which: Ints, rows: Ints) -> Floats:
            cosines = self._cosines(queries[which], rows)
            return cosines + self._matrix[rows, -1] if offsets else cosines

        return self._search(_extend(queries, float(offsets)), k, rescore, Ranking.empty(len(queries)))

    def search_soft(self, queries: Floats, labels: Ints, k: int) -> Ranking:
        """The best k rows by the soft re-rank's score, for queries with the given labels."""

        def rescore(which: Ints, rows: Ints) -> Floats:
            return soft_scores(self._cosines(queries[which], rows), labels[which], self._votes[rows])

        # The offsets give the score of every row with another label, and `own` covers the query's label.
        extended = _extend(queries, 1.0)
        own = self._best_of_own_class(extended, labels, k, rescore)
        return self._search(extended, k, rescore, own)

    def _best_of_own_class(self, extended: Floats, labels: Ints, k: int, rescore: Rescore) -> Ranking:
        sizes = self._classes.sizes(labels)
        rows, present = self._classes.first(labels, min(k, int(sizes.max())))
        for label in np.unique(labels[sizes > k]).tolist():
            asking, members = np.flatnonzero(labels == label), np.sort(self._classes.members(label))
            rows[asking] = self._top_among(members, extended, asking, k, rescore)
        return Ranking(rows, np.where(present, rescore(np.arange(len(labels)), rows), np.float32(-np.inf)))

    def _top_among(self, members: Ints, extended: Floats, asking: Ints, k: int, rescore: Rescore) -> Ints:
        matrix = self._matrix[members]
        matrix[:, -1] = self._votes.confidence[members]
        none = Ranking.empty(len(asking))
        return members[self._top(extended[asking], matrix, k, lambda q, r: rescore(asking[q], members[r]), none).rows]

    def _search(self, extended: Floats, k: int, rescore: Rescore, known: Ranking) -> Ranking:
        half = self._half_engine(len(extended), k) if self._may_halve else None
        best = self._top(extended, self._matrix, k, rescore, known, half)
        if half and not self._checked:
            exact = self._top(extended[:_CHECKED_QUERIES], self._matrix, k, rescore, known)
            if not np.array_equal(best.rows[:_CHECKED_QUERIES], exact.rows):
                raise Mismatch("it finds other rows than fp32 does")
            self._checked = True
        return Ranking(best.rows + self._start, best.scores)

    def _half_engine(self, queries: int, k: int) -> "HalfEngine | None":
        """The bfloat16 engine, if it is the faster for this search, and the work so far repays its start."""
        self._asked += queries
        rows, dim = self._matrix.shape
        width = _half_width(k, dim)
        at_once, least_rows = min(queries, _CANDIDATES_AT_ONCE // width), max(width * _CANDIDATE_ROWS, _HALF_ROWS)
        if at_once < _HALF_FEWEST or rows < least_rows or self._engine.on_gpu:
            return None
        worth_importing = "torch" in sys.modules or not is_small(self._asked, self._whole_set, dim)
        if not self._half and self._asked >= _HALF_QUERIES and worth_importing and _has_bfloat16():
            from arcray.retrieval.cpu_engine import HalfEngine

            self._half = HalfEngine(self._matrix[:, :-1], self._engine.thread_limit)
        return self._half

    def _top(
        self,
        queries: Floats,
        matrix: Floats,
        k: int,
        rescore: Rescore,
        known: Ranking,
        half: "HalfEngine | None" = None,
    ) -> Ranking:
        """The exact best k, given that no row outside `known` can win with more than its inner product."""
        k = min(k, len(matrix))
        best = Ranking(np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32))
        unsettled, width = np.arange(len(queries)), _half_width(k, matrix.shape[1]) if half else _full_width(k)
        offsets = matrix[:, -1].copy() if half and queries[:, -1].any() else None
        while len(unsettled):
            width, again = min(width, len(matrix)), []
            step = max(1, min(_CANDIDATES_AT_ONCE // width, _HALF_QUERIES if half else len(unsettled)))
            for which in np.split(unsettled, range(step, len(unsettled), step)):
                if half:
                    found = half.candidates(queries[which, :-1], offsets, width)
                else:
                    found = self._engine.candidates(queries[which], matrix, width)
                sure = Ranking(found.rows[:, :k], rescore(which, found.rows[:, :k]))
                close = found.rows[:, k : (found.scores >= sure.scores.min(1, keepdims=True)).sum(1).max()]
                others = Ranking(known.rows[which], known.scores[which])
                top = merge([sure, Ranking(close, rescore(which, close)), others], k)
                best.rows[which], best.scores[which] = top.rows, top.scores
                again.append(which[found.scores[:, -1] >= top.scores[:, -1]])
            if width == len(matrix):
                break
            # What bfloat16 could not settle is redone in float32.
            unsettled, width, half = np.concatenate(again), width if half else width * 4, None
        return best

    def _cosines(self, queries: Floats, rows: Ints) -> Floats:
        pairs: Ints = np.arange(rows.size)
        cosines = np.empty(rows.size, np.float32)
        if queries.shape[1] >= _LONG_VECTOR and rows.size > len(self._matrix):  # each row is then fetched once
            pairs = np.sort(rows.ravel() << 32 | pairs) & 2**32 - 1
        cosines[pairs] = products(_extend(queries, 0.0), pairs // max(1, rows.shape[1]), self._matrix, rows.take(pairs))
        return cosines.reshape(rows.shape)


def _full_width(k: int) -> int:
    """Scores lie closer together far down a list, and a near tie with the last candidate costs a second search."""
    return k + 4 + k // 32


def _half_width(k: int, dim: int) -> int:
    """Scores lie closer together in more dimensions, so more of them are within the rounding error of the k-th."""
    return round(k * (1.3 + math.sqrt(dim) / 36)) + 32


def _extend(queries: Floats, value: float) -> Floats:
    extended = np.empty((len(queries), queries.shape[1] + 1), np.float32)
    extended[:, :-1], extended[:, -1] = queries, value
    return extended
