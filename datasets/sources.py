"""Open what a user names on the command line, whichever layout it has."""

import dataclasses
import re
from collections.abc import Sequence

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.core.storage import PathLike, locate
from arcray.core.tables import TABLE_SUFFIXES, Source, source_of, spelling
from arcray.datasets.benchmarks import find_benchmark, listed_split
from arcray.datasets.folders import FOLDER_OPTIONS, is_image, list_images, read_folders
from arcray.datasets.gldv2 import is_gldv2, is_gldv2_split, list_split, read_gldv2
from arcray.datasets.labels import similar_labels
from arcray.datasets.manifest import IMAGE_COLUMNS, Data, check_images, image_table
from arcray.datasets.pack_index import is_pack, packed_data
from arcray.datasets.packed import SHARD_OPTIONS, is_packed, packed_table
from arcray.datasets.remarks import Remarks
from arcray.datasets.splits import NO_DRAW, arrange, by_split
from arcray.datasets.tables import list_table, other_columns, read_listed

_TABLE = f"a table ({', '.join(TABLE_SUFFIXES)})"


def find_data(spec: PathLike) -> tuple[str | None, Source]:
    """The two parts of `[NAME=]PATH`, if the path exists."""
    named = re.fullmatch(r"([A-Za-z][\w-]*)=(.*)", spelling(spec), re.DOTALL)
    if named and ("://" in named[2] or not source_of(spec).path.exists()):
        return named[1], _existing(named[2])
    return None, _existing(spec)


def open_data(spec: PathLike, seed: int) -> Data:
    """The data set at `[NAME=]PATH`. `seed` draws the queries if it has no split of its own."""
    name, source = find_data(spec)
    source.allow(source.options)
    return dataclasses.replace(read_data(source, seed), name=name)


def open_sets(specs: PathLike | Sequence[PathLike], seed: int, *, training: bool = True) -> list[Data]:
    """One `[NAME=]PATH`, or several. For `training`, some may be only for searching, but not all."""
    listed = list(specs) if isinstance(specs, Sequence) and not isinstance(specs, str) else [specs]
    sets = [open_data(spec, seed) for spec in listed]
    if training and sets and not any(each.train for each in sets):
        raise UserError(
            f"{spelling(listed[0])} has photos to search but no train split. Add one with labelled photos, or give "
            "a second set to train on: --data NAME=PATH for each."
        )
    return sets


def show_notes(sets: Sequence[Data]) -> Sequence[Data]:
    """Print how these sets were read, and return them."""
    Remarks([note for each in sets for note in each.notes]).show()
    return sets


def read_data(source: Source, seed: int) -> Data:
    """The data set at `source`, with `notes` on how it was read. Doubt about its labels raises UserError."""
    data = _read_layout(source, seed)
    return dataclasses.replace(data, notes=(*data.notes, *similar_labels(data.manifest["label"], str(source.path))))


def _read_layout(source: Source, seed: int) -> Data:
    path = source.path
    if benchmark := find_benchmark(path):
        source.allow((), part=True)
        data = benchmark()
        for images in filter(None, (data.train, data.queries, data.gallery)):
            check_images(images, str(path))
        return data
    if _is_table(source):
        return read_listed(source, seed)
    source.allow(_options(source), part=True)
    if is_gldv2(path):
        return read_gldv2(path)
    if is_gldv2_split(path):
        raise UserError(f"{path} is one split of GLDv2. Give the folder above it, with train.csv in it.")
    if path.is_dir() and is_pack(path):
        return packed_data(path, seed)
    if is_packed(path):
        remarks = Remarks()
        images = packed_table(path, source.options, remarks)
        notes = remarks.settled()
        rows, has_splits = images.select(IMAGE_COLUMNS), "split" in images.column_names
        splits = by_split(rows, images["split"], str(path)) if has_splits else {"train": rows}
        return arrange(splits, str(path), seed, notes)
    if not path.is_dir():
        raise UserError(f"{path} is not a data set. Give a folder of labelled photos or {_TABLE}.")
    return read_folders(path, seed, source.options)


def open_images(spec: PathLike, *, scored: bool = False) -> pa.Table:
    """The id, path and label of each image in a folder, a table, shards, one image file or a data set's `#part`.

    What had to be guessed is printed. If the labels are to be `scored`, doubt about them raises UserError.
    """
    source, remarks = _existing(spec), Remarks()
    if part := source.part or listed_split(source.path):
        return _part(source, part)
    images = _list_layout(source, remarks)
    remarks.notes += similar_labels(images["label"], str(source.path))
    if scored:
        remarks.settled()
    remarks.show()
    return images


def _list_layout(source: Source, remarks: Remarks) -> pa.Table:
    path = source.path
    if find_benchmark(path):
        advice = f"For the photos and ids that it is scored by, give '{path}#query' or '{path}#gallery'."
        if not path.is_dir():
            raise UserError(f"{path} lists several sets of a benchmark. {advice}")
        remarks.notes.append(f"Taking every image beneath {path}, which is a benchmark. {advice}")
    if _is_table(source):
        return list_table(source, remarks.notes)
    source.allow(_options(source))
    if is_gldv2_split(path):
        return list_split(path)
    if is_packed(path):
        return packed_table(path, source.options, remarks).select(IMAGE_COLUMNS)
    if path.is_dir():
        return list_images(path, source.options, remarks)
    if not is_image(str(path)):
        raise UserError(f"{path} is not an image. Give an image, a folder of them or {_TABLE}.")
    return image_table(pa.array([path.name]), pa.array([str(path)]))


def open_catalogue(spec: PathLike) -> pa.Table:
    """`open_images`, and for a table, its other columns too."""
    images, source = open_images(spec), source_of(spec)
    if not _is_table(source) or find_benchmark(source.path):
        return images
    return pa.table({name: images[name] for name in IMAGE_COLUMNS} | other_columns(source, images))


def is_one_split(spec: PathLike) -> bool:
    """Whether this names a part of a data set, which has labels and yet is no data set itself."""
    source = source_of(spec)
    return bool(source.part or listed_split(source.path) or is_gldv2_split(source.path))


def _part(source: Source, part: str) -> pa.Table:
    if not source.options and is_gldv2(source.path):  # without reading the 4 M rows of train.csv
        return open_images(source.path / {"train": "train", "query": "test", "gallery": "index"}[part])
    data = read_data(source, NO_DRAW)
    if not (images := {"train": data.train, "query": data.queries, "gallery": data.gallery}[part]):
        raise UserError(f"{source.path} has no {part} photos of its own. Remove #{part} to take every photo.")
    show_notes([data])
    return images


def _options(source: Source) -> tuple[str, ...]:
    """What may follow the # of anything but a table. A pack and GLDv2 have their labels in lists of their own."""
    path = source.path
    if not source.options or is_gldv2(path) or is_gldv2_split(path) or (path.is_dir() and is_pack(path)):
        return ()
    if is_packed(path):
        return SHARD_OPTIONS
    return FOLDER_OPTIONS if path.is_dir() else ()


def _is_table(source: Source) -> bool:
    return source.path.suffix.lower() in TABLE_SUFFIXES and not is_packed(source.path)


def _existing(spec: PathLike) -> Source:
    if not spelling(spec):
        raise UserError(f"The path to the photos is empty. Give a folder or {_TABLE}.")
    source = source_of(spec)
    if not source.path.exists():
        raise UserError(f"{locate(spec)} does not exist. Give a folder of photos or {_TABLE}.")
    return source
