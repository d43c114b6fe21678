"""Work for the CPU feed, cut into numbered blocks that any process can load by itself.

A block is a dict of arrays with one row an image: `row` (its row in the source's table), `reason` (empty, or why
the file could not be read) and `pixels_S` (uint8 N x S x S x 3) for each size S.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arcray.datasets.augment import load_augmented
from arcray.datasets.decode import load_resized
from arcray.datasets.plan import EpochPlan
from arcray.recipes.schema import Augment

Block = dict[str, NDArray[Any]]

# Large enough to hide a task's overhead. Small jobs are still cut in several, so that decoding runs in parallel.
BLOCK_BYTES = 150 * 2**20
_FEWEST_BLOCKS = 8
_FEWEST_IMAGES = 32
_MOST_IMAGES = 1024  # the first batch waits for a whole block
_THREADS = 16


class Blocks(Protocol):
    @property
    def block_images(self) -> int: ...

    def __len__(self) -> int: ...

    def load(self, index: int) -> Block: ...


Stream = Callable[[Blocks], Iterator[Block]]
"""Loads all of a source's blocks, in order."""


def load_in_process(blocks: Blocks) -> Iterator[Block]:
    return map(blocks.load, range(len(blocks)))


def load_in_threads(load: Callable[[int], Block], count: int, cores: int = 8) -> Generator[Block, None, None]:
    """In order, and a little ahead. Close the result."""
    threads = min(_THREADS, cores, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads)
    try:
        started = (pool.submit(load, index) for index in range(count))
        ahead = deque(islice(started, threads))
        while ahead:
            ahead.extend(islice(started, 1))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def load_from(sources: Sequence[Blocks], index: int) -> Block:
    """Counting through the blocks of all the sources. It adds the column `source`."""
    for number, source in enumerate(sources):
        if index < len(source):
            block = source.load(index)
            return block | {"source": np.full(len(block["row"]), number)}
        index -= len(source)
    raise IndexError(index)


def pixels_key(size: int) -> str:
    return f"pixels_{size}"


def _images_per_block(total: int, sizes: Sequence[int]) -> int:
    fitting = BLOCK_BYTES // sum(3 * size * size for size in sizes)
    return max(1, min(fitting, _MOST_IMAGES, max(_FEWEST_IMAGES, math.ceil(total / _FEWEST_BLOCKS))))


def _block(rows: NDArray[np.int64], pixels: dict[int, NDArray[np.uint8]], reasons: Sequence[str | None]) -> Block:
    block: Block = {"row": rows, "reason": np.array([reason or "" for reason in reasons], dtype=object)}
    return block | {pixels_key(size): array for size, array in pixels.items()}


def _paths(paths: pa.Array, rows: NDArray[np.int64]) -> list[str]:
    return [paths[row].as_py() for row in rows.tolist()]


@dataclass(frozen=True)
class ImageBlocks:
    """The given rows of `paths`, once each and in order: as evaluation sees them, or augmented by one seed each."""

    paths: pa.ChunkedArray
    rows: NDArray[np.int64]
    sizes: tuple[int, ...]
    augmentation: tuple[Augment, NDArray[np.uint64]] | None = None

    @property
    def block_images(self) -> int:
        return _images_per_block(len(self.rows), self.sizes)

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.block_images)

    def load(self, index: int) -> Block:
        span = slice(index * self.block_images, (index + 1) * self.block_images)
        rows = self.rows[span]
        if self.augmentation is None:
            return _block(rows, *load_resized(_paths(self.paths, rows), self.sizes))
        (size,), (augment, seeds) = self.sizes, self.augmentation
        pixels, reasons = load_augmented(_paths(self.paths, rows), seeds[span], size, augment)
        return _block(rows, {size: pixels}, reasons)


@dataclass(frozen=True)
class TrainingBlocks:
    """One rank's share of a range of steps. A block holds whole steps, and adds `target` (-1 for padding)."""

    paths: pa.ChunkedArray
    plan: EpochPlan
    steps: range
    rank: int
    size: int
    augment: Augment

    @property
    def step_images(self) -> int:
        return self.plan.layout.accumulation * self.plan.layout.share

    @property
    def _block_steps(self) -> int:
        return max(1, _images_per_block(len(self.steps) * self.step_images, [self.size]) // self.step_images)

    @property
    def block_images(self) -> int:
        return self._block_steps * self.step_images

    def __len__(self) -> int:
        return math.ceil(len(self.steps) / self._block_steps)

    def load(self, index: int) -> Block:
        steps = self.steps[index * self._block_steps : (index + 1) * self._block_steps]
        slots = self.plan.take(steps.start, steps.stop, self.rank)
        pixels, reasons = load_augmented(_paths(self.paths, slots.rows), slots.seeds, self.size, self.augment)
        return _block(slots.rows, {self.size: pixels}, reasons) | {"target": slots.targets}
