"""The files of an embeddings folder, and the swap that publishes an update of it.

An update is built in the hidden folder `.update`. To publish it, its files move in while the record names them as
`arriving`. One write then replaces the record, and names the old files as `leaving`. Readers ignore both lists, so
they find the old set or the new one, on a disk and in a bucket alike.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.core.storage import Location, concurrently, list_files, move_file, read_record, remove_tree, write_record
from arcray.retrieval.embeddings import ARRIVING, LEAVING, META_FILE, SKIPPED_KEY
from arcray.retrieval.files import open_parquet

UPDATE_FOLDER = ".update"
STAMPS_PREFIX = "_files-"
SOURCE_KEY = b"arcray.source"
"""A part's Parquet metadata names the job that wrote it."""
STALE_KEY = b"arcray.stale"
"""It also holds [id, reason] for the images that could not be read, and so kept the vector of an earlier file."""

_PART_NAME = re.compile(r"part-(\d{10})-(\d{10})(-[0-9a-f]{8})?\.parquet")


class Part(NamedTuple):
    """A file with the results of the input rows `start` to `stop`."""

    start: int
    stop: int
    file: Location
    source: str
    skipped: list[list[str]]
    stale: list[list[str]]


def part_name(start: int, stop: int, tag: str) -> str:
    return f"part-{start:010d}-{stop:010d}{tag}.parquet"


def part_files(folder: Location) -> list[Location]:
    return [folder / name for name in list_files(folder, recursive=False) if _PART_NAME.fullmatch(name)]


def data_files(folder: Location) -> list[Location]:
    """The parts, and the stamps of their images' files."""
    names = list_files(folder, recursive=False)
    return [folder / name for name in names if _PART_NAME.fullmatch(name) or name.startswith(STAMPS_PREFIX)]


def inspect_part(file: Location) -> Part | None:
    """Read a part's footer. None if the part is damaged."""
    try:
        with open_parquet(file) as parquet:
            notes, count = parquet.schema_arrow.metadata or {}, parquet.metadata.num_rows
    except (OSError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:  # the system's error; Parquet's own have no number
            raise UserError(f"Cannot read {file}: {error}") from error
        return None
    start, stop = map(int, file.stem.split("-")[1:3])
    skipped, stale = (json.loads(notes.get(key, "[]")) for key in (SKIPPED_KEY, STALE_KEY))
    if count + len(skipped) != stop - start:
        return None
    return Part(start, stop, file, notes.get(SOURCE_KEY, b"").decode(), skipped, stale)


def remove_files(files: Iterable[Location]) -> None:
    concurrently(lambda file: file.unlink(missing_ok=True), files)


def read_meta(folder: Location) -> dict[str, Any]:
    """The folder's record; empty if it has none."""
    return read_record(folder / META_FILE, "embeddings") if (folder / META_FILE).exists() else {}


def write_meta(folder: Location, record: Mapping[str, Any]) -> None:
    write_record(folder / META_FILE, "embeddings", record)


def swap_in(folder: Location, files: Collection[Location], record: Mapping[str, Any]) -> None:
    """Make `files`, which lie in `folder` or in its update, the folder's contents under `record`."""
    arriving = [file for file in files if file.parent != folder]
    if arriving:
        write_meta(folder, read_meta(folder) | {ARRIVING: [file.name for file in arriving]})
        concurrently(lambda file: move_file(file, folder / file.name), arriving)
    leaving = {file.name for file in data_files(folder)} - {file.name for file in files}
    if leaving or read_meta(folder) != record:
        write_meta(folder, {**record, LEAVING: sorted(leaving)} if leaving else record)
        settle(folder)
    remove_tree(folder / UPDATE_FOLDER)


def settle(folder: Location) -> None:
    """Undo a swap that stopped before it replaced the record, or complete one that got further."""
    record = read_meta(folder)
    if ARRIVING not in record and LEAVING not in record:
        return
    arriving, leaving = set(record.pop(ARRIVING, ())), record.pop(LEAVING, ())
    arrived = [file for file in data_files(folder) if file.name in arriving]
    concurrently(lambda file: move_file(file, folder / UPDATE_FOLDER / file.name), arrived)
    remove_files(folder / name for name in leaving)
    write_meta(folder, record)
