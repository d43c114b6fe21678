"""Open what a user names on the command line, whichever layout it has."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.core.storage import PathLike, locate
from arcray.core.tables import TABLE_SUFFIXES
from arcray.datasets.folders import is_image, list_images, read_folders
from arcray.datasets.gldv2 import is_gldv2, is_gldv2_split, list_split, read_gldv2
from arcray.datasets.manifest import Data, image_table
from arcray.datasets.tables import list_table, read_listed

_TABLE = f"a table ({', '.join(TABLE_SUFFIXES)})"


def open_data(spec: PathLike, seed: int) -> Data:
    """The data set at `[NAME=]PATH`. `seed` draws the queries if it has no split of its own."""
    name, place = None, os.fspath(spec)
    named = re.fullmatch(r"([A-Za-z][\w-]*)=(.*)", place)
    if named and not Path(place).exists():
        name, place = named.groups()
    path = _existing(place)
    if path.suffix.lower() in TABLE_SUFFIXES:
        data = read_listed(path, seed)
    elif not path.is_dir():
        raise UserError(f"{path} is not a data set. Give a folder of labelled photos or {_TABLE}.")
    elif is_gldv2(path):
        data = read_gldv2(path)
    elif is_gldv2_split(path):
        raise UserError(f"{path} is one split of GLDv2. Give the folder above it, with train.csv in it.")
    else:
        data = read_folders(path, seed)
    return dataclasses.replace(data, name=name)


def open_sets(specs: PathLike | Sequence[PathLike], seed: int) -> list[Data]:
    """One `[NAME=]PATH`, or several."""
    return [open_data(spec, seed) for spec in ([specs] if isinstance(specs, str | os.PathLike) else specs)]


def open_images(path: PathLike) -> pa.Table:
    """The id, path and label of each image in a folder, a GLDv2 split folder, a table or a single image file."""
    path = _existing(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return list_table(path)
    if path.is_dir():
        return list_split(path) if is_gldv2_split(path) else list_images(path)
    if not is_image(str(path)):
        raise UserError(f"{path} is not an image. Give an image, a folder of them or {_TABLE}.")
    return image_table(pa.array([path.name]), pa.array([str(path)]))


def _existing(place: PathLike) -> Path:
    if not os.fspath(place):
        raise UserError(f"The path to the photos is empty. Give a folder or {_TABLE}.")
    path = locate(place)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder of photos or {_TABLE}.")
    return path
