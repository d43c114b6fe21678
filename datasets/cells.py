"""The cells of a table that lists images, and errors that point to a row."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's columns, by role."""

    path: Location
    table: pa.Table
    headers: Mapping[str, str]
    """What the file calls each role."""

    def has(self, *roles: str) -> bool:
        return set(roles) <= set(self.table.column_names)

    def refuse(self, faulty: pa.ChunkedArray, problem: str) -> None:
        row = pc.index(faulty, True).as_py()
        if row >= 0:
            cells = ", ".join(column[row].as_py()[:80] for column in self.table.columns)
            raise UserError(f"{self.path}: data row {row + 1} ({cells!r}) has {problem}.")
