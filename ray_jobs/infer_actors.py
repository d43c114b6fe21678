"""Batch inference on Ray: Ray Data decodes on CPUs into a pool of actors that each hold the model."""

import math
import threading
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import ray
import ray.data
import torch

from arcray.core.compute import KEEP_HEAP_ENV, Cluster
from arcray.core.errors import ArcrayError, UserError
from arcray.core.fast_paths import (
    FORM_NAMES,
    Precision,
    describe_failure,
    fast_paths_on,
    step_down_notice,
    switch_for_workers,
)
from arcray.core.progress import say
from arcray.datasets.blocks import Block, Blocks, ImageBlocks, pixels_key
from arcray.datasets.encoded import EncodedBlocks
from arcray.inference.device_jpeg import STARVED, DecoderChoice, DeviceDecoder
from arcray.inference.embedder import CALLS_AT_ONCE, Embedder
from arcray.models.acceleration import can_compile
from arcray.ray_jobs.feed import blocks_of, causes, decoded, explained, mapped
from arcray.ray_jobs.resize import as_it_is_now, call_the_roll

# What killed a worker this often without a block between, most often memory, would go on killing it.
_FRUITLESS_STARTS = 3
_BLOCKS_QUEUED_ON_A_GPU = 8  # it gets through several while Ray Data's scheduler takes one turn


class _Model:
    """One actor. Its blocks of vectors carry `idle`, `notice` (of a fast path that failed) and `decoder_failure`."""

    def __init__(
        self, embedder: "list[ray.ObjectRef[Embedder]]", on_gpu: bool, threads: int, precision: Precision, long: bool
    ) -> None:
        torch.set_num_threads(threads)
        self._embedder: Embedder = ray.get(embedder[0])
        device, self._notices = torch.device("cuda" if on_gpu else "cpu"), list[str]()
        self._refusal: UserError | None = None
        try:
            self._embedder.prepare(device, precision, compiled=long and can_compile(device), tell=self._notices.append)
        except UserError as error:
            self._refusal = error  # raised here, it would only count as a dead actor
        self._decoder = DeviceDecoder(self._embedder.sizes, device)
        self._decoding, self._counting = threading.Lock(), threading.Lock()
        self._calls, self._idle_since = 0, time.monotonic()

    def __call__(self, block: Block) -> Block:
        if self._refusal:
            raise self._refusal
        with self._counting:
            idle, self._calls = 0.0 if self._calls else time.monotonic() - self._idle_since, self._calls + 1
        if "data" in block:
            with self._decoding:
                pixels, block = self._decoder(block)
            vectors = self._embedder.embed(pixels)
        else:
            vectors = self._embedder.embed({size: block[pixels_key(size)] for size in self._embedder.sizes})
        with self._counting:
            self._calls, self._idle_since = self._calls - 1, time.monotonic()
        made = {
            "vector": vectors,
            "idle": np.full(len(vectors), idle / len(vectors)),
            "notice": np.full(len(vectors), "\n".join(self._notices), object),
            "decoder_failure": np.full(len(vectors), self._decoder.failure or "", object),
        }
        return {key: block[key] for key in ("source", "row", "reason")} | made


def _batches(
    embedder: Embedder, sources: Sequence[Blocks], cluster: Cluster, precision: Precision, long: bool
) -> Generator[Block, None, None]:
    """All blocks through one pool of actors, which compile the model if the job is `long`."""
    placement, blocks = as_it_is_now(cluster, 1).place_movable(), sum(map(len, sources))
    most = cluster.place().count if cluster.on_gpu else placement.count  # lost GPUs are taken back when they return
    calls = CALLS_AT_ONCE if cluster.on_gpu else 1
    pool = f"embedder-{uuid.uuid4().hex}"  # the start of each actor's name
    pixels = decoded(sources, range(blocks))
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
        fn_constructor_args=([ray.put(embedder)], cluster.on_gpu, placement.threads, precision, long),
        ray_remote_args_fn=lambda: {"name": f"{pool}-{uuid.uuid4().hex}"},
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        max_restarts=0,  # Ray would never give up, and all blocks would wait for an actor whose node is gone
        runtime_env={"env_vars": KEEP_HEAP_ENV | switch_for_workers()},
    )
    try:
        yield from blocks_of(vectors)
    finally:
        _kill_actors(pool)


