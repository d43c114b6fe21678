"""Parquet, JSON Lines and workbooks, as a header and then batches of text cells."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError, suggest
from arcray.core.storage import Location
from arcray.core.table_header import HEADER_ROWS, Header, Request, find_header

MAX_ROW_BYTES = 32 << 20
MAX_PARQUET_ROWS = 500_000_000
MAX_WORKBOOK_BYTES = 1 << 30
MAX_SHEET_CELLS = 30_000_000

_BATCH_ROWS = 65_536

Batches = Callable[[Sequence[int]], Iterator[Sequence[pa.Array]]]


@dataclass(frozen=True)
class Opened:
    headers: Sequence[str]
    batches: Batches
    """The columns at these positions."""
    first_row: Sequence[str] | None = None
    """Given if the file has no header, so that `headers` only numbers the columns."""


def with_header(header: Header, rows: Sequence[Sequence[str]], batches: Batches) -> Opened:
    return Opened(header.names, batches, rows[header.row] if header.absent else None)


def empty_table(path: Location) -> UserError:
    return UserError(f"{path} is empty. A table needs a header row.")


def open_parquet(path: Location, request: Request) -> Opened:
    """One file, or a folder of parts as Spark and Dask write it. Columns with no text form are left out."""
    parts = [path / name for name in sorted(each.name for each in path.glob("[!._]*"))] if path.is_dir() else [path]
    if not parts:
        raise empty_table(path)
    with parts[0].open("rb") as file:
        fields = pq.read_schema(file)
    headers = [field.name for field in fields if _has_text_form(field.type, request.known(field.name))]

    def batches(columns: Sequence[int]) -> Iterator[Sequence[pa.Array]]:
        wanted = [headers[column] for column in columns]
        for part in parts:
            with part.open("rb") as file:
                for batch in parquet_file(file, path).iter_batches(_BATCH_ROWS, columns=wanted):
                    yield [_as_text(batch[name], path) for name in wanted]

    return Opened(headers, batches)


def parquet_file(file: Any, path: Location) -> pq.ParquetFile:
    opened = pq.ParquetFile(file)
    if (rows := opened.metadata.num_rows) > MAX_PARQUET_ROWS:
        raise UserError(f"{path} has {rows:,} rows, and a table may have {MAX_PARQUET_ROWS:,}. Split it.")
    return opened


def _has_text_form(kind: pa.DataType, wanted: bool) -> bool:
    """A list of floats is a vector, and has none, unless it is in a column that is `wanted`, such as a box."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or (wanted and pa.types.is_fixed_size_list(kind)):
        return (wanted or not pa.types.is_floating(kind.value_type)) and _has_text_form(kind.value_type, False)
    return not (pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _as_text(column: pa.Array, path: Location) -> pa.Array:
    if pa.types.is_nested(column.type):
        lists = column.cast(pa.list_(pa.string()))
        if len(spaced := lists.flatten().filter(pc.match_substring_regex(lists.flatten(), r"\S\s+\S"))):
            raise _spaced(path, spaced[0].as_py())
        return pc.binary_join(lists, " ")
    if pa.types.is_floating(column.type):
        # pandas stores whole numbers as floats once a cell is missing, and Arrow prints large floats with an exponent.
        column = pc.if_else(pc.is_nan(column), None, column)
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
        digits = pc.if_else(whole, column, None).cast(pa.int64()).cast(pa.string())
        return pc.coalesce(digits, column.cast(pa.string()))
    return column.cast(pa.string())


def _spaced(path: Location, item: str) -> UserError:
    return UserError(f"{path}: a list cannot hold {item!r}, which has a space in it. Give each id a row of its own.")


def _cell_text(value: Any, path: Location) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        items = [_cell_text(item, path) for item in value]
        if spaced := [item for item in items if len(item.split()) > 1]:
            raise _spaced(path, spaced[0])
        return " ".join(items)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, float) and abs(value) >= 1e15:
        return f"{value:.14E}"  # as a spreadsheet shows it: the later digits are lost
    return "" if value is None else str(getattr(value, "value", value))


# Numbers stay as they are written, which Arrow's JSON reader cannot do. pandas writes 7 as 7.0 beside a missing value.
_JSON = json.JSONDecoder(parse_int=str, parse_float=lambda text: text.removesuffix(".0"), parse_constant=lambda _: None)


