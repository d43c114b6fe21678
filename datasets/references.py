"""What the manifest's `path` says: a file or a part of one, and perhaps a crop box.

    photo.jpg                            a whole file
    shard.tar<NUL>#bytes=1536+48211      a range of bytes
    shard.parquet<NUL>#row=3:17:image    a row group, a row in it, and a column
    shard.tar<NUL>#bad=truncated         an image that is known to be bad
    photo.jpg<NUL>#box=10,20,300,400     any of those, then left, top, right and bottom in the upright image

No file name holds a NUL, so a plain path is never mistaken for more.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Box = tuple[float, float, float, float]

MAX_FILE_BYTES = 2**30

_MARK = "\0#"
_SCHEMES = ("s3://", "gs://")
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|-?inf"
PLACE = r"bytes=\d{1,18}\+\d{1,18}|row=\d{1,9}:\d{1,18}:[^\x00]*|bad=[^\x00]+"
"""Where an image is in its shard."""
_FORM = re.compile(
    r"([^\0]*)(?:\0#bytes=(\d{1,18})\+(\d{1,18})|\0#row=(\d{1,9}):(\d{1,18}):([^\0]*)|\0#bad=([^\0]+))?"
    rf"(?:\0#box=((?:(?:{_NUMBER}),){{3}}(?:{_NUMBER})))?"
)


class BadImage(Exception):
    """A reference gives no image. The message is a short reason."""


class Cell(NamedTuple):
    group: int
    row: int
    column: str


class Reference(NamedTuple):
    file: str
    span: tuple[int, int] | None = None
    """Offset and length."""
    cell: Cell | None = None
    box: Box | None = None
    fault: str | None = None


def parse(path: str) -> Reference:
    """Text of no known form is taken as a file's name, and so turns out to be missing."""
    found = _FORM.fullmatch(path) if _MARK in path else None
    if found is None:
        return Reference(path)
    file, offset, length, group, row, column, fault, box = found.groups()
    left, top, right, bottom = map(float, (box or "0,0,0,0").split(","))
    return Reference(
        file,
        (int(offset), int(length)) if offset else None,
        Cell(int(group), int(row), column) if group else None,
        (left, top, right, bottom) if box else None,
        fault,
    )


def shown(path: str) -> str:
    """A reference as people should see it, in a message or a text file."""
    return path.replace("\0", "")


def file_of(path: str) -> str:
    return path.partition(_MARK)[0]


def is_remote(path: str) -> bool:
    return path.startswith(_SCHEMES)


def are_remote(paths: pa.ChunkedArray) -> NDArray[np.bool_]:
    return np.asarray(pc.or_(*(pc.starts_with(paths, scheme) for scheme in _SCHEMES)))


def files_of(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_element(pc.split_pattern(paths, _MARK, max_splits=1), 0)


def places_of(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null for a whole file."""
    return pc.struct_field(pc.extract_regex(paths, rf"\x00#(?P<place>{PLACE})"), "place")


def with_places(files: pa.ChunkedArray, places: pa.ChunkedArray) -> pa.ChunkedArray:
    """An empty place means the whole file."""
    return pc.if_else(pc.equal(places, ""), files, pc.binary_join_element_wise(files, places, _MARK))


def faults(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """The reason of each image that is known to be bad; null for the others."""
    return pc.struct_field(pc.extract_regex(paths, r"\x00#bad=(?P<reason>[^\x00]+)"), "reason")


def check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise BadImage(f"over the limit of {MAX_FILE_BYTES:,} bytes")


def row_groups(paths: pa.ChunkedArray) -> NDArray[np.int64] | None:
    """Each image's Parquet row group, numbered as they first come, or -1. None if no image is in one."""
    if not pc.any(pc.match_substring_regex(paths, r"\x00#row=")).as_py():
        return None
    groups = pc.struct_field(pc.extract_regex(paths, r"(?s)^(?P<group>.*?\x00#row=\d+):"), "group")
    return np.asarray(pc.index_in(groups, pc.unique(groups).drop_null()).fill_null(-1), dtype=np.int64)


def with_boxes(paths: pa.Array, left: pa.Array, top: pa.Array, right: pa.Array, bottom: pa.Array) -> pa.Array:
    """`paths`, cropped to boxes in pixels of the upright image. A row with a null keeps its whole image."""
    sides = [pc.cast(pc.cast(side, pa.float64()), pa.string()) for side in (left, top, right, bottom)]
    boxed = pc.binary_join_element_wise(paths, pc.binary_join_element_wise(*sides, ","), f"{_MARK}box=")
    return pc.coalesce(boxed, paths)


def with_box(path: str, box: Box | None) -> str:
    return f"{path}{_MARK}box={','.join(map(repr, box))}" if box else path


def in_span(file: str, offset: int, length: int) -> str:
    return f"{file}{_MARK}bytes={offset}+{length}"


def at_fault(file: str, reason: str) -> str:
    return f"{file}{_MARK}bad={shown(reason)}"


def in_cells(file: str, groups: pa.Array, rows: pa.Array, column: str) -> pa.Array:
    cells = pc.binary_join_element_wise(groups.cast(pa.string()), rows.cast(pa.string()), column, ":")
    return pc.binary_join_element_wise(file, cells, f"{_MARK}row=")
