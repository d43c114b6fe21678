"""A stored index: segments that never change, and one record that lists them.

A change writes new files and then replaces the record, so a reader sees the index before it or after it.
"""

import io
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from arcray.core.errors import UserError
from arcray.core.storage import Location, concurrently, open_read, read_record, stat_many
from arcray.retrieval.arrays import Bools, Floats, Ints
from arcray.retrieval.files import open_parquet
from arcray.retrieval.vectors import BLOCK_VALUES

INDEX_FILE = "_index.json"
VECTORS, TABLE, CODES, GRAPH = ".f32", ".parquet", ".codes", ".graph"
DIGEST, CODE_DIGEST = "_digest", "_code_digest"
"""Columns of each segment's table. They tell a damaged row, and a changed vector without reading the stored one."""


def digests(blocks: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    """A number for each vector or code that changes if any bit of it does. It is stored, so the formula must stay."""
    found = []
    for block in blocks:
        words = block if block.dtype == np.uint8 else np.ascontiguousarray(block, "<f4").view("<u4")
        steps = np.arange(1, block.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        weights = (steps ^ steps >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9) | np.uint64(1)
        found.append(np.einsum("nd,d->n", words, weights, dtype=np.uint64))
    return np.concatenate(found)


def stored_digests(file: Location) -> NDArray[np.uint64] | None:
    """Of every row in a segment's file of vectors or codes. None for codes that were written without."""
    table, column = file.with_suffix(TABLE), DIGEST if file.suffix == VECTORS else CODE_DIGEST
    try:
        with open_parquet(table) as parquet:
            return parquet.read([column])[column].to_numpy() if column in parquet.schema_arrow.names else None
    except (OSError, pa.ArrowException) as error:
        raise damaged(table, error) from error


def check_rows(file: Location, rows: NDArray[Any], places: Ints, stored: NDArray[np.uint64] | None) -> None:
    """Refuse `rows`, read from these `places` of `file`, if any is not what was written."""
    if stored is not None and len(wrong := places[digests([rows]) != stored[places]]):
        raise UserError(
            f"{file} is damaged: row {wrong[0] + 1:,} is not what was written. Restore the file, or build the index "
            f"again with `arcray index EMBEDDINGS --out {file.parent}`."
        )


@dataclass(frozen=True, eq=False)
class Segment:
    """The files NAME.f32 (little-endian unit vectors), NAME.parquet and, if approximate, NAME.codes or NAME.graph."""

    name: str
    live: Bools
    """For each stored row, whether it is still in the index."""
    removed: str | None = None
    """The file that holds `live`, a bit for each row, once any has gone."""

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.live))

    def entry(self) -> dict[str, Any]:
        return {"name": self.name, "rows": len(self.live), "removed": self.removed}


@dataclass(frozen=True)
class Approximation:
    """What proposes a search's shortlist, and how hard it must look."""

    method: Literal["ivf-pq", "hnsw"]
    k: int
    probes: int
    """For `k` results: the lists that are scanned, or how far a graph's beam exceeds the shortlist."""
    shortlist: int
    """For `k` results: the rows that are scored again in float32."""
    recall: float = 0
    """Measured at `k`, on rows that had no part in choosing `probes` and `shortlist`."""
    changed: int = 0
    """Rows added or removed since then."""
    quantiser: str | None = None
    """The file that holds IVF-PQ's centres and codebook."""
    lists: int = 0
    code_bytes: int = 0


