"""Ranked lists, and the one order that they all follow: falling score, then rising gallery row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arcray.retrieval.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Ranking:
    """The best gallery rows for each query, best first. A gallery smaller than k gives fewer columns, not padding."""

    rows: Ints
    """int64 [queries, k]"""
    scores: Floats
    """float32 [queries, k]"""

    @classmethod
    def empty(cls, queries: int) -> "Ranking":
        return cls(np.empty((queries, 0), np.int64), np.empty((queries, 0), np.float32))

    @classmethod
    def stack(cls, parts: Sequence["Ranking"]) -> "Ranking":
        """The rankings of successive chunks of queries as one."""
        return cls(np.concatenate([part.rows for part in parts]), np.concatenate([part.scores for part in parts]))

    def pick(self, columns: Ints) -> "Ranking":
        return Ranking(np.take_along_axis(self.rows, columns, 1), np.take_along_axis(self.scores, columns, 1))

    def drop_one(self, unwanted: Bools) -> "Ranking":
        """One column fewer: each query loses its unwanted entry, or its last if it has none."""
        return self.pick(np.argsort(unwanted, axis=1, kind="stable")[:, :-1])


def merge(parts: Sequence[Ranking], k: int) -> Ranking:
    """The best k of several lists for the same queries. A row that is listed twice keeps its higher score."""
    joined = _joined(parts)
    by_row = joined.pick(np.argsort(joined.rows << 32 | falling(joined.scores) + 2**31, axis=1))
    by_row.scores[:, 1:][by_row.rows[:, 1:] == by_row.rows[:, :-1]] = -np.inf
    return ordered(by_row, k)


def merge_slices(parts: Sequence[Ranking], k: int) -> Ranking:
    """The best k of the rankings within separate slices of a gallery. One ranking costs nothing."""
    return Ranking(parts[0].rows[:, :k], parts[0].scores[:, :k]) if len(parts) == 1 else ordered(_joined(parts), k)


def _joined(parts: Sequence[Ranking]) -> Ranking:
    return Ranking(np.hstack([part.rows for part in parts]), np.hstack([part.scores for part in parts]))


def ordered(unordered: Ranking, k: int) -> Ranking:
    """The best k of lists in any order."""
    # NumPy sorts one integer key with vector instructions, many times faster than it sorts stably or by two keys.
    keys = np.sort(falling(unordered.scores) << 32 | unordered.rows, axis=1)[:, :k]
    return Ranking(keys & 2**32 - 1, _monotonic(~(keys >> 32).astype(np.int32)).view(np.float32))


def falling(scores: Floats) -> Ints:
    """Integers that rise as the scores fall. Adding 0 makes both zeros one."""
    return ~_monotonic((scores.astype(np.float32, copy=False) + 0).view(np.int32)).astype(np.int64)


def _monotonic(bits: Ints) -> Ints:
    """The bits of floats as integers that sort the same way, and back again."""
    return bits ^ (bits >> 31 & 2**31 - 1)
