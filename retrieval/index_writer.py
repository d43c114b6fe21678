"""Changing a stored index. Nothing that is written counts until `commit` replaces the record."""

import re
import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from arcray.core.progress import bar
from arcray.core.storage import Location, atomic_file, concurrently, list_files, write_record
from arcray.retrieval.arrays import Bools
from arcray.retrieval.embeddings import Embeddings, Meta, read_column
from arcray.retrieval.hnsw import link, stored_rows
from arcray.retrieval.index_files import (
    CODE_DIGEST,
    CODES,
    DIGEST,
    GRAPH,
    INDEX_FILE,
    TABLE,
    VECTORS,
    Approximation,
    IndexVectors,
    Segment,
    digests,
)
from arcray.retrieval.ivf import Quantiser
from arcray.retrieval.vectors import VectorSource

_SEGMENT_BYTES = 2**29
_WASTE = 1 / 4
"""A segment is rewritten when this share of its rows has been removed."""
_OUR_FILE = re.compile(r"(segment|removed|quantiser)-[0-9a-f]{16}\.\w+")


def rows_of(embeddings: Embeddings, columns: Sequence[str]) -> pa.Table:
    """These columns, null where the set has no such one."""
    absent = pa.nulls(embeddings.count, pa.string())
    return pa.table({name: embeddings.column(name) if name in embeddings.columns else absent for name in columns})


def started(folder: Location, dim: int, memory: float | None, quantiser: Quantiser | None, k: int) -> IndexVectors:
    """An index without rows. If it is approximate, it still has to be tuned."""
    if quantiser is None:
        return IndexVectors(folder, (), dim, None, memory)
    name = _write_arrays(folder, "quantiser", asdict(quantiser))
    lists, code_bytes = len(quantiser.centres), quantiser.code_bytes
    untuned = Approximation("ivf-pq", k, probes=1, shortlist=k, quantiser=name, lists=lists, code_bytes=code_bytes)
    return IndexVectors(folder, (), dim, untuned, memory)


def extended(index: IndexVectors, source: VectorSource, table: pa.Table) -> IndexVectors:
    return _counting(replace(index, segments=(*index.segments, *_write_segments(index, source, table))), source.count)


def reduced(index: IndexVectors, unwanted: Bools) -> IndexVectors:
    """Without the rows that are marked. They stay in their segments' files until `tidied` rewrites those."""
    segments = []
    for segment, gone in zip(index.segments, np.split(unwanted, np.cumsum(index.counts)[:-1]), strict=True):
        live = segment.live.copy()
        live[segment.live] = ~gone
        if not gone.any():
            segments.append(segment)
        elif live.any():
            removed = _write_arrays(index.folder, "removed", {"live": np.packbits(live)})
            segments.append(Segment(segment.name, live, removed))
    return _counting(replace(index, segments=tuple(segments)), int(unwanted.sum()))


def tidied(index: IndexVectors, columns: Sequence[str]) -> IndexVectors:
    """The same rows in the same order, with wasteful segments rewritten and small neighbours joined.

    Only those of like size are joined, so a row is rewritten a logarithmic number of times however often rows come.
    """
    runs: list[IndexVectors] = []
    for segment in index.segments:
        run = replace(index, segments=(segment,))
        while runs and runs[-1].count <= 2 * run.count and runs[-1].count + run.count <= _segment_rows(index):
            run = replace(index, segments=(*runs.pop().segments, *run.segments))
        runs.append(run)
    segments: list[Segment] = []
    for run in runs:
        if len(run.segments) == 1 and run.count > (1 - _WASTE) * len(run.live):
            segments += run.segments
        else:
            segments += _write_segments(index, run, pa.table({name: read_column(run, name) for name in columns}))
    return replace(index, segments=tuple(segments))


def write_graphs(index: IndexVectors, segments: Sequence[Segment]) -> None:
    with bar("Linking", sum(len(segment.live) for segment in segments)) as shown:
        for segment in segments:
            _save(index.folder / (segment.name + GRAPH), link(stored_rows(index, segment)))
            shown.advance(len(segment.live))


def commit(
    index: IndexVectors, meta: Meta, columns: Sequence[str], target: float, earlier: IndexVectors | None
) -> None:
    """Publish `index`. The files of the `earlier` one stay until the next change, for searches that are under way."""
    fields = {**asdict(meta), "count": index.count, "columns": list(columns), "target": target, **index.fields()}
    write_record(index.folder / INDEX_FILE, "index", fields)
    needed = index.names() | (earlier.names() if earlier else set())
    ours = filter(_OUR_FILE.fullmatch, list_files(index.folder, recursive=False))
    concurrently(lambda name: (index.folder / name).unlink(missing_ok=True), set(ours) - needed)


def _counting(index: IndexVectors, rows: int) -> IndexVectors:
    before = index.approximation
    return replace(index, approximation=replace(before, changed=before.changed + rows) if before else None)


def _segment_rows(index: IndexVectors) -> int:
    return max(1, _SEGMENT_BYTES // (index.dim * 4))


def _write_arrays(folder: Location, kind: str, arrays: dict[str, Any]) -> str:
    name = f"{kind}-{secrets.token_hex(8)}.npz"
    _save(folder / name, arrays)
    return name


def _save(path: Location, arrays: dict[str, Any]) -> None:
    with atomic_file(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _write_segments(index: IndexVectors, source: VectorSource, table: pa.Table) -> list[Segment]:
    quantiser, segments = Quantiser.of(index) if index.method == "ivf-pq" else None, []
    with bar("Indexing", source.count) as shown:
        for start in range(0, source.count, _segment_rows(index)):
            rows, name = table.slice(start, _segment_rows(index)), f"segment-{secrets.token_hex(8)}"
            found: dict[str, list[NDArray[np.uint64]]] = defaultdict(list)
            with ExitStack() as stack:
                suffixes = [VECTORS, TABLE, *([CODES] if quantiser else [])]
                drafts = {
                    suffix: stack.enter_context(atomic_file(index.folder / (name + suffix))) for suffix in suffixes
                }
                files = {suffix: stack.enter_context(draft.open("wb")) for suffix, draft in drafts.items()}
                for block in source.blocks(start, start + len(rows)):
                    files[VECTORS].write(np.ascontiguousarray(block, "<f4").data)
                    found[DIGEST].append(digests([block]))
                    if quantiser:
                        codes = quantiser.encode(block)
                        files[CODES].write(codes.data)
                        found[CODE_DIGEST].append(digests([codes]))
                    shown.advance(len(block))
                for column, parts in found.items():
                    rows = rows.append_column(column, pa.array(np.concatenate(parts)))
                pq.write_table(rows, files[TABLE], write_page_checksum=True)
            segments.append(Segment(name, np.ones(len(rows), bool)))
    if index.method == "hnsw":
        write_graphs(index, segments)
    return segments