@dataclass(frozen=True, eq=False)
class IndexVectors:
    """The live rows of an index, numbered in order."""

    folder: Location
    segments: tuple[Segment, ...]
    dim: int
    approximation: Approximation | None = None
    memory: float | None = None
    """GiB that a worker may hold of it."""

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(segment.count for segment in self.segments)

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def files(self) -> tuple[Location, ...]:
        return self.paths(VECTORS)

    @property
    def live(self) -> Bools:
        return np.concatenate([np.zeros(0, bool), *(segment.live for segment in self.segments)])

    @property
    def method(self) -> str:
        return self.approximation.method if self.approximation else "exact"

    @property
    def most_probes(self) -> int:
        assert self.approximation
        return self.approximation.lists or self.count

    def paths(self, suffix: str) -> tuple[Location, ...]:
        return tuple(self.folder / (segment.name + suffix) for segment in self.segments)

    def names(self) -> set[str]:
        """Every file that it needs beside its record."""
        suffixes = [VECTORS, TABLE, *{"exact": [], "ivf-pq": [CODES], "hnsw": [GRAPH]}[self.method]]
        names = {segment.name + suffix for segment in self.segments for suffix in suffixes}
        names |= {segment.removed for segment in self.segments if segment.removed}
        quantiser = self.approximation.quantiser if self.approximation else None
        return names | ({quantiser} if quantiser else set())

    def fields(self) -> dict[str, Any]:
        approximation = asdict(self.approximation) if self.approximation else None
        segments = [segment.entry() for segment in self.segments]
        return {"dim": self.dim, "memory": self.memory, "approximation": approximation, "segments": segments}

    def blocks(self, start: int, stop: int) -> Iterator[Floats]:
        return self._blocks(VECTORS, "<f4", self.dim, start, stop)

    def codes(self, start: int, stop: int) -> Iterator[NDArray[np.uint8]]:
        assert self.approximation
        return self._blocks(CODES, np.uint8, self.approximation.code_bytes, start, stop)

    def spans(self, start: int, stop: int) -> Iterator[tuple[Segment, Ints]]:
        """Each segment that holds some of the rows `start` to `stop`, and their places in its files."""
        for segment, count in zip(self.segments, self.counts, strict=True):
            if max(start, 0) < min(stop, count):
                yield segment, np.flatnonzero(segment.live)[max(start, 0) : stop]
            start, stop = start - count, stop - count

    def _blocks(self, suffix: str, dtype: DTypeLike, width: int, start: int, stop: int) -> Iterator[NDArray[Any]]:
        size, height = np.dtype(dtype).itemsize * width, max(1, BLOCK_VALUES // width)
        for segment, places in self.spans(start, stop):
            path = self.folder / (segment.name + suffix)
            stored = stored_digests(path)
            try:
                with open_read(path) as file:
                    for some in np.split(places, range(height, len(places), height)):
                        file.seek(int(some[0]) * size)
                        block = np.frombuffer(file.read(int(some[-1] + 1 - some[0]) * size), dtype).reshape(-1, width)
                        if not len(block) == len(some) == some[-1] + 1 - some[0]:
                            block = block[some - some[0]]
                        check_rows(path, block, some, stored)
                        yield block
            except (OSError, ValueError, IndexError) as error:
                raise damaged(path, error) from error


def damaged(path: Location, cause: object) -> UserError:
    return UserError(f"Cannot read {path}: {cause}. If the index has just changed, try again; if not, build it anew.")


def read_arrays(path: Location) -> dict[str, NDArray[Any]]:
    """An .npz file, whose checksums are verified."""
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
            return dict(stored)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise damaged(path, error) from error


def read_index(folder: Location) -> tuple[dict[str, Any], IndexVectors]:
    """The record, and the vectors that it lists."""
    record = read_record(folder / INDEX_FILE, "index")
    if "segments" not in record:
        raise UserError(f"{folder} is unfinished. Run the same `arcray index` command again.")

    def segment(entry: dict[str, Any]) -> Segment:
        rows, removed = entry["rows"], entry["removed"]
        live = np.unpackbits(read_arrays(folder / removed)["live"], count=rows) if removed else np.ones(rows)
        return Segment(entry["name"], live.astype(bool), removed)

    try:
        approximation = Approximation(**record["approximation"]) if record["approximation"] else None
        segments = tuple(concurrently(segment, record["segments"]))
        vectors = IndexVectors(folder, segments, record["dim"], approximation, record["memory"])
    except (KeyError, TypeError) as error:
        raise damaged(folder / INDEX_FILE, repr(error)) from error
    for suffix, size in {
        VECTORS: vectors.dim * 4,
        **({CODES: approximation.code_bytes} if approximation and approximation.lists else {}),
    }.items():
        paths = vectors.paths(suffix)
        for path, stat, each in zip(paths, stat_many(paths), segments, strict=True):
            if not stat or stat.st_size != len(each.live) * size:
                raise damaged(path, "it is missing or has the wrong size")
    return record, vectors
