"""Receipts, which tell a file that arcray wrote from a user's own, where its format has no room for a mark.

A CSV of results looks just like a truth file. So its digest is kept in a hidden file beside it, and only a file with
that digest is replaced. That also protects one that the user has edited since.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arcray.core.atomic import atomic_file
from arcray.core.errors import UserError
from arcray.core.locations import Location


def check_replaceable(path: Location) -> None:
    """Refuse to go on if `path` holds anything but what `receipted_file` last wrote there."""
    _replaceable_digests(path)


@contextmanager
def receipted_file(path: Location) -> Iterator[Path]:
    """`atomic_file`, for a file that a later command may replace only if nobody has changed it."""
    with atomic_file(path) as draft:
        yield draft
        # The receipt comes first and covers both, so that a crash in between leaves a file that it knows.
        digests = [*_replaceable_digests(path), _digest(draft)]
        with atomic_file(_receipt(path)) as receipt:
            receipt.write_text("\n".join(digests) + "\n", encoding="ascii")


def _replaceable_digests(path: Location) -> list[str]:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return []
    if path.is_file() and _receipt(path).exists() and (digest := _digest(path)).encode() in _receipt(path).read_bytes():
        return [digest]
    raise UserError(
        f"{path} exists and is not a result file as arcray wrote it: it may be your own, or edited. So it stays as it "
        "is. Move it away, or choose another --out."
    )


def _receipt(path: Location) -> Location:
    return path.with_name(f".{path.name[-200:]}.sha256")


def _digest(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**23):
            digest.update(block)
    return digest.hexdigest()
