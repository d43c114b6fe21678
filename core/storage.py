"""Paths, atomic writes, versioned records and folder locks."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from arcray.core.errors import UserError

PathLike = str | os.PathLike[str]

FORMAT_VERSIONS = {
    "checkpoint": 1,
    "embeddings": 1,
    "features": 1,
    "head": 1,
    "metrics": 1,
    "model": 1,
    "run": 1,
    "training": 1,
}


def locate(path: PathLike) -> Path:
    """The absolute form of a user's path, which is what Ray's workers need."""
    if "://" in os.fspath(path):
        raise UserError(f"{path}: object storage is not supported. Use a local folder or one that every node mounts.")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (resolve() would follow the user's links)


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to; it becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _hidden_sibling(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden, empty folder to fill; it replaces `path`, which must be ours, if the block succeeds."""
    draft, old = _hidden_sibling(path), _hidden_sibling(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        if path.exists():
            path.rename(old)
        draft.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_record(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Atomically write a JSON object stamped with its kind and that kind's format version."""
    record = {"format": f"arcray.{kind}", "format_version": FORMAT_VERSIONS[kind], **fields}
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_record(path: Path, kind: str) -> dict[str, Any]:
    """The fields that `write_record` stored."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(record, dict) or record.pop("format", None) != f"arcray.{kind}":
        raise UserError(f"{path} is not an arcray {kind} record.")
    version = record.pop("format_version", None)
    if not isinstance(version, int) or version > FORMAT_VERSIONS[kind]:
        raise UserError(f"{path} has format version {version}, which this arcray does not know. Upgrade arcray.")
    return record


@contextmanager
def output_folder(folder: Path, record_name: str) -> Iterator[None]:
    """Hold `folder` for one job. It must be new, empty, or marked as that job's kind by the file `record_name`.

    The operating system frees the lock when its holder dies, so a dead job never delays the next.
    """
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / record_name).exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
            raise UserError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another job is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
