"""Work on a GPU that runs beside what is already queued there."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def side_stream(device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def beside(device: torch.device, purpose: Hashable) -> Iterator[None]:
    """The block's work follows all that is queued, but later work does not wait for it until `rejoin`.

    Keep the tensors that it reads until then.
    """
    if device.type != "cuda":
        yield
        return
    side_stream(device, purpose).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side_stream(device, purpose)):
        yield


def rejoin(device: torch.device, purpose: Hashable) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(side_stream(device, purpose))
