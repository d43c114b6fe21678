"""What the readers of truth and result files share: columns, space-separated lists and format versions."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.storage import Location, open_read
from arcray.retrieval.arrays import Ints, examples, text

_FORMAT_VERSION = 1


def stamp(kind: str) -> dict[str, str]:
    """Parquet metadata that names one of our formats."""
    return {"format": f"arcray.{kind}", "format_version": str(_FORMAT_VERSION)}


@contextmanager
def open_parquet(path: Location) -> Iterator[pq.ParquetFile]:
    """Reads little beyond the columns that are asked for."""
    with (
        nullcontext(path) if isinstance(path, Path) else open_read(path) as source,
        pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as parquet,
    ):
        yield parquet


def split_lists(cells: pa.Array) -> tuple[Ints, Ints, pa.Array]:
    """For every word in a column of space-separated lists: its row, its place in that list, and the word."""
    trimmed = pc.utf8_trim_whitespace(cells)
    lists = pc.utf8_split_whitespace(pc.if_else(pc.equal(trimmed, ""), None, trimmed))
    rows = np.asarray(pc.list_parent_indices(lists), np.int64)
    return rows, np.arange(len(rows)) - np.asarray(lists.offsets)[rows], text(lists.flatten())


def numbers(cells: pa.Array, kind: pa.DataType, owners: pa.Array, where: str) -> pa.Array:
    """A column as finite numbers. `owners` are the ids that a message names."""
    if pa.types.is_string(cells.type):
        valid = pc.match_substring_regex(cells, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    else:
        valid = pc.is_finite(cells)
    bad = pc.invert(valid.fill_null(False))
    if pc.any(bad).as_py():
        first = cells.filter(bad)[0].as_py()
        raise UserError(f"{where} of {examples(owners.filter(bad))} is {first!r}. Write a number, such as 1 or 0.75.")
    try:
        return cells.cast(pa.float64()).cast(kind)
    except pa.ArrowInvalid as error:
        raise UserError(f"{where} must be a whole number: {error}") from error
