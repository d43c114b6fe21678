"""Table files as Arrow tables of text, so that ids and labels such as `007` or `NA` arrive unchanged."""

import functools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core import table_formats as formats
from arcray.core.errors import UserError, suggest
from arcray.core.storage import Location, PathLike, locate
from arcray.core.table_delimited import open_delimited
from arcray.core.table_header import Request, is_image_name, is_numbered

MAX_TEXT_BYTES = 16 << 30

_OPENERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), open_delimited),
    **dict.fromkeys((".parquet", ".pq"), formats.open_parquet),
    **dict.fromkeys((".jsonl", ".ndjson"), formats.open_json_lines),
    **dict.fromkeys((".xlsx", ".xlsm"), formats.open_workbook),
}
TABLE_SUFFIXES = tuple(_OPENERS)
PARTS = ("train", "query", "gallery")
LABEL_HEADERS = (
    *("label", "label_id", "class", "class_id", "class_name", "landmark_id", "product_id", "item_id"),
    *("labels", "label_name", "label_group", "instance_id", "individual_id", "sku", "target", "category"),
)
SPOILT = r"^(\d[.,]\d+E\+\d\d|#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!))$"
"""A long number that a spreadsheet has rounded, or a failed formula."""
_SUFFIXED = re.compile(rf"(.+)#((?:{'|'.join(PARTS)})(?:,.*)?|\w+=.*)", re.DOTALL)

Headers = Mapping[str, Sequence[str]]
"""For each role that a column can have, its usual headers in order of preference."""


@dataclass(frozen=True)
class Source:
    """A path, and what the user wrote after it: `photos.xlsx#query,label=SKU,sheet=May`."""

    path: Location
    options: Mapping[str, str]
    part: str | None = None

    def allow(self, options: Collection[str], *, part: bool = False) -> None:
        for name in self.options:
            if name not in options:
                advice = suggest(name, options) if options else "Remove it: this is not a table."
                raise UserError(f"{self.path}: '{name}=' after the # means nothing here. {advice}")
        if self.part and not part:
            raise UserError(f"{self.path}: #{self.part} picks photos to embed, but here the whole is used. Remove it.")


def release_memory() -> None:
    """Each pass over millions of rows leaves memory behind, which Arrow keeps for itself."""
    pa.default_memory_pool().release_unused()


def spelling(place: PathLike) -> str:
    return os.fspath(place) if isinstance(place, os.PathLike) else str(place)


def source_of(spec: PathLike | Source) -> Source:
    """A file whose real name looks like a path and a suffix is that file."""
    if isinstance(spec, Source):
        return spec
    suffixed = _SUFFIXED.fullmatch(spelling(spec))
    if not suffixed or _exists(spec) or not _exists(suffixed[1]):
        return Source(locate(spec), {})
    # A comma starts the next option only before `word=` or a part, so a header can hold one.
    items = re.split(rf",\s*(?=\w+=|(?:{'|'.join(PARTS)})(?:,|$))", suffixed[2])
    pairs = [item.partition("=") for item in items]
    parts = [name for name, equals, _ in pairs if not equals]
    options = {name.lower(): value.strip() for name, equals, value in pairs if equals}
    if len(options) + min(len(parts), 1) < len(items) or not set(parts) <= set(PARTS):
        raise UserError(f"{spec}: after the #, give each NAME=VALUE once, and at most one of {', '.join(PARTS)}.")
    return Source(locate(suffixed[1]), options, parts[0] if parts else None)


def _exists(place: PathLike) -> bool:
    try:
        return locate(place).exists()
    except OSError:  # with its suffix, a name may be too long for any file
        return False


