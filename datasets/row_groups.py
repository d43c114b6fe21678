"""Images in Parquet, which can only be read a row group at a time.

A caller that wants much of a group reads it directly. For one that wants a few rows, as a shuffled epoch does, the
group is unpacked once into a cache that the machine's processes share. The epoch's plan keeps few groups in use.
"""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location, StorageError, atomic_file, locate, open_read
from arcray.datasets.references import BadImage, Cell, check_length

_DIRECT_WASTE = 4  # rows read for each that is wanted
_BATCH_ROWS = 32
# Past this size, the cache drops the groups that have been idle this long. It never takes over half of the free disk.
_KEPT_BYTES, _IDLE_SECONDS = 8 * 2**30, 300
_LEAST_BYTES = 2**21  # what a file counts as, which bounds their number
_OFFSET = np.dtype("<i8")


def file_version(file: Location) -> tuple[int, ...]:
    """What changes when a file is replaced. On a disk its ctime does so even if its size and mtime are kept."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns if isinstance(status, os.stat_result) else 0


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "arcray" / name


def read_parquet(file: Location) -> pa.Table:
    """A whole file, from its bytes: Arrow's threads abort the process if they still hold a Python file as it ends."""
    copy = pa.BufferOutputStream()
    copy.write(file.read_bytes())
    return pq.ParquetFile(copy.getvalue()).read()


class RowGroups:
    """Serves one batch of reads, during which the files are taken not to change."""

    def __init__(self) -> None:
        self._versions: dict[str, tuple[int, ...]] = {}
        self._trimmed = False

    def read(self, file: str, cells: Sequence[Cell]) -> list[bytes | BadImage]:
        """The values of cells that share a row group and a column."""
        if file not in self._versions:
            self._versions[file] = file_version(locate(file))
        (group, _, column), rows = cells[0], [cell.row for cell in cells]
        unpacked = cache_folder("row-groups") / fingerprint(file, self._versions[file], group, column)
        if (found := _cached(unpacked, rows)) is not None:
            return found
        with open_read(locate(file)) as stream:
            with _damage():
                shard = pq.ParquetFile(stream, buffer_size=2**23, pre_buffer=False)
                count = shard.metadata.row_group(group).num_rows
            if max(rows) >= count:
                raise BadImage("missing")
            if count > _DIRECT_WASTE * len(rows):
                found = self._unpack(_values(shard, group, column), count, unpacked, rows)
            if found is not None:
                return found
            wanted = set(rows)
            values = {row: _checked(value) for row, value in enumerate(_values(shard, group, column)) if row in wanted}
        return [values[row] for row in rows]

    def _unpack(
        self, values: Iterator[bytes], count: int, path: Path, rows: Sequence[int]
    ) -> list[bytes | BadImage] | None:
        """Writes where each value starts and the last ends, and then the values. None if the file is gone again."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._trimmed:
                self._trimmed = True
                trim_cache(path.parent, _KEPT_BYTES)
            with filelock.FileLock(path.with_name(f".{path.name[:2]}.lock")):
                if not path.exists():
                    with atomic_file(path) as draft, draft.open("wb") as out:
                        start = out.seek((count + 1) * _OFFSET.itemsize)
                        offsets = np.cumsum([start, *map(out.write, values)], dtype=_OFFSET)
                        out.seek(0)
                        out.write(offsets.tobytes())
            return _cached(path, rows)
        except OSError as error:
            raise StorageError(
                f"Cannot unpack Parquet rows into {path.parent}: {error.strerror}. Set XDG_CACHE_HOME to a folder with "
                "room, or convert the data with `arcray data pack`."
            ) from error


def _cached(path: Path, rows: Sequence[int]) -> list[bytes | BadImage] | None:
    found = []
    with suppress(OSError), path.open("rb") as file:
        os.utime(file.fileno())
        for row in rows:
            file.seek(row * _OFFSET.itemsize)
            start, stop = np.frombuffer(file.read(2 * _OFFSET.itemsize), _OFFSET).tolist()
            file.seek(start)
            found.append(_checked(file.read(stop - start)))
        return found
    return None


def _checked(value: bytes) -> bytes | BadImage:
    try:
        check_length(len(value))
    except BadImage as error:
        return error
    return value


def _values(shard: pq.ParquetFile, group: int, column: str) -> Iterator[bytes]:
    with _damage():
        for batch in shard.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
            values = batch.column(0)
            for value in values.flatten()[0] if pa.types.is_struct(values.type) else values:
                yield value.as_py() or b""


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError, IndexError) as error:
        if isinstance(error, OSError) and error.errno:  # the system's, where Arrow's own have no number
            raise
        raise BadImage(f"damaged shard: {' '.join(str(error).split())}") from error


def trim_cache(folder: Path, kept_bytes: int, least_bytes: int = _LEAST_BYTES) -> None:
    """Drop the files that were used longest ago, until the idle ones fit in `kept_bytes`."""
    files = []
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime, max(status.st_size, least_bytes), path))
    total = sum(size for _, size, _ in files)
    most = (total + shutil.disk_usage(folder).free) / 2
    for used, size, path in sorted(files):
        if total <= most and (total <= kept_bytes or used > time.time() - _IDLE_SECONDS):
            return
        path.unlink(missing_ok=True)
        total -= size