def _kill_actors(pool: str) -> None:
    """Kill the actors whose names start with `pool`.

    Ray Data only drops its handles, so an error or a block that still refers to an actor would keep its GPU taken.
    """
    for name in ray.util.list_named_actors():
        if name.startswith(pool):
            with suppress(ValueError):  # it has ended meanwhile
                ray.kill(ray.get_actor(name))


def _after(source: ImageBlocks, done: int) -> ImageBlocks:
    views = source.augmentation and (source.augmentation[0], source.augmentation[1][done:])
    return replace(source, rows=source.rows[done:], augmentation=views)


class _FastPaths:
    """Whether a job's actors compile the model and decode JPEGs, and the reasons to give either up."""

    def __init__(self, *, long: bool, decoder: DecoderChoice) -> None:
        self.compiles, self.decoder = long and fast_paths_on(), decoder
        self._told = {""}
        if not fast_paths_on():
            decoder.stay_on_cpus()

    def restarts_after(self, block: Block, left: int) -> bool:
        """Pass on what the actor says in a block. True if the feed must start again, to decode somewhere else."""
        for notice in sorted(set(block["notice"]) - self._told):
            self._told.add(notice)
            say(notice)
        if failure := block["decoder_failure"][-1]:
            self._decode_on_cpus(failure)
            return True
        if self.decoder.switches(time.monotonic(), len(block["row"]), block["idle"].sum(), left):
            say(f"JPEG decoding moves {'to the idle GPUs' if self.decoder.on_gpu else 'back to the CPUs'}.")
            return True
        return False

    def step_down(self, cause: str) -> bool:
        """Give up one fast path after the actors failed. False if none is in use."""
        if self.decoder.on_gpu:
            self._decode_on_cpus(cause)
        elif self.compiles:
            self.compiles = False
            say(step_down_notice("Embedding", FORM_NAMES["compile"], FORM_NAMES["eager"], cause))
        else:
            return False
        return True

    def _decode_on_cpus(self, cause: str) -> None:
        self.decoder.stay_on_cpus()
        say(step_down_notice("JPEG decoding", "the GPU", "the CPUs", cause))


def on_actors(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, precision: Precision
) -> Generator[Block, None, None]:
    """Blocks of vectors, in order. It starts again at the first missing row if a worker dies, or to move decoding."""
    total, done, failures = sum(len(source.rows) for source in sources), np.zeros(len(sources), int), 0
    workers, augmented = cluster.place().count, any(source.augmentation for source in sources)
    fast = _FastPaths(
        long=embedder.repays_compiling(total // workers, on_gpu=cluster.on_gpu),
        decoder=DecoderChoice(workers, may_move=cluster.on_gpu and not augmented),
    )
    while done.sum() < total:
        rest = list(map(_after, sources, done))
        feed: Sequence[Blocks] = list(map(EncodedBlocks.of, rest)) if fast.decoder.on_gpu else rest
        try:
            with closing(_batches(embedder, feed, cluster, precision, fast.compiles)) as blocks:
                for block in blocks:
                    yield block
                    done, failures = done + np.bincount(block["source"], minlength=len(sources)), 0
                    if fast.restarts_after(block, total - done.sum()):
                        break
        except ray.exceptions.RayTaskError as error:
            cause = explained(error)
            if isinstance(cause, ArcrayError) or not fast.step_down(describe_failure(causes(error)[-1])):
                raise cause from None
        except ray.exceptions.RayError as error:
            failures += 1
            stepped_down = failures > 1 and fast.step_down("a restart made no progress")
            if failures >= _FRUITLESS_STARTS and not stepped_down:
                raise ArcrayError(f"A worker keeps stopping; the same command continues. {error}") from error
            say(f"A worker stopped. Starting again at image {done.sum() + 1:,}.")
            call_the_roll(cluster)
    if cluster.on_gpu and (waiting := fast.decoder.waiting) > STARVED:
        say(f"The GPUs waited for images {waiting:.0%} of the time. More CPUs or faster storage would help.")
