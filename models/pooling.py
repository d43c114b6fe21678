"""From feature maps (N x C x H x W) to vectors. Results are fp32, under autocast too."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_EPS = 1e-6


class Mean(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.mean((2, 3), dtype=torch.float32)


class GeM(nn.Module):
    """Generalised mean, mean(max(x, eps)^p)^(1/p) (Radenović et al., 2018)."""

    p: Tensor

    def __init__(self, p: float, *, learn: bool) -> None:
        super().__init__()
        if learn:
            self.p = nn.Parameter(torch.full((1,), p))
        else:
            self.register_buffer("p", torch.full((1,), p))

    def forward(self, features: Tensor) -> Tensor:
        # In fp16 a cube overflows from 40.3 on, and eps cubed is zero.
        return features.float().clamp(min=_EPS).pow(self.p).mean((2, 3)).pow(1 / self.p)


def orthogonal_part(local: Tensor, whole: Tensor) -> Tensor:
    """What is left of `local` after removing its projection on `whole`. Channels are axis 1."""
    overlap = (local * whole).sum(1, keepdim=True)
    return local - overlap / whole.square().sum(1, keepdim=True).clamp(min=_EPS**2) * whole


class Dolg(nn.Module):
    """Orthogonal fusion of local and global features (Yang et al., 2021), in the Landmark 2021 winner's form."""

    def __init__(self, fine_width: int, coarse_width: int, width: int, dilations: Sequence[int], gem: GeM) -> None:
        super().__init__()
        self.atrous = nn.ModuleList(
            nn.Conv2d(fine_width, width // 2, 3, padding=rate, dilation=rate) for rate in dilations
        )
        self.mix = nn.Sequential(
            nn.Conv2d(len(dilations) * (width // 2), width, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.BatchNorm2d(width),
        )
        self.attention = nn.Sequential(nn.ReLU(), nn.Conv2d(width, 1, 1), nn.Softplus())
        self.whole = nn.Sequential(nn.Conv2d(coarse_width, width, 1), nn.BatchNorm2d(width, eps=1e-3), nn.SiLU(), gem)

    def local(self, fine: Tensor) -> Tensor:
        """A unit vector at each position, scaled by the attention there."""
        mixed = self.mix(torch.cat([conv(fine) for conv in self.atrous], dim=1))
        weighted: Tensor = self.attention(mixed).float() * F.normalize(mixed.float(), dim=1)
        return weighted

    def forward(self, levels: tuple[Tensor, Tensor]) -> Tensor:
        fine, coarse = levels
        whole = self.whole(coarse)
        # The fusion is linear in the local features, so averaging them first gives the same vector.
        return torch.cat([orthogonal_part(self.local(fine).mean((2, 3)), whole), whole], dim=1)