class TableFile:
    """A table whose header has been read, and whose columns have been given roles.

    Cells are trimmed, an empty one is "" and never null, and blank rows are dropped. A list of ids becomes one
    space-separated cell.
    """

    def __init__(self, source: Source, headers: Headers, *, row_bytes: int = formats.MAX_ROW_BYTES) -> None:
        self.path, self._headers = source.path, headers
        named = {role: value for role, value in source.options.items() if role in headers}
        known = {header_key(name) for names in headers.values() for name in names}
        known |= {header_key(name) for value in named.values() for name in (value, *value.split("+"))}
        request = Request(
            lambda cell: header_key(cell) in known - {""},
            source.options.get("sheet"),
            row_bytes,
            numbered=any(map(is_numbered, named.values())),
            one_column=len(headers) == 1,
        )
        opener = _OPENERS.get(self.path.suffix.lower(), open_delimited)
        with reading(self.path):
            if opener is not formats.open_parquet and self.path.stat().st_size > MAX_TEXT_BYTES:
                raise UserError(f"{self.path} is over {MAX_TEXT_BYTES >> 30} GiB. Save it as Parquet, or split it.")
            self._file = opener(self.path, request)
        self._all = [_normalise(header) for header in self._file.headers]
        self.names = list(filter(None, self._all))
        """Lower case with underscores: `Landmark ID` is `landmark_id`."""
        if not self.names:
            raise UserError(f"{self.path} has no named columns. Its first row must be a header.")
        self.has_header = self._file.first_row is None
        self.roles = self._assign(named if any(named.values()) else self._by_place() | named)
        """Each role's column, or the columns that are joined to make it."""

    def _by_place(self) -> dict[str, str]:
        """The roles in a list without a header that can mean only one thing: ids, or images and perhaps labels."""
        if self._file.first_row is None:
            return {}
        cells = self._file.first_row
        images = [place for place, cell in enumerate(cells) if is_image_name(cell)]
        if len(self._headers) == len(cells) == 1:
            return dict(zip(self._headers, self.names, strict=True))
        if {"path", "label"} <= set(self._headers) and images == [0] and not "".join(cells[2:]).strip():
            return dict(zip(("path", "label"), self.names, strict=False))
        return {}

    def _assign(self, named: Mapping[str, str]) -> dict[str, list[str]]:
        by_key = {header_key(name): name for name in reversed(self.names)}
        roles = {}
        for role, value in named.items():
            wanted = [value] if header_key(value) in by_key else value.split("+") if value else []
            if absent := [name for name in wanted if header_key(name) not in by_key]:
                advice = suggest(_normalise(absent[0]), self.names)
                raise UserError(f"{self.path} has no column '{absent[0]}' to be the {role}. {advice}")
            roles[role] = [by_key[header_key(name)] for name in wanted]
        taken = {header_key(names[0]) for names in roles.values() if len(names) == 1}
        for role, usual in self._headers.items():
            if role not in named and (
                free := [key for key in map(header_key, usual) if key in by_key and key not in taken]
            ):
                roles[role] = [by_key[free[0]]]
                taken.add(free[0])
        return {role: roles[role] for role in self._headers if roles.get(role)}

    def has(self, *roles: str) -> bool:
        return set(roles) <= set(self.roles)

    def require(self, *roles: str) -> None:
        for role in roles:
            if role not in self.roles and not self.has_header:
                raise UserError(
                    f"{self.path} has no {role} column, only: {self.listed}. Add a header, or say which is which by "
                    f"their places, as in '{self.path}#{role}=column_1'."
                )
            if role not in self.roles:
                raise UserError(
                    f"{self.path} has no {role} column, only: {self.listed}. Name it one of: "
                    f"{', '.join(self._headers[role])}; or say which it is: '{self.path}#{role}=HEADER'. If its first "
                    f"row is no header, name the column by its place: '{self.path}#{role}=column_1'."
                )

    @property
    def listed(self) -> str:
        if self._file.first_row is None:
            return f"{', '.join(self.names):.500}"
        examples = (f"{name} ({cell[:40]!r})" for name, cell in zip(self.names, self._file.first_row, strict=True))
        return f"{', '.join(examples):.500}, with no header"

    def read(self, *roles: str) -> pa.Table:
        """These roles, or all that the table has. Other columns are never held in memory."""
        chosen = {role: self.roles[role] for role in roles or self.roles}
        table = self.read_columns(list(dict.fromkeys(name for names in chosen.values() for name in names)))
        return pa.table({role: _joined([table[name] for name in names]) for role, names in chosen.items()})

    def read_columns(self, names: Sequence[str]) -> pa.Table:
        for name in names:
            if self._all.count(name) > 1:
                raise UserError(f"{self.path} has two columns named '{name}'. Rename or remove one.")
        return self._read_places([self._all.index(name) for name in names], names)

    def unused_columns(self) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """The name and the cells of each column that has no role, one at a time."""
        used = {name for names in self.roles.values() for name in names}
        for place, name in enumerate(self._all):
            if name and name not in used:
                yield name, self._read_places([place], [name])[name]

    def _read_places(self, places: Sequence[int], names: Sequence[str]) -> pa.Table:
        headers = [self._file.headers[place].strip() for place in places]
        batches = []
        with reading(self.path):
            for cells in self._file.batches(places):
                batch = pa.record_batch([pc.utf8_trim_whitespace(each).fill_null("") for each in cells], names=names)
                # Files joined end to end repeat their header, perhaps with a byte-order mark.
                repeats = [pc.is_in(batch[n], pa.array([text, f"\ufeff{text}"])) for n, text in enumerate(headers)]
                blanks = [pc.equal(column, "") for column in batch.columns]
                drop = pc.or_(functools.reduce(pc.and_, repeats), functools.reduce(pc.and_, blanks))
                batches.append(batch.filter(pc.invert(drop)) if pc.any(drop).as_py() else batch)
        return pa.Table.from_batches(batches, pa.schema(dict.fromkeys(names, pa.string())))


@contextmanager
def reading(path: Location) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text, or holds NUL. Save it as CSV UTF-8, .xlsx or .parquet.") from error
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as a table: {str(error)[:300]}") from error


def _joined(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Empty where any of them is."""
    if len(columns) == 1:
        return columns[0]
    filled = (pc.if_else(pc.equal(column, ""), None, column) for column in columns)
    return pc.binary_join_element_wise(*filled, "/").fill_null("")


def _normalise(header: str) -> str:
    plain = unicodedata.normalize("NFKC", header[:200]).lower()
    return "".join(filter(str.isprintable, re.sub(r"[\s_-]+", "_", plain.strip())))


def header_key(header: str) -> str:
    """The same for `ImagePath`, `image path` and `image_path*`."""
    return re.sub(r'[_*:."]', "", _normalise(header))
