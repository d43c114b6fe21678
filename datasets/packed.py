"""Images inside tar and Parquet files, listed where they lie."""

import re
from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import bar, say
from arcray.core.storage import Location, concurrently
from arcray.core.table_header import IMAGE_SUFFIXES
from arcray.datasets.labels import folder_labels
from arcray.datasets.manifest import IMAGE_COLUMNS, check_images, image_table, repeats
from arcray.datasets.pack_index import is_pack, read_index
from arcray.datasets.parquet_images import holds_images, list_parquet
from arcray.datasets.remarks import Remarks
from arcray.datasets.shard_splits import shard_splits
from arcray.datasets.side_labels import note_unread
from arcray.datasets.tars import list_tar, trim_listings
from arcray.datasets.walking import walk

SHARD_OPTIONS = ("label", "folders", "split")

# Compressed archives count too, so that they are refused with the reason.
_SHARDS = (".tar", ".parquet", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_DEPTH = 4
_QUIET_SHARDS = 20
_EXAMPLES = re.compile(r"'[^']*'|[\d,]+")


def is_packed(location: Location) -> bool:
    """Whether this is a tar file, a Parquet file with images in it, or a folder of such shards and no loose images."""
    if location.is_dir() and is_pack(location):
        return True
    shards = _shards(location).values()
    return any(not _is_parquet(shard) for shard in shards) or any(map(holds_images, shards))


def packed_table(
    location: Location, options: Mapping[str, str] | None = None, remarks: Remarks | None = None
) -> pa.Table:
    """The id, path and label of each image, and a `split` column (as the shards spell it) if they have splits.

    The option `label` names the Parquet column, or the field of the samples' `.json`, that holds the labels.
    """
    options = options or {}
    field = options.get("label")
    if location.is_dir() and is_pack(location):
        table = read_index(location).select([*IMAGE_COLUMNS, "split"])
        table = _with_unique_ids(table, table["split"])
    else:
        table = _list(location, options, remarks or Remarks())
        if field and table["label"].null_count == len(table):
            raise UserError(
                f"{location} has no '{field}' to be the label. Name a column of its Parquet files, or a field of its "
                "samples' .json files, that holds text or a number."
            )
    check_images(table, str(location))
    splits = pc.unique(table["split"]).drop_null()
    if not len(splits):
        return table.select(IMAGE_COLUMNS)
    if table["split"].null_count and "train" not in splits.to_pylist():  # `shard-0.tar` beside `val-0.tar`
        return table.set_column(3, "split", table["split"].fill_null("train"))
    return table


def gldv2_members(folder: Location) -> pa.Table:
    """The GLDv2 id and the path of each image in the `images_NNN.tar` files of a split's folder."""
    found = pa.concat_tables(_tables(sorted(folder.glob("images_*.tar")), {}, Remarks(), folder))
    return image_table(pc.replace_substring_regex(found["id"], r"^.*/|\.[^./]*$", ""), found["path"])


def gldv2_paths(folder: Location, ids: pa.Array) -> pa.Array:
    """The path of each id in the `images_NNN.tar` files of a split's folder; null for an id that none holds."""
    found = gldv2_members(folder)
    return found["path"].take(pc.index_in(ids, found["id"]))


def _is_parquet(shard: Location) -> bool:
    return shard.name.lower().endswith(".parquet")


def _shards(location: Location) -> dict[str, Location]:
    """By their paths below `location`. None at all if it holds a loose image, which the first few folders show."""
    if not location.is_dir():
        return {location.name: location} if location.name.lower().endswith(_SHARDS) else {}
    names = []
    for name in walk(location, depth=_DEPTH):
        if name.lower().endswith(IMAGE_SUFFIXES):
            return {}
        if name.lower().endswith(_SHARDS):
            names.append(name)
    return {name: location / name for name in sorted(names)}


def _list(location: Location, options: Mapping[str, str], remarks: Remarks) -> pa.Table:
    if options.get("split"):
        raise UserError(f"{location}: #split= takes no value for shards. It makes their names give no split.")
    shards, parts, owners = _shards(location), [], []
    splits = [None] * len(shards) if "split" in options else shard_splits(list(shards), str(location), remarks)
    tables = _tables(list(shards.values()), options, remarks, location)
    for name, split, part in zip(shards, splits, tables, strict=True):
        numbered = pc.binary_join_element_wise(name, pa.array(np.arange(len(part))).cast(pa.string()), "/")
        part = part.set_column(0, "id", pc.coalesce(part["id"], numbered))
        parts.append(part.set_column(3, "split", part["split"].fill_null(pa.scalar(split, pa.string()))))
        owners.append(pa.repeat(name, len(part)))
    if not sum(map(len, parts)):
        raise UserError(f"{location} holds no images. Give tar files with images, or Parquet with a column of bytes.")
    table = pa.concat_tables(parts)
    _note_other_labels(table, location, options, remarks)
    by_folder = folder_labels(table["folder"], options.get("folders"), str(location), remarks)
    table = table.set_column(2, "label", pc.coalesce(table["label"], by_folder)).drop_columns("folder")
    return _with_unique_ids(table, pa.chunked_array(owners))


def _note_other_labels(table: pa.Table, location: Location, options: Mapping[str, str], remarks: Remarks) -> None:
    """Say if label files lie beside the shards, or if the shards differ in where their labels come from."""
    if table["label"].null_count < len(table) and table["folder"].null_count < len(table):
        remarks.notes.append(
            f"{location}: some shards are labelled by their folders' names, and others by files. To make them agree, "
            f"give '{location}#folders=merge' or '{location}#label=FIELD'."
        )
    if location.is_dir() and not options.keys() & {"label", "folders"}:
        beside = [name for name in walk(location, depth=1) if not name.lower().endswith(_SHARDS)]
        note_unread(str(location), beside, remarks)


def _tables(shards: list[Location], options: Mapping[str, str], remarks: Remarks, where: Location) -> list[pa.Table]:
    """Each shard's images. Of notes that differ only in their examples one is kept, and its advice is for `where`."""
    said = {shard: Remarks() for shard in shards}

    def one(shard: Location) -> tuple[pa.Table, int]:
        try:
            if _is_parquet(shard):
                listed = list_parquet(shard, options.get("label"), said[shard].notes)
            else:
                listed = list_tar(shard, options, said[shard]), 0
        except OSError as error:
            raise UserError(f"Cannot read {shard}: {error.strerror}.") from error
        if progress:
            progress.advance(1)
        return listed

    with bar("Listing", len(shards), unit="shards") if len(shards) > _QUIET_SHARDS else nullcontext() as progress:
        found = concurrently(one, shards)
    trim_listings()
    kinds: dict[str, str] = {}
    for shard, each in said.items():
        remarks.questions += [question.replace(f"{shard}#", f"{where}#") for question in each.questions]
        for note in each.notes:
            kinds.setdefault(_EXAMPLES.sub("", note.replace(str(shard), "")), note.replace(f"{shard}#", f"{where}#"))
    remarks.notes += kinds.values()
    if failed := sum(count for _, count in found):
        say(f"{failed:,} row(s) that img2dataset could not download are passed over.")
    return [table for table, _ in found]


def _with_unique_ids(table: pa.Table, owners: pa.ChunkedArray) -> pa.Table:
    """Shards often number their images from 0 each. Then every id starts with what it belongs to."""
    if not len(repeats(table["id"])):
        return table
    return table.set_column(0, "id", pc.binary_join_element_wise(owners, table["id"], "/"))
