"""Tables that list images: a path, and optionally an id, a label, a split, a domain and a crop box."""

import unicodedata
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.tables import LABEL_HEADERS, SPOILT, Source, TableFile
from arcray.datasets.boxes import BOX_HEADERS, box_roles, holds_lists, read_boxes
from arcray.datasets.cells import Cells
from arcray.datasets.listed_paths import resolved_paths, written_paths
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
    **BOX_HEADERS,
}
_FLAGS = ("is_query", "is_gallery")
_YES, _NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "", "nan", "none")


def lists_images(source: Source) -> bool:
    """Whether a table has paths and labels, as no solution file does."""
    return TableFile(source, _HEADERS).has("path", "label")


def listed_labels(source: Source) -> tuple[pa.Table, str] | None:
    """Each row's `path` as it is written and its `label`, and the label's header. None if it has no such columns."""
    file = TableFile(source, _HEADERS, row_bytes=ROW_BYTES)
    if not file.has("path", "label"):
        return None
    cells = _checked(file, file.read("path", "label"))
    rows = pa.table({"path": written_paths(cells), "label": _one_spelling(cells.table["label"])})
    return rows, cells.headers["label"]


def list_table(source: Source, notes: list[str]) -> pa.Table:
    """Every row as id, path and label, whatever its split."""
    images = _images(_read(source, ("path",), notes), source)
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
        listed = _images(replace(cells, table=table), source)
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


def _read(source: Source, required: tuple[str, ...], notes: list[str]) -> Cells:
    source.allow([*_HEADERS, "root", "suffix", "sheet", "box"], part=True)
    file = TableFile(source, _HEADERS, row_bytes=ROW_BYTES)
    file.require(*required)
    if (any(map(file.has, _FLAGS)) and "label" in required) or source.options.get("sequence"):
        file.require(*_FLAGS)
    # A header such as `sequence`, `set` or `box` often means something else.
    idle = {*BOX_HEADERS, *(() if file.has(*_FLAGS) else ["sequence"])} - set(box_roles(file, source))
    table = file.read(*(role for role in file.roles if role not in idle))
    guessed = file.has("split") and file.roles["split"] != ["split"] and "split" not in source.options
    if guessed and not {value.lower() for value in pc.unique(table["split"]).to_pylist()} & set(SPLIT_NAMES):
        table = table.drop_columns("split")
    if "bbox" in table.column_names and not source.options.get("box") and not holds_lists(table["bbox"]):
        table = table.drop_columns("bbox")
    cells = _checked(file, table)
    notes += _how_it_is_read(file, cells)
    return cells


def _how_it_is_read(file: TableFile, cells: Cells) -> list[str]:
    """A note, unless every column is used and is named for its role."""
    crops = [header for role, header in cells.headers.items() if role in BOX_HEADERS]
    used = [
        header if header == role else f"{header} as the {role}"
        for role, header in cells.headers.items()
        if role not in BOX_HEADERS
    ]
    taken = {name for role in cells.headers for name in file.roles[role]}
    unused = [name for name in file.names if name not in taken]
    if not unused and not crops and used == list(cells.headers):
        return []
    note = f"{file.path}{'' if file.has_header else ' has no header'}: using the columns {', '.join(used)}"
    note += f", and not {', '.join(unused):.500}." if unused else "."
    return [f"{note} Each photo is cropped to its {', '.join(crops)}." if crops else note]


def _checked(file: TableFile, table: pa.Table) -> Cells:
    cells = Cells(file.path, table, {role: "+".join(file.roles[role]) for role in table.column_names})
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


def _images(cells: Cells, source: Source) -> pa.Table:
    table, written = cells.table, written_paths(cells)
    paths = resolved_paths(written, cells, source)
    ids = table["id"] if cells.has("id") else written
    if cells.has("in_shard"):
        places = table["in_shard"]
        faulty = pc.invert(pc.match_substring_regex(places, f"^({PLACE})?$"))
        cells.refuse(faulty, "an in_shard that is not as the audit wrote it, such as bytes=1536+48211")
        paths = with_places(paths, places)
    if sides := read_boxes(cells, source, paths):
        paths = with_boxes(paths, *sides)
        if not cells.has("id"):  # one photo can show several objects
            counts = pc.value_counts(ids)
            repeated = pc.is_in(ids, counts.field("values").filter(pc.greater(counts.field("counts"), 1)))
            boxed = pc.binary_join_element_wise(ids, *(side.cast(pa.string()) for side in sides), ":")
            ids = pc.if_else(pc.and_(repeated, boxed.is_valid()), boxed, ids)
    return image_table(ids, paths, _one_spelling(table["label"]) if cells.has("label") else None)


def _with_domains(images: pa.Table, cells: Cells, notes: list[str]) -> pa.Table:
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


def _by_flags(images: pa.Table, cells: Cells) -> dict[str, pa.Table]:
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
