"""Running a chain: the shards propose a shortlist for each query, and the steps score it again."""

from collections.abc import Callable

import numpy as np

from arcray.recipes.chain import Chain
from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.neighbours import cosines, diffusion, superglobal, unit
from arcray.retrieval.ranking import Ranking, merge, merge_slices
from arcray.retrieval.rerank import Votes, label_evidence, trusted
from arcray.retrieval.space import Space

_GAP = 2**-16
"""Parts two scores of up to 64 in float32."""


class Shortlister:
    """One chain, and what was prepared for it: the gallery's vectors in `space`, and its labels."""

    def __init__(self, chain: Chain, space: Space, gallery: Votes | None, *, labels_known: bool) -> None:
        self._steps, self._width, self._space, self._gallery = chain.steps, chain.shortlist, space, gallery
        self._known = labels_known
        if gallery and "labels" in self._steps and not labels_known:
            self._gallery = self._trusted(gallery)

    def rank(
        self, queries: Floats, plain: Ranking, votes: Votes | None, search: Callable[[Floats], Ranking]
    ) -> Ranking:
        """`plain` is what `search` finds for the queries. The result is as deep."""
        found, queries = plain, self._space.enter(queries)
        if qe := self._steps.get("qe"):
            queries = self._space.expand(queries, plain.rows[:, : self._width], int(qe["k"]), qe["alpha"])
            found = search(self._space.leave(queries))
        rows = found.rows[:, : self._width]
        scores = np.empty(rows.shape, np.float32)
        for some, listed in self._space.batches(rows):
            scores[some] = self._scores(queries[some], votes[some] if votes else None, rows[some], listed)
        parts = [Ranking(rows, scores), _beneath(found, self._width, scores.min(axis=1, keepdims=True))]
        if step := self._steps.get("keep"):
            parts.append(_above(plain, int(step["k"]), scores.max(axis=1, keepdims=True)))
        if step := self._steps.get("hold"):
            return _held(parts, plain, int(step["k"]))
        return merge(parts, plain.rows.shape[1])

    def _scores(self, queries: Floats, votes: Votes | None, rows: Ints, listed: Floats) -> Floats:
        mixing = None
        if step := self._steps.get("diffuse"):
            nodes = np.concatenate([queries[:, None], listed], axis=1)
            mixing = diffusion(nodes, int(step["k"]), step["alpha"], step["anchor"])
            nodes = unit(mixing @ nodes)
            queries, listed = nodes[:, 0], nodes[:, 1:]
        if step := self._steps.get("superglobal"):
            scores = superglobal(queries, listed, int(step["k"]), step["beta"])
        else:
            scores = cosines(queries, listed)
        if (step := self._steps.get("labels")) and votes and self._gallery:
            # A group of like photos is known or new more surely than any one of them.
            agree, differ = label_evidence(self._trusted(votes), self._gallery[rows], None if self._known else mixing)
            scores = scores + step["bonus"] * agree - step["penalty"] * differ
        return scores

    def _trusted(self, votes: Votes) -> Votes:
        return trusted(votes, self._steps["labels"]["at"], self._steps["labels"]["width"])


def _beneath(found: Ranking, start: int, lowest: Floats) -> Ranking:
    """The results from `start` on, with their scores lowered as far as it takes to follow `lowest`."""
    scores = found.scores[:, start:]
    return Ranking(found.rows[:, start:], scores - np.maximum(scores[:, :1] - lowest + _GAP, 0))


def _above(found: Ranking, count: int, highest: Floats) -> Ranking:
    """The first results, with their scores raised as far as it takes to precede `highest` in their own order."""
    scores = found.scores[:, :count]
    steps = np.arange(scores.shape[1], 0, -1, dtype=np.float32) * _GAP
    return Ranking(found.rows[:, :count], np.maximum(scores, highest + steps))


def _held(parts: list[Ranking], plain: Ranking, count: int) -> Ranking:
    """The merged `parts`, led by the plain search's first results in their new order, at those places' cosines."""
    first, depth = merge_slices([plain], count), plain.rows.shape[1]
    # A second search can have missed some of them.
    lowest = np.hstack([part.scores for part in parts]).min(axis=1, keepdims=True)
    merged = merge([*parts, _beneath(first, 0, lowest)], depth + count)
    apart = np.arange(len(first.rows))[:, None] << 32
    leading = np.isin(apart + merged.rows, apart + first.rows) & np.isfinite(merged.scores)
    held = merged.pick(np.argsort(~leading, axis=1, kind="stable")[:, :depth])
    return Ranking(held.rows, np.hstack([first.scores, _beneath(held, count, first.scores[:, -1:]).scores]))
