"""Vectors that are read by row number, from files that the operating system pages in and out."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.index_files import VECTORS, IndexVectors, check_rows, stored_digests
from arcray.retrieval.vectors import BLOCK_VALUES, VectorSource

_CHECKED_VALUES = 2**17  # few enough to stay in the processor's cache


class MappedVectors:
    """Rows `start` to `stop` of a source, numbered from 0.

    An index on a disk is mapped where it lies, and each row is checked against its digest when it is first used.
    Anything else is copied to a nameless file under TMPDIR.
    """

    def __init__(self, source: VectorSource, start: int = 0, stop: int | None = None) -> None:
        stop = source.count if stop is None else stop
        self.count, self.dim = stop - start, source.dim
        self._unchecked = np.zeros(self.count, bool)
        if isinstance(source, IndexVectors) and isinstance(source.folder, Path):
            spans = [(source.folder / (each.name + VECTORS), places) for each, places in source.spans(start, stop)]
            maps, places = [np.memmap(file, "<f4", "r") for file, _ in spans], [places for _, places in spans]
            self._digests = [(file, stored_digests(file)) for file, _ in spans]
            self._unchecked[:] = True
        else:
            with tempfile.TemporaryFile() as file:
                for block in source.blocks(start, stop):
                    file.write(np.ascontiguousarray(block, "<f4").data)
                file.flush()
                maps, places = [np.memmap(file, "<f4", "r")], [np.arange(self.count)]
        self._maps = [np.asarray(each).reshape(-1, self.dim) for each in maps]
        self._places = np.concatenate(places)
        self._owners = np.repeat(np.arange(len(maps), dtype=np.int16), list(map(len, places)))

    def locate(self, rows: Ints) -> Iterator[tuple[Ints, Floats, Ints]]:
        """For each file: which of `rows` it holds, its matrix, and their places in that."""
        self._check(rows[self._unchecked[rows]])
        owners = self._owners[rows]
        for number, matrix in enumerate(self._maps):
            if len(which := np.flatnonzero(owners == number)):
                yield which, matrix, self._places[rows[which]]

    def _check(self, rows: Ints) -> None:
        if not len(rows):
            return
        rows = np.sort(rows)
        rows = rows[np.diff(rows, prepend=-1) > 0]  # several times quicker than np.unique, which hashes
        height, owners = max(1, _CHECKED_VALUES // self.dim), self._owners[rows]
        for number, (file, stored) in enumerate(self._digests):
            places = self._places[rows[owners == number]]
            for start in range(0, len(places), height):
                some = places[start : start + height]
                check_rows(file, self._maps[number][some], some, stored)
        self._unchecked[rows] = False

    def take(self, rows: Ints) -> Floats:
        taken = np.empty((len(rows), self.dim), np.float32)
        for which, matrix, places in self.locate(rows):
            taken[which] = matrix[places]
        return taken

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        return Subset(self, np.arange(start, stop)).blocks(0, stop - start)


@dataclass(frozen=True, eq=False)
class Subset:
    """Some rows of a source, in rising order."""

    source: VectorSource
    rows: Ints

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def dim(self) -> int:
        return self.source.dim

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        rows, height = self.rows[start:stop], max(1, BLOCK_VALUES // self.dim)
        if isinstance(self.source, MappedVectors):
            yield from (self.source.take(rows[first : first + height]) for first in range(0, len(rows), height))
        elif len(rows):
            first = int(rows[0])
            for block in self.source.blocks(first, int(rows[-1]) + 1):
                low, high = np.searchsorted(rows, [first, first + len(block)])
                if low < high:
                    yield block[rows[low:high] - first]
                first += len(block)
