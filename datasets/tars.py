"""The images in a tar file: WebDataset samples, or plain folders that were archived."""

import io
import json
import os
import posixpath
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location, Remote, StorageError, atomic_file, open_read
from arcray.core.table_header import IMAGE_SUFFIXES
from arcray.core.tables import TABLE_SUFFIXES
from arcray.datasets.folders import SIGNATURE_BYTES, has_signature
from arcray.datasets.labels import folders_of, last_part
from arcray.datasets.references import at_fault, in_span
from arcray.datasets.remarks import Remarks
from arcray.datasets.row_groups import cache_folder, file_version, read_parquet, trim_cache
from arcray.datasets.side_labels import SideLabels, side_tables
from arcray.datasets.sidecars import (
    LABEL_SUFFIXES,
    PLAIN_FIELDS,
    SIDECAR_BYTES,
    VAGUE_FIELDS,
    label_fields,
    label_in,
    sample_key,
    sidecar_labels,
)
from arcray.datasets.splits import SPLIT_NAMES
from arcray.datasets.walking import is_hidden

SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "path", "label", "split", "folder")])
"""A shard's images. Where a folder is to give the label, `folder` has its path and `label` is null."""

_LISTING_VERSION = 4
_WORTH_KEEPING = 500  # images
_KEPT_BYTES = 2 * 2**30
_LEAST_BYTES = 2**14
_NOTES = (*LABEL_SUFFIXES, ".txt")


def list_tar(shard: Location, options: Mapping[str, str], remarks: Remarks) -> pa.Table:
    """A tar has no index, so listing it means going through it. The list is kept until the file changes.

    With the option `label`, labels come from that field of each sample's `.json`, and with `folders` from folders.
    """
    choices = options.get("label"), "folders" in options
    kept = cache_folder("tars") / fingerprint(_LISTING_VERSION, str(shard), file_version(shard), choices)
    try:
        table = read_parquet(kept)
    except (OSError, pa.ArrowInvalid):
        table = _listed_afresh(shard, options, kept)
    with suppress(OSError):
        os.utime(kept)  # the cache drops first what was used longest ago
    said = Remarks(**json.loads(table.schema.metadata[b"remarks"]))
    remarks.notes += said.notes
    remarks.questions += said.questions
    return table.replace_schema_metadata()


def trim_listings() -> None:
    with suppress(OSError):
        trim_cache(cache_folder("tars"), _KEPT_BYTES, _LEAST_BYTES)


def _listed_afresh(shard: Location, options: Mapping[str, str], kept: Path) -> pa.Table:
    remarks = Remarks()
    with open_read(shard) as file:
        try:
            stream = io.BufferedReader(file, 2**23) if isinstance(shard, Remote) else file  # type: ignore[type-var]
            table = _list(str(shard), stream, options, remarks)
        except (tarfile.TarError, ValueError, OverflowError) as error:
            raise UserError(
                f"{shard} is not a whole, uncompressed tar file ({error}). Fetch it again, or decompress it: "
                "compressed archives cannot be read in place."
            ) from error
    table = table.replace_schema_metadata({"remarks": json.dumps(asdict(remarks))})
    if len(table) >= _WORTH_KEEPING:
        with suppress(OSError, StorageError), atomic_file(kept) as draft:
            pq.write_table(table, draft)
    return table


def _list(shard: str, file: IO[bytes], options: Mapping[str, str], remarks: Remarks) -> pa.Table:
    field = options.get("label")
    fields = PLAIN_FIELDS if field is None else label_fields(field)
    groups: dict[str, dict[str, str | None]] = {vague: {} for vague in VAGUE_FIELDS if field is None}
    images: dict[str, str] = {}
    others: list[str] = []
    sidecars: dict[str, str | None] = {}
    tables: dict[str, tarfile.TarInfo] = {}
    links: dict[str, str] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as archive:
        for member in archive:
            name = _tidy(member.name)
            if member.isdir() or any(map(is_hidden, name.split("/"))):
                continue
            named = name.lower().endswith(IMAGE_SUFFIXES)
            if not named:
                others.append(name)
            if member.isreg() and name.lower().endswith(TABLE_SUFFIXES):
                tables[name] = member
            if member.islnk() or member.issym():
                if named:
                    folder = posixpath.dirname(name) if member.issym() else ""
                    images[name], links[name] = "", _tidy(posixpath.join(folder, member.linkname))
            elif name.lower().endswith(_NOTES):
                content = _start(archive, member, SIDECAR_BYTES)
                sidecars[name] = label_in(name, content, fields)
                if not sidecars[name]:
                    for vague, values in groups.items():
                        values[name] = label_in(name, content, [vague])
            elif named or has_signature(_start(archive, member, SIGNATURE_BYTES)):
                whole = member.isreg() and not member.issparse()
                images[name] = (
                    in_span(shard, member.offset_data, member.size) if whole else at_fault(shard, "not a file")
                )
        # The library takes a damaged header, or a cut between two members, for the end.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
        images |= {name: images.get(target) or at_fault(shard, "missing") for name, target in links.items()}
        names = list(images)
        keys = list(map(sample_key, names))
        samples = set(keys) & set(map(sample_key, sidecars))

        folders = _class_folders(names)
        labels = None
        if "folders" not in options or field is not None:
            labels = pa.array(sidecar_labels(names, sidecars), pa.string())
        if labels is not None and labels.null_count == len(names) and field != "":
            side = SideLabels(shard, pa.array(names, pa.string()), last_part(folders), field, remarks)
            loose = {name: member for name, member in tables.items() if sample_key(name) not in samples}
            with _unpacked(archive, loose, side) as unpacked:
                labels = side.in_archive(unpacked, groups, others)

    ids = keys if samples and len(set(keys)) == len(keys) else names
    unlabelled = pa.nulls(len(names), pa.string())
    by_folder = labels is None and field is None
    # The folder that is a photo's label is never its split too.
    above = [name.split("/")[: -2 if by_folder and folders.null_count < len(names) else -1] for name in names]
    splits = [next((part.lower() for part in parts if part.lower() in SPLIT_NAMES), None) for parts in above]
    columns = [unlabelled if labels is None else labels, splits, folders if by_folder else unlabelled]
    return pa.table([ids, list(images.values()), *columns], schema=SCHEMA)


def _class_folders(names: Sequence[str]) -> pa.Array:
    """Beside `car/` and `bus/`, a folder `train/` is a label. Where all are named for splits, none is."""
    folders = folders_of(pa.array(names, pa.string()))
    found = last_part(folders.unique().drop_null()).to_pylist()
    return folders if any(name.lower() not in SPLIT_NAMES for name in found) else pa.nulls(len(names), pa.string())


@contextmanager
def _unpacked(
    archive: tarfile.TarFile, members: Mapping[str, tarfile.TarInfo], side: SideLabels
) -> Iterator[Mapping[str, Location]]:
    """Temporary copies of those `members` that may list labels. Questions about them then name the tar."""
    with TemporaryDirectory() as scratch:
        tables = {name: Path(scratch, name) for name in side_tables(list(members))}
        for name, path in tables.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(members[name]) or io.BytesIO(), copy)
        yield tables
    side.remarks.questions[:] = [question.replace(scratch, side.where) for question in side.remarks.questions]


def _tidy(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _start(archive: tarfile.TarFile, member: tarfile.TarInfo, length: int) -> bytes:
    content = archive.extractfile(member)
    return content.read(length) if content else b""
