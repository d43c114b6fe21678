"""Tables that list images: a path, and optionally an id, a label, a split, a domain and a crop box."""

import functools
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import Location, locate
from arcray.core.tables import LABEL_HEADERS, SPOILT, Source, TableFile
from arcray.datasets.manifest import SUBSET_PREFIX, Data, check_images, image_table
from arcray.datasets.references import PLACE, with_boxes, with_places
from arcray.datasets.splits import SPLIT_NAMES, arrange, by_split

MAX_DOMAINS = 100
ROW_BYTES = 1 << 20

_HEADERS = {
    "path": (
        *("path", "image_path", "img_path", "file_path", "file_name", "file", "image", "image_name", "image_file"),
        *("img", "photo", "picture", "image_uri", "uri"),
    ),
    "label": LABEL_HEADERS,
    "id": ("id", "image_id"),
    "in_shard": ("in_shard",),
    "split": ("split", "subset", "set", "partition", "evaluation_status"),
    "is_query": ("is_query",),
    "is_gallery": ("is_gallery",),
    "sequence": ("sequence",),
    "domain": ("domain", "category"),
    "left": ("left", "x_1", "x_min", "bbox_x1"),
    "top": ("top", "y_1", "y_min", "bbox_y1"),
    "right": ("right", "x_2", "x_max", "bbox_x2"),
    "bottom": ("bottom", "y_2", "y_max", "bbox_y2"),
    "x": ("bbox_x", "x"),
    "y": ("bbox_y", "y"),
    "width": ("bbox_w", "bbox_width", "w", "width"),
    "height": ("bbox_h", "bbox_height", "h", "height"),
}
_CORNERS, _SIZED = ("left", "top", "right", "bottom"), ("x", "y", "width", "height")
_FLAGS = ("is_query", "is_gallery")
_YES, _NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "", "nan", "none")
# A comma before three digits could separate thousands.
_PIXELS = r"^-?\d{1,9}(\.\d*|,\d\d?|,\d{4,})?([eE][-+]?\d\d?)?$"


@dataclass(frozen=True, eq=False)
class _Cells:
    """A table's columns, by role."""

    path: Location
    table: pa.Table

    def has(self, *roles: str) -> bool:
        return set(roles) <= set(self.table.column_names)

    def refuse(self, faulty: pa.ChunkedArray, problem: str) -> None:
        row = pc.index(faulty, True).as_py()
        if row >= 0:
            cells = ", ".join(column[row].as_py()[:80] for column in self.table.columns)
            raise UserError(f"{self.path}: data row {row + 1} ({cells!r}) has {problem}.")


def lists_images(source: Source) -> bool:
    """Whether a table has paths and labels, as no solution file does."""
    return TableFile(source, _HEADERS).has("path", "label")


def list_table(source: Source) -> pa.Table:
    """Every row as id, path and label, whatever its split."""
    images = _images(_read(source, ("path",), []), source)
    check_images(images, str(source.path))
    return images


def other_columns(source: Source, images: pa.Table) -> dict[str, pa.ChunkedArray]:
    """For `images` that the table lists, its cells beyond their id and path. An empty one is null."""
    file = TableFile(source, _HEADERS, row_bytes=ROW_BYTES)
    taken = [file.roles.get("id"), file.roles["path"], ["id"], ["path"], ["label"], ["embedding"]]
    names = [name for name in file.names if [name] not in taken and not name.startswith("_")]
    if not names:
        return {}
    cells = _read(source, ("path",), [])
    roles = {role: file.roles[role] for role in cells.table.column_names}

    def read(some: list[str]) -> dict[str, pa.ChunkedArray]:
        file.roles = roles | {f" {name}": [name] for name in some}
        try:
            table = file.read()
        except UserError as error:
            if len(some) > 1:
                return {name: column for each in some for name, column in read([each]).items()}
            say(f"The column {some[0]} does not go into the embeddings. {error}")
            return {}
        # A row that holds only a remark was blank without these columns.
        table = table.filter(pc.is_in(table["path"], cells.table["path"].unique()))
        listed = _images(_Cells(cells.path, table), source)
        keys = [pc.binary_join_element_wise(each["id"], each["path"], "\n") for each in (images, listed)]
        table = table.take(pc.index_in(keys[0], keys[1].combine_chunks()))
        return {name: pc.if_else(pc.equal(table[f" {name}"], ""), None, table[f" {name}"]) for name in some}

    return read(list(dict.fromkeys(names)))


def read_listed(source: Source, seed: int) -> Data:
    notes: list[str] = []
    return arrange(_splits(source, notes), str(source.path), seed, notes)


