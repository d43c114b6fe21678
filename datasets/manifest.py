"""The manifest: one Arrow table that lists a data set's photos, whatever layout they came in."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.core.errors import UserError, suggest
from arcray.core.fingerprint import fingerprint

IMAGE_COLUMNS = ["id", "path", "label"]
SUBSET_PREFIX = "subset:"

_STAT_THREADS = 16
_STAT_ROWS = 2048
_PROBES = 50


@dataclass(frozen=True, eq=False)
class Data:
    """One data set.

    `manifest` has the text columns `id`, `path` (absolute), `label` (null if unknown) and `split` (`train`, `query` or
    `gallery`), and may have boolean columns `subset:NAME` on training rows.
    """

    name: str | None
    manifest: pa.Table
    same_set: bool = False
    """The queries are the gallery too, so each is left out of its own results."""
    gallery_is_train: bool = False
    truth: Path | None = None
    """GLDv2's retrieval solution. Without one, photos match when their labels do."""
    is_gldv2: bool = False
    notes: tuple[str, ...] = ()
    """What the user should be told about how the data was read."""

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
        return self.manifest.select(IMAGE_COLUMNS).filter(mask)


def image_table(ids: pa.Array, paths: pa.Array, labels: pa.Array | None = None) -> pa.Table:
    """The table of id, path and label. An empty label becomes null."""
    known = pa.nulls(len(ids), pa.string()) if labels is None else pc.if_else(pc.equal(labels, ""), None, labels)
    return pa.table([ids, paths, known], names=IMAGE_COLUMNS)


def join_splits(splits: Mapping[str, pa.Table]) -> pa.Table:
    """The manifest of these image tables. A flag column that only some have is null in the others."""
    parts = [table.append_column("split", pa.repeat(split, len(table))) for split, table in splits.items()]
    return pa.concat_tables(parts, promote_options="default")


def check_images(table: pa.Table, source: str) -> None:
    """Refuse a listed set that is empty, repeats an id, or points to the wrong place. Only a few files are probed."""
    if not len(table):
        raise UserError(f"{source} lists no images. Add a row for each photo.")
    if pc.count_distinct(table["id"]).as_py() < len(table):
        counts = pc.value_counts(table["id"])
        first = counts.filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise UserError(
            f"{source} lists the id '{first['values']}' {first['counts']} times. "
            "Remove the repeated rows, or give each its own id."
        )
    paths = [table["path"][row].as_py() for row in range(0, len(table), max(1, len(table) // _PROBES))]
    if all(_size_and_time(path) == (-1, -1) for path in paths):
        raise UserError(
            f"{source}: none of the {len(paths)} images tried exists, such as {paths[0]}. "
            "Move the photos there, or correct the list. Relative paths start at the table's folder."
        )


@dataclass(frozen=True)
class Survey:
    fingerprint: str
    """Of the ids, paths and labels in order, and of each file's size and modification time."""
    photos: str
    """The same without paths and times, which copying changes."""
    missing: list[str]
    """The paths where there is no file."""


def survey_images(table: pa.Table) -> Survey:
    def look(start: int) -> tuple[str, str, list[str]]:
        part = table.select(IMAGE_COLUMNS).slice(start, _STAT_ROWS).to_pydict()
        sizes, times = zip(*map(_size_and_time, part["path"]), strict=True)
        missing = [path for path, size in zip(part["path"], sizes, strict=True) if size < 0]
        return fingerprint(part["id"], part["label"], sizes), fingerprint(part["path"], times), missing

    # Threads hide the round trip of each stat on a network file system.
    with ThreadPoolExecutor(_STAT_THREADS) as pool:
        parts = list(pool.map(look, range(0, len(table), _STAT_ROWS)))
    photos, missing = fingerprint([part[0] for part in parts]), [path for part in parts for path in part[2]]
    return Survey(fingerprint(photos, [part[1] for part in parts]), photos, missing)


def images_fingerprint(table: pa.Table) -> str:
    return survey_images(table).fingerprint


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116 (building a Path would cost more than the call)
    except (OSError, ValueError):
        return -1, -1
    return status.st_size, status.st_mtime_ns
