"""`arcray data pack`: many small files to a few large ones."""

import tarfile
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.compute import DEFAULT_WAIT, Compute
from arcray.core.errors import ArcrayError, UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import bar, say
from arcray.core.sheets import write_skipped
from arcray.core.storage import (
    Location,
    PathLike,
    atomic_file,
    concurrently,
    copy_file,
    list_files,
    locate,
    output_folder,
    read_record,
    remove_tree,
    write_record,
)
from arcray.datasets.classes import Indices
from arcray.datasets.manifest import Data, Survey, survey_images
from arcray.datasets.pack_index import INDEX, RECORD, description, read_index
from arcray.datasets.packing import PARTS, Shard, ShardBlocks, find_replaced, part_of, plan_shards
from arcray.datasets.references import faults, shown
from arcray.datasets.row_groups import read_parquet
from arcray.datasets.sources import open_data
from arcray.datasets.splits import NO_DRAW
from arcray.datasets.tally import MAX_UNREADABLE_SHARE, Tally
from arcray.ray_jobs.chores import load_all, lost_its_splits, open_any

SHARD_IMAGES = 2000
_SKIPPED = "skipped.csv"
_SIDES = range(32, 16_385)
_MOST_SHARDS = 1_000_000


@dataclass(frozen=True)
class Packed:
    path: Location
    images: int
    """Those in the shards."""
    shards: int
    skipped: dict[str, str]
    """The id and reason of each that could not be read."""


def pack(
    data: PathLike,
    *,
    out: PathLike,
    short_side: int | None = None,
    shard_images: int = SHARD_IMAGES,
    wait: float = DEFAULT_WAIT,
) -> Packed:
    """Pack a data set, or any images, into tar shards in the folder `out`. An interrupted job continues.

    The same call also writes again any shard that has gone or was cut short.

    Images whose shorter side is over `short_side` are shrunk to it, as JPEG. All others are stored as they are.
    """
    if short_side is not None and short_side not in _SIDES:
        raise UserError(f"--short-side is {short_side}; it must be from {_SIDES[0]} to {_SIDES[-1]:,} pixels.")
    if shard_images < 1:
        raise UserError(f"--shard-images is {shard_images}; it must be 1 or more.")
    compute, folder, source = Compute(device="cpu", wait=wait), locate(out), _open(data)
    for note in source.notes:
        say(note)
    manifest = source.manifest
    if len(manifest) > shard_images * _MOST_SHARDS:
        raise UserError(f"--shard-images {shard_images} would make over {_MOST_SHARDS:,} shards. Raise it.")
    shards, record = plan_shards(manifest["split"], shard_images), description(source)
    survey = survey_images(manifest, each_file=True)
    record |= {"short_side": short_side, "shard_images": shard_images, "inputs": _inputs(source, survey)}
    with output_folder(folder, RECORD):
        if not (folder / RECORD).exists():
            write_record(folder / RECORD, "pack", record)
        elif read_record(folder / RECORD, "pack") != record:
            raise UserError(f"{folder} holds a pack of other images, or with other options. Choose another --out.")
        if not (folder / INDEX).exists():
            _write_shards(ShardBlocks(manifest, shards, folder, short_side), compute)
            if source.truth:
                copy_file(source.truth, folder / record["truth"])
            _write_index(manifest, shards, folder)
        if damaged := _damaged_shards(folder, shards):
            say(f"Packing {len(damaged):,} missing or truncated shard(s) again, such as {damaged[0].name}.tar.")
            remove_tree(folder / PARTS)
            _write_shards(ShardBlocks(manifest, damaged, folder, short_side), compute)
            _write_index(read_parquet(folder / INDEX), damaged, folder)
        remove_tree(folder / PARTS)
        index = read_index(folder)
        _check_copies(ShardBlocks(manifest, shards, folder, short_side), index, survey)
        reasons = faults(index["path"])
        bad = list(
            zip(index["id"].filter(reasons.is_valid()).to_pylist(), reasons.drop_null().to_pylist(), strict=True)
        )
        if bad:
            write_skipped(folder / _SKIPPED, bad)
            say(f"{len(bad):,} image(s) could not be read: see {folder / _SKIPPED}")
    return Packed(folder, len(index) - len(bad), len(shards), dict(bad))


def _open(data: PathLike) -> Data:
    """Labelled photos must open as a data set, or a pack would lose their splits and train on the queries."""
    found = open_any(data, NO_DRAW)
    return open_data(data, NO_DRAW) if lost_its_splits(found, data) else found