def _splits(source: Source, notes: list[str]) -> dict[str, pa.Table]:
    cells, where = _read(source, ("path", "label"), notes), str(source.path)
    images = _with_domains(_images(cells, source), cells, notes)
    if not images:
        check_images(images, where)
    if cells.has(*_FLAGS):
        splits = _by_flags(images, cells)
    else:
        splits = by_split(images, cells.table["split"], where) if cells.has("split") else {"train": images}
    for split, part in splits.items():
        check_images(part, f"{where} ({split} split)" if len(splits) > 1 else where)
    return splits


def _read(source: Source, required: tuple[str, ...], notes: list[str]) -> _Cells:
    source.allow([*_HEADERS, "root", "sheet"], part=True)
    file = TableFile(source, _HEADERS, row_bytes=ROW_BYTES)
    file.require(*required)
    # Headers such as `width` or `sequence` often mean something else, so they count only in the right company.
    box = _CORNERS if file.has(*_CORNERS) else _SIZED if file.has(*_SIZED) else ()
    if not box and sum(map(file.has, _CORNERS)) > 2:
        file.require(*_CORNERS)
    if any(map(file.has, _FLAGS)) and "label" in required:
        file.require(*_FLAGS)
    idle = {*_CORNERS, *_SIZED, *(() if file.has(*_FLAGS) else ["sequence"])} - set(box)
    for role in idle & {role for role, value in source.options.items() if value}:
        file.require(*(_FLAGS if role == "sequence" else _CORNERS if role in _CORNERS else _SIZED))
    table = file.read(*(role for role in file.roles if role not in idle))
    guessed = file.has("split") and file.roles["split"] != ["split"] and "split" not in source.options
    if guessed and not {value.lower() for value in pc.unique(table["split"]).to_pylist()} & set(SPLIT_NAMES):
        table = table.drop_columns("split")

    used = dict.fromkeys(name for role in table.column_names for name in file.roles[role])
    if unused := [name for name in file.names if name not in used]:
        notes.append(f"{file.path}: using the columns {', '.join(used)}, and not {', '.join(unused):.500}.")
    cells = _Cells(file.path, table)
    for role in table.column_names:
        # A line break in a cell means that a stray quote has swallowed the rows after it.
        broken = pc.match_substring_regex(table[role], r"\n")  # twice as quick as `match_substring`
        cells.refuse(broken, f"a line break in its {role}. Close or remove its quote")
        if role in ("path", "id"):
            cells.refuse(pc.equal(table[role], ""), f"no {role}. Fill it in, or remove the row")
        if role in ("label", "id"):
            advice = "Format the column as text in the spreadsheet, and enter its values again"
            cells.refuse(pc.match_substring_regex(table[role], SPOILT), f"a rounded or failed {role}. {advice}")
    return cells


def _images(cells: _Cells, source: Source) -> pa.Table:
    table = cells.table
    written = table["path"]  # of millions, so it is copied only if it changes
    if pc.any(pc.match_substring_regex(written, r"\\")).as_py():
        written = pc.replace_substring(written, "\\", "/")
    cells.refuse(pc.match_substring_regex(written, r"\x00"), "a NUL character in its path. Remove it")
    absolute = pc.match_substring_regex(written, r"^(/|s3://|gs://)")
    cells.refuse(
        pc.and_not(pc.match_substring_regex(written, r"^(\w+://|[A-Za-z]:/)"), absolute),
        "a URL or a drive letter. Give a path on this machine, s3://, gs://, or one relative to the table",
    )
    root = source.options.get("root", "")
    folder = locate(root) if root.startswith(("/", "~")) or "://" in root else locate(cells.path.parent / root)
    paths = written
    if not pc.all(absolute).as_py():
        start = pc.if_else(absolute, "", f"{folder}/") if pc.any(absolute).as_py() else f"{folder}/"
        paths = pc.binary_join_element_wise(start, written, "")
    ids = table["id"] if cells.has("id") else written
    if cells.has("in_shard"):
        places = table["in_shard"]
        faulty = pc.invert(pc.match_substring_regex(places, f"^({PLACE})?$"))
        cells.refuse(faulty, "an in_shard that is not as the audit wrote it, such as bytes=1536+48211")
        paths = with_places(paths, places)
    if sides := _box(cells):
        paths = with_boxes(paths, *sides)
        if not cells.has("id"):  # one photo can show several objects
            counts = pc.value_counts(ids)
            repeated = pc.is_in(ids, counts.field("values").filter(pc.greater(counts.field("counts"), 1)))
            boxed = pc.binary_join_element_wise(ids, *(side.cast(pa.string()) for side in sides), ":")
            ids = pc.if_else(pc.and_(repeated, boxed.is_valid()), boxed, ids)
    return image_table(ids, paths, _one_spelling(table["label"]) if cells.has("label") else None)


