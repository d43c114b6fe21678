"""Lists with spaces between their columns, such as `photos/1.jpg 7`."""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location
from arcray.core.table_header import IMAGE_SUFFIXES, Header, Request, is_image_name

_CELL = r'"[^"]*"|\S+'
# An image's name that starts a line may hold spaces, as its extension shows where it ends.
_IMAGE = rf"""[^"\s].*?(?i:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"""
_BATCH_ROWS = 65_536


def spaced_cells(line: str, request: Request) -> list[str] | None:
    """The cells of a line that has no other delimiter, if they start or head a list with spaces between columns."""
    words = _words(line)
    if len(words) < 2 or (request.known(line) and not request.numbered):
        return None
    if named := re.match(rf"\s*({_IMAGE})\s+(\S.*)", line):
        return [named[1], *_words(named[2])]
    if request.numbered or is_image_name(words[0]):
        return words
    return words if any(map(request.known, words)) and not is_image_name(line) else None


def _words(line: str) -> list[str]:
    return [word.strip('"') for word in re.findall(_CELL, line)]


def spaced_batches(
    path: Location, header: Header, columns: Sequence[int], *, image_first: bool, row_bytes: int
) -> Iterator[Sequence[pa.Array]]:
    """The cells of these columns. A row with more or fewer words than the table has columns is refused."""
    cells = [f"{_IMAGE}|{_CELL}" if image_first else _CELL, *[_CELL] * (len(header.names) - 1)]
    pattern = r"\s+".join(f"(?P<c{place}>{cell})" for place, cell in enumerate(cells))
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, "utf-8-sig")
        lines = islice(iter(lambda: text.readline(row_bytes), ""), header.data_start, None)
        while batch := list(islice(lines, _BATCH_ROWS)):
            rows = pc.utf8_trim_whitespace(pa.array(batch, pa.string()))
            rows = rows.filter(pc.not_equal(rows, ""))
            found = pc.extract_regex(rows, f"^{pattern}$")
            if found.null_count:
                row = rows.filter(found.is_null())[0].as_py()
                raise UserError(
                    f"{path}: spaces separate its {len(cells)} columns, but the row {row[:200]!r} does not have "
                    f"{len(cells)} cells. Put quotes around a cell that holds a space, or separate cells with commas."
                )
            yield [pc.utf8_trim(found.field(column), '"') for column in columns]
