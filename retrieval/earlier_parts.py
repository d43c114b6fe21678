"""The vectors that an embeddings folder already holds, and which of them still fit their images' files."""

import errno
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.storage import Location, atomic_file, concurrently
from arcray.retrieval.arrays import Bools, Floats, Ints, positions, text
from arcray.retrieval.files import open_parquet
from arcray.retrieval.part_errors import reading
from arcray.retrieval.part_files import STAMPS_PREFIX, Part

_UNKNOWN = -2
"""The change time of a file that was embedded before those were recorded."""


class Stamps(NamedTuple):
    """For each image, what changes when its file does."""

    text: pa.Array
    """The path, size and modification time, and whatever else decides the vector."""
    changed: Ints
    """The file's change time, which no copy can bring along. 0 in a bucket, and -1 if there is no file."""

    @property
    def missing(self) -> Bools:
        return np.equal(self.changed, -1)


def stamps_name(key: str) -> str:
    return f"{STAMPS_PREFIX}{key}.parquet"


def write_stamps(file: Location, ids: pa.Array, stamps: Stamps) -> None:
    """Beside the parts, so that those keep the columns that users read."""
    table = pa.table({"id": ids, "stamp": stamps.text, "changed": stamps.changed})
    with atomic_file(file) as draft:
        pq.write_table(table, draft, compression="zstd", use_dictionary=False)


def read_columns(file: Location, names: Sequence[str]) -> pa.Table:
    """These columns as text, null where the file has none. No rows if the file is missing or damaged."""
    table = pa.table({})
    try:
        with open_parquet(file) as parquet:
            table = parquet.read([name for name in names if name in parquet.schema_arrow.names])
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT):  # Parquet's own errors have no number
            raise UserError(f"Cannot read {file}: {error}") from error
    absent = pa.nulls(len(table))
    return pa.table({name: text(table[name] if name in table.column_names else absent) for name in names})


def images_in(files: Sequence[Location]) -> list[pa.Table]:
    """The `id` and `path` of each part's rows."""
    return concurrently(lambda file: read_columns(file, ["id", "path"]), files)


class EarlierParts:
    """Matches `images` with the rows of `parts`, which come oldest first, each with the key of its job's stamps.

    `inputs` is the key under which a job on the same files would have stored no change times.
    """

    def __init__(self, parts: Sequence[tuple[Part, str]], images: pa.Table, stamps: Stamps, inputs: str) -> None:
        self._files = [part.file for part, _ in parts]
        tables = images_in(self._files)
        self._starts = np.cumsum([0, *map(len, tables)])
        stored = pa.concat_tables(tables)
        theirs = self._stored_stamps(parts, stored["id"], (inputs, text(images["id"]), stamps.text))

        self._rows = np.full(len(images), -1)
        """For each image, its row in all the parts together, or -1."""
        same = self._match(stamps.text, theirs.text, np.arange(len(images)))
        self._match(text(images["path"]), text(stored["path"]), np.flatnonzero(~same))
        rows, changed = self._rows[same], stamps.changed[same]
        written = np.repeat(concurrently(_written_ns, self._files), np.diff(self._starts))
        recorded = theirs.changed[rows]
        same[same] = np.where(recorded == _UNKNOWN, changed <= written[rows], changed == recorded)

        self.held = self._rows >= 0
        """The images that have a vector, perhaps of an earlier file at their path."""
        away = self.held & stamps.missing
        self.usable = same | away
        """Those that need not or cannot be read again."""
        # An absent file keeps its old stamp, so that its return costs nothing.
        kept_text = theirs.text.take(pa.array(self._rows, mask=~away))
        kept_changed = stamps.changed.copy()
        kept_changed[away] = theirs.changed[self._rows[away]]
        self.stamps = Stamps(pc.coalesce(kept_text, stamps.text), kept_changed)
        """Of the files that the images' vectors come from."""

    def _match(self, ours: pa.Array, theirs: pa.Array, images: Ints) -> Bools:
        """Give each of `images` the newest stored row with its value, and say which of them have one."""
        found = positions(ours.take(images), theirs[::-1]) if len(images) else images
        self._rows[images[found >= 0]] = len(theirs) - 1 - found[found >= 0]
        return found >= 0

    def _stored_stamps(
        self, parts: Sequence[tuple[Part, str]], ids: pa.ChunkedArray, unrecorded: tuple[str, pa.Array, pa.Array]
    ) -> Stamps:
        """The stamp of each stored row. Its text is null if the vector is not known to come from that file."""
        files = [part.file.with_name(stamps_name(key)) for part, key in parts]
        columns = []
        for file, run in groupby(range(len(parts)), files.__getitem__):
            numbers = list(run)
            known = read_columns(file, ["id", "stamp", "changed"])
            if not len(known) and file.name == stamps_name(unrecorded[0]):
                known = pa.table([*unrecorded[1:], pa.nulls(len(unrecorded[1]), pa.string())], schema=known.schema)
            own = text(ids[self._starts[numbers[0]] : self._starts[numbers[-1] + 1]])
            rows = positions(own, text(known["id"]))
            rows[positions(own, text([name for n in numbers for name, _ in parts[n][0].stale])) >= 0] = -1
            columns.append(known.take(pa.array(rows, mask=rows < 0)))
        found = pa.concat_tables(columns)
        return Stamps(text(found["stamp"]), found["changed"].cast(pa.int64()).fill_null(_UNKNOWN).to_numpy())

    def take(self, images: Ints, dim: int) -> Floats:
        """Their stored vectors, bit for bit."""
        vectors, rows = np.empty((len(images), dim), np.float32), self._rows[images]
        owners = np.searchsorted(self._starts, rows, "right") - 1
        for owner in np.unique(owners):
            with reading(self._files[owner]), open_parquet(self._files[owner]) as parquet:
                sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
                edges, wanted = self._starts[owner] + np.cumsum([0, *sizes]), np.flatnonzero(owners == owner)
                groups = np.searchsorted(edges, rows[wanted], "right") - 1
                for group in np.unique(groups).tolist():
                    column, some = parquet.read_row_group(group, ["embedding"])[0], wanted[groups == group]
                    stored = column.combine_chunks().flatten().to_numpy().reshape(-1, dim)
                    vectors[some] = stored[rows[some] - edges[group]]
        return vectors


def _written_ns(file: Location) -> int:
    return file.stat().st_mtime_ns + (0 if isinstance(file, Path) else 10**9)  # a bucket gives whole seconds
