"""Array types, and the few operations on id and label columns that the whole folder shares."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.core.errors import UserError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
Column = Any
"""An Arrow array, a NumPy array or a list."""


def text(values: Column) -> pa.Array:
    """One contiguous Arrow array of strings. Integers become their digits."""
    column = (values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)).cast(pa.string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def positions(values: Column, within: pa.Array) -> Ints:
    """Where each value first occurs in `within`; -1 if it is absent or null."""
    return np.asarray(pc.index_in(values, value_set=within, skip_nulls=True).fill_null(-1), dtype=np.int64)


def encode(values: Column) -> tuple[Ints, pa.Array]:
    """A code for each value (-1 for null), and the distinct values that the codes index."""
    encoded = text(values).dictionary_encode()
    return np.asarray(encoded.indices.fill_null(-1), dtype=np.int64), encoded.dictionary


def examples(values: pa.Array) -> str:
    """The first few values, for a message."""
    shown = ", ".join(repr(value) for value in values[:3].to_pylist())
    return shown if len(values) <= 3 else f"{shown} and {len(values) - 3:,} more"


def check_ids(ids: pa.Array, where: object) -> None:
    """Refuse empty and repeated ids."""
    empty = pc.indices_nonzero(pc.equal(ids, "").fill_null(True))
    if len(empty):
        raise UserError(f"{where}: row {empty[0].as_py() + 1:,} has no id. Give every row one.")
    counts = ids.value_counts()
    if len(counts) < len(ids):
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        raise UserError(f"{where} repeats the id {examples(repeated)}. Keep one row for each id.")
