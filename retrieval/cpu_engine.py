"""Candidates from a bfloat16 product, on CPUs that multiply that type several times faster than float32.

A random sample of the rows gives each query a floor that a few more than the wanted rows exceed, whatever the gallery
holds. So scores are sifted while they are in the cache, and few are ever sorted.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.ranking import Ranking, falling

_TILE = 2**14
"""Gallery rows whose scores stay in the cache."""
_GROUP = 16
"""Rows that are passed over together if their best is."""
_ROWS_PER_SAMPLE = 32
_ROUNDING = 2**-8


class HalfEngine:
    """A bfloat16 copy of unit vectors [rows, dim]."""

    def __init__(self, gallery: Floats, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._rough = torch.empty(gallery.shape, dtype=torch.bfloat16)
        self._rounding, step = 0.0, max(1, 2**18 // gallery.shape[1])
        for rough, exact in zip(self._rough.split(step), torch.from_numpy(gallery).split(step), strict=True):
            self._rounding = max(self._rounding, float((exact - rough.copy_(exact)).norm(dim=1).max()))
        sampled = np.random.default_rng(0).choice(len(gallery), len(gallery) // _ROWS_PER_SAMPLE, replace=False)
        self._sampled = torch.from_numpy(sampled)
        self._sample = self._rough[self._sampled]
        self._scores = torch.empty(0, dtype=torch.bfloat16)

    def candidates(self, queries: Floats, offsets: Floats | None, k: int) -> Ranking:
        """k rows for each query. Each comes with a score that neither it nor any later or unlisted row exceeds.

        Where too few are above the floor, as among ties, row 0 fills the list, with a score that bounds only others.
        """
        exact = torch.tensor(queries, dtype=torch.float32)
        rough = exact.bfloat16()
        boosts = None if offsets is None else torch.tensor(offsets).bfloat16()
        asked = rough.T.contiguous()
        floors = self._floors(asked, boosts, k)
        asking, rows, found = self._above(floors, asked, boosts)
        best = _best(asking, rows, found, floors.float().numpy(), k)
        scores = torch.from_numpy(best.scores)

        # Cauchy-Schwarz bounds what rounding each side does. Then come the float32 sums, and the rounding of the
        # cosine, and with offsets that of the offset and of the total.
        rounding = (exact - rough).norm(dim=1, keepdim=True)
        error = rounding + (exact.norm(dim=1, keepdim=True) + rounding) * (self._rounding + exact.shape[1] * 2**-23)
        rounded = scores.abs() if boosts is None else 2 * (scores.abs() + float(boosts.abs().max()))
        return Ranking(best.rows, (scores + 1.02 * (error + _ROUNDING * rounded)).numpy())

    def _tiles(self, gallery: Tensor, asked: Tensor, boosts: Tensor | None) -> Iterator[Tensor]:
        """Scores [groups, `_GROUP`, queries], which last until the next are made."""
        for start in range(0, len(gallery), _TILE):
            rows = gallery[start : start + _TILE]
            # Kept between calls, since faulting in fresh pages would cost as much as the product.
            scores = self._scores.resize_(math.ceil(len(rows) / _GROUP) * _GROUP, asked.shape[1])
            torch.mm(rows, asked, out=scores[: len(rows)])
            if boosts is not None:
                scores[: len(rows)] += boosts[start : start + _TILE, None]
            scores[len(rows) :] = -torch.inf
            yield scores.view(-1, _GROUP, asked.shape[1])

    def _floors(self, asked: Tensor, boosts: Tensor | None, k: int) -> Tensor:
        """For each query, a score that k rows are all but sure to exceed."""
        expected = k / _ROWS_PER_SAMPLE
        rank = math.ceil(expected + 3 * math.sqrt(expected) + 2)
        tiles = self._tiles(self._sample, asked, None if boosts is None else boosts[self._sampled])
        sparse = len(self._sample) >= 4 * _GROUP * rank  # so the best seldom share a group
        scores = torch.cat([tile.amax(1) if sparse else tile.flatten(0, 1).clone() for tile in tiles])
        return scores.T.contiguous().topk(min(rank, len(self._sample)), sorted=False).values.amin(1)

    def _above(self, floors: Tensor, asked: Tensor, boosts: Tensor | None) -> list[NDArray[Any]]:
        """The query, the row and the value of every score above its query's floor."""
        # Against a positive number, floats compare as their bits do, and integers are several times faster.
        kind = torch.int16 if floors.min() > 0 else torch.bfloat16
        floors, found = floors.view(kind), []
        for number, tile in enumerate(self._tiles(self._rough, asked, boosts)):
            groups, queries = _places(tile.view(kind).amax(1) > floors)
            members = tile.view(kind)[groups, :, queries]
            pairs, within = _places(members > floors[queries, None])
            rows = number * _TILE + groups[pairs] * _GROUP + within
            found.append((queries[pairs], rows, members[pairs, within].view(torch.bfloat16).float()))
        return [torch.cat(parts).numpy() for parts in zip(*found, strict=True)]


def _places(mask: Tensor) -> tuple[Tensor, Tensor]:
    """As `nonzero`, which takes two or three times as long over a sparse mask."""
    rows, columns = np.divmod(np.flatnonzero(mask.numpy()), mask.shape[1])
    return torch.from_numpy(rows), torch.from_numpy(columns)


def _best(queries: Ints, rows: Ints, scores: Floats, floors: Floats, k: int) -> Ranking:
    """The best k of each query's pairs. Row 0 at its floor makes up for any that it lacks."""
    best = Ranking(np.zeros((len(floors), k), np.int64), floors[:, None].repeat(k, 1))
    counts, places = np.bincount(queries, minlength=len(floors))[:, None], np.arange(k)
    filled = places < counts
    chosen = np.argsort((queries << 32) + falling(scores))[(counts.cumsum(0) - counts + places)[filled]]
    best.rows[filled], best.scores[filled] = rows[chosen], scores[chosen]
    return best
