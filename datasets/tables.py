"""Tables that list images: a path, and optionally an id, a label and a split."""

import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError, suggest
from arcray.core.tables import read_table
from arcray.datasets.manifest import IMAGE_COLUMNS, Data, check_images, image_table
from arcray.datasets.splits import SPLIT_NAMES, arrange

_HEADERS = {
    "path": ("path", "image_path", "img_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
    "label": ("label", "label_id", "class", "class_id", "class_name", "landmark_id", "product_id", "item_id"),
    "id": ("id", "image_id"),
    "split": ("split",),
}


def list_table(path: Path) -> pa.Table:
    """Every row as id, path and label, whatever its split."""
    images = _read(path, required=("path",))[0].select(IMAGE_COLUMNS)
    check_images(images, str(path))
    return images


def read_listed(path: Path, seed: int) -> Data:
    rows, notes = _read(path, required=("path", "label"))
    images = rows.select(IMAGE_COLUMNS)
    if "split" not in rows.column_names or not rows:
        check_images(images, str(path))
        return arrange({"train": images}, str(path), seed, notes)

    written = pc.utf8_lower(rows["split"])
    spellings: dict[str, list[str]] = {}
    for value in pc.unique(written).to_pylist():
        if value not in SPLIT_NAMES:
            photo = rows["id"].filter(pc.equal(written, value))[0]
            raise UserError(f"{path}: '{photo}' has the unknown split '{value}'. {suggest(value, SPLIT_NAMES)}")
        spellings.setdefault(SPLIT_NAMES[value], []).append(value)
    splits = {split: images.filter(pc.is_in(written, pa.array(values))) for split, values in spellings.items()}
    for split, part in splits.items():
        check_images(part, f"{path} ({split} split)")
    return arrange(splits, str(path), seed, notes)


def _read(path: Path, required: tuple[str, ...]) -> tuple[pa.Table, list[str]]:
    """The image table, with `split` if the file has it, and a note of the columns that were passed over."""
    table = read_table(path)
    found = {role: [name for name in names if name in table.column_names] for role, names in _HEADERS.items()}
    for role in required:
        if not found[role]:
            raise UserError(
                f"{path} has no {role} column, only: {', '.join(table.column_names)}. "
                f"Name it one of: {', '.join(_HEADERS[role])}."
            )
    headers = {role: names[0] for role, names in found.items() if names}
    columns = {role: table[header] for role, header in headers.items()}
    for role, column in columns.items():
        # A line break in a cell means that a stray quote has swallowed the rows after it.
        _refuse(table, pc.match_substring(column, "\n"), path, f"a line break in its {role}. Close or remove its quote")
        if role in ("path", "id"):
            _refuse(table, pc.equal(column, ""), path, f"no {role}. Fill it in, or remove the row")

    written = pc.replace_substring(columns["path"], "\\", "/")
    remote = pc.match_substring_regex(written, r"^(\w+://|[A-Za-z]:/)")
    _refuse(table, remote, path, "a URL or a drive letter. Give a path on this machine, or one relative to the table")
    paths = pc.if_else(
        pc.starts_with(written, "/"), written, pc.binary_join_element_wise(str(path.parent), written, "/")
    )
    labels = _one_spelling(columns["label"]) if "label" in columns else None
    images = image_table(columns.get("id", written), paths, labels)
    if "split" in columns:
        images = images.append_column("split", columns["split"])
    used = ", ".join(headers.values())
    unused = ", ".join(name for name in table.column_names if name not in headers.values())
    return images, [f"{path}: using the columns {used}, and not {unused}."] if unused else []


def _one_spelling(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """A no-break space, or an accent stored apart from its letter, cannot be seen and would split a class in two."""
    written = pc.unique(labels)
    plain = [unicodedata.normalize("NFC", label).replace("\N{NO-BREAK SPACE}", " ") for label in written.to_pylist()]
    return pc.take(pa.array(plain, pa.string()), pc.index_in(labels, written))


def _refuse(table: pa.Table, faulty: pa.ChunkedArray, path: Path, problem: str) -> None:
    row = pc.index(faulty, True).as_py()
    if row >= 0:
        cells = ", ".join(column[row].as_py()[:80] for column in table.columns)
        raise UserError(f"{path}: data row {row + 1} ({cells!r}) has {problem}.")
