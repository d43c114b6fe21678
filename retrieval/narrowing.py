"""Filters, one result for each label, and a least score. A list is deepened until it is the exact answer."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.retrieval.arrays import Bools, Floats, Ints, examples
from arcray.retrieval.embeddings import Embeddings
from arcray.retrieval.ranking import Ranking

Where = Mapping[str, str | Sequence[str]]
"""For each column, the value or values that a result may have there. "" stands for no value."""

NO_ROW = -1
"""Pads the list of a query that has fewer than k results."""

_RESULTS_AT_ONCE = 2**22
_FEW = 1 / 8


def parse_where(conditions: Sequence[str]) -> dict[str, list[str]]:
    """`COLUMN=VALUE` texts. Those that name the same column are alternatives.

    A value is taken exactly, as `milk ` may be a label beside `milk`, unless spaces pad both sides of the `=`.
    """
    where: dict[str, list[str]] = {}
    for condition in conditions:
        column, equals, value = condition.partition("=")
        if not equals or not column.strip():
            raise UserError(f"The filter {condition!r} must be COLUMN=VALUE, such as brand=Acme.")
        where.setdefault(column.strip(), []).append(value.strip() if column[-1].isspace() else value)
    return where


def matching(gallery: Embeddings, where: Where) -> Bools:
    allowed = np.ones(gallery.count, bool)
    for name, values in where.items():
        wanted = [str(value) for value in (values if isinstance(values, list | tuple | set) else [values])]
        allowed &= np.asarray(pc.is_in(_column(gallery, name), pa.array(wanted, pa.string())))
    return allowed


def values_of(gallery: Embeddings, where: Where) -> str:
    """For a message about a filter that nothing passes."""
    return " ".join(f"Its {name} has values such as {examples(_column(gallery, name).unique())}." for name in where)


def _column(gallery: Embeddings, name: str) -> pa.Array:
    # A table's headers are stored in lower case, with underscores.
    return gallery.column(name if name in gallery.columns else re.sub(r"[\s_-]+", "_", name.lower())).fill_null("")


@dataclass(frozen=True, eq=False)
class Narrowing:
    """Which of a gallery's `total` rows may be results."""

    total: int
    allowed: Bools | None = None
    groups: Ints | None = None
    """A query gets only its best row of each group."""
    min_score: float | None = None

    @classmethod
    def of(
        cls,
        gallery: Embeddings,
        where: Where | None,
        one_per_label: bool,
        min_score: float | None,
        described: Embeddings | None = None,
    ) -> Self:
        """`described` holds the same photos as `gallery`, perhaps in another order, with the columns to filter on."""
        if one_per_label and gallery.labels is None:
            raise UserError(
                f"{gallery.path} has no labels, so it cannot give one result for each. Embed labelled photos."
            )
        if min_score is not None and not math.isfinite(min_score):
            raise UserError(f"--min-score is {min_score}; it must be a number, such as 0.9.")
        allowed = matching(described or gallery, where) if where else None
        if allowed is not None and described is not None:
            allowed = np.asarray(pc.is_in(gallery.ids, described.ids.filter(allowed)))
        return cls(gallery.count, allowed, gallery.label_groups if one_per_label else None, min_score)

    @cached_property
    def few(self) -> Ints | None:
        """The allowed rows, if they are so few that it is quicker to search them alone."""
        if self.allowed is None or np.count_nonzero(self.allowed) > _FEW * self.total:
            return None
        return np.flatnonzero(self.allowed)

    @cached_property
    def most(self) -> int:
        """The most results that a query can have."""
        if self.groups is None:
            return self.total if self.allowed is None else int(np.count_nonzero(self.allowed))
        return int(np.count_nonzero(np.bincount(self.groups if self.allowed is None else self.groups[self.allowed])))

    def takes_all_of(self, searched: int) -> bool:
        """Whether every one of `searched` rows, which include all the allowed ones, may be a result."""
        return searched == self.most

    def best(
        self, rank: Callable[[Ints, int], Ranking], queries: int, k: int, own_rows: Ints | None, searched: int | None
    ) -> Ranking:
        """Each query's first k rows that may be results and are not among `own_rows`, then NO_ROW.

        `rank` gives the lists of some of the queries to a depth, which grows until nothing further down can count. It
        chooses from `searched` rows, by default all.
        """
        k, total = min(k, self.most), self.total if searched is None else searched
        best, unsettled = no_results(queries, k), np.arange(queries if k else 0)
        depth = k + 1 if self.takes_all_of(total) else math.ceil(1.5 * k * total / max(self.most, 1)) + 8
        while len(unsettled):
            depth, again = min(depth, total), []
            step = max(1, _RESULTS_AT_ONCE // depth)
            for which in np.split(unsettled, range(step, len(unsettled), step)):
                found = rank(which, depth)
                kept = self._kept(found.rows, None if own_rows is None else own_rows[which])
                places = kept.cumsum(axis=1) - 1
                query, column = np.nonzero(kept & (places < k))
                best.rows[which[query], places[query, column]] = found.rows[query, column]
                best.scores[which[query], places[query, column]] = found.scores[query, column]
                short = kept.sum(axis=1) < k
                if self.min_score is not None:
                    short &= (found.scores[:, -1:] >= self.min_score).any(axis=1)
                again.append(which[short])
            unsettled, depth = np.concatenate(again) if depth < total else unsettled[:0], depth * 4
        return best

    def _kept(self, rows: Ints, own_rows: Ints | None) -> Bools:
        kept = np.ones(rows.shape, bool) if self.allowed is None else self.allowed[rows]
        if own_rows is not None:
            kept &= rows != own_rows[:, None]
        if self.groups is not None:
            query, column = np.nonzero(kept)
            firsts = np.unique(query * self.total + self.groups[rows[query, column]], return_index=True)[1]
            kept[:] = False
            kept[query[firsts], column[firsts]] = True
        return kept

    def cut(self, found: Ranking) -> Ranking:
        return found if self.min_score is None else without(found, found.scores < self.min_score)


def no_results(queries: int, k: int) -> Ranking:
    return Ranking(np.full((queries, k), NO_ROW), np.full((queries, k), -np.inf, np.float32))


def without(found: Ranking, unwanted: Bools) -> Ranking:
    """`unwanted` marks the end of each list, or as one column, whole lists."""
    scores: Floats = np.where(unwanted, np.float32(-np.inf), found.scores)
    return Ranking(np.where(unwanted, NO_ROW, found.rows), scores)
