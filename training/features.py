"""Features of a frozen backbone, computed once and shared by every run that would compute the same ones."""

import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arcray.core.errors import ArcrayError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import (
    FORMAT_VERSIONS,
    Location,
    atomic_folder,
    list_files,
    local_copy,
    read_record,
    remove_leftovers,
    remove_tree,
    write_record,
)
from arcray.datasets.blocks import ImageBlocks, load_in_process
from arcray.datasets.plan import image_seeds
from arcray.recipes.schema import Augment

_KEPT_BYTES = 20 * 2**30
_IN_USE_SECONDS = 24 * 3600
"""A view that was read this recently may still serve a running job."""
_UNWANTED_SECONDS = 30 * 24 * 3600
_USED = "used"
_VIEW_FILE = re.compile(rf"([0-9a-f]{{24}})/(rows\.npy|features\.npy|features\.json|{_USED})")


@dataclass(frozen=True)
class View:
    """One cached pass over some rows of the corpus: `features.npy` has a row for each of `rows.npy`, which rise."""

    folder: Location

    def read(self) -> "ViewReader":
        self.mark_used()
        return ViewReader(self.folder)

    def mark_used(self) -> None:
        """`make_room` goes by the time of a view's newest file."""
        with suppress(OSError):  # a cache may be read-only
            (self.folder / _USED).write_bytes(b"used")

    def is_current(self, blocks: ImageBlocks) -> bool:
        """Whether it exists, and the photos that it lacks still cannot be read; the cause may have passed."""
        if not (self.folder.exists() and (self.folder / "features.json").exists()):
            return False
        self.mark_used()
        lacking = np.array([int(row) for row in _unreadable(self.folder)], np.int64)
        retried = load_in_process(ImageBlocks(blocks.paths, lacking, blocks.sizes))
        return all((block["reason"] != "").all() for block in retried)


def _unreadable(folder: Location) -> dict[str, str]:
    return dict(read_record(folder / "features.json", "features")["unreadable"])


class ViewReader:
    def __init__(self, folder: Location) -> None:
        with local_copy(folder / "rows.npy") as rows, local_copy(folder / "features.npy") as features:
            self._rows, self._features = np.load(rows), np.load(features, mmap_mode="r")  # a map outlives its file
        self.unreadable = _unreadable(folder)

    def take(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.object_]]:
        """The rows' features, and for each an empty string or why its image could not be read."""
        reasons = np.array([self.unreadable.get(str(row), "") for row in rows.tolist()], dtype=object)
        return self._features[np.searchsorted(self._rows, rows)], reasons


@dataclass(frozen=True)
class StageFeatures:
    augmented: Sequence[View]
    plain: View | None
    """The photos that validation needs, without augmentation."""


def plan_view(
    cache: Location,
    source: str,
    paths: pa.ChunkedArray,
    rows: NDArray[np.int64],
    size: int,
    augmentation: tuple[Augment, int, int] | None,
) -> tuple[View, ImageBlocks]:
    """Where a view is kept, and the work that makes it.

    `source` is a fingerprint of the extractor and the images. `augmentation` is the settings, the seed and the
    view's number, or None for the evaluation view.
    """
    rows = np.unique(rows)
    blocks, settings = ImageBlocks(paths, rows, (size,)), None
    if augmentation is not None:
        augment, seed, number = augmentation
        blocks = ImageBlocks(paths, rows, (size,), (augment, image_seeds(seed, "cached view", number, rows)))
        settings = [augment.model_dump(), seed, number]
    return View(cache / fingerprint(FORMAT_VERSIONS["features"], source, rows.data, settings)), blocks


class ViewWriter:
    def __init__(self, draft: Path, rows: NDArray[np.int64], width: int) -> None:
        np.save(draft / "rows.npy", rows)
        self._rows = rows
        self.features = np.lib.format.open_memmap(draft / "features.npy", "w+", np.float32, (len(rows), width))
        self.unreadable: dict[str, str] = {}
        self.missing = len(rows)

    def add(self, rows: NDArray[np.int64], features: NDArray[np.float32], reasons: Sequence[str | None]) -> None:
        if not np.isfinite(features).all():
            raise ArcrayError("The backbone gave features that are not finite. Try --set runtime.precision=fp32.")
        self.features[np.searchsorted(self._rows, rows)] = features
        self.unreadable |= {str(row): reason for row, reason in zip(rows.tolist(), reasons, strict=True) if reason}
        self.missing -= len(rows)


def make_room(cache: Location, size: int) -> None:
    """Remove old views and what killed jobs left half written, and check that `size` more bytes fit."""
    if isinstance(cache, Path):
        cache.mkdir(parents=True, exist_ok=True)
        remove_leftovers(cache)
        _evict(cache, size, shutil.disk_usage(cache).free)
        setting = "runtime.cache_dir"
    else:
        _evict(cache, size, _KEPT_BYTES)
        cache, setting = Path(tempfile.gettempdir()), "TMPDIR"  # where they wait for their upload
    if size > (free := shutil.disk_usage(cache).free):
        raise ArcrayError(
            f"The features need {size / 1e9:,.1f} GB, but {cache} has {free / 1e9:,.1f} GB free. "
            f"Empty that folder, or set {setting}."
        )


def _evict(cache: Location, size: int, free: int) -> None:
    """Remove the least recently used views, until `size` more bytes fit both the cache's limit and what is `free`."""
    sizes: Counter[str] = Counter()
    used: dict[str, float] = {}
    for name, stat in list_files(cache).items():
        if match := _VIEW_FILE.fullmatch(name):
            sizes[match[1]] += stat.st_size
            used[match[1]] = max(used.get(match[1], 0), stat.st_mtime_ns / 1e9)
    excess = max(sizes.total() + size - _KEPT_BYTES, size - free)
    for view in sorted(used, key=used.__getitem__):
        if time.time() - used[view] < (_IN_USE_SECONDS if excess > 0 else _UNWANTED_SECONDS):
            return
        with suppress(PermissionError):  # another user's
            remove_tree(cache / view)
            excess -= sizes[view]


@contextmanager
def writing_view(view: View, rows: NDArray[np.int64], width: int) -> Iterator[ViewWriter]:
    with atomic_folder(view.folder) as draft:
        writer = ViewWriter(draft, rows, width)
        yield writer
        if writer.missing:
            raise RuntimeError(f"{writer.missing} rows of {view.folder} were never computed")
        writer.features.flush()
        write_record(draft / "features.json", "features", {"unreadable": writer.unreadable})
