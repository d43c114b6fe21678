"""The manifest: one Arrow table that lists a data set's photos, whatever layout they came in."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.core.errors import UserError, suggest
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location, locate, stat_many
from arcray.core.tables import release_memory
from arcray.datasets.references import are_remote, file_of, files_of, is_remote, shown

IMAGE_COLUMNS = ["id", "path", "label"]
SUBSET_PREFIX = "subset:"

_STAT_THREADS = 16
_STAT_ROWS = 2048
_PROBES = 50
_MISSING = -1, -1, -1
_one_at_a_time = threading.Lock()
_LISTED_FILES = 200_000
_collected: ContextVar[dict[str, int] | None] = ContextVar("repeats", default=None)


@dataclass(frozen=True, eq=False)
class Data:
    """One data set.

    `manifest` has the text columns `id`, `path` (an absolute reference), `label` (null if unknown) and `split`
    (`train`, `query` or `gallery`), and may have boolean columns `subset:NAME` on training rows.
    """

    name: str | None
    manifest: pa.Table
    same_set: bool = False
    """The queries are the gallery too, so each is left out of its own results."""
    gallery_is_train: bool = False
    truth: Location | None = None
    """GLDv2's retrieval solution. Without one, photos match when their labels do."""
    is_gldv2: bool = False
    notes: tuple[str, ...] = ()
    """What the user should be told about how the data was read."""
    protocol: str = "plain"
    """The benchmark whose rules score it."""

    @cached_property
    def train(self) -> pa.Table:
        return self._where(self._in_split("train"))

    @cached_property
    def queries(self) -> pa.Table | None:
        return self._where(self._in_split("query")) or None

    @cached_property
    def gallery(self) -> pa.Table | None:
        if self.same_set:
            return self.queries
        return self.train if self.gallery_is_train else self._where(self._in_split("gallery")) or None

    @property
    def subsets(self) -> tuple[str, ...]:
        names = self.manifest.column_names
        return tuple(name.removeprefix(SUBSET_PREFIX) for name in names if name.startswith(SUBSET_PREFIX))

    def subset(self, name: str) -> pa.Table:
        return self.train.filter(self.subset_mask(name))

    def subset_mask(self, name: str) -> NDArray[np.bool_]:
        """For each row of `train`, whether it is in the subset."""
        if name not in self.subsets:
            advice = suggest(name, self.subsets) if self.subsets else "It has no subsets, so use the whole set."
            raise UserError(
                f"{f'Data set {self.name!r}' if self.name else 'The data'} has no subset '{name}'. {advice}"
            )
        return np.asarray(self.manifest[SUBSET_PREFIX + name].filter(self._in_split("train")).fill_null(False))

    def _in_split(self, split: str) -> pa.ChunkedArray:
        return pc.equal(self.manifest["split"], split)

    def _where(self, mask: pa.ChunkedArray) -> pa.Table:
        chosen = np.asarray(mask.fill_null(False))
        count, first = int(chosen.sum()), int(chosen.argmax()) if len(chosen) else 0
        # A small slice would carry the whole table along to the workers.
        if count <= len(chosen) / 2 or not chosen[first : first + count].all():
            return self.manifest.select(IMAGE_COLUMNS).filter(mask)
        return self.manifest.select(IMAGE_COLUMNS).slice(first, count)  # millions of rows are held only once


def image_table(ids: pa.Array, paths: pa.Array, labels: pa.Array | None = None) -> pa.Table:
    """The table of id, path and label. An empty label becomes null."""
    known = pa.nulls(len(ids), pa.string()) if labels is None else pc.if_else(pc.equal(labels, ""), None, labels)
    return pa.table([ids, paths, known], names=IMAGE_COLUMNS)


def constant(text: str, table: pa.Table) -> pa.ChunkedArray:
    """A column for `table`, whose chunks all share one piece of memory."""
    lengths = [len(chunk) for chunk in table["path"].chunks]
    longest = pa.repeat(text, max(lengths, default=0))
    return pa.chunked_array([longest[:length] for length in lengths], pa.string())


def join_splits(splits: Mapping[str, pa.Table]) -> pa.Table:
    """The manifest of these image tables. A flag column that only some have is null in the others."""
    parts = [table.append_column("split", constant(split, table)) for split, table in splits.items()]
    return pa.concat_tables(parts, promote_options="default")


def repeats(ids: pa.ChunkedArray) -> pa.StructArray:
    """The `values` that come more than once, and their `counts`."""
    counts = pc.value_counts(ids)
    return counts.filter(pc.greater(counts.field("counts"), 1))


