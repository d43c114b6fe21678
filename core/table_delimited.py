"""Tables of plain text, with commas, semicolons, tabs, bars or spaces between their cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv as pacsv

from arcray.core.errors import UserError
from arcray.core.storage import Location, local_copy
from arcray.core.table_formats import Opened, empty_table, with_header
from arcray.core.table_header import HEADER_ROWS, Header, Request, find_header, is_image_name
from arcray.core.table_spaced import spaced_batches, spaced_cells

_DELIMITERS = ",\t;|"
_PADDING = _DELIMITERS + ' \r\n"'
_HEADER_BYTES = 1 << 20


def open_delimited(path: Location, request: Request) -> Opened:
    with path.open("rb") as file:
        start = codecs.getincrementaldecoder("utf-8-sig")().decode(file.read(_HEADER_BYTES))
    if "\0" in start:
        raise UnicodeError
    lines = [line[: csv.field_size_limit()] for line in islice(io.StringIO(start, None), HEADER_ROWS)]
    if not any(line.strip(_PADDING) for line in lines):
        raise empty_table(path)
    delimiters = [max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", line).count) for line in lines]
    rows = [next(csv.reader([line], delimiter=each), []) for line, each in zip(lines, delimiters, strict=True)]
    if spaced := _open_spaced(path, request, lines, rows):
        return spaced
    header = find_header(rows, request, path)
    if header.data_start == len(lines) < HEADER_ROWS:  # Arrow refuses a file that is only its header
        return with_header(header, rows, lambda _: iter(()))
    return with_header(header, rows, partial(_batches, path, header, delimiters[header.row], request.row_bytes))


def _batches(
    path: Location, header: Header, delimiter: str, row_bytes: int, columns: Sequence[int]
) -> Iterator[Sequence[pa.Array]]:
    names = [str(number) for number in range(len(header.names))]
    wanted, last = [names[column] for column in columns], ""
    read = list(dict.fromkeys([*wanted, names[-1]]))
    layout = pacsv.ReadOptions(use_threads=False, block_size=row_bytes, skip_rows=header.data_start, column_names=names)
    as_text = pacsv.ConvertOptions(column_types=dict.fromkeys(read, pa.string()), include_columns=read)
    try:
        with local_copy(path) as local:
            for batch in _parsed(local, path, layout, delimiter, as_text):
                last = batch[names[-1]][-1].as_py() if len(batch) else last
                yield batch.select(wanted).columns
            _check_closed(last, local, path)
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            limit = f"{row_bytes >> 20} MiB"
            raise UserError(f"{path} has a row of over {limit}. Close its quote, or use Parquet.") from error
        if "UTF8" in str(error):
            raise UnicodeError from error
        raise


def _parsed(
    local: Path, path: Location, layout: pacsv.ReadOptions, delimiter: str, as_text: pacsv.ConvertOptions
) -> Iterator[pa.RecordBatch]:
    """Stream the rows. At the first with too few or too many cells, read the rest whole, passing over blank rows.

    The stream cannot do that itself: its threads abort the process if they still hold a Python function as it ends.
    """
    cells, done = pacsv.ParseOptions(delimiter=delimiter, newlines_in_values=True), 0
    try:
        for batch in pacsv.open_csv(local, layout, cells, as_text):
            done += len(batch)
            yield batch
    except pa.ArrowInvalid as error:
        if "columns, got" not in str(error):
            raise
    else:
        return
    uneven: list[str] = []

    def on_uneven(row: Any) -> str:
        if not row.text.strip(_PADDING):
            return "skip"
        uneven.append(f"{row.text[:200]!r} has {row.actual_columns} cells, but the table has {row.expected_columns}")
        return "error"

    cells.invalid_row_handler = on_uneven
    try:
        yield from pacsv.read_csv(local, layout, cells, as_text).slice(done).to_batches()
    except pa.ArrowInvalid as error:
        if not uneven:
            raise
        advice = f"Put quotes around a cell that holds {delimiter!r}, or fill or remove the row."
        raise UserError(f"{path}: the row {uneven[0]}. {advice}") from error


def _open_spaced(path: Location, request: Request, lines: list[str], rows: list[list[str]]) -> Opened | None:
    """The file as a list with spaces between its columns, if it is one. `rows` are `lines`, split at any delimiter."""
    filled = [n for n, line in enumerate(lines) if line.strip(_PADDING)]
    if len(rows[filled[-1]]) > 1 or len(lines[filled[-1]].split()) < 2:
        return None
    spaced = [spaced_cells(line, request) if len(row) == 1 else None for line, row in zip(lines, rows, strict=True)]
    cells = [words or row for words, row in zip(spaced, rows, strict=True)]
    header = find_header(cells, request, path)
    data = [row for row in cells[header.data_start :] if row]
    # Over a plain list of images, a header or title of several words is one cell.
    first_line = "".join(lines[header.data_start :][:1])
    if not spaced[header.row] or (is_image_name(first_line) and len(first_line.split()) == 1):
        return None
    image_first = any(len(row) > 1 and is_image_name(row[0]) for row in data)
    batches = partial(spaced_batches, path, header, image_first=image_first, row_bytes=request.row_bytes)
    return with_header(header, cells, batches)


def _check_closed(last_cell: str, local: Path, path: Location) -> None:
    """Arrow lets a quote that is never closed swallow all the rows after it."""
    if len(last_cell.strip().splitlines()) > 1:
        with local.open("rb") as file:
            file.seek(max(0, local.stat().st_size - 1024))
            if not file.read().rstrip().endswith(b'"'):
                raise UserError(f"{path}: the quote before {last_cell[:60]!r} is never closed. Close or remove it.")
