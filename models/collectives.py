"""What the workers of a process group exchange. Without a group, each call acts for a lone worker."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

_GATHERED_BYTES = 2**26  # from all workers at once; under NCCL they pass through the GPU
_HEARTBEAT_SECONDS = 5.0


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def total(value: Tensor) -> Tensor:
    """The sum over workers, in place."""
    if world_size() > 1:
        dist.all_reduce(value)
    return value


def copy_from_first(values: list[Tensor]) -> None:
    if world_size() > 1:
        for value in values:
            dist.broadcast(value, 0)


def gather_objects[T](value: T) -> list[T]:
    """Every worker's `value`, by rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def gather_to_first[T](value: T) -> list[T]:
    """On the first worker, every worker's `value`; on the others, nothing."""
    values = [value] * world_size() if rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(value, values or None)
    return values


def gather_arrays(array: NDArray[Any], *, to_all: bool = False) -> list[NDArray[Any]]:
    """On the first worker, or with `to_all` on each, every worker's array. They travel a bounded piece at a time."""
    pieces = max(1, math.ceil(sum(gather_objects(array.nbytes)) / _GATHERED_BYTES))
    exchange = gather_objects if to_all else gather_to_first
    received = [exchange(piece) for piece in np.array_split(array, pieces)]
    return [np.concatenate(parts) for parts in zip(*received, strict=True)]


def on_first[T](work: Callable[[], T]) -> T | None:
    """Run `work` on the first worker alone. The others wait in short collectives, so its length meets no timeout."""
    if world_size() == 1:
        return work()
    with ThreadPoolExecutor(1) as pool:
        running = [pool.submit(work)] if rank() == 0 else []
        while any(gather_objects(bool(wait(running, _HEARTBEAT_SECONDS).not_done))):
            pass
    return running[0].result() if running else None


def gather(value: Tensor) -> list[Tensor]:
    """Every worker's `value`, by rank. Gradients reach this worker's own entry only."""
    if world_size() == 1:
        return [value]
    values = [torch.empty_like(value) for _ in range(world_size())]
    dist.all_gather(values, value.detach().contiguous())
    values[rank()] = value
    return values


class _GatherEmbeddings(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return torch.cat(gather(local))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Each class shard saw every embedding, so their gradients add. The factor undoes DDP's averaging.
        return total(gradient.contiguous().clone()).chunk(world_size())[rank()] * world_size()


def gather_embeddings(local: Tensor) -> Tensor:
    """All workers' rows, joined, for a loss that every worker computes whole and a network wrapped in DDP."""
    joined: Tensor = _GatherEmbeddings.apply(local) if world_size() > 1 else local
    return joined
