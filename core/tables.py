"""Table files as Arrow tables of text, so that ids and labels such as `007` or `NA` arrive unchanged."""

import csv
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.parquet as pq

from arcray.core.errors import UserError

_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET_SUFFIXES)

_DELIMITERS = ",\t;|"
_PADDING = _DELIMITERS + ' \r\n"'
_HEADER_WITHIN = 20
# Arrow needs each row to fit in a block, and one cell of a truth file can list thousands of ids.
_BLOCK_BYTES = 32 << 20


def read_table(path: Path) -> pa.Table:
    """A Parquet or delimited UTF-8 file as string columns.

    Headers become lower case with underscores (`Landmark ID` is `landmark_id`). Cells are trimmed, an empty one is ""
    and never null, and blank rows are dropped. A Parquet list of ids becomes one space-separated cell; columns with no
    text form, such as image bytes or vectors, are not read.
    """
    with _reading(path):
        raw = _read_parquet(path) if path.suffix.lower() in _PARQUET_SUFFIXES else _read_delimited(path)
        columns: dict[str, pa.ChunkedArray] = {}
        for header, column in zip(raw.column_names, raw.columns, strict=True):
            name = _normalise(header)
            if name in columns:
                raise UserError(f"{path} has two columns named '{name}'. Rename or remove one.")
            if name:
                columns[name] = pc.utf8_trim_whitespace(_as_text(column)).fill_null("")
    if not columns:
        raise UserError(f"{path} has no named columns. Its first row must be a header.")
    filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns.values()))
    table = pa.table(columns)
    return table if pc.all(filled).as_py() else table.filter(filled)


def read_header(path: Path) -> list[str]:
    """The column names of a delimited file, as `read_table` gives them, without reading its rows."""
    with _reading(path):
        return [_normalise(header) for header in _find_header(path)[2]]


def require_columns(table: pa.Table, names: Sequence[str], path: Path) -> None:
    for name in names:
        if name not in table.column_names:
            found = ", ".join(table.column_names)
            raise UserError(f"{path} has no '{name}' column, only: {found}. Its header needs {', '.join(names)}.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as a .parquet file.") from error
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as a table: {str(error)[:300]}") from error


def _normalise(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    if pa.types.is_floating(column.type):
        # pandas stores whole numbers as floats once a cell is missing, and Arrow prints large floats with an exponent.
        column = pc.if_else(pc.is_nan(column), None, column)
        if pc.all(pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))).as_py():
            column = column.cast(pa.int64())
    return column.cast(pa.string())


def _has_text_form(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return not pa.types.is_floating(kind.value_type) and _has_text_form(kind.value_type)
    return not (pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _read_parquet(path: Path) -> pa.Table:
    source = pq.ParquetDataset(path)
    return source.read([field.name for field in source.schema if _has_text_form(field.type)])


def _find_header(path: Path) -> tuple[int, str, list[str]]:
    """The header's line number from 1, its delimiter and its cells. One-cell lines above it are a title."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [(number, line) for number, line in enumerate(islice(file, _HEADER_WITHIN), 1) if line.strip(_PADDING)]
    if not lines:
        raise UserError(f"{path} is empty. A table needs a header row.")

    def split(number: int, line: str) -> tuple[int, str, list[str]]:
        delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", line).count)
        return number, delimiter, next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))

    rows = [split(*line) for line in lines]
    return next((row for row in rows if sum(bool(cell.strip()) for cell in row[2]) > 1), rows[0])


def _read_delimited(path: Path) -> pa.Table:
    line, delimiter, headers = _find_header(path)
    table = pacsv.read_csv(
        path,
        pacsv.ReadOptions(skip_rows=line, column_names=headers, block_size=_BLOCK_BYTES),
        pacsv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(_PADDING) else "skip",
        ),
        pacsv.ConvertOptions(column_types=dict.fromkeys(headers, pa.string())),
    )
    # Files joined end to end repeat their header.
    repeats = (pc.equal(column, header) for header, column in zip(headers, table.columns, strict=True))
    repeated = functools.reduce(pc.and_, repeats)
    return table.filter(pc.invert(repeated)) if pc.any(repeated).as_py() else table
