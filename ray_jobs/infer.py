"""Batch inference: Ray Data decodes on CPUs into a pool of actors that each hold the model."""

import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import ray
import ray.data
import torch
from numpy.typing import NDArray

from arcray.core.compute import KEEP_HEAP_ENV, Cluster
from arcray.core.errors import ArcrayError
from arcray.core.progress import bar
from arcray.datasets.blocks import Block, ImageBlocks, pixels_key
from arcray.inference.embedder import Embedder
from arcray.models.precision import Precision
from arcray.ray_jobs.feed import blocks_of, decoded


@dataclass(frozen=True)
class Inferred:
    """Vectors for some rows of one source. Where there is a reason, the vector means nothing."""

    source: int
    rows: NDArray[np.int64]
    vectors: NDArray[np.float32]
    reasons: list[str | None]


class _Model:
    def __init__(
        self, embedder: "list[ray.ObjectRef[Embedder]]", on_gpu: bool, threads: int, precision: Precision
    ) -> None:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = True
        self._embedder: Embedder = ray.get(embedder[0])
        self._embedder.prepare(torch.device("cuda" if on_gpu else "cpu"), precision)

    def __call__(self, block: Block) -> Block:
        vectors = self._embedder.embed({size: block[pixels_key(size)] for size in self._embedder.sizes})
        return {key: block[key] for key in ("source", "row", "reason")} | {"vector": vectors}


def _batches(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, precision: Precision
) -> Iterator[Block]:
    placement, shared = cluster.place(), ray.put(embedder)
    for pixels in decoded(sources):
        pixels.context.wait_for_min_actors_s = math.ceil(cluster.patience)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`ray_remote_args`")  # max_restarts has no named parameter yet
            vectors = pixels.map_batches(
                _Model,
                batch_size=max(source.block_images for source in sources),
                compute=ray.data.ActorPoolStrategy(size=min(placement.count, sum(map(len, sources)))),
                fn_constructor_args=([shared], cluster.on_gpu, placement.threads, precision),
                num_cpus=placement.cpus,
                num_gpus=placement.gpus,
                # On one machine, what killed an actor (most often memory) would kill it again without end.
                max_restarts=0 if cluster.private else -1,
                runtime_env={"env_vars": KEEP_HEAP_ENV},
            )
        yield from blocks_of(vectors)


def infer(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, title: str, precision: Precision = "auto"
) -> Generator[Inferred, None, None]:
    """Every row of every source exactly once and in order, as one job: starting the actors is the fixed cost.

    Close the result before Ray ends.
    """
    with bar(title, sum(len(source.rows) for source in sources)) as progress:
        try:
            for block in _batches(embedder, sources, cluster, precision):
                for source in np.unique(block["source"]).tolist():
                    own = block["source"] == source
                    reasons = [reason or None for reason in block["reason"][own]]
                    yield Inferred(source, block["row"][own], block["vector"][own], reasons)
                progress.advance(len(block["row"]))
        except ray.exceptions.RayTaskError as error:
            raise explained(error) from None
        except ray.exceptions.RayError as error:
            raise ArcrayError(f"A worker stopped or never started; the same command continues. {error}") from error


def explained(error: BaseException) -> BaseException:
    """The error of ours that Ray wrapped on its way from a worker, or `error` itself."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ArcrayError) and not isinstance(inner, ray.exceptions.RayError):
            return inner
        inner = getattr(inner, "cause", None) or inner.__cause__
    return error
