"""Files and folders that appear whole or not at all, and stay so after a crash.

A disk renames a hidden draft. A bucket has no rename, but each of its files is atomic. So a folder is uploaded as a
hidden draft and then copied into place, under an `.unfinished` marker that names the draft.
"""

import errno
import glob
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from arcray.core.buckets import StorageError, concurrently
from arcray.core.errors import UserError
from arcray.core.locations import Location, check_lasting, list_files, open_read
from arcray.core.remote import LOCK, UNFINISHED, Remote

_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
_OLD = re.compile(r"\.(.+)\.replaced")
_QUICK_UPLOAD = 2**18
_LARGEST_COPY = 5 * 2**30
_ABANDONED_AFTER_S = 24 * 3600


def draft_name(path: Location) -> str:
    """A new name for a hidden sibling of `path`, which `remove_leftovers` knows."""
    return f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp"


@contextmanager
def atomic_file(path: Location) -> Iterator[Path]:
    """Yield a hidden, local path to write to; it becomes `path` if the block succeeds."""
    with _local_draft(path) as draft:
        yield draft
        if isinstance(path, Remote):
            _upload(draft, path)
        else:
            _sync(draft)
            draft.replace(path)
            _sync(path.parent)


def _upload(file: Path, path: Remote) -> None:
    in_draft = any(map(_DRAFT.fullmatch, path.key.split("/")))
    if in_draft or not path.claims() or not _QUICK_UPLOAD < file.stat().st_size <= _LARGEST_COPY:
        path.upload(file)
        return
    # The folder may be taken over during a long upload, which cannot be called off. The copy checks the claim again.
    draft = path.with_name(draft_name(path))
    draft.upload(file)
    path.copy_from(draft)
    draft.unlink()


@contextmanager
def atomic_folder(path: Location) -> Iterator[Path]:
    """Yield a hidden, empty, local folder to fill; it replaces `path`, which must be ours, if the block succeeds."""
    if path == path.parent:
        raise UserError(f"{path} cannot be replaced. Give a folder in it, such as {path / 'model'}.")
    with _local_draft(path) as draft:
        draft.mkdir()
        yield draft
        if isinstance(path, Remote):
            uploaded = path.with_name(draft.name)
            copy_files(draft, uploaded)
            publish_folder(uploaded, path)
            _remove_abandoned(path)
        else:
            _follow_umask(draft)
            publish_folder(draft, path)


@contextmanager
def adding_to(draft: Location) -> Iterator[Path]:
    """Yield an empty, local folder whose files then join those that other workers put in `draft`."""
    with _local_draft(draft) as own:
        own.mkdir()
        yield own
        if isinstance(draft, Remote):
            copy_files(own, draft)
            return
        _follow_umask(own)
        for name in list_files(own):
            _sync(own / name)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (own / name).rename(draft / name)


def _follow_umask(folder: Path) -> None:
    """Give the files of a new folder the access that it got. safetensors writes 0600 whatever the umask is."""
    mode = folder.stat().st_mode & 0o666
    for name in list_files(folder):
        with suppress(OSError):  # some mounts have no modes
            (folder / name).chmod(mode)


def publish_folder(draft: Location, path: Location) -> None:
    """Turn `draft`, a finished sibling of `path` with a `draft_name`, into `path`."""
    if isinstance(path, Remote):
        assert isinstance(draft, Remote)
        _copy_into_place(draft, path)
        return
    assert isinstance(draft, Path)
    old = _replaced(path)
    with _explaining_a_full_disk(path.parent):
        for each in (*draft.rglob("*"), draft):
            _sync(each)
        if path.exists():
            _delete(old)
            path.rename(old)
        try:
            draft.rename(path)
        except OSError:
            _tidy(path.parent, [old.name])
            raise
        _sync(path.parent)
    remove_tree(old)


def _copy_into_place(draft: Remote, path: Remote) -> None:
    new, old = list_files(draft), list_files(path).keys() - {UNFINISHED}

    def copy(name: str) -> None:
        _copy_in_bucket(draft / name, path / name, new[name].st_size)

    (path / UNFINISHED).write_bytes(draft.name.encode())
    # Readers start from a folder's JSON record, so records go first and come last, the outermost last of all.
    for records in (True, False):
        concurrently(lambda name: (path / name).unlink(), [name for name in old if name.endswith(".json") == records])
    concurrently(copy, [name for name in new if not name.endswith(".json")])
    for name in sorted((name for name in new if name.endswith(".json")), key=lambda name: -name.count("/")):
        copy(name)
    (path / UNFINISHED).unlink()
    draft.delete_folder()


def whole_folder(path: Location) -> Location:
    """Where to read a folder of `atomic_folder`: itself, or the hidden copy if its writer stopped halfway."""
    if isinstance(path, Path):
        return _replaced(path) if not path.exists() and _replaced(path).exists() else path
    with suppress(FileNotFoundError):
        if _DRAFT.fullmatch(name := (path / UNFINISHED).read_text("utf-8")):
            return path.with_name(name)
    return path


def remove_tree(path: Location) -> None:
    """Remove a folder, if there is one. If this is cut short, what is left is not taken for the folder."""
    if isinstance(path, Path):
        with suppress(FileNotFoundError):
            _delete(path.rename(path.with_name(draft_name(path))))
        return
    if not path.name.startswith(".") and (names := list_files(path).keys() - {UNFINISHED}):
        (path / UNFINISHED).write_bytes(b"")
        concurrently(lambda name: (path / name).unlink(), names)
    path.delete_folder()