def open_json_lines(path: Location, request: Request) -> Opened:
    def rows() -> Iterator[dict[str, Any]]:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, "utf-8-sig")
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
                try:
                    row = _JSON.decode(line) if line.strip() else {}
                except (ValueError, RecursionError):
                    row = None
                if not isinstance(row, dict):
                    raise UserError(f"{path}: line {number:,} is not one whole JSON object: {line[:80]!r}.")
                yield row

    headers = list({key: 0 for row in islice(rows(), _BATCH_ROWS) for key in row})
    if not headers:
        raise empty_table(path)

    def batches(columns: Sequence[int]) -> Iterator[Sequence[pa.Array]]:
        remaining, wanted, seen = rows(), [headers[column] for column in columns], set(headers)
        while batch := list(islice(remaining, _BATCH_ROWS)):
            if late := [key for key in set().union(*batch) - seen if request.known(key)]:
                raise UserError(f"{path}: '{late[0]}' first appears after {_BATCH_ROWS:,} lines. Add it to line 1.")
            yield [pa.array([_cell_text(row.get(key), path) for row in batch], pa.string()) for key in wanted]

    return Opened(headers, batches)


def open_workbook(path: Location, request: Request) -> Opened:
    import python_calamine as calamine

    try:
        with path.open("rb") as file:
            _check_extent(zipfile.ZipFile(file), path)
            file.seek(0)
            book = calamine.CalamineWorkbook.from_filelike(file)
        if request.sheet is not None and request.sheet not in book.sheet_names:
            raise UserError(f"{path} has no sheet '{request.sheet}'. {suggest(request.sheet, book.sheet_names)}")
        visible = [each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible]
        chosen = [request.sheet] if request.sheet else visible
        sheets = {name: _cells(book.get_sheet_by_name(name, load_merged_cells=True)) for name in chosen}
    except (zipfile.BadZipFile, zlib.error, calamine.CalamineError, EOFError, RuntimeError, ValueError) as error:
        raise UserError(f"{path} is not an Excel workbook, or has a password ({error}). Save it as .xlsx.") from error

    tops = {name: [[_cell_text(c, path) for c in row] for row in rows[:HEADER_ROWS]] for name, rows in sheets.items()}
    known = {name: max(sum(map(request.known, row)) for row in top) for name, top in tops.items() if top}
    if not known:
        raise empty_table(path)
    name, *others = [name for name, count in known.items() if count >= min(max(known.values()), 2)]
    if others:
        raise UserError(f"{path} has tables on the sheets {[name, *others]}. Choose one: '{path}#sheet={name}'.")
    header = find_header(tops[name], request, path)
    rows = sheets[name][header.data_start :]

    def batches(columns: Sequence[int]) -> Iterator[Sequence[pa.Array]]:
        yield [pa.array([_cell_text(row[n], path) for row in rows], pa.string()) for n in columns]

    return with_header(header, tops[name], batches)


def _cells(sheet: Any) -> list[list[Any]]:
    rows: list[list[Any]] = sheet.to_python(preserve_errors=True)
    # A label merged down over its photos is stored in the first row only.
    for (top, left), (bottom, _) in (sheet.merged_cell_ranges or []) if rows else []:
        top, bottom, left = top - sheet.start[0], bottom - sheet.start[0], left - sheet.start[1]
        for row in rows[top + 1 : bottom + 1] if top >= 0 and 0 <= left < len(rows[0]) else []:
            row[left] = rows[top][left]
    return rows


def _check_extent(archive: zipfile.ZipFile, path: Location) -> None:
    """A small workbook can unpack to gigabytes, and one stray cell makes the reader allocate all those before it."""
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise UserError(f"{path} unpacks to over {MAX_WORKBOOK_BYTES >> 30} GiB. Save it as CSV UTF-8 or Parquet.")
    for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
        with archive.open(name) as sheet:
            corner = re.search(rb'dimension ref="\w+:(([A-Z]+)(\d+))"', sheet.read(4096))
        columns = sum((letter - 64) * 26**place for place, letter in enumerate(corner[2][::-1])) if corner else 0
        if corner and columns * int(corner[3]) > MAX_SHEET_CELLS:
            raise UserError(
                f"{path} has a sheet that reaches {corner[1].decode()}, over {MAX_SHEET_CELLS:,} cells. "
                "Delete the stray rows and columns, or save it as CSV UTF-8."
            )
