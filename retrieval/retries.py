"""Which images deserve another try: those whose read error has passed."""

import errno
import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from arcray.core.storage import locate, read_many
from arcray.retrieval.arrays import Bools, Ints, positions, text

_PASSING_REASONS = {"missing", *(os.strerror(code).lower() for code in errno.errorcode)}
"""What the system said about the file, as opposed to what the decoder or the model said about its contents."""


def can_be_read(paths: pa.ChunkedArray) -> Bools:
    """Whether each image's file opens now."""
    files = [path.partition("\0")[0] for path in paths.to_pylist()]  # without its crop box or place in a shard
    distinct = list(set(files))
    starts = dict(zip(distinct, read_many([(locate(file), 0, 1) for file in distinct]), strict=True))
    return np.array([isinstance(starts[file], bytes) for file in files], bool)


def rows_to_retry(images: pa.Table, failures: Sequence[Sequence[str]]) -> Ints:
    """The rows of `images` that failed, as (id, reason), for a read error that has since passed."""
    ids = [name for name, reason in failures if reason in _PASSING_REASONS]
    rows = positions(text(ids), text(images["id"])) if ids else np.zeros(0, np.int64)
    rows = rows[rows >= 0]
    return rows[can_be_read(images["path"].take(rows))] if "path" in images.column_names else rows
