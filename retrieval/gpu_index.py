"""Exact search on a GPU's tensor cores, from the product to the final order.

The rows are dealt into groups, and a half-precision product keeps only the two best scores of each group. The leaders
of the k best groups are scored in float32, and the worst of them is a floor that the k-th result must reach. So a row
matters only if its rough score is within the proven rounding error of that floor: a leader, or any member of a group
whose runner-up is that close. Those are scored in float32 too. A query with more of them than there is room for, as
among near-duplicates, is redone with more room, up to the whole gallery in float32.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from arcray.core.fast_paths import Mismatch
from arcray.retrieval.arrays import Bools, Floats, Ints
from arcray.retrieval.gpu_kernels import exact_scores, group_leaders
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.rerank import SOFT_PENALTY, Votes
from arcray.retrieval.vectors import VectorSource, read_blocks

_BATCH_QUERIES = 2048
_BATCH_VALUES = 2**25
_MIN_GROUPS = 8192  # with fewer, a query's results would often share a group
_LOAD_VALUES = 2**24
_RESCORE_ROWS, _RESCORE_DEPTH, _RESCORE_WARPS = 16, 256, 4
_CHECKED_QUERIES, _SCORE_TOLERANCE = 4, 1e-4


@dataclass(frozen=True)
class Tiles:
    """How the product is cut up: queries, gallery rows and dimensions at a time."""

    height: int = 128
    width: int = 256
    depth: int = 64
    warps: int = 8
    stages: int = 4
    resident: int = 1
    """Programs on each multiprocessor, which loop over the tiles; 0 starts one program for each tile."""
    flatten: bool = True
    """Whether a tile's loads start while the last one is being reduced."""
    tma: bool = True
    """Whether Hopper's tensor memory accelerator does the loading."""


def _tiles(device: torch.device) -> Tiles:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9:
        return Tiles()
    return Tiles(width=128, stages=3, resident=0, flatten=False, tma=False)  # fits any GPU's shared memory