@contextmanager
def collecting_repeats() -> Iterator[dict[str, int]]:
    """Inside, `check_images` does not refuse repeated ids, but puts each here with its count."""
    found: dict[str, int] = {}
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def check_images(table: pa.Table, source: str) -> None:
    """Refuse a listed set that is empty, repeats an id, or points to the wrong place. Only a few files are probed."""
    if not len(table):
        raise UserError(f"{source} lists no images. Add a row for each photo.")
    release_memory()
    repeated, collected = repeats(table["id"]), _collected.get()
    release_memory()
    if collected is not None:
        collected.update((each["values"], each["counts"]) for each in repeated.to_pylist())
    elif len(repeated):
        first = repeated[0].as_py()
        raise UserError(
            f"{source} lists the id '{first['values']}' {first['counts']} times. "
            "Remove the repeated rows, or give each its own id."
        )
    paths = [table["path"][row].as_py() for row in range(0, len(table), max(1, len(table) // _PROBES))]
    if all(_status(file_of(path)) == _MISSING for path in paths):
        raise UserError(
            f"{source}: none of the {len(paths)} images tried exists, such as {shown(paths[0])}. "
            "Move the photos there, or correct the list. Relative paths start at the table's folder."
        )


@dataclass(frozen=True)
class Survey:
    fingerprint: str
    """Of the ids, paths and labels in order, and of each file's size and modification time."""
    photos: str
    """The same without paths and times, which copying changes."""
    version: str
    """`fingerprint` with each file's change time, which also tells a file that was replaced under its size and time.

    It also changes with a file's owner or mode. So it decides what is computed again, and never what is refused.
    """
    missing: list[str]
    """The paths where there is no file."""
    files: NDArray[np.int64] | None = None
    """On request, the size and modification time of each image's file."""
    changed: NDArray[np.int64] | None = None
    """On request, its change time: 0 in a bucket, where nothing can set a file's time, and -1 if it is missing."""


def survey_images(table: pa.Table, *, each_file: bool = False) -> Survey:
    stats = np.empty((len(table), 3), np.int64) if each_file else None
    listed = _listed_in_buckets(table["path"])

    def look(start: int) -> tuple[str, str, str, list[str]]:
        ids, paths, labels = (table[name].slice(start, _STAT_ROWS).to_pylist() for name in IMAGE_COLUMNS)
        files, inside = paths, []
        if "\0" in "".join(paths):  # which part of a file it is belongs to the photo, and not to its place
            files = list(map(file_of, paths))
            inside = [[path[len(file) :] for path, file in zip(paths, files, strict=True)]]
        if listed is not None:
            known = zip(files, listed[start : start + _STAT_ROWS].tolist(), strict=True)
            found = [status if is_remote(file) else _status(file) for file, status in known]
        elif inside:
            distinct = list(set(files))
            found = list(map(dict(zip(distinct, _statuses(distinct), strict=True)).__getitem__, files))
        else:
            found = _statuses(files)
        if stats is not None:
            stats[start : start + _STAT_ROWS] = found
        sizes, times, changed = zip(*found, strict=True)
        missing = [path for path, size in zip(paths, sizes, strict=True) if size < 0]
        return fingerprint(ids, labels, sizes, *inside), fingerprint(paths, times), fingerprint(changed), missing

    with ThreadPoolExecutor(_STAT_THREADS) as pool:  # more than cores, since a network file system makes them wait
        parts = list(pool.map(look, range(0, len(table), _STAT_ROWS)))
    photos = fingerprint([part[0] for part in parts])
    places = fingerprint(photos, [part[1] for part in parts])
    version = fingerprint(places, [part[2] for part in parts])
    missing = [path for part in parts for path in part[3]]
    if stats is None:
        return Survey(places, photos, version, missing)
    return Survey(places, photos, version, missing, stats[:, :2], stats[:, 2])


def _listed_in_buckets(paths: pa.ChunkedArray) -> NDArray[np.int64] | None:
    """The `_status` of each path's file, where that is in a bucket. None if none is."""
    remote = are_remote(paths)
    if not remote.any():
        return None
    files = files_of(paths if remote.all() else paths.filter(remote))
    distinct = pc.unique(files)
    folders = pc.replace_substring_regex(distinct, "[^/]*$", "").dictionary_encode().indices.to_numpy()
    order = np.argsort(folders, kind="stable")
    # Some folders at a time, which bounds the memory, and each of them whole, so that it is listed once.
    cuts = np.unique([*np.searchsorted(folders[order], folders[order[::_LISTED_FILES]]), len(order)])
    found = np.empty((len(distinct), 3), np.int64)
    for start, stop in pairwise(cuts.tolist()):
        stats = stat_many([locate(file) for file in distinct.take(order[start:stop]).to_pylist()])
        found[order[start:stop]] = [(*stat, 0) if stat else _MISSING for stat in stats]
    listed = np.zeros((len(paths), 3), np.int64)
    listed[remote] = found[np.asarray(pc.index_in(files, distinct))]
    return listed


def _statuses(files: Sequence[str]) -> list[tuple[int, int, int]]:
    """The `_status` of local files.

    Arrow waits for the storage without the GIL, which threads would fight over at each `os.stat`. It gives no change
    time, so one thread at a time then reads that from the system's cache.
    """
    from pyarrow.fs import LocalFileSystem

    with suppress(OSError, ValueError):  # one that cannot be reached fails them all
        LocalFileSystem().get_file_info(files)
    with _one_at_a_time:
        return list(map(_status, files))


def _status(file: str) -> tuple[int, int, int]:
    """A file's size, modification time and change time."""
    try:
        if is_remote(file):
            stored = locate(file).stat()
            return stored.st_size, stored.st_mtime_ns, 0
        status = os.stat(file)  # noqa: PTH116 (building a Path would cost more than the call)
    except (OSError, ValueError):
        return _MISSING
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
