"""Candidates from a bfloat16 product, on CPUs that multiply that type several times faster than float32."""

import torch
from torch import Tensor

from arcray.retrieval.arrays import Floats
from arcray.retrieval.engine import HALF_SPAN
from arcray.retrieval.ranking import Ranking

_TILE = 2**14
"""Gallery rows whose scores stay in the cache."""
_GROUP = 16
_CROWDED = 128
"""With fewer rows than this for each candidate, it pays to take the maxima of smaller groups too."""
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
        self._scores = torch.empty(0, dtype=torch.bfloat16)

    def candidates(self, queries: Floats, offsets: Floats | None, k: int) -> Ranking:
        """k rows for each query. Each comes with a score that neither it nor any later or unlisted row exceeds."""
        exact = torch.tensor(queries, dtype=torch.float32)
        rough = exact.bfloat16()
        boosts = None if offsets is None else torch.tensor(offsets).bfloat16()
        asked = rough.T.contiguous()
        spans = [self._best_of_span(asked, boosts, start, k) for start in range(0, len(self._rough), HALF_SPAN)]
        scores, places = torch.cat([scores for scores, _ in spans], 1).float().topk(k)
        rows = torch.cat([rows for _, rows in spans], 1).gather(1, places)

        # Cauchy-Schwarz bounds what rounding each side does. Then come the float32 sums, and the rounding of the
        # cosine, and with offsets that of the offset and of the total.
        rounding = (exact - rough).norm(dim=1, keepdim=True)
        error = rounding + (exact.norm(dim=1, keepdim=True) + rounding) * (self._rounding + exact.shape[1] * 2**-23)
        rounded = scores.abs() if boosts is None else 2 * (scores.abs() + float(boosts.abs().max()))
        return Ranking(rows.numpy(), (scores + 1.02 * (error + _ROUNDING * rounded)).numpy())

    def _best_of_span(self, asked: Tensor, boosts: Tensor | None, start: int, k: int) -> tuple[Tensor, Tensor]:
        gallery, count = self._rough[start : start + HALF_SPAN], asked.shape[1]
        height = -(-len(gallery) // _GROUP**2) * _GROUP**2
        # Kept between calls, since faulting in fresh pages would cost as much as the product.
        scores = self._scores.resize_(height, count)
        scores[len(gallery) :] = -torch.inf
        maxima = torch.empty(height // _GROUP, count, dtype=torch.bfloat16)
        for low in range(0, len(gallery), _TILE):
            high = min(low + _TILE, len(gallery))
            torch.mm(gallery[low:high], asked, out=scores[low:high])
            if boosts is not None:
                scores[low:high] += boosts[start + low : start + high, None]
            groups = scores[low : low + _TILE].view(-1, _GROUP, count)
            torch.amax(groups, 1, out=maxima[low // _GROUP : (low + _TILE) // _GROUP])
        finer, coarser = [_quartered(scores)] if height < _CROWDED * k else [], _quartered(maxima)
        best, rows = _top([scores, *finer, maxima, coarser, _quartered(coarser)], k)
        return best, rows + start


def _quartered(scores: Tensor) -> Tensor:
    return scores.view(-1, 4, scores.shape[1]).amax(1)


def _top(levels: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Scores and rows [queries, k] of the best in the first level [rows, queries].

    Each further level holds the maxima of groups of the one before. The k best rows lie within the k best groups.
    """
    scores, *above = levels
    if not above or len(above[0]) < 2 * k:
        best, rows = scores.T.contiguous().topk(min(k, len(scores)), sorted=False)
        return best, rows
    group = len(scores) // len(above[0])
    rows = (_top(above, k)[1][:, :, None] * group + torch.arange(group)).flatten(1)
    best, places = scores.T.gather(1, rows).topk(k, sorted=False)
    return best, rows.gather(1, places)
