"""Finding a table's header among its first rows, which may also hold a title, or no header at all."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from arcray.core.errors import UserError
from arcray.core.storage import Location

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".gif", ".bmp", ".jp2", ".ppm", ".pgm"),
)
HEADER_ROWS = 20
_NUMBERED = re.compile(r"(?i)\s*column[ _]?\d+\s*")

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Request:
    """What the caller expects of a table."""

    known: Callable[[str], bool]
    """Whether a cell is a header that the caller looks for."""
    sheet: str | None
    row_bytes: int
    """The longest row of delimited text. Arrow reads 32 times this far ahead."""
    numbered: bool = False
    """The user named a column by its place, such as `column_2`."""
    one_column: bool = False
    """Only one column is wanted, so a plain list will do."""


@dataclass(frozen=True)
class Header:
    names: Sequence[str]
    row: int
    """The header's row, or if it is `absent`, the first row of data."""
    absent: bool = False

    @property
    def data_start(self) -> int:
        return self.row if self.absent else self.row + 1


def is_image_name(cell: str) -> bool:
    return cell.strip().lower().endswith(IMAGE_SUFFIXES)


def is_numbered(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


def find_header(rows: Rows, request: Request, path: Location) -> Header:
    """The header of a table that starts with `rows`. Without one, columns are named `column_1`, `column_2` and so on.

    A row that names an image file is data. Of the others, the header has the most names that the caller knows, and
    what lies above it is a title.
    """
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    data = [n for n, row in enumerate(rows) if any(map(is_image_name, row))]
    known = [0 if n in data else sum(map(request.known, row)) for n, row in enumerate(rows)]
    if request.numbered:
        known = [count if any(map(is_numbered, row)) else 0 for count, row in zip(known, rows, strict=True)]
    best = max(range(len(rows)), key=lambda n: (known[n], min(widths[n], 2)))

    if known[best]:
        best = next(n for n in range(best + 1) if n == best or (known[n] and _heads(rows, widths, n, best)))
        above = [n for n in data if n < best and widths[n] >= widths[best]]
        if not above:
            return Header(rows[best], best)
        if known[best] == widths[best]:
            raise UserError(f"{path} has its header in row {best + 1}, below a row of data. Move it to the top.")
        return _absent(rows, above[0])
    if data:
        named = best < data[0] and widths[best] >= min(widths[data[0]], 2) and not request.numbered
        return Header(rows[best], best) if named else _absent(rows, data[0])
    if request.numbered or (request.one_column and max(widths) == 1):
        return _absent(rows, best)
    return Header(rows[best], best)


def _heads(rows: Rows, widths: Sequence[int], upper: int, lower: int) -> bool:
    """Whether `lower` lies in a table that `upper` heads, so that its cells only happen to be names of headers."""
    is_caption = any(cell.rstrip().endswith(":") for cell in rows[upper])
    return widths[upper] >= widths[lower] and all(widths[upper:lower]) and not is_caption


def _absent(rows: Rows, first: int) -> Header:
    return Header([f"column_{place + 1}" for place in range(len(rows[first]))], first, absent=True)
