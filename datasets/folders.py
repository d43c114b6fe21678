"""Folders of images, labelled by the folder that each lies in, or by files beside them."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, Remote, list_files, locate, read_many
from arcray.core.table_header import IMAGE_SUFFIXES
from arcray.datasets.labels import folder_labels, folders_of, last_part
from arcray.datasets.manifest import Data, image_table
from arcray.datasets.remarks import Remarks
from arcray.datasets.side_labels import SideLabels
from arcray.datasets.sidecars import SIDECAR_SUFFIXES
from arcray.datasets.splits import SPLIT_NAMES, arrange
from arcray.datasets.walking import is_hidden, walk

FOLDER_OPTIONS = ("label", "folders")

_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0"
    rb"|II\+\0|MM\0\+|\0\0\0\x0cjP  |P[56]\s+[\d#]|....ftyp(avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    re.DOTALL,
)
SIGNATURE_BYTES = 16
_SHARDS = (".tar", ".parquet")
_FEW_IMAGES = 20


def has_signature(start: bytes) -> bool:
    return _SIGNATURE.match(start) is not None


def is_image(path: str) -> bool:
    """Whether a file has an image's extension or, failing that, an image's first bytes."""
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    place = locate(path)
    if not place.is_file():
        return False
    with place.open("rb") as file:
        return has_signature(file.read(SIGNATURE_BYTES))


def list_images(root: Location, options: Mapping[str, str] | None = None, remarks: Remarks | None = None) -> pa.Table:
    """Every image beneath `root`, sorted by id, which is its relative path. Without `remarks`, notes are printed."""
    said = Remarks() if remarks is None else remarks
    ids, others = _listing(root, said)
    images = _labelled(root, ids, folders_of(ids), others, options or {}, said)
    if remarks is None:
        Remarks(said.notes).show()
    return images


def read_folders(root: Location, seed: int, options: Mapping[str, str]) -> Data:
    """`<label>/<image>` folders, directly under `root` or under split folders such as `train/` and `test/`."""
    remarks = Remarks()
    ids, others = _listing(root, remarks)
    tops = pc.struct_field(pc.extract_regex(ids, r"^(?P<top>[^/]*)/"), "top").fill_null("")
    nested = pc.greater(pc.count_substring(ids, "/"), 1)
    folders = sorted(filter(None, pc.unique(tops).to_pylist()))
    # Beside `car/` and `bus/`, a folder `train/` with no folders of its own is a label.
    has_splits = any(name.lower() in SPLIT_NAMES for name in pc.unique(tops.filter(nested)).to_pylist())
    if not has_splits and not (folders and all(name.lower() in SPLIT_NAMES for name in folders)):
        images = _labelled(root, ids, folders_of(ids), others, options, remarks)
        notes = remarks.settled()
        _refuse_splits_as_labels(images, root, options)
        return arrange({"train": images}, str(root), seed, notes)

    in_a_class = pc.and_(nested, pc.is_in(pc.utf8_lower(tops), pa.array(list(SPLIT_NAMES))))
    images = _labelled(root, ids, pc.if_else(in_a_class, folders_of(ids), None), others, options, remarks)
    splits: dict[str, pa.Table] = {}
    notes = remarks.settled()
    for name in ["", *folders]:
        part = images.filter(pc.equal(tops, name))
        split = SPLIT_NAMES.get(name.lower())
        if split in splits:
            raise UserError(f"{root} has two folders for the {split} split, one of them '{name}'. Merge or move one.")
        if split:
            splits[split] = part
        elif part:
            notes.append(f"{root}: {len(part):,} images outside the split folders are not used: {part['id'][0]}, ...")
    return arrange(splits, str(root), seed, notes)


def _refuse_splits_as_labels(images: pa.Table, root: Location, options: Mapping[str, str]) -> None:
    """As in `images/train/1.jpg`, where the labels are somewhere else."""
    labels = pc.unique(images["label"]).drop_null().to_pylist()
    if labels and not options and all(label.lower() in SPLIT_NAMES for label in labels):
        raise UserError(
            f"{root}: its photos, such as '{images['id'][0]}', lie in folders that name a split and not a label. "
            "Put each label's folder inside the split's, or give a table with path, label and split columns."
        )


def _labelled(
    root: Location, ids: pa.Array, folders: pa.Array, others: list[str], options: Mapping[str, str], remarks: Remarks
) -> pa.Table:
    """The table of the images `ids`. `folders` has the path of each one's class folder, if it is in one."""
    field, choice = options.get("label"), options.get("folders")
    labels = pa.nulls(len(ids), pa.string()) if field == "" else None
    if choice is None:
        folders = _without_shard_folders(folders, others, root, remarks)
    if labels is None and (field or choice is None):
        labels = SideLabels(str(root), ids, last_part(folders), field, remarks).in_folder(root, others)
    if labels is None and field:
        raise UserError(f"{root} has no '{field}' to be the label, in a metadata.csv or in its photos' .json files.")
    if labels is None:
        labels = folder_labels(folders, choice, str(root), remarks)
    return image_table(ids, pc.binary_join_element_wise(str(root), ids, "/"), labels)


