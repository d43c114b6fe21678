"""Arrays to the device, without making it or the host wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arcray.models.streams import side_stream


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy, since the object store's arrays are read-only.

    For a GPU it is pinned and sent on a stream of its own, so the transfer overlaps the work queued before it.
    """
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=device.type == "cuda")
    np.copyto(staged.numpy(), array)
    if device.type != "cuda":
        return staged.to(device)
    copying, computing = side_stream(device, "copying"), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        sent = staged.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent
