"""Storage on a disk, s3:// or gs://: versioned records and folder locks, with the rest of the interface gathered."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from arcray.core.atomic import (
    atomic_file,
    atomic_folder,
    check_writable,
    copy_file,
    copy_files,
    local_copy,
    local_log,
    move_file,
    remove_leftovers,
    remove_tree,
    scratch_folder,
    whole_folder,
)
from arcray.core.buckets import StorageError, concurrently, storage_environment
from arcray.core.errors import UserError
from arcray.core.locations import (
    Location,
    PathLike,
    check_lasting,
    is_inside,
    list_files,
    locate,
    open_read,
    read_many,
    stat_many,
)
from arcray.core.remote import LOCK, Remote, Stat, TakenOverError, held
from arcray.core.sharing import watched

__all__ = [
    "FORMAT_VERSIONS",
    "DamagedRecordError",
    "Location",
    "PathLike",
    "Remote",
    "Stat",
    "StorageError",
    "TakenOverError",
    "atomic_file",
    "atomic_folder",
    "check_writable",
    "concurrently",
    "copy_file",
    "copy_files",
    "is_inside",
    "list_files",
    "local_copy",
    "local_log",
    "locate",
    "move_file",
    "open_read",
    "output_folder",
    "read_many",
    "read_record",
    "remove_leftovers",
    "remove_tree",
    "scratch_folder",
    "stat_many",
    "storage_environment",
    "whole_folder",
    "write_record",
]

FORMAT_VERSIONS = {
    "checkpoint": 1,
    "embeddings": 1,
    "features": 1,
    "head": 1,
    "index": 1,
    "metrics": 1,
    "model": 1,
    "pack": 1,
    "run": 1,
    "training": 1,
    "tuning": 1,
}


class DamagedRecordError(UserError):
    """A record is missing, cut short, or something else."""


def write_record(path: Location, kind: str, fields: Mapping[str, Any]) -> None:
    """Atomically write a JSON object stamped with its kind and that kind's format version."""
    record = {"format": f"arcray.{kind}", "format_version": FORMAT_VERSIONS[kind], **fields}
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_record(path: Location, kind: str) -> dict[str, Any]:
    """The fields that `write_record` stored."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise DamagedRecordError(f"Cannot read {path}: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(record, dict) or record.pop("format", None) != f"arcray.{kind}":
        raise DamagedRecordError(f"{path} is not an arcray {kind} record.")
    version = record.pop("format_version", None)
    if not isinstance(version, int) or version > FORMAT_VERSIONS[kind]:
        raise UserError(f"{path} has format version {version}, which this arcray does not know. Upgrade arcray.")
    return record


@contextmanager
def output_folder(folder: Location, record_name: str, check: Callable[[], object] | None = None) -> Iterator[None]:
    """Hold `folder` for one job. It must be new, empty, or marked as that job's kind by the file `record_name`.

    A dead job never delays the next. On a disk, the operating system frees the lock when its holder dies. In a bucket,
    the newer job takes over: from then on the older one, and any worker that got a location from it, raises
    TakenOverError instead of changing anything in the folder. `check` raises if this job may not continue what is
    there, and runs before that, so that a mistaken command does not stop a healthy job.
    """
    check_lasting(folder)
    if check is not None and isinstance(folder, Remote):
        check()
    with _take_over(folder, record_name) if isinstance(folder, Remote) else _lock(folder, record_name):
        remove_leftovers(folder)
        with watched(folder):
            yield


def _is_our_record(file: Location) -> bool:
    """Its name is not enough, since a user may have an `audit.json` or a `run.json` too."""
    return file.is_file() and (file.suffix != ".json" or bool(re.search(rb'"format":\s*"arcray\.', file.read_bytes())))


def _check_ours(folder: Location, record_name: str) -> None:
    if not _is_our_record(folder / record_name) and any(not p.name.startswith(".") for p in folder.iterdir()):
        raise UserError(f"{folder} already holds other files. Choose a new or empty folder for --out.")


def _busy(folder: Location) -> UserError:
    return UserError(f"Another job is writing to {folder}. Wait for it, or choose another --out.")


@contextmanager
def _lock(folder: Path, record_name: str) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_ours(folder, record_name)
        lock.acquire()
    except filelock.Timeout:
        raise _busy(folder) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _take_over(folder: Remote, record_name: str) -> Iterator[None]:
    if folder in held:
        raise _busy(folder)
    _check_ours(folder, record_name)
    token = secrets.token_hex(16).encode()
    (folder.without_claim() / LOCK).write_bytes(token)
    held[folder] = token
    try:
        yield
    finally:
        del held[folder]