def _without_shard_folders(folders: pa.Array, others: list[str], root: Location, remarks: Remarks) -> pa.Array:
    """img2dataset fills numbered folders in the order of download, and puts `00000_stats.json` beside each."""
    numbered = [name.removesuffix("_stats.json") for name in others if re.search(r"(^|/)\d{5,}_stats\.json$", name)]
    is_shard = pc.is_in(folders, pa.array(numbered, pa.string()))
    if not pc.any(is_shard).as_py():
        return folders
    remarks.notes.append(f"{root}: folders such as '{numbered[0]}' are img2dataset's shards, and not classes.")
    return pc.if_else(is_shard, None, folders)


def _listing(root: Location, remarks: Remarks) -> tuple[pa.Array, list[str]]:
    """The sorted relative paths of the images beneath `root`, and those of the other files."""
    repeats: list[str] = []
    if isinstance(root, Remote):
        names = [name for name in list_files(root) if not any(map(is_hidden, name.split("/")))]
    else:
        names = list(walk(root, repeats=repeats))
    others = sorted(_no_images(root, [name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]))
    passed_over = set(others)
    try:
        ids = pa.array([name for name in names if name not in passed_over], pa.string()).sort()
    except UnicodeEncodeError as error:
        raise UserError(f"{root}: the file name {error.object!r} is not UTF-8. Rename the file.") from error
    if not len(ids):
        raise UserError(f"{root} holds no images. Give a folder with photos beneath it, or a table that lists them.")
    if repeats:
        remarks.notes.append(
            f"{root}: {len(repeats):,} link(s), such as '{repeats[0]}', lead to a folder that is listed already, and "
            "are passed over."
        )
    # A README's picture is enough to keep a downloaded set from counting as packed.
    if len(ids) <= _FEW_IMAGES and (shard := next((name for name in others if name.endswith(_SHARDS)), None)):
        remarks.notes.append(
            f"{root} holds loose images, such as '{ids[0]}', so no image is read from inside '{shard}' or its "
            "like. If those are the data, give their own folder, or move the loose images away."
        )
    return ids, others


def _no_images(root: Location, names: list[str]) -> set[str]:
    """Of files without an image's extension, those that do not start like one either."""
    unsure = [name for name in names if not name.lower().endswith((*_SHARDS, *SIDECAR_SUFFIXES))]
    if isinstance(root, Remote):
        starts = zip(unsure, read_many([(root / name, 0, SIGNATURE_BYTES) for name in unsure]), strict=True)
        return set(names) - {name for name, start in starts if isinstance(start, bytes) and has_signature(start)}
    try:
        return set(names) - {name for name in unsure if is_image(f"{root}/{name}")}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