class GpuIndex:
    """Rows `start` to `stop` of a set. On the device `cpu`, it needs Triton's interpreter."""

    def __init__(self, source: VectorSource, start: int, stop: int, device: str = "cuda") -> None:
        self._device = torch.device(device)
        self._cuda, self._tiles = self._device.type == "cuda", _tiles(self._device)
        self._start, self._count, self._dim = start, stop - start, source.dim
        sizes = [size for size in (16, 64) if self._count >= size * _MIN_GROUPS]
        self._members = min(max(sizes, default=4), self._tiles.width // 4)
        slots = _round_up(self._count, self._tiles.width)
        self._groups = slots // self._members
        # Neighbouring rows often look alike, so they go to different groups: row = member * groups + group.
        rows = torch.arange(slots, device=self._device).view(self._members // 2, 2, self._groups // 4, 4)
        self._row_in_slot = rows.permute(2, 0, 3, 1).flatten()

        self._exact = torch.zeros(slots, self._dim, device=self._device)
        read_blocks(source, start, stop, lambda rows, block: self._upload(block, self._exact[rows]))
        self._rough = torch.empty(slots, _round_up(self._dim, 64), dtype=torch.half, device=self._device)
        self._rounding = torch.zeros((), device=self._device)
        step = max(1, _LOAD_VALUES // self._dim)
        for rough, some in zip(self._rough.split(step), self._row_in_slot.split(step), strict=True):
            rough[:], rounding = self._halved(self._exact[some])
            self._rounding = self._rounding.maximum(rounding.max())
        self.set_offsets(np.zeros(self._count, np.float32))
        self._checked_boosts: set[int] = set()

    def set_offsets(self, offsets: Floats) -> None:
        self._set_boosts(offsets, offsets, np.zeros(self._count, np.int32))

    def set_votes(self, votes: Votes) -> None:
        self._set_boosts(-SOFT_PENALTY * votes.confidence, votes.confidence, votes.labels)

    def search(self, queries: Floats, k: int, *, offsets: bool = False) -> Ranking:
        return self._search(queries, np.zeros(len(queries), np.int32), k, int(offsets))

    def search_soft(self, queries: Floats, labels: Ints, k: int) -> Ranking:
        return self._search(queries, labels, k, 2)

    def _set_boosts(self, offsets: Floats, bonuses: Floats, labels: Ints) -> None:
        spare = (0, len(self._exact) - self._count)
        boosts = [np.pad(each.astype(np.float32), spare, constant_values=-1e30) for each in (offsets, bonuses)]
        columns = [*boosts, np.pad(labels.astype(np.int32), spare)]
        self._by_row = [torch.from_numpy(column).to(self._device) for column in columns]
        self._by_slot = [column[self._row_in_slot] for column in self._by_row]
        self._largest_boost = float(max(np.abs(offsets).max(), np.abs(bonuses).max()))

    def _upload(self, values: Floats, target: Tensor) -> None:
        staged = torch.empty(values.shape, pin_memory=self._cuda)
        staged.numpy()[:] = values
        target.copy_(staged, non_blocking=True)

    def _halved(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors as the product takes them, and how far that moves each."""
        rough = vectors.half()
        return F.pad(rough, (0, self._rough.shape[1] - self._dim)), (vectors - rough).norm(dim=1)

    def _search(self, queries: Floats, labels: Ints, k: int, boost: int) -> Ranking:
        k = min(k, self._count)
        leaders = k + k // 2 + 32
        best, settled = self._attempt(queries, labels, k, boost, leaders)
        while len(left := np.flatnonzero(~settled)):
            leaders *= 4
            again, settled[left] = self._attempt(queries[left], labels[left], k, boost, leaders)
            best.rows[left], best.scores[left] = again.rows, again.scores
        if boost not in self._checked_boosts:  # each has a kernel of its own
            for query in np.unique(np.linspace(0, len(queries) - 1, _CHECKED_QUERIES, dtype=int)):
                self._check(queries[query], int(labels[query]), boost, best.rows[query], best.scores[query])
            self._checked_boosts.add(boost)
        return best

    def _check(self, query: Floats, label: int, boost: int, rows: Ints, scores: Floats) -> None:
        """Raise Mismatch unless one query's results are those of a plain float32 product, but for near ties."""
        exact = self._exact @ torch.tensor(query, device=self._device)
        offsets, bonuses, labels = self._by_row
        if boost:
            exact += torch.where(labels == label, bonuses, offsets) if boost == 2 else offsets
        wanted, rows = exact[: self._count].cpu().numpy(), rows - self._start
        if len(np.unique(rows)) < len(rows) or rows.min() < 0 or rows.max() >= self._count:
            raise Mismatch("it lists a row twice, or one that the gallery lacks")
        best = -np.sort(-np.partition(wanted, -len(rows))[-len(rows) :])
        error = np.abs(scores - np.stack([best, wanted[rows]])).max()
        if not error <= _SCORE_TOLERANCE:
            raise Mismatch(f"its scores are up to {error:.2g} from those of fp32's best rows")

    def _attempt(self, queries: Floats, labels: Ints, k: int, boost: int, leaders: int) -> tuple[Ranking, Bools]:
        """Nothing here waits for the GPU until the end, so each batch is copied while the last is searched."""
        # The room for crowded groups is the number of pairs of leaders that would share one by chance.
        crowds = leaders**2 // (2 * self._groups) + 6
        if 2 * max(leaders, crowds) > self._groups:
            leaders = crowds = self._groups
        step = max(1, min(_BATCH_QUERIES, _BATCH_VALUES // max(self._groups, leaders + crowds * self._members)))
        if step > self._tiles.height:
            step -= step % self._tiles.height
        rows = torch.empty(len(queries), k, dtype=torch.int64, pin_memory=self._cuda)
        scores = torch.empty(len(queries), k, pin_memory=self._cuda)
        settled = torch.empty(len(queries), dtype=torch.bool, pin_memory=self._cuda)

        runtime = torch.get_device_module(self._device)
        all_labels = torch.from_numpy(labels.astype(np.int32)).to(self._device)
        uploads, searches = runtime.Stream(), runtime.current_stream()
        asked = torch.empty(queries.shape, device=self._device)
        uploads.wait_stream(searches)
        for start in range(0, len(queries), step):
            some = slice(start, start + step)
            with runtime.stream(uploads):
                self._upload(queries[some], asked[some])
            searches.wait_stream(uploads)
            # Fresh tensors are aligned alike, so Triton compiles one order of summing for every batch.
            found = self._batch(asked[some].clone(), all_labels[some].clone(), k, boost, leaders, crowds)
            for host, part in zip((rows, scores, settled), found, strict=True):
                host[some].copy_(part, non_blocking=True)
        runtime.synchronize()
        return Ranking(rows.numpy(), scores.numpy()), settled.numpy()

    def _batch(
        self, queries: Tensor, labels: Tensor, k: int, boost: int, leaders: int, crowds: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rows and scores of the best k among so many leaders and whole groups, and whether they are proven."""
        rough, rounding = self._halved(queries)
        first, second = self._leaders(rough, labels, boost)
        first, groups = first.topk(leaders)
        second, groups = second.gather(1, groups), groups.int()
        rows = (first.view(torch.int32) & (self._members - 1)) * self._groups + groups
        sure = self._scores(queries, labels, rows[:, :k].contiguous(), boost)

        # Cauchy-Schwarz bounds what halving each side does. A tensor core may truncate at every term of its sum, and
        # the last term covers the float32 sum, the boost, and the member's number in the lowest bits.
        lengths = queries.norm(dim=1) + rounding
        error = 1.01 * rounding + 1.01 * lengths * (self._rounding + self._dim * 2**-23)
        error += (lengths + self._largest_boost) * 2**-15
        floor = (sure.amin(1) - error)[:, None] if k <= leaders else torch.full_like(first[:, :1], -math.inf)

        runners_up, crowded = second.topk(min(crowds + 1, leaders))
        settled = (first[:, -1] < floor[:, 0]) & (runners_up[:, -1] < floor[:, 0]) | (leaders == self._groups)
        members = torch.arange(self._members, dtype=torch.int32, device=self._device) * self._groups
        others = groups.gather(1, crowded[:, :crowds])[:, :, None] + members
        needless = (others == rows.gather(1, crowded[:, :crowds])[:, :, None]) | (runners_up < floor)[:, :crowds, None]
        rest = [rows.masked_fill(first < floor, self._count)[:, k:], others.masked_fill_(needless, self._count)]
        close = torch.cat([each.flatten(1) for each in rest], 1)
        scores = torch.cat([sure, self._scores(queries, labels, close, boost)], 1)
        rows, scores = _best(torch.cat([rows[:, :k], close], 1), scores, k)
        return rows.long() + self._start, scores, settled

    def _leaders(self, rough: Tensor, labels: Tensor, boost: int) -> tuple[Tensor, Tensor]:
        tiles, count = self._tiles, len(rough)
        height = _round_up(count, tiles.height)
        rough, labels = F.pad(rough, (0, 0, 0, height - count)), F.pad(labels, (0, height - count))
        first, second = torch.empty(2, height, self._groups, device=self._device)
        programs = total = height // tiles.height * (len(self._rough) // tiles.width)
        if tiles.resident and self._cuda:
            programs = min(total, tiles.resident * torch.cuda.get_device_properties(self._device).multi_processor_count)
        group_leaders[(programs,)](
            TensorDescriptor.from_tensor(rough, [tiles.height, tiles.depth]) if tiles.tma else rough,
            TensorDescriptor.from_tensor(self._rough, [tiles.width, tiles.depth]) if tiles.tma else self._rough,
            labels, *self._by_slot, first, second, height // tiles.height, total, self._groups,
            rough.shape[1], self._members, boost, tiles.height, tiles.width, tiles.depth, tiles.flatten, tiles.tma,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        return first[:count], second[:count]

    def _scores(self, queries: Tensor, labels: Tensor, rows: Tensor, boost: int) -> Tensor:
        scores = torch.empty(rows.shape, device=self._device)
        depth = min(_RESCORE_DEPTH, 1 << (self._dim - 1).bit_length())
        exact_scores[(len(rows) * math.ceil(rows.shape[1] / _RESCORE_ROWS),)](
            queries, self._exact, labels, *self._by_row, rows, scores, rows.shape[1], self._count,
            self._dim, boost, _RESCORE_ROWS, depth, num_warps=_RESCORE_WARPS,
        )  # fmt: skip
        return scores


def _best(rows: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k by falling score, then rising row, through one integer key that sorts the same way."""
    bits = scores.view(torch.int32)
    rising = bits ^ (bits >> 31 & 0x7FFFFFFF)
    places = torch.stack([~rows, rising], 2).view(torch.int64)[:, :, 0].topk(k).indices
    return rows.gather(1, places), scores.gather(1, places)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
