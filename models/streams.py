"""Work on a GPU that runs beside what is already queued there."""

from collections.abc import Hashable
from functools import cache

import torch


@cache
def side_stream(device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
