"""The sub-center margin loss, with its classes sharded over the workers (Partial FC).

Each worker owns a range of classes and sees every embedding. Only three numbers an image cross between
workers, so the centres are never all-reduced. One worker is simply the case of one shard.

Shapes: B images over all workers, C classes of this shard, A of them active in a step, K sub-centers, D width.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from arcray.models import collectives
from arcray.models.margins import arcface, class_margins, cosface
from arcray.recipes.schema import Loss

_INIT_CHUNK = 1024
_IMPRINT_NOISE = 0.1


def class_range(classes: int, rank: int, world: int) -> range:
    size, extra = divmod(classes, world)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def _random_centres(owned: range, shape: tuple[int, int], seed: int) -> Tensor:
    """U(-1/sqrt(D), 1/sqrt(D)), drawn in fixed chunks so that the values do not depend on the sharding."""
    first = owned.start // _INIT_CHUNK
    chunks = [
        np.random.default_rng([seed, chunk]).random((_INIT_CHUNK, *shape), dtype=np.float32)
        for chunk in range(first, (owned.stop - 1) // _INIT_CHUNK + 1)
    ]
    values = np.concatenate(chunks)[owned.start - first * _INIT_CHUNK :][: len(owned)]
    return torch.from_numpy((2 * values - 1) * np.float32(shape[1] ** -0.5))


class MarginHead(nn.Module):
    """`centres` (C, K, D) is this worker's shard. `active` (A, K, D) is the parameter that learns: the same memory,
    or with class sampling the rows that `sample` copied in.
    """

    def __init__(
        self, class_sizes: NDArray[np.int64], dim: int, loss: Loss, *, batch_size: int, seed: int, device: torch.device
    ) -> None:
        super().__init__()
        world = collectives.world_size()
        shards = [class_range(len(class_sizes), rank, world) for rank in range(world)]
        # A shard samples at least a batch's worth of classes, so that no true class is ever left out.
        widths = [min(len(shard), max(int(loss.class_sampling * len(shard)), batch_size)) for shard in shards]
        self.loss, self.owned, self._softmax_width = loss, shards[collectives.rank()], sum(widths)
        self.centres = _random_centres(self.owned, (loss.sub_centers, dim), seed).to(device)
        self.fresh = torch.ones(len(self.owned), dtype=torch.bool, device=device)
        """Classes whose centres have yet to meet a photo."""
        width = widths[collectives.rank()]
        self.samples = width < len(self.owned)
        self.active = nn.Parameter(self.centres[:width].clone() if self.samples else self.centres)
        margins = class_margins(class_sizes, loss.margin, loss.min_margin)[self.owned.start : self.owned.stop]
        self._margins = torch.from_numpy(margins).float().to(device)
        self._column = torch.arange(len(self.owned), device=device)

    def _local(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's place in this shard (some valid place if it has none), and whether the shard owns it."""
        owned = (targets >= self.owned.start) & (targets < self.owned.stop)
        return (targets - self.owned.start).clamp(0, len(self.owned) - 1), owned

    def _present(self, local: Tensor, owned: Tensor) -> Tensor:
        return torch.zeros_like(self._margins).index_add_(0, local, owned.float()) > 0

    @torch.no_grad()
    def sample(self, targets: Tensor) -> Tensor:
        """Activate the classes among `targets` (all workers', a whole step's) and random others; return their rows."""
        priority = torch.rand_like(self._margins) + 2 * self._present(*self._local(targets))
        rows = priority.topk(len(self.active), sorted=False).indices
        self._column.zero_().index_copy_(0, rows, torch.arange(len(rows), device=rows.device))
        self.active.copy_(self.centres[rows])
        return rows

    @torch.no_grad()
    def _meet(self, unit: Tensor, local: Tensor, owned: Tensor) -> None:
        """Move the centres of classes met for the first time to the mean of their embeddings, if the recipe asks."""
        owned = owned & unit.isfinite().all(1)
        if self.loss.centre_init == "embedding":
            new, column = owned & self.fresh[local], self._column[local]
            # Rows with the same column all compute the same value, so the scatter below has one outcome.
            same = (column[:, None] == column[None, :]) & new[None, :]
            mean = F.normalize(same.to(unit.dtype) @ unit.nan_to_num(), dim=1)
            old = self.active[column]
            # Some of the random start stays, or the sub-centers could never part.
            start = mean[:, None] + _IMPRINT_NOISE * F.normalize(old, dim=2)
            self.active.data[column] = torch.where(same.any(1)[:, None, None], start, old)
        self.fresh &= ~self._present(local, owned)

    def shard_terms(self, unit: Tensor, local: Tensor, owned: Tensor) -> Tensor:
        """(3, B): the log-sum-exp of this shard's logits, the true class's logit where it is owned, and their sum."""
        weights = self.active.flatten(0, 1)
        # Dividing the (B, A * K) products is far cheaper than normalising the (A * K, D) weights.
        cosines = (unit @ weights.T) / weights.norm(dim=1).clamp_min(1e-12)
        cosines = cosines.unflatten(1, self.active.shape[:2]).max(2).values
        column = self._column[local][:, None]
        plain = cosines.gather(1, column)[:, 0]
        with_margin = (arcface if self.loss.kind == "arcface" else cosface)(plain, self._margins[local])
        logits = self.loss.scale * cosines.scatter(1, column, torch.where(owned, with_margin, plain)[:, None])
        return torch.stack([logits.logsumexp(1), self.loss.scale * with_margin * owned, logits.sum(1)])

    def forward(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        """The loss summed over all workers' images, the same on each. A target of -1 marks padding."""
        unit = collectives.gather_embeddings(F.normalize(embeddings.to(self.active.dtype), dim=1))
        targets = torch.cat(collectives.gather(targets))
        local, owned = self._local(targets)
        self._meet(unit, local, owned)
        spread, true, everything = torch.stack(collectives.gather(self.shard_terms(unit, local, owned))).unbind(1)
        smoothing = self.loss.label_smoothing
        expected = (1 - smoothing) * true.sum(0) + smoothing * everything.sum(0) / self._softmax_width
        return ((spread.logsumexp(0) - expected) * (targets >= 0)).sum()
