"""The training step, embedding and search, each as a rate. `ours` picks the product's code or the baseline's."""

import numpy as np
import torch
import torch.nn.functional as F

from arcray.core.timing import seconds_per_call
from arcray.inference.embedder import from_network
from arcray.models.head import MarginHead
from arcray.models.network import build_network
from arcray.recipes.schema import Geometry, Loss, Model, Runtime, Stage
from arcray.retrieval.search import Searcher
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.vectors import ArrayVectors
from arcray.training.step import TrainStep, to_device
from benchmarks import baseline

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SECONDS = 6.0


def _finish() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _pixels(batch: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(batch, size, size, 3), dtype=np.uint8)


def step(config: Model, size: int, batch: int, classes: int, *, ours: bool) -> float:
    """Images a second, from a batch in host memory to updated weights."""
    targets = np.random.default_rng(0).integers(classes, size=batch)
    if not ours:
        plain, images = baseline.train_step(config, size, classes, DEVICE), torch.randn(batch, 3, size, size)
        return batch / seconds_per_call(lambda: plain(images, torch.from_numpy(targets)), _finish, _SECONDS)
    stage, pixels = Stage(size=size, batch_size=batch), _pixels(batch, size)
    network = build_network(config, stage.geometry, pretrained=False)
    head = MarginHead(np.arange(1, classes + 1), network.dim, Loss(), batch_size=batch, seed=0, device=DEVICE)
    tuned = TrainStep(network, head, stage, Runtime(), accumulation=1, compiled=DEVICE.type == "cuda")
    return batch / seconds_per_call(
        lambda: tuned(to_device(pixels, DEVICE), to_device(targets, DEVICE), 1.0), _finish, _SECONDS
    )


def embed(config: Model, size: int, batch: int, *, ours: bool) -> float:
    """Images a second, from host memory to host memory."""
    if not ours:
        plain, images = baseline.embed_step(config, size, DEVICE), torch.randn(batch, 3, size, size)
        return batch / seconds_per_call(lambda: plain(images), _finish, _SECONDS)
    embedder = from_network(build_network(config, Geometry(size=size), pretrained=False))
    embedder.prepare(DEVICE)
    pixels = {size: _pixels(batch, size)}
    return batch / seconds_per_call(lambda: embedder.embed(pixels), _finish, _SECONDS)


def search(queries: int, gallery: int, dim: int, *, ours: bool) -> float:
    """Queries a second for the exact top 100, with the gallery already loaded."""
    torch.manual_seed(0)
    asked, held = (F.normalize(torch.randn(count, dim)) for count in (queries, gallery))
    if not ours:
        plain = baseline.searcher(held, 100, DEVICE)
        return queries / seconds_per_call(lambda: plain(asked), _finish, _SECONDS)
    searcher = Searcher(LocalShards(gpu=DEVICE.type == "cuda"))
    searcher.load(ArrayVectors(held.numpy()))
    return queries / seconds_per_call(lambda: searcher.nearest(asked.numpy(), 100), _finish, _SECONDS)
