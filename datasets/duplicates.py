"""Near-duplicate photos, found by a difference hash: copies that were resized, recompressed or lightly edited."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from arcray.datasets.classes import Indices
from arcray.datasets.decode import BadImage, decode_fast

_GRID = 9
_NEAR_BITS = 12  # of 128


def duplicate_groups(paths: Sequence[str], pool: Executor) -> Iterator[Indices]:
    """Groups of near-duplicates as positions in `paths`, in order of first member. Unreadable files are in none."""
    found = list(pool.map(_hash, paths))
    free = np.array([bits is not None for bits in found])
    hashes = np.stack([np.zeros(2, np.uint64) if bits is None else bits for bits in found])
    for first in range(len(paths)):
        if not free[first]:
            continue
        free[first] = False
        group = [first]
        for member in group:  # grows as it goes, so that a chain of similar shots is one group
            near = np.flatnonzero(free & (np.bitwise_count(hashes ^ hashes[member]).sum(axis=1) <= _NEAR_BITS))
            free[near] = False
            group += near.tolist()
        yield np.array(group)


def _hash(path: str) -> NDArray[np.uint64] | None:
    """Whether each cell of an 8 x 8 grid is darker than the cell to its right, and than the one below."""
    try:
        image = Image.fromarray(decode_fast(path, 4 * _GRID))
    except BadImage:
        return None
    grey = np.asarray(image.convert("L").resize((_GRID, _GRID), Image.Resampling.BILINEAR))
    corner = grey[:-1, :-1]
    return np.packbits([corner < grey[:-1, 1:], corner < grey[1:, :-1]]).view(np.uint64)
