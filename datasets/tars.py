"""The images in a tar file: WebDataset samples, or plain folders that were archived."""

import io
import json
import posixpath
import tarfile
from contextlib import suppress
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location, Remote, StorageError, atomic_file, open_read
from arcray.core.tables import LABEL_HEADERS, header_key
from arcray.datasets.folders import IMAGE_SUFFIXES, SIGNATURE_BYTES, has_signature, is_hidden
from arcray.datasets.references import at_fault, in_span
from arcray.datasets.row_groups import cache_folder, read_parquet
from arcray.datasets.splits import SPLIT_NAMES

SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "path", "label", "split")])

_LABEL_FIELDS = tuple(map(header_key, ("label", "cls", *LABEL_HEADERS)))
_LISTING_VERSION = 2
_WORTH_KEEPING = 500  # images
_NOTE_BYTES = 2**20
_NOTES = (".cls", ".label", ".json", ".txt")


def label_fields(field: str | None) -> tuple[str, ...]:
    """The one that the user named, or the usual ones."""
    return _LABEL_FIELDS if field is None else (header_key(field),)


def list_tar(shard: Location, field: str | None = None) -> pa.Table:
    """A tar has no index, so listing it means going through it. The list is kept until the file changes.

    With `field`, labels come from that field of each sample's `.json`, and from nowhere else.
    """
    status, named = shard.stat(), () if field is None else (field,)
    kept = cache_folder("tars") / fingerprint(_LISTING_VERSION, str(shard), status.st_size, status.st_mtime_ns, *named)
    with suppress(OSError, pa.ArrowInvalid):
        return read_parquet(kept)
    with open_read(shard) as file:
        try:
            stream = io.BufferedReader(file, 2**23) if isinstance(shard, Remote) else file  # type: ignore[type-var]
            table = _list(str(shard), stream, field)
        except (tarfile.TarError, ValueError, OverflowError) as error:
            raise UserError(
                f"{shard} is not a whole, uncompressed tar file ({error}). Fetch it again, or decompress it: "
                "compressed archives cannot be read in place."
            ) from error
    if len(table) >= _WORTH_KEEPING:
        with suppress(OSError, StorageError), atomic_file(kept) as draft:
            pq.write_table(table, draft)
    return table


def _list(shard: str, file: IO[bytes], field: str | None) -> pa.Table:
    images: dict[str, str] = {}
    labels: dict[str, str | None] = {}
    links: dict[str, str] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as archive:
        for member in archive:
            name = _tidy(member.name)
            if member.isdir() or any(map(is_hidden, name.split("/"))):
                continue
            named = name.lower().endswith(IMAGE_SUFFIXES)
            if member.islnk() or member.issym():
                if named:
                    folder = posixpath.dirname(name) if member.issym() else ""
                    images[name], links[name] = "", _tidy(posixpath.join(folder, member.linkname))
            elif name.lower().endswith(_NOTES):
                label = _label(name, _start(archive, member, _NOTE_BYTES), field)
                labels[_key(name)] = label or labels.get(_key(name))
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
    keys = [_key(name) for name in images]
    samples = any(key in labels for key in keys)
    ids = keys if samples and len(set(keys)) == len(keys) else list(images)
    folders = [name.split("/")[:-1] for name in images]
    # Beside `car/` and `bus/`, a folder `train/` with no folders of its own is a label.
    noted = field is not None or any(labels.get(key) for key in keys)
    by_folder = not noted and any(parts and parts[-1].lower() not in SPLIT_NAMES for parts in folders)
    found = [parts.pop() if parts else None for parts in folders] if by_folder else [labels.get(key) for key in keys]
    splits = [next((part.lower() for part in parts if part.lower() in SPLIT_NAMES), None) for parts in folders]
    return pa.table([ids, list(images.values()), found, splits], schema=SCHEMA)


def _tidy(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _key(name: str) -> str:
    """WebDataset's files of one sample agree up to the first dot of their base name."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _start(archive: tarfile.TarFile, member: tarfile.TarInfo, length: int) -> bytes:
    content = archive.extractfile(member)
    return content.read(length) if content else b""


def _label(name: str, content: bytes, field: str | None) -> str | None:
    if field is None and name.lower().endswith((".cls", ".label")):
        return content.decode("utf-8-sig", "backslashreplace").strip()
    if name.lower().endswith(".json"):
        with suppress(ValueError, RecursionError):
            fields = json.loads(content, parse_int=str, parse_float=str)
            if isinstance(fields, dict):
                texts = {header_key(key): value for key, value in fields.items() if isinstance(value, str)}
                return next((texts[key] for key in label_fields(field) if key in texts), None)
    return None
