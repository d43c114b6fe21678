"""The comparisons of `arcray doctor`: each fast path against the plain one, on small networks with random weights.

They are the comparisons that jobs make, run through the same code. As a program, it runs one, and prints its verdict.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from arcray.core.fast_paths import FORM_NAMES, Mismatch, describe_failure
from arcray.datasets.blocks import ImageBlocks
from arcray.datasets.encoded import EncodedBlocks
from arcray.inference.device_jpeg import DeviceDecoder
from arcray.inference.embedder import from_network
from arcray.models.acceleration import can_compile
from arcray.models.head import MarginHead
from arcray.models.network import Network, at_size, build_network
from arcray.models.transfer import to_device
from arcray.recipes.schema import Geometry, Loss, Model, Runtime, Stage
from arcray.retrieval.rerank import Votes
from arcray.retrieval.shard import LocalShards, Shard
from arcray.retrieval.vectors import ArrayVectors, normalise
from arcray.training.forms import Observer
from arcray.training.step import TrainStep

_DOLG = Model(backbone="timm:tf_efficientnet_b0", pooling="dolg", dolg_width=64, drop_path=0.1, dropout=0.1), 128
_SWIN = Model(backbone="timm:swin_tiny_patch4_window7_224", pooling="mean", drop_path=0.1), 112
_VIT = Model(backbone="timm:vit_tiny_patch16_224", pooling="token", neck="linear", drop_path=0.1), 160
_BATCH, _CLASSES = 16, 100
_LARGEST_FITTED_SIZE = 192  # statistics are fitted on the CPU


class NotHere(Exception):
    """This machine does not use that fast path."""


def sample_images(count: int, size: int, seed: int = 0) -> NDArray[np.uint8]:
    """N x S x S x 3, with coarse shapes and fine grain as photos have. Pure noise looks all alike to a network."""
    generator = torch.Generator().manual_seed(seed)
    layers = [torch.randn(count, 3, side, side, generator=generator) / side**0.5 for side in (2, 8, 32)]
    images = sum(F.interpolate(layer, size, mode="bilinear") for layer in layers)
    return (128 + 90 * torch.as_tensor(images)).clamp(0, 255).permute(0, 2, 3, 1).contiguous().byte().numpy()


@torch.no_grad()
def sample_network(config: Model, size: int) -> Network:
    """Random weights that behave as trained ones do: with fitted statistics, and residual branches that add little.

    As drawn, a deep network with BatchNorm either magnifies each rounding error, or gives every image the same vector.
    """
    torch.manual_seed(0)
    network = build_network(config, Geometry(size=size), pretrained=False)
    for block in network.modules():
        if getattr(block, "has_skip", False) and hasattr(block, "bn3"):
            block.get_parameter("bn3.weight").fill_(0.1)
    images = torch.from_numpy(sample_images(_BATCH, size, seed=1)).permute(0, 3, 1, 2)
    torch.optim.swa_utils.update_bn([images], network)
    return network


def _training(config: Model, size: int, device: torch.device) -> str:
    if device.type != "cuda" or not can_compile(device):
        raise NotHere("training is compiled only on a GPU, with gcc and Python's headers")
    network, stage = sample_network(config, size), Stage(size=size, batch_size=_BATCH)
    head = MarginHead(np.arange(1, _CLASSES + 1), network.dim, Loss(), batch_size=_BATCH, seed=0, device=device)
    quiet = Observer(tell=lambda message: None)
    step = TrainStep(network, head, stage, Runtime(), accumulation=1, fastest="graphs", observer=quiet)
    step(to_device(sample_images(_BATCH, size), device), torch.arange(_BATCH, device=device), 1.0)
    if failures := step.choice.failures:
        raise Mismatch("; ".join(f"{FORM_NAMES[form]}: {cause}" for form, cause in failures.items()))
    if step.tallies[1]:
        raise Mismatch("the step's loss or gradient is not finite")
    return f"{FORM_NAMES[step.choice.form]}; the largest error is {step.choice.closest_call:.0%} of its bound"


def check_embedding(config: Model, size: int, device: torch.device, images: int = _BATCH) -> str:
    network = at_size(sample_network(config, min(size, _LARGEST_FITTED_SIZE)), size)
    embedder, notices = from_network(network), list[str]()
    embedder.prepare(device, compiled=device.type == "cuda" and can_compile(device), tell=notices.append)
    embedder.embed({size: sample_images(images, size)})
    if notices:
        raise Mismatch(" ".join(notices))
    runner = embedder.runner
    assert runner is not None
    if runner.precision == "fp32" and not runner.compiled:
        raise NotHere("it embeds in fp32 here")
    return f"{FORM_NAMES[runner.form]} in {runner.precision}; cosine {1 - runner.error**2 / 2:.5f} to fp32"


def _jpeg_decoding(device: torch.device) -> str:
    if device.type != "cuda":
        raise NotHere("only a GPU decodes in the CPUs' place")
    photo, decoder = Image.fromarray(sample_images(1, 800)[0, :600]), DeviceDecoder((224,), device)
    with tempfile.TemporaryDirectory() as folder:
        paths: list[str] = []
        for subsampling in ("4:2:0", "4:2:2", "4:4:4"):
            paths.append(str(Path(folder, f"{len(paths)}.jpg")))
            photo.save(paths[-1], subsampling=subsampling)
        decoder(EncodedBlocks.of(ImageBlocks(pa.chunked_array([paths]), np.arange(len(paths)), (224,))).load(0))
    if decoder.failure:
        raise Mismatch(decoder.failure)
    return f"{len(decoder.errors)} kinds of JPEG; within {max(decoder.errors.values()):.1f} levels of the CPU's pixels"


def _search(device: torch.device) -> str:
    rng, notices = np.random.default_rng(0), list[str]()
    gallery, queries = (normalise(rng.standard_normal((count, 128), np.float32))[0] for count in (150_000, 256))
    shards = LocalShards(gpu=device.type == "cuda", tell=notices.append)
    shards.each(Shard.load, ArrayVectors(gallery))
    (found,) = shards.each(Shard.search, queries, 100)
    shards.each(Shard.set_votes, Votes(rng.integers(_CLASSES, size=len(gallery)), rng.random(len(gallery), np.float32)))
    shards.each(Shard.search_soft, queries, rng.integers(_CLASSES, size=len(queries)), 100)
    if notices:
        raise Mismatch(" ".join(notices))
    wanted = torch.from_numpy(queries @ gallery.T).topk(100).values.numpy()
    if not (error := np.abs(found.scores - wanted).max()) < 1e-5:
        raise Mismatch(f"scores are up to {error:.2g} from brute force's")
    return f"the top 100 of {len(gallery):,} on the {'GPU' if all(shards.each(Shard.on_gpu)) else 'CPUs'} are exact"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "training Swin-T": partial(_training, *_SWIN),
    "training DOLG-B0": partial(_training, *_DOLG),
    "training ViT-Ti": partial(_training, *_VIT),
    "embedding Swin-T": partial(check_embedding, *_SWIN),
    "embedding DOLG-B0": partial(check_embedding, *_DOLG),
    "embedding ViT-Ti": partial(check_embedding, *_VIT),
    "JPEG decoding": _jpeg_decoding,
    "search": _search,
}
"""Each returns what it found, or raises. The slowest come first, since several run at once."""


def verdict(name: str, device: torch.device) -> tuple[str, str]:
    """Run one check in this process, and return its status and a line of detail."""
    try:
        return "passed", CHECKS[name](device)
    except NotHere as reason:
        return "not used", str(reason)
    except Exception as error:
        return "failed", describe_failure(error)


if __name__ == "__main__":
    print(json.dumps(verdict(sys.argv[1], torch.device("cuda"))))
