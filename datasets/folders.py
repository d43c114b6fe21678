"""Folders of images, labelled by the folder that each lies in."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.datasets.manifest import Data, image_table
from arcray.datasets.splits import SPLIT_NAMES, arrange

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".gif", ".bmp", ".jp2", ".ppm", ".pgm"),
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_JUNK_FOLDERS = {"__MACOSX", "@eaDir"}


def is_image(path: str) -> bool:
    """Whether a file has an image's extension or, failing that, an image's first bytes."""
    if path.lower().endswith(_SUFFIXES):
        return True
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return _SIGNATURE.match(file.read(16)) is not None


def list_images(root: Path) -> pa.Table:
    """Every image beneath `root`, sorted by id. The id is the relative path, and the label its last folder."""
    try:
        ids = pa.array(_walk(root, "", frozenset()), pa.string()).sort()
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except UnicodeEncodeError as error:
        raise UserError(f"{root}: the file name {error.object!r} is not UTF-8. Rename the file.") from error
    if not len(ids):
        raise UserError(f"{root} holds no images. Give a folder with photos beneath it, or a table that lists them.")
    return image_table(ids, pc.binary_join_element_wise(str(root), ids, "/"), _parent_name(ids))


def read_folders(root: Path, seed: int) -> Data:
    """`<label>/<image>` folders, directly under `root` or under split folders such as `train/` and `test/`."""
    images = list_images(root)
    tops = _extract(images["id"], r"^(?P<part>[^/]*)/")
    nested = pc.greater(pc.count_substring(images["id"], "/"), 1)
    folders = sorted(filter(None, pc.unique(tops).to_pylist()))
    # Beside `car/` and `bus/`, a folder `train/` with no folders of its own is a label.
    has_splits = any(name.lower() in SPLIT_NAMES for name in pc.unique(tops.filter(nested)).to_pylist())
    if not has_splits and not (folders and all(name.lower() in SPLIT_NAMES for name in folders)):
        return arrange({"train": images}, str(root), seed, _merged_labels(images, root))

    images = image_table(images["id"], images["path"], pc.if_else(nested, images["label"], None))
    splits: dict[str, pa.Table] = {}
    notes: list[str] = []
    for name in ["", *folders]:
        part = images.filter(pc.equal(tops, name))
        split = SPLIT_NAMES.get(name.lower())
        if split in splits:
            raise UserError(f"{root} has two folders for the {split} split, one of them '{name}'. Merge or move one.")
        if split:
            splits[split] = part
            notes += _merged_labels(part, root)
        elif part:
            notes.append(f"{root}: {len(part):,} images outside the split folders are not used: {part['id'][0]}, ...")
    return arrange(splits, str(root), seed, notes)


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name not in _JUNK_FOLDERS]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
        elif is_image(entry.path):
            yield prefix + entry.name


def _extract(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.struct_field(pc.extract_regex(texts, pattern), "part").fill_null("")


def _parent_name(ids: pa.Array) -> pa.Array:
    return _extract(ids, r"(?P<part>[^/]*)/[^/]*$")


def _merged_labels(images: pa.Table, root: Path) -> list[str]:
    """A note if folders in different places have one name, which makes them one class."""
    labelled = images["id"].filter(images["label"].is_valid())
    first: dict[str, str] = {}
    for folder in pc.unique(_extract(labelled, r"(?s)^(?P<part>.*)/")).to_pylist():
        other = first.setdefault(folder.rpartition("/")[2], folder)
        if other != folder:
            return [f"{root}: folders with the same name are one class, such as '{other}' and '{folder}'."]
    return []
