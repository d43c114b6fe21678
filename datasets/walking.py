"""Going through a folder tree whose folders may be links, even to each other."""

import heapq
import os
from collections.abc import Iterator
from pathlib import Path

from arcray.core.errors import UserError
from arcray.core.storage import Location, Remote
from arcray.datasets.splits import SPLIT_NAMES

_JUNK_FOLDERS = {"__MACOSX", "@eaDir"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS


def walk(root: Location, *, depth: int | None = None, repeats: list[str] | None = None) -> Iterator[str]:
    """The relative path of each file beneath `root` that is not hidden, down to `depth` folders.

    A folder is entered once for each split folder that leads to it, by the way with the fewest links. The links that
    are therefore passed over are added to `repeats`, except those that lead back up the tree.
    """
    entered: set[tuple[tuple[str, ...], str]] = set()
    # The number of links on the way, the path from the root, and the real paths of the folders along it.
    waiting: list[tuple[int, str, tuple[str, ...]]] = [(0, "", (str(root.resolve()),))]
    while waiting:
        links, prefix, way = heapq.heappop(waiting)
        splits = tuple(part for part in prefix.split("/") if part.lower() in SPLIT_NAMES)[:1]
        if (splits, way[-1]) in entered:
            if repeats is not None:
                repeats.append(prefix.removesuffix("/"))
            continue
        entered.add((splits, way[-1]))
        folder = root / prefix.removesuffix("/") if prefix else root
        for name, is_folder, is_link in _entries(folder):
            if not is_folder:
                yield prefix + name
                continue
            real = str((folder / name).resolve()) if is_link else f"{way[-1]}/{name}"
            if real not in way and (depth is None or len(way) <= depth):
                heapq.heappush(waiting, (links + is_link, f"{prefix}{name}/", (*way, real)))


def _entries(folder: Remote | Path) -> Iterator[tuple[str, bool, bool]]:
    """Each name that is not hidden, whether it is a folder, and whether it is a link."""
    if isinstance(folder, Remote):
        yield from (
            (info.base_name, not info.is_file, False) for info in folder.listing() if not is_hidden(info.base_name)
        )
        return
    try:
        with os.scandir(folder) as scan:
            yield from ((entry.name, entry.is_dir(), entry.is_symlink()) for entry in scan if not is_hidden(entry.name))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
