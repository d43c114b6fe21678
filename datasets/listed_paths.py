"""From the paths that a table lists to the files that they mean."""

import os
from itertools import chain, islice, product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, locate
from arcray.core.table_header import IMAGE_SUFFIXES, is_image_name
from arcray.core.tables import Source
from arcray.datasets.cells import Cells

_PROBES = 8
_NEARBY_FOLDERS = 200


def written_paths(cells: Cells) -> pa.ChunkedArray:
    """The path column, with `/` between folders."""
    written = cells.table["path"]  # of millions, so it is copied only if it changes
    if pc.any(pc.match_substring_regex(written, r"\\")).as_py():
        written = pc.replace_substring(written, "\\", "/")
    cells.refuse(pc.match_substring_regex(written, r"\x00"), "a NUL character in its path. Remove it")
    return written


def resolved_paths(written: pa.ChunkedArray, cells: Cells, source: Source) -> pa.ChunkedArray:
    """Absolute paths. Relative ones start at the table's folder, or at its `root`."""
    paths = written
    if pc.any(pc.starts_with(paths, "~/")).as_py():
        at_home = pc.binary_join_element_wise(str(Path.home()), pc.utf8_slice_codeunits(paths, 1), "")
        paths = pc.if_else(pc.starts_with(paths, "~/"), at_home, paths)
    if suffix := source.options.get("suffix"):
        paths = pc.binary_join_element_wise(paths, suffix, "")
    absolute = pc.match_substring_regex(paths, r"^(/|s3://|gs://)")
    cells.refuse(
        pc.and_not(pc.match_substring_regex(paths, r"^(\w+://|[A-Za-z]:/)"), absolute),
        "a URL or a drive letter. Give a path on this machine, s3://, gs://, or one relative to the table",
    )
    if pc.all(absolute).as_py() or not len(paths):
        return paths
    root = source.options.get("root", "")
    folder = locate(root) if root.startswith(("/", "~")) or "://" in root else locate(cells.path.parent / root)
    if not pc.any(absolute).as_py():
        _refuse_if_elsewhere(paths, folder, cells.path)
        return pc.binary_join_element_wise(f"{folder}/", paths, "")
    return pc.binary_join_element_wise(pc.if_else(absolute, "", f"{folder}/"), paths, "")


def _refuse_if_elsewhere(paths: pa.ChunkedArray, folder: Location, table: Location) -> None:
    """If the files are not in `folder` but close by, or have an extension that the table leaves out, say so."""
    if not isinstance(folder, Path) or not isinstance(table, Path):
        return
    names = [paths[row].as_py() for row in range(0, len(paths), max(1, len(paths) // _PROBES))]
    if any(os.path.exists(folder / name) for name in names):  # noqa: PTH110 (False for a name that no file can have)
        return
    if all(os.path.isfile(folder / name.rpartition(" ")[2]) for name in names):  # noqa: PTH113
        raise UserError(
            f"{table} lists {names[0]!r}, which seems to be several cells with spaces between them. Add a header, or "
            f"name the columns by their places, as in '{table}#path=column_2,label=column_1'."
        )
    here = table.parent
    nearby = islice(chain([here, here / ".."], here.glob("[!.]*/"), here.glob("../[!.]*/")), _NEARBY_FOLDERS)
    suffixes = [""] if is_image_name(names[0]) else ["", *IMAGE_SUFFIXES, ".JPG", ".JPEG"]
    for root, suffix in product([folder, *nearby], suffixes):
        if all(os.path.isfile(root / f"{name}{suffix}") for name in names):  # noqa: PTH113
            options = {"root": os.path.relpath(root, here), "suffix": suffix}
            added = ",".join(f"{option}={value}" for option, value in options.items() if value not in ("", "."))
            raise UserError(
                f"{table} lists {names[0]!r}, which is not in {folder}, but {root / (names[0] + suffix)} exists. "
                f"If that is the photo, give '{table}#{added or 'root=.'}'."
            )
