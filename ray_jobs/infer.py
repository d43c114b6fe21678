"""Batch inference: on Ray's actors, or in this process if the job would not repay their start."""

import copy
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import ray
import torch
from numpy.typing import NDArray

from arcray.core.compute import Cluster
from arcray.core.fast_paths import Precision
from arcray.core.progress import bar
from arcray.datasets.blocks import Block, ImageBlocks, load_from, load_in_threads, pixels_key
from arcray.datasets.references import shown
from arcray.datasets.tally import Tally
from arcray.inference.embedder import Embedder
from arcray.models.gpu import release_gpu_memory
from arcray.ray_jobs.chores import RAY_IMAGES
from arcray.ray_jobs.infer_actors import on_actors

_NOT_FINITE = "the model gave a vector that is not finite, in fp32 too"


@dataclass(frozen=True)
class Inferred:
    """Vectors for some rows of one source. Where there is a reason, the vector means nothing."""

    source: int
    rows: NDArray[np.int64]
    vectors: NDArray[np.float32]
    reasons: list[str | None]


def runs_here(sources: Sequence[ImageBlocks], cluster: Cluster) -> bool:
    # Large images gain from further GPUs, and on CPUs from the allocator's settings that only a new process can have.
    weight = 1 if cluster.on_gpu and cluster.gpus == 1 else max(1, (max(sources[0].sizes) / 224) ** 2)
    small = weight * sum(len(source.rows) for source in sources) < RAY_IMAGES
    # A process never gives back all of a GPU's memory, and where Ray is up, trainers may need it.
    return small and cluster.private and cluster.workers is None and not (cluster.on_gpu and ray.is_initialized())


class _SmallBlocks(ImageBlocks):
    """A thread cannot be interrupted, so Ctrl-C waits for the blocks that are being decoded."""

    @property
    def block_images(self) -> int:
        return min(32, super().block_images)


def _in_this_process(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, precision: Precision
) -> Generator[Block, None, None]:
    own, threads, cut = copy.deepcopy(embedder), torch.get_num_threads(), [_SmallBlocks(**vars(s)) for s in sources]
    try:
        torch.set_num_threads(min(threads, cluster.cpus))  # torch does not see a container's limit
        own.prepare(torch.device("cuda" if cluster.on_gpu else "cpu"), precision)
        with closing(load_in_threads(partial(load_from, cut), sum(map(len, cut)), cluster.cpus)) as blocks:
            for block in blocks:
                yield block | {"vector": own.embed({size: block[pixels_key(size)] for size in own.sizes})}
    finally:
        del own
        release_gpu_memory()
        torch.set_num_threads(threads)


def _by_source(block: Block) -> Iterator[Inferred]:
    failed = (block["reason"] == "") & ~np.isfinite(block["vector"]).all(axis=1)
    reasons = np.where(failed, _NOT_FINITE, block["reason"])
    for source in np.unique(block["source"]).tolist():
        own = block["source"] == source
        yield Inferred(source, block["row"][own], block["vector"][own], [each or None for each in reasons[own]])


def infer(
    embedder: Embedder, sources: Sequence[ImageBlocks], cluster: Cluster, title: str, precision: Precision = "auto"
) -> Generator[Inferred, None, None]:
    """Every row of every source exactly once and in order, as one job. Close the result before Ray ends."""
    blocks = (_in_this_process if runs_here(sources, cluster) else on_actors)(embedder, sources, cluster, precision)
    tallies = [Tally(len(source.paths), in_order=source.paths) for source in sources]
    with bar(title, sum(len(source.rows) for source in sources)) as progress, closing(blocks):
        for block in blocks:
            for found in _by_source(block):
                paths, pairs = sources[found.source].paths, zip(found.rows, found.reasons, strict=True)
                bad = {shown(paths[int(row)].as_py()): reason for row, reason in pairs if reason}
                tallies[found.source].add(len(found.rows), bad)
                yield found
            progress.advance(len(block["row"]))
