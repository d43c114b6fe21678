"""Sources of unit vectors that can be read a range of rows at a time."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, concurrently
from arcray.retrieval.arrays import Bools, Floats, examples
from arcray.retrieval.files import open_parquet
from arcray.retrieval.part_errors import reading

BLOCK_VALUES = 2**20
STREAMED_BYTES = 2**29
"""What to hold of a set that is only passing through. On CPUs, larger slices are searched no faster."""
_READERS, _VALUES_PER_READER = 8, 2**24


class VectorSource(Protocol):
    """Shards receive a source and read their own rows from it."""

    @property
    def count(self) -> int: ...

    @property
    def dim(self) -> int: ...

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        """Rows `start` to `stop` in order, as float32 unit vectors, in blocks of any height."""


def budget_bytes(memory: float | None) -> int | None:
    """The user's --memory, which is in GiB."""
    if memory is not None and not 0 < memory < math.inf:
        raise UserError(f"--memory is {memory}; it must be a number of GiB above 0.")
    return math.ceil(memory * 2**30) if memory else None


def normalise(vectors: Floats) -> tuple[Floats, Bools]:
    """float32 unit vectors, and which rows have a direction. Zero and non-finite rows do not, and come out as zeros."""
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors, dtype=np.float64))
    usable = np.isfinite(norms) & (norms > 0)
    unit = np.divide(vectors, np.where(usable, norms, 1)[:, None], out=np.empty(vectors.shape, np.float32))
    unit[~usable] = 0
    return unit, usable


def read_blocks(source: VectorSource, start: int, stop: int, take: Callable[[slice, Floats], None]) -> None:
    """Call `take` with each block's rows, counted from `start`, and its vectors. Several threads read and call it."""
    readers = min(_READERS, os.cpu_count() or 1, 1 + (stop - start) * source.dim // _VALUES_PER_READER)

    def read(reader: int) -> None:
        row, end = ((stop - start) * edge // readers for edge in (reader, reader + 1))
        for block in source.blocks(start + row, start + end):
            take(slice(row, row + len(block)), block)
            row += len(block)

    concurrently(read, range(readers))


def read_into(out: Floats, source: VectorSource, start: int) -> Floats:
    """Fill `out` with the rows from `start` on, holding only a few blocks beside it."""
    read_blocks(source, start, start + len(out), out.__setitem__)
    return out


def chunks(source: VectorSource, size: int) -> Iterator[tuple[int, Floats]]:
    """The first row and the vectors of each run of `size` rows, in one pass over the source."""
    start, held = 0, list[Floats]()
    for block in source.blocks(0, source.count):
        held.append(block)
        if sum(map(len, held)) >= size:
            joined = np.concatenate(held) if len(held) > 1 else block
            while len(joined) >= size:
                yield start, joined[:size]
                start, joined = start + size, joined[size:]
            held = [joined]
    if start < source.count:
        yield start, np.concatenate(held)


class ArrayVectors:
    """Vectors [count, dim] that are already in memory."""

    def __init__(self, vectors: Floats) -> None:
        self._unit, usable = normalise(vectors)
        if not usable.all():
            raise UserError(f"Row {examples(pa.array(np.flatnonzero(~usable)))} of the vectors is zero or not finite.")
        self.count, self.dim = self._unit.shape

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        height = max(1, BLOCK_VALUES // self.dim)
        return (self._unit[row : min(row + height, stop)] for row in range(start, stop, height))


@dataclass(frozen=True)
class ParquetVectors:
    """The `embedding` column of some Parquet files. It holds no data, so it is cheap to send to a shard."""

    files: tuple[Location, ...]
    counts: tuple[int, ...]
    dim: int

    @property
    def count(self) -> int:
        return sum(self.counts)

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        first = 0
        for file, count in zip(self.files, self.counts, strict=True):
            low, high = max(start - first, 0), min(stop - first, count)
            if low < high:
                with reading(file):
                    yield from self._file_blocks(file, count, low, high)
            first += count

    def _file_blocks(self, file: Location, count: int, start: int, stop: int) -> Iterator[Floats]:
        with open_parquet(file) as parquet:
            edges = np.cumsum([0, *(parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups))])
            if edges[-1] != count:
                raise UserError(f"{file} changed while it was being read. Run the command again.")
            groups = np.flatnonzero((edges[:-1] < stop) & (edges[1:] > start)).tolist()
            row, height = int(edges[groups[0]]), max(1, BLOCK_VALUES // self.dim)
            for batch in parquet.iter_batches(height, groups, ["id", "embedding"], use_threads=False):
                if row + len(batch) > start:
                    yield self._unit(file, batch[max(start - row, 0) : stop - row])
                row += len(batch)
                if row >= stop:
                    return

    def _unit(self, file: Location, batch: pa.RecordBatch) -> Floats:
        misfits = batch["id"].filter(pc.not_equal(pc.list_value_length(batch["embedding"]), self.dim).fill_null(True))
        if len(misfits):
            raise UserError(
                f"{file}: the embedding of {examples(misfits)} is missing or does not have {self.dim} values "
                "like the first. Remove those rows or embed them again."
            )
        unit, usable = normalise(batch["embedding"].flatten().to_numpy(zero_copy_only=False).reshape(-1, self.dim))
        if not usable.all():
            raise UserError(
                f"{file}: the embedding of {examples(batch['id'].filter(~usable))} is zero or holds NaN or infinity. "
                "Remove those rows or embed them again."
            )
        return unit
