"""Margins, and what they do to the true class's cosine."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def class_margins(class_sizes: NDArray[np.int64], margin: float, min_margin: float | None) -> NDArray[np.float64]:
    """`margin` for the rarest class, down to `min_margin` for the largest, linearly in size^(-1/4).

    Classes of one size are all the rarest.
    """
    rarity = class_sizes.astype(np.float64) ** -0.25
    if min_margin is None or np.ptp(rarity) == 0:
        return np.full(len(rarity), margin)
    spread: NDArray[np.float64] = (rarity - rarity.min()) / np.ptp(rarity)
    return min_margin + (margin - min_margin) * spread


def arcface(cosine: Tensor, margin: Tensor) -> Tensor:
    """cos(angle + margin), or cosine - margin * sin(margin) once the sum would pass pi."""
    # The floor keeps the square root's slope finite at a cosine of 1 or -1.
    sine = (1 - cosine * cosine).clamp_min(1e-12).sqrt()
    widened = cosine * margin.cos() - sine * margin.sin()
    return torch.where(cosine > -margin.cos(), widened, cosine - margin * margin.sin())


def cosface(cosine: Tensor, margin: Tensor) -> Tensor:
    return cosine - margin
