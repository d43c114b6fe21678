"""Writes images into WebDataset shards, each of which any process can write by itself."""

import io
import json
import math
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import simplejpeg

from arcray.core.storage import Location, atomic_file
from arcray.datasets.blocks import Block
from arcray.datasets.classes import Indices
from arcray.datasets.decode import BadImage, decode, each_image, file_format
from arcray.datasets.plan import image_seeds
from arcray.datasets.reading import read_all
from arcray.datasets.references import Box, at_fault, in_span, parse, with_box
from arcray.datasets.resize import resize

PARTS = "parts"
"""A shard is finished once this folder has the list of what is in it."""

_QUALITY = 90
_JPEG_SIDE = 65_500


class Shard(NamedTuple):
    name: str
    rows: Indices


class _Packed(NamedTuple):
    data: bytes
    suffix: str
    box: Box | None


def plan_shards(splits: pa.ChunkedArray, shard_images: int) -> list[Shard]:
    """Training photos are shuffled, so that any shard mixes the classes. Others stay in the order they are read in."""
    names, shards = splits.fill_null("images"), []
    for split in pc.unique(names).to_pylist():
        rows = np.flatnonzero(pc.equal(names, split))
        if split == "train":
            rows = rows[np.argsort(image_seeds(0, "pack", 0, rows))]
        parts = np.array_split(rows, math.ceil(len(rows) / shard_images))
        shards += [Shard(f"{split}-{number:06}", part) for number, part in enumerate(parts)]
    return shards


def part_of(folder: Location, shard: Shard) -> Location:
    """The table of the row, path and reason of each image in a finished shard."""
    return folder / PARTS / f"{shard.name}.parquet"


@dataclass(frozen=True)
class ShardBlocks:
    """Loading a block writes a shard, and gives each image's `row` and `reason`."""

    images: pa.Table
    shards: list[Shard]
    folder: Location
    short_side: int | None

    @property
    def block_images(self) -> int:
        return max(len(shard.rows) for shard in self.shards)

    def __len__(self) -> int:
        return len(self.shards)

    def load(self, index: int) -> Block:
        shard, paths, reasons = self.shards[index], [], []
        name, rows = f"{shard.name}.tar", shard.rows.tolist()
        # Row by row, because `take` would first join the chunks of the whole column.
        ids, sources, labels = ([self.images[key][row].as_py() for row in rows] for key in ("id", "path", "label"))
        found = each_image(sources, partial(_prepare, short_side=self.short_side))
        with atomic_file(self.folder / name) as draft, tarfile.open(draft, "w", format=tarfile.USTAR_FORMAT) as archive:
            for row, photo, label, image in zip(rows, ids, labels, found, strict=True):
                reasons.append(str(image) if isinstance(image, BadImage) else "")
                if isinstance(image, BadImage):
                    paths.append(at_fault(name, str(image)))
                    continue
                offset = _add(archive, f"{row:09}.{image.suffix}", image.data)
                note = {"id": photo, "label": label} | ({"box": image.box} if image.box else {})
                _add(archive, f"{row:09}.json", json.dumps(note).encode())
                paths.append(with_box(in_span(name, offset, len(image.data)), image.box))
        with atomic_file(part_of(self.folder, shard)) as draft:
            pq.write_table(pa.table({"row": shard.rows, "path": paths, "reason": reasons}), draft)
        return {"row": shard.rows, "reason": np.array(reasons, dtype=object)}


def find_replaced(sources: Sequence[str], stored: Sequence[str], short_side: int | None) -> str | None:
    """The first of `sources` that would not now be packed as its `stored` copy is. Unreadable ones are passed over."""
    for source, copy, now in zip(sources, read_all(stored), read_all(sources), strict=True):
        if isinstance(copy, BadImage) or isinstance(now, BadImage) or now == copy:
            continue
        with suppress(BadImage):
            if _prepare(now, parse(source).box, short_side).data != copy:
                return source
    return None


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> int:
    """Returns where the data starts."""
    member, start = tarfile.TarInfo(name), archive.offset + tarfile.BLOCKSIZE
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))
    return start


def _prepare(data: bytes, box: Box | None, short_side: int | None) -> _Packed:
    """The file as it is, unless it must shrink. Decoding proves it readable either way."""
    pixels = decode(data, box, least=2 * short_side if short_side else 1, fast=not short_side)
    height, width = pixels.shape[:2]
    if short_side and (scale := short_side / min(height, width)) < 1 and max(height, width) * scale < _JPEG_SIDE:
        smaller = np.ascontiguousarray(resize(pixels, (round(width * scale), round(height * scale))))
        return _Packed(simplejpeg.encode_jpeg(smaller, _QUALITY, colorsubsampling="420"), "jpg", None)
    return _Packed(data, file_format(data).lower().replace("jpeg", "jpg"), box)
