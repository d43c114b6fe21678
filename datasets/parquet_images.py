"""The images in a Parquet file, as Hugging Face and img2dataset write them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.storage import Location, open_read
from arcray.core.tables import header_key
from arcray.datasets.folders import has_signature
from arcray.datasets.references import in_cells
from arcray.datasets.sidecars import label_fields
from arcray.datasets.tars import SCHEMA

_IMAGE_FIELDS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_ID_FIELDS = ("id", "image_id", "key")
_BATCH_ROWS = 32
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def holds_images(shard: Location) -> bool:
    with _opened(shard) as file:
        return _image_column(file) is not None


def list_parquet(shard: Location, field: str | None, notes: list[str]) -> tuple[pa.Table, int]:
    """The images, with a null id where the file gives none, and the count of img2dataset's failed downloads."""
    with _opened(shard) as file:
        column = _image_column(file)
        if column is None or not file.metadata.num_rows:
            return SCHEMA.empty_table(), 0
        sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
        groups, rows = np.repeat(np.arange(len(sizes)), sizes), np.concatenate([np.arange(size) for size in sizes])
        paths = in_cells(str(shard), pa.array(groups), pa.array(rows), column)
        ids = _text(file, _ID_FIELDS)
        stored_name = column.removesuffix(".bytes") + ".path"
        if column.endswith(".bytes") and stored_name in _leaves(file):
            paths = pc.coalesce(_outside_files(file, column, stored_name, shard), paths)
        if ids.null_count == len(ids) and stored_name in _leaves(file):
            names = file.read([stored_name], use_threads=False).flatten().column(0).cast(pa.string())
            ids = names if pc.count_distinct(names).as_py() == len(names) else ids
        labels, splits = _text(file, label_fields(field)), _text(file, ["split"])
        notes += _how_it_is_read(file, shard, column.removesuffix(".bytes"), field)
        table = pa.table([ids, paths, labels, splits, pa.nulls(len(ids), pa.string())], schema=SCHEMA)
        if not {"status", "error_message", "url"} <= set(file.schema_arrow.names):
            return table, 0
        fetched = table.filter(pc.equal(_text(file, ["status"]), "success"))
        return fetched, len(table) - len(fetched)


def _how_it_is_read(file: pq.ParquetFile, shard: Location, image: str, field: str | None) -> list[str]:
    """A note, unless every column is used and the labels are in the one that is named for them."""
    label = _column(file, label_fields(field))
    used = {image, label, _column(file, _ID_FIELDS), _column(file, ["split"])}
    unused = [name for name in file.schema_arrow.names if name not in used]
    if not unused and (field or label in (None, "label")):
        return []
    note = f"{shard}: using whole images from the column {image}" + (f", with {label} as the label" if label else "")
    return [f"{note}, and not {', '.join(unused):.500}." if unused else f"{note}."]


def _outside_files(file: pq.ParquetFile, column: str, stored_name: str, shard: Location) -> pa.ChunkedArray:
    """The file of each image that Hugging Face stored as a path in place of its bytes; null for the others."""
    place, parts = _leaves(file).index(column), []
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        counted = group.column(place).statistics
        if counted is None or not counted.null_count:
            parts.append(pa.nulls(group.num_rows, pa.string()))
            continue
        for batch in file.iter_batches(_BATCH_ROWS, [number], [column, stored_name], use_threads=False):
            cells = pa.table(batch).flatten()
            parts += pc.if_else(cells[column].is_null(), cells[stored_name].cast(pa.string()), None).chunks
    names = pa.chunked_array(parts, pa.string())
    absolute = pc.match_substring_regex(names, r"^(/|s3://|gs://)")
    return pc.if_else(absolute, names, pc.binary_join_element_wise(str(shard.parent), names, "/"))


@contextmanager
def _opened(shard: Location) -> Iterator[pq.ParquetFile]:
    try:
        with open_read(shard) as stream:
            yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {shard} as Parquet: {error}. Fetch it again, or move it away.") from error


def _leaves(file: pq.ParquetFile) -> list[str]:
    return [file.schema.column(number).path for number in range(len(file.schema))]


def _image_column(file: pq.ParquetFile) -> str | None:
    """The column of bytes with a usual name, or else the first that starts with an image: not a hash or a vector."""
    columns = {}
    for field in file.schema_arrow:
        if field.type in _BYTES:
            columns[field.name.lower()] = field.name
        elif pa.types.is_struct(field.type) and any(
            each.name == "bytes" and each.type in _BYTES for each in field.type
        ):
            columns[field.name.lower()] = f"{field.name}.bytes"
    if usual := [name for name in _IMAGE_FIELDS if name in columns]:
        return str(columns[usual[0]])
    for column in columns.values():
        first = next(file.iter_batches(16, columns=[column], use_threads=False), None)
        values = pa.table(first).flatten().column(0).drop_null().to_pylist() if first else []
        if any(map(has_signature, values)) or (column.endswith(".bytes") and not values):
            return str(column)
    return None


def _column(file: pq.ParquetFile, names: Sequence[str]) -> str | None:
    """The first of these columns that the file has, as the file spells it."""
    plain = {header_key(field.name): field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)}
    return next((plain[key] for key in map(header_key, names) if key in plain), None)


def _text(file: pq.ParquetFile, names: Sequence[str]) -> pa.ChunkedArray:
    """The first of these columns that the file has, as text; nulls if it has none."""
    name = _column(file, names)
    if name is None:
        return pa.chunked_array([pa.nulls(file.metadata.num_rows, pa.string())])
    values = file.read([name], use_threads=False).column(0)
    # Hugging Face stores a class as its number, or -1 for none, and the names in the file's metadata.
    with suppress(KeyError, TypeError, ValueError, pa.ArrowException):
        classes = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][name]["names"]
        values = pa.chunked_array([classes], pa.string()).take(pc.if_else(pc.less(values, 0), None, values))
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)