def _box(cells: _Cells) -> list[pa.ChunkedArray]:
    """Left, top, right and bottom, null in rows without a box; or nothing if the table has no boxes."""
    roles = _CORNERS if cells.has(*_CORNERS) else _SIZED if cells.has(*_SIZED) else ()
    if not roles:
        return []
    columns = [cells.table[role] for role in roles]

    def everywhere(test: Callable[[pa.ChunkedArray], pa.ChunkedArray]) -> pa.ChunkedArray:
        return functools.reduce(pc.and_, map(test, columns))

    blank = everywhere(lambda column: pc.match_substring_regex(column, r"(?i)^(nan)?$"))
    numeric = everywhere(lambda column: pc.match_substring_regex(column, _PIXELS))
    cells.refuse(pc.invert(pc.or_(blank, numeric)), "a box that is not four numbers, such as 12 or 12.5, or all empty")
    sides = [pc.if_else(blank, None, pc.replace_substring(column, ",", ".")).cast(pa.float64()) for column in columns]
    if roles == _SIZED:
        sides[2:] = pc.add(sides[0], sides[2]), pc.add(sides[1], sides[3])
    empty = pc.or_(pc.less_equal(sides[2], sides[0]), pc.less_equal(sides[3], sides[1]))
    cells.refuse(empty, "an empty box. Right must exceed left, and bottom must exceed top")
    cells.refuse(pc.less(pc.max_element_wise(*sides), 2), "a box in fractions of the image. Give it in pixels")
    return sides


def _with_domains(images: pa.Table, cells: _Cells, notes: list[str]) -> pa.Table:
    """Each domain is a subset that stages can name, and a part of the scores."""
    if not cells.has("domain"):
        return images
    domains = _one_spelling(cells.table["domain"])
    names = sorted(filter(None, pc.unique(domains).to_pylist()))
    if len(names) > MAX_DOMAINS:
        notes.append(f"{cells.path}: the domain column is not used, as it has over {MAX_DOMAINS} values.")
        return images
    images = images.append_column("domain", pc.if_else(pc.equal(domains, ""), None, domains))
    spread = images.select(["label", "domain"]).drop_null().group_by("label").aggregate([("domain", "count_distinct")])
    if shared := spread.filter(pc.field("domain_count_distinct") > 1):
        notes.append(
            f"{cells.path}: {len(shared):,} labels, such as {pc.min(shared['label']).as_py()!r}, occur in several "
            "domains, and each is one class. If domains number their classes apart, add #label=DOMAIN+LABEL with "
            "those two headers."
        )
    for name in names:
        images = images.append_column(SUBSET_PREFIX + name, pc.equal(domains, name))
    return images


def _by_flags(images: pa.Table, cells: _Cells) -> dict[str, pa.Table]:
    """Open Metric Learning's form: a validation row is a query, a gallery photo or both."""
    flags = []
    for role in _FLAGS:
        written = pc.utf8_lower(cells.table[role])
        cells.refuse(pc.invert(pc.is_in(written, pa.array(_YES + _NO))), f"an {role} that is not True, False or empty")
        flags.append(pc.is_in(written, pa.array(_YES)))
    searched = pc.or_(*flags)
    if cells.has("split"):
        trains = pc.is_in(pc.utf8_lower(cells.table["split"]), pa.array(["train", "training"]))
        cells.refuse(pc.and_(trains, searched), "the split train, so is_query and is_gallery must be empty or False")
        cells.refuse(
            pc.invert(pc.or_(trains, searched)), "no use. Make its split train, or is_query or is_gallery True"
        )

    same_set = pc.all(pc.equal(*flags)).as_py()
    if cells.has("sequence") or (not same_set and pc.any(pc.and_(*flags)).as_py()):
        # A photo is in its own sequence, which keeps it from being its own match.
        given = cells.table["sequence"] if cells.has("sequence") else pa.repeat("", len(images))
        own = pc.binary_join_element_wise("photo", images["path"], "\n")
        images = images.append_column("sequence", pc.if_else(pc.equal(given, ""), own, given))
    masks = {"train": pc.invert(searched), "gallery": flags[1], **({} if same_set else {"query": flags[0]})}
    return {split: part for split, mask in masks.items() if (part := images.filter(mask))}


def _one_spelling(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """A no-break space, or an accent stored apart from its letter, cannot be seen and would split a class in two."""
    written = pc.unique(labels)
    plain = [unicodedata.normalize("NFC", label).replace("\N{NO-BREAK SPACE}", " ") for label in written.to_pylist()]
    return pc.take(pa.array(plain, pa.string()), pc.index_in(labels, written))
