"""The training step and embedding, each as a rate. `ours` picks the product's code or the baseline's."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from arcray.core.timing import seconds_per_call
from arcray.datasets.blocks import BLOCK_BYTES
from arcray.inference.embedder import CALLS_AT_ONCE, from_network
from arcray.models.acceleration import can_compile
from arcray.models.head import MarginHead
from arcray.models.network import build_network
from arcray.models.transfer import to_device
from arcray.recipes.schema import Loss, Model, Runtime, Stage
from arcray.training.step import TrainStep
from benchmarks import baseline

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_ON_GPU = DEVICE.type == "cuda"
_COMPILED = _ON_GPU and can_compile(DEVICE)
_SECONDS = 2.0 if _ON_GPU else 6.0
_WARM_CALLS = 3 if _ON_GPU else 0


@dataclass(frozen=True)
class Measured:
    rate: float
    """Images or queries a second."""
    gib: float | None = None
    """Peak GPU memory."""
    sustained: float | None = None
    """A command's rate once it is under way."""
    check_seconds: float = 0.0
    """What a command spent on comparing its fast form with the plain one."""


def finish() -> None:
    if _ON_GPU:
        torch.cuda.synchronize()


def _pixels(count: int, size: int) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def _floats(batch: int, size: int) -> torch.Tensor:
    return torch.randn(batch, 3, size, size, pin_memory=_ON_GPU)


def _measure(images: int, work: Callable[[], object], *, ours: bool) -> Measured:
    for _ in range(_WARM_CALLS):
        work()
    if not _ON_GPU:
        return Measured(images / seconds_per_call(work, finish, _SECONDS))
    torch.cuda.empty_cache()  # of what cuDNN's trials took
    torch.cuda.reset_peak_memory_stats()
    rate = images / seconds_per_call(work, finish, _SECONDS)
    # Memory inside a CUDA graph shows only as reserved. So ours counts all that torch holds, and the baseline's less.
    return Measured(rate, (torch.cuda.max_memory_reserved if ours else torch.cuda.max_memory_allocated)() / 2**30)


def step_work(config: Model, stage: Stage, classes: int, *, ours: bool) -> Callable[[], None]:
    """From a batch in host memory to updated weights."""
    batch = stage.batch_size
    targets = np.random.default_rng(0).integers(classes, size=batch)
    if not ours:
        plain, images = baseline.Trainer(config, stage, classes, DEVICE), _floats(batch, stage.size)
        return lambda: plain(images, torch.from_numpy(targets))
    with DEVICE:
        network = build_network(config, stage.geometry, pretrained=False)
    head = MarginHead(np.arange(1, classes + 1), network.dim, Loss(), batch_size=batch, seed=0, device=DEVICE)
    tuned = TrainStep(network, head, stage, Runtime(), accumulation=1, fastest="graphs" if _COMPILED else "eager")
    pixels = _pixels(batch, stage.size)
    return lambda: tuned(to_device(pixels, DEVICE), to_device(targets, DEVICE), 1.0)


def step(config: Model, stage: Stage, classes: int, *, ours: bool) -> Measured:
    return _measure(stage.batch_size, step_work(config, stage, classes, ours=ours), ours=ours)


def embed_work(config: Model, stage: Stage, *, ours: bool) -> tuple[int, Callable[[], object]]:
    """From host memory to host memory. Ours takes blocks as a worker of `arcray embed` does in a long job."""
    batch, size = stage.batch_size, stage.size
    if not ours:
        plain, images = baseline.embed_step(config, stage, DEVICE), _floats(batch, size)
        return batch, lambda: plain(images)
    embedder = from_network(build_network(config, stage.geometry, pretrained=False))
    embedder.prepare(DEVICE, compiled=_COMPILED)
    if not _ON_GPU:
        pixels = {size: _pixels(batch, size)}
        return batch, lambda: embedder.embed(pixels)
    blocks, threads = [{size: _pixels(BLOCK_BYTES // (3 * size**2), size)}] * 36, ThreadPoolExecutor(CALLS_AT_ONCE)
    return len(blocks) * len(blocks[0][size]), lambda: list(threads.map(embedder.embed, blocks))


def embed(config: Model, stage: Stage, *, ours: bool) -> Measured:
    return _measure(*embed_work(config, stage, ours=ours), ours=ours)