def copy_file(source: Location, target: Location) -> None:
    """Atomically, between any two locations."""
    if isinstance(source, Path) and isinstance(target, Remote):
        _upload(source, target)
        return
    with atomic_file(target) as draft, open_read(source) as reader, draft.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**25)


def move_file(source: Location, target: Location) -> None:
    """Move a finished file within one output folder. `target` appears whole before `source` goes."""
    if isinstance(target, Remote):
        assert isinstance(source, Remote)
        _copy_in_bucket(source, target, source.stat().st_size)
        source.unlink()
        return
    assert isinstance(source, Path)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    _sync(target.parent)


def _copy_in_bucket(source: Remote, target: Remote, size: int) -> None:
    if size <= _LARGEST_COPY:
        target.copy_from(source)
    else:
        copy_file(source, target)


def copy_files(source: Location, target: Location) -> None:
    """Copy all that is in the folder `source` into `target`, such as the draft of an `atomic_folder`."""
    concurrently(lambda name: copy_file(source / name, target / name), list_files(source))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder under TMPDIR. If this process is killed, the next one to ask for a folder removes it."""
    with _local_draft(_staging()) as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def local_copy(file: Location) -> Iterator[Path]:
    """For libraries that need a real file: `file` itself, or a download with the same name that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with scratch_folder() as folder:
        with open_read(file) as reader, (folder / file.name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 2**25)
        yield folder / file.name


@contextmanager
def local_log(file: Location) -> Iterator[Path]:
    """A local file to append to: `file` itself, or a copy that goes back to the bucket however the block ends."""
    if isinstance(file, Path):
        yield file
        return
    with scratch_folder() as folder:
        log = folder / file.name
        log.write_bytes(file.read_bytes() if file.is_file() else b"")
        try:
            yield log
        except StorageError:
            log.unlink()  # sending it would only sit out the same failure again
            raise
        finally:
            if log.exists():
                file.upload(log)


def check_writable(file: Location) -> None:
    """Fail now, not after the work, if nothing can be written beside `file`."""
    check_lasting(file)
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
    probe = file.with_name(draft_name(file))
    probe.write_bytes(b"")
    probe.unlink(missing_ok=True)


def remove_leftovers(folder: Location) -> None:
    """Remove the drafts of killed writers under `folder`, and complete or undo what they were replacing.

    A bucket cannot tell a live writer from a dead one, so there call this only while nothing else writes to `folder`.
    Output folders inside it are left to their own jobs.
    """
    if isinstance(folder, Path):
        for parent, folders, files in os.walk(folder):
            if LOCK in files and Path(parent) != folder:
                folders.clear()
            else:
                _tidy(Path(parent), [*folders, *files])
                folders[:] = [name for name in folders if not name.startswith(".")]
        return
    infos = folder.listing(recursive=True)
    inner = tuple(info.path.removesuffix(LOCK) for info in infos if info.base_name == LOCK)
    inner = tuple(prefix for prefix in inner if prefix != f"{folder.key}/")
    ours = {folder / i.path[len(folder.key) + 1 :]: i.is_file for i in infos if not i.path.startswith(inner)}
    for path in (path.parent for path in ours if path.name == UNFINISHED and path.parent != folder):
        if (draft := whole_folder(path)) != path and draft.exists():
            publish_folder(draft, path)
        else:
            remove_tree(path)
    drafts = [path for path in ours if _DRAFT.fullmatch(path.name)]
    concurrently(lambda path: path.unlink() if ours[path] else path.delete_folder(), drafts)


def _remove_abandoned(path: Remote) -> None:
    for draft in path.parent.glob(f".{glob.escape(path.name[:50])}.{'[0-9a-f]' * 8}.tmp"):
        newest = max((stat.st_mtime_ns for stat in list_files(draft).values()), default=0)
        if newest / 1e9 < time.time() - _ABANDONED_AFTER_S:
            draft.delete_folder()


def _staging() -> Path:
    return Path(tempfile.gettempdir(), "arcray-staging")


def _replaced(path: Path) -> Path:
    return path.parent / f".{path.name}.replaced"


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.lock")


@contextmanager
def _local_draft(path: Location) -> Iterator[Path]:
    """A free name beside `path`, locked while in use, so that others can tell it from a dead writer's."""
    if isinstance(path, Remote):
        with scratch_folder() as folder:
            yield folder / draft_name(path)
        return
    check_lasting(path)
    draft = path.with_name(draft_name(path))
    with _explaining_a_full_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        _tidy(path.parent, [name for name in os.listdir(path.parent) if name.startswith(f".{path.name[:50]}.")])  # noqa: PTH208
        try:
            with filelock.FileLock(_lock_of(draft)):
                try:
                    yield draft
                finally:
                    _delete(draft)
        finally:
            _lock_of(draft).unlink(missing_ok=True)


def _tidy(parent: Path, names: list[str]) -> None:
    for name in {name.removesuffix(".lock") for name in names}:
        # A live writer's lock times out, which is an OSError, as is another user's draft.
        with suppress(OSError):
            if _DRAFT.fullmatch(name):
                with filelock.FileLock(_lock_of(parent / name), blocking=False):
                    _delete(parent / name)
                _lock_of(parent / name).unlink(missing_ok=True)
            elif old := _OLD.fullmatch(name):
                if (parent / old[1]).exists():
                    remove_tree(parent / name)
                else:
                    (parent / name).rename(parent / old[1])


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Without this, a power cut can leave the new name on an empty file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        # safetensors and torch report it in their own classes, with only the system's words for it.
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise StorageError(
            f"The disk that holds {folder} is full. Earlier results are unharmed: free some space, and run the same "
            "command again."
        ) from error
