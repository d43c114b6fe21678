"""How far a stage moves the projection and the class centres. Large late moves are a sign of overfitting."""

import torch
import torch.nn.functional as F
from torch import Tensor

from arcray.models import collectives
from arcray.models.head import MarginHead
from arcray.models.network import Network


def _projection(network: Network) -> Tensor | None:
    matrices = [p for p in network.neck.parameters() if p.ndim == 2]
    return matrices[0].detach().to("cpu", copy=True) if matrices else None


class Drift:
    """Made when a stage opens, and read when it ends."""

    def __init__(self, network: Network, head: MarginHead) -> None:
        self._projection = _projection(network)
        # New classes are left out: the way from a random start says nothing about drift.
        self._known = ~head.fresh.cpu()
        self._centres = head.centres.cpu()[self._known]

    def measure(self, network: Network, head: MarginHead) -> dict[str, float]:
        """The projection's change relative to its norm, and the mean angle that inherited centres turned through."""
        drift = {}
        if self._projection is not None and (projection := _projection(network)) is not None:
            drift["projection"] = float((projection - self._projection).norm() / self._projection.norm())
        chords = (F.normalize(head.centres.cpu()[self._known], dim=2) - F.normalize(self._centres, dim=2)).norm(dim=2)
        degrees = torch.rad2deg(2 * (chords / 2).clamp_max(1).asin())
        turned, count = map(sum, zip(*collectives.gather_objects((float(degrees.sum()), degrees.numel())), strict=True))
        if count:
            drift["centre_degrees"] = turned / count
        return drift
