"""A place in a bucket, with the part of `pathlib.Path` that makes sense there."""

import errno
import fnmatch
import functools
import io
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from arcray.core.buckets import StorageError, concurrently, request, require_bucket

LOCK = ".lock"
UNFINISHED = ".unfinished"
"""A folder that holds this file is being written or removed, and does not count as existing."""

held: dict["Remote", bytes] = {}
"""The output folders of this process's jobs, each with the token that its lock must still hold."""


class TakenOverError(StorageError):
    """A newer job owns the output folder. Trying again cannot help."""


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int


def stat_of(info: Any) -> Stat:
    # Listings give milliseconds and single requests give seconds; a fingerprint must not depend on which was used.
    return Stat(info.size, info.mtime_ns // 10**9 * 10**9)


@functools.total_ordering
class Remote:
    """`s3://bucket/key` or `gs://bucket/key`. Make one with `locate`, and write to it with `atomic_file`.

    It is no `os.PathLike`, so a library that knows only disks fails at once. Inside an `output_folder`, a pickled copy
    carries the job's claim on that folder to the worker; its `str` does not.
    """

    __slots__ = ("_claims", "key", "scheme")

    def __init__(self, scheme: str, key: str, claims: Mapping["Remote", bytes] | None = None) -> None:
        self.scheme, self.key, self._claims = scheme, key, claims

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __repr__(self) -> str:
        return f"Remote({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and (self.scheme, self.key) == (other.scheme, other.key)

    def __lt__(self, other: object) -> bool:
        return str(self).split("/") < str(other).split("/")

    def __hash__(self) -> int:
        return hash((self.scheme, self.key))

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.scheme, self.key, [(folder.key, token) for folder, token in self.claims().items()])

    def __truediv__(self, name: str | os.PathLike[str]) -> "Remote":
        bucket, _, inside = self.key.partition("/")
        inside = posixpath.normpath("/" + posixpath.join(inside, name).lstrip("/"))
        return Remote(self.scheme, bucket + inside.rstrip("/"), self._claims)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Remote":
        return self / ".."

    def with_name(self, name: str) -> "Remote":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Remote":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "Remote":
        return self

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, Remote) and f"{self}/".startswith(f"{other}/")

    def relative_to(self, other: object) -> PurePosixPath:
        return PurePosixPath(str(self)).relative_to(str(other))

    def exists(self) -> bool:
        kind = self._kind()
        return kind == "File" or (kind == "Directory" and self._finished())

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        return self._kind() == "Directory" and self._finished()

    def stat(self) -> Stat:
        """Of a file. For many, use `stat_many` or `list_files`."""
        info = self._request(lambda client: client.get_file_info(self.key))
        if not info.is_file:
            require_bucket(self.scheme, self.key.partition("/")[0])
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return stat_of(info)

    def listing(self, *, recursive: bool = False) -> list[Any]:
        """Arrow's `FileInfo` for everything inside; nothing if there is no such folder."""
        from pyarrow.fs import FileSelector

        with suppress(FileNotFoundError):
            return list(self._request(lambda client: client.get_file_info(FileSelector(self.key, recursive=recursive))))
        return []

    def iterdir(self) -> Iterator["Remote"]:
        return (self / info.base_name for info in self.listing())

    def glob(self, pattern: str) -> Iterator["Remote"]:
        """As pathlib's, without `**`. Unfinished folders are left out."""
        first, _, rest = pattern.partition("/")
        for info in self.listing():
            child = self / info.base_name
            if fnmatch.fnmatchcase(child.name, first) and (not rest if info.is_file else child._finished()):
                yield from child.glob(rest) if rest else [child]

    def open(
        self, mode: str = "r", *, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> IO[Any]:
        """For reading only. The file can seek, and each read outlasts an outage."""
        if mode not in ("r", "rt", "rb"):
            raise ValueError(f"{self} cannot be opened with mode {mode!r}; use atomic_file")
        file = io.BufferedReader(_Reader(self), 2**18)
        return file if mode == "rb" else io.TextIOWrapper(file, encoding, errors, newline)

    def read_bytes(self) -> bytes:
        with _Reader(self) as file:
            return file.readall()

    def read_text(self, encoding: str | None = None) -> str:
        with self.open(encoding=encoding) as file:
            return str(file.read())

    def read_range(self, start: int, length: int) -> bytes:
        with _Reader(self) as file:
            return file.read_at(start, length)

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket's folders appear with their first file."""

    def write_bytes(self, data: Any) -> None:
        """The file appears whole or not at all."""

        def send(client: Any) -> None:
            with client.open_output_stream(self.key, compression=None) as stream:
                stream.write(data)

        # Arrow commits a stream however its block ends. So there is one write, on a thread that Ctrl-C cannot reach.
        concurrently(self._change, [send])

    def upload(self, file: Path) -> None:
        import pyarrow as pa

        with pa.memory_map(str(file)) as mapped:
            self.write_bytes(mapped.read_buffer())

    def copy_from(self, source: "Remote") -> None:
        """Within one storage, for up to 5 GiB, without the bytes passing through this machine."""
        self._change(lambda client: client.copy_file(source.key, self.key))

    def unlink(self, missing_ok: bool = False) -> None:
        # A retry may find that the attempt before it succeeded, so a missing file is never an error.
        with suppress(FileNotFoundError):
            self._change(lambda client: client.delete_file(self.key))

    def delete_folder(self) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda client: client.delete_dir(self.key))

    def check_claim(self) -> None:
        """Raise TakenOverError if this is in an output folder that a newer job has taken."""
        for folder, token in self.claims().items():
            with suppress(FileNotFoundError):
                if (folder / LOCK).read_bytes() == token:
                    continue
            raise TakenOverError(
                f"Another job has taken over {folder}, so this one stops. Give each job its own --out."
            )

    def without_claim(self) -> "Remote":
        """This folder for a new job, which keeps only the claims on the folders around it."""
        return Remote(self.scheme, self.key, {f: token for f, token in (self._claims or {}).items() if f != self})

    def claims(self) -> dict["Remote", bytes]:
        """The output folders around this that its job holds, with their tokens."""
        return {
            folder: token for folder, token in {**(self._claims or {}), **held}.items() if self.is_relative_to(folder)
        }

    def _request[R](self, action: Callable[[Any], R]) -> R:
        return request(self.scheme, self.key, action)

    def _change(self, action: Callable[[Any], object]) -> None:
        def checked(client: Any) -> None:
            self.check_claim()  # before each attempt, as a job that sat out an outage may have been replaced
            action(client)

        self._request(checked)

    def _kind(self) -> str:
        kind = str(self._request(lambda client: client.get_file_info(self.key)).type.name)
        if kind == "NotFound":
            require_bucket(self.scheme, self.key.partition("/")[0])
        return kind

    def _finished(self) -> bool:
        return not (self / UNFINISHED).is_file()


def _revive(scheme: str, key: str, claims: list[tuple[str, bytes]]) -> Remote:
    return Remote(scheme, key, {Remote(scheme, folder): token for folder, token in claims} or None)


class _Reader(io.RawIOBase):
    def __init__(self, path: Remote) -> None:
        self._path, self._position = path, 0
        self._file = path._request(lambda client: client.open_input_file(path.key))
        self._size: int = self._file.size()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read_at(self, start: int, length: int) -> bytes:
        length = min(length, self._size - start)
        data = self._path._request(lambda _: self._file.read_at(length, start)) if length > 0 else b""
        self._position = start + len(data)
        return data

    def readall(self) -> bytes:
        return self.read_at(self._position, self._size)

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        return len(data)
