"""Batch inference on Ray: Ray Data decodes on CPUs into a pool of actors that each hold the model."""

import math
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import ray
import ray.data
import torch

from arcray.core.compute import KEEP_HEAP_ENV, Cluster
from arcray.core.errors import ArcrayError
from arcray.core.fast_paths import Precision
from arcray.core.progress import say
from arcray.datasets.blocks import Block, Blocks, ImageBlocks, pixels_key
from arcray.datasets.encoded import EncodedBlocks
from arcray.inference.device_jpeg import STARVED, DecoderChoice, decode_block
from arcray.inference.embedder import CALLS_AT_ONCE, Embedder
from arcray.models.acceleration import can_compile
from arcray.ray_jobs.feed import blocks_of, decoded, explained, mapped
from arcray.ray_jobs.resize import as_it_is_now, call_the_roll

# What killed a worker this often without a block between, most often memory, would go on killing it.
_FRUITLESS_STARTS = 3
_BLOCKS_QUEUED_ON_A_GPU = 8  # it gets through several while Ray Data's scheduler takes one turn


class _Model:
    def __init__(
        self, embedder: "list[ray.ObjectRef[Embedder]]", on_gpu: bool, threads: int, precision: Precision, images: int
    ) -> None:
        torch.set_num_threads(threads)
        self._embedder: Embedder = ray.get(embedder[0])
        self._device = torch.device("cuda" if on_gpu else "cpu")
        compiled = self._embedder.repays_compiling(images, on_gpu=on_gpu) and can_compile(self._device)
        torch.backends.cudnn.benchmark = compiled  # its trials take longer than a short job
        self._embedder.prepare(self._device, precision, compiled=compiled)
        self._decoding, self._counting = threading.Lock(), threading.Lock()
        self._calls, self._idle_since = 0, time.monotonic()

    def __call__(self, block: Block) -> Block:
        with self._counting:
            idle, self._calls = 0.0 if self._calls else time.monotonic() - self._idle_since, self._calls + 1
        if "data" in block:
            with self._decoding:
                pixels, block = decode_block(block, self._embedder.sizes, self._device)
            vectors = self._embedder.embed(pixels)
        else:
            vectors = self._embedder.embed({size: block[pixels_key(size)] for size in self._embedder.sizes})
        with self._counting:
            self._calls, self._idle_since = self._calls - 1, time.monotonic()
        made = {"vector": vectors, "idle": np.full(len(vectors), idle / len(vectors))}
        return {key: block[key] for key in ("source", "row", "reason")} | made


def _batches(
    embedder: Embedder, sources: Sequence[Blocks], images: int, cluster: Cluster, precision: Precision
) -> Generator[Block, None, None]:
    placement, shared, blocks = as_it_is_now(cluster, 1).place_movable(), ray.put(embedder), sum(map(len, sources))
    most = cluster.place().count if cluster.on_gpu else placement.count  # lost GPUs are taken back when they return
    calls = CALLS_AT_ONCE if cluster.on_gpu else 1
    for pixels in decoded(sources):
        pixels.context.wait_for_min_actors_s = math.ceil(cluster.patience)
        vectors = mapped(
            pixels,
            _Model,
            batch_size=max(source.block_images for source in sources),
            compute=ray.data.ActorPoolStrategy(
                min_size=min(placement.count, blocks),
                max_size=min(most, blocks),
                max_concurrent_calls_per_actor=calls,
                max_tasks_in_flight_per_actor=_BLOCKS_QUEUED_ON_A_GPU if cluster.on_gpu else None,
                enable_true_multi_threading=calls > 1,
            ),
            fn_constructor_args=([shared], cluster.on_gpu, placement.threads, precision, images // placement.count),
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_restarts=0,  # Ray would never give up, and all blocks would wait for an actor whose node is gone
            runtime_env={"env_vars": KEEP_HEAP_ENV},
        )
        yield from blocks_of(vectors)


def _after(source: ImageBlocks, done: int) -> ImageBlocks:
    views = source.augmentation and (source.augmentation[0], source.augmentation[1][done:])
    return replace(source, rows=source.rows[done:], augmentation=views)


def on_actors(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, precision: Precision
) -> Generator[Block, None, None]:
    """Blocks of vectors, in order. It starts again at the first missing row if a worker dies, or to move decoding."""
    total, done, failures = sum(len(source.rows) for source in sources), np.zeros(len(sources), int), 0
    choice = DecoderChoice(cluster.place().count, may_move=not any(source.augmentation for source in sources))
    while left := total - int(done.sum()):
        rest = list(map(_after, sources, done))
        feed: Sequence[Blocks] = list(map(EncodedBlocks.of, rest)) if choice.on_gpu else rest
        try:
            with closing(_batches(embedder, feed, left, cluster, precision)) as blocks:
                for block in blocks:
                    yield block
                    done, failures = done + np.bincount(block["source"], minlength=len(sources)), 0
                    news = time.monotonic(), len(block["row"]), block["idle"].sum(), total - done.sum()
                    if cluster.on_gpu and choice.switches(*news):
                        say(f"JPEG decoding moves {'to the idle GPUs' if choice.on_gpu else 'back to the CPUs'}.")
                        break
        except ray.exceptions.RayTaskError as error:
            raise explained(error) from None
        except ray.exceptions.RayError as error:
            if (failures := failures + 1) == _FRUITLESS_STARTS:
                raise ArcrayError(f"A worker keeps stopping; the same command continues. {error}") from error
            say(f"A worker stopped. Starting again at image {done.sum() + 1:,}.")
            call_the_roll(cluster)
    if choice.waiting > STARVED:
        say(f"The GPUs waited for images {choice.waiting:.0%} of the time. More CPUs or faster storage would help.")