def _inputs(source: Data, survey: Survey) -> str:
    others = source.manifest.drop_columns(["id", "path", "label"])
    columns = [fingerprint(name, others[name].to_pylist()) for name in others.column_names]
    return fingerprint(survey.fingerprint, columns, source.truth.read_bytes() if source.truth else None)


def _damaged_shards(folder: Location, shards: list[Shard]) -> list[Shard]:
    """Those whose file is missing, or shorter than the index says that it is."""
    spans = pc.extract_regex(read_parquet(folder / INDEX)["path"], r"\x00#bytes=(?P<start>\d+)\+(?P<length>\d+)")
    starts, lengths = (pc.struct_field(spans, name).cast(pa.int64()) for name in ("start", "length"))
    ends = pc.add(starts, lengths).fill_null(0).to_numpy()
    sizes = {name: stat.st_size for name, stat in list_files(folder, recursive=False).items()}
    found = [(shard, sizes.get(f"{shard.name}.tar", 0)) for shard in shards]
    return [shard for shard, size in found if size <= ends[shard.rows].max() or size % tarfile.RECORDSIZE]


def _check_copies(blocks: ShardBlocks, index: pa.Table, survey: Survey) -> None:
    """Refuse a pack if a photo was replaced under its old size and time, which its record cannot tell.

    Only files whose change time is later than their shard's writing are read. A new owner or mode moves that time too.
    """
    assert survey.changed is not None
    written = list_files(blocks.folder, recursive=False)
    later = [each.rows[survey.changed[each.rows] > written[f"{each.name}.tar"].st_mtime_ns] for each in blocks.shards]

    def replaced(rows: Indices) -> str | None:
        sources, stored = ([table["path"][row].as_py() for row in rows.tolist()] for table in (blocks.images, index))
        return find_replaced(sources, stored, blocks.short_side)

    if path := next(filter(None, concurrently(replaced, later)), None):
        raise UserError(
            f"{blocks.folder} holds a pack of other images: {shown(path)} has been replaced. Choose another --out."
        )


def _write_shards(blocks: ShardBlocks, compute: Compute) -> None:
    folder, ids = blocks.folder, blocks.images["id"]
    present, tally = list_files(folder).keys(), Tally(len(ids), in_order=blocks.images["path"])

    def count(rows: list[int], reasons: list[str]) -> None:
        tally.add(len(rows), {ids[row].as_py(): reason for row, reason in zip(rows, reasons, strict=True) if reason})

    written = [shard for shard in blocks.shards if {f"{shard.name}.tar", f"{PARTS}/{shard.name}.parquet"} <= present]
    finished = set()
    for shard, part in zip(
        written, concurrently(lambda shard: read_parquet(part_of(folder, shard)), written), strict=True
    ):
        reasons = part["reason"].to_pylist()
        if sum(map(bool, reasons)) <= MAX_UNREADABLE_SHARE * len(reasons):  # else a mounted disk may have been away
            finished.add(shard.name)
            count(part["row"].to_pylist(), reasons)
    pending = replace(blocks, shards=[shard for shard in blocks.shards if shard.name not in finished])
    left = sum(len(shard.rows) for shard in pending.shards)
    with (
        bar("Packing", len(ids), done=len(ids) - left) as progress,
        closing(load_all(pending, blocks.images["path"], left, compute, folder / "_ray.log")) as results,
    ):
        for block in results:
            count(block["row"].tolist(), block["reason"].tolist())
            progress.advance(len(block["row"]))


def _write_index(manifest: pa.Table, shards: list[Shard], folder: Location) -> None:
    """Store `manifest`, with the paths that its rows have in `shards`."""
    parts = pa.concat_tables(concurrently(lambda shard: read_parquet(part_of(folder, shard)), shards))
    if len(parts) == len(manifest) and pc.all(pc.not_equal(parts["reason"], "")).as_py():
        example = f"{manifest['id'][parts['row'][0].as_py()]}: {parts['reason'][0]}"
        raise ArcrayError(f"None of the images can be read; for example {example}.")
    packed = parts["path"].take(pc.index_in(np.arange(len(manifest)), parts["row"].cast(pa.int64())))
    paths = pc.coalesce(packed, manifest["path"])
    with atomic_file(folder / INDEX) as draft:
        pq.write_table(manifest.set_column(manifest.column_names.index("path"), "path", paths), draft)
