"""Finds copies and near-copies of photos, from a mark of a few bytes about each.

Drawn queries, validation photos, the check of a score for leaks and `arcray data check` all use this finder.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from arcray.core.progress import bar
from arcray.datasets.classes import Indices
from arcray.datasets.decode import BadImage, Pixels, decode, each_image
from arcray.datasets.references import Box
from arcray.datasets.resize import resize

_THUMBNAIL_SIDE = 6
MARK = np.dtype([("digest", "<u8", 2), ("hash", "<u8", 2), ("colours", "u1", 3 * _THUMBNAIL_SIDE**2)])
"""A digest of the file and its box, a difference hash, and a thumbnail. All are zero for an unreadable image."""
Marks = NDArray[Any]

SMALL_SET = 20_000
"""In a set of up to this many photos, all are compared. In a larger one, only those most likely to matter are."""
MOST_COMPARED = 100_000
"""The most photos that are decoded to draw queries, or to check a score."""


class Likeness(NamedTuple):
    """How far apart two photos may be and still count as one."""

    bits: int
    """Of the 128 in their hashes."""
    levels: float
    """The mean difference of their thumbnails, out of 255, once their brightness is matched."""

    def holds(self, bits: Indices, levels: NDArray[np.float32]) -> NDArray[np.bool_]:
        return (bits <= self.bits) & (levels <= self.levels)


COPY = Likeness(12, 2.5)
"""Resized, saved again or watermarked. It is strict enough to apply across labels, where products may look alike."""
NEAR_COPY = (Likeness(12, 8), Likeness(20, 4))
"""Within a label, either is enough: also retouched, trimmed a little, or the next frame of a burst."""
SAME_LAYOUT = (Likeness(12, math.inf),)
"""Whatever the colours."""

_GRID = 9
_MOST_GAIN = 1.25
_BLOCK_IMAGES = 256
_THREADS = 8
_WITHOUT_BAR = 5000
_EVERY_PAIR = 4096
_NEIGHBOURS = 8
_PAIRS_AT_ONCE = 2**16

# A run compares its photos up to three times. The key is a digest of the content, so no entry goes stale.
_decoded: dict[bytes, bytes] = {}


@dataclass(frozen=True)
class MarkBlocks:
    """Each image's `row`, `reason` and `mark` (as bytes)."""

    paths: pa.ChunkedArray
    block_images: int = _BLOCK_IMAGES

    def __len__(self) -> int:
        return math.ceil(len(self.paths) / self.block_images)

    def load(self, index: int) -> dict[str, NDArray[Any]]:
        start = index * self.block_images
        found = list(each_image(self.paths.slice(start, self.block_images).to_pylist(), _mark))
        marks = b"".join(bytes(MARK.itemsize) if isinstance(each, BadImage) else each for each in found)
        return {
            "row": start + np.arange(len(found)),
            "reason": np.array([str(each) if isinstance(each, BadImage) else "" for each in found], dtype=object),
            "mark": np.frombuffer(marks, np.uint8).reshape(len(found), -1),
        }


def read_marks(paths: pa.ChunkedArray) -> Marks:
    """Decode the images in this process, and return the mark of each."""
    blocks = MarkBlocks(paths, min(_BLOCK_IMAGES, len(paths) // _THREADS + 1))
    marks = np.zeros(len(paths), MARK)
    with ThreadPoolExecutor(_THREADS) as pool, ExitStack() as stack:
        progress = stack.enter_context(bar("Looking for copies", len(paths))) if len(paths) > _WITHOUT_BAR else None
        stack.callback(pool.shutdown, cancel_futures=True)
        for block in pool.map(blocks.load, range(len(blocks))):
            marks[block["row"]] = block["mark"].view(MARK).ravel()
            if progress:
                progress.advance(len(block["row"]))
    return marks


def _mark(data: bytes, box: Box | None) -> bytes:
    hasher = hashlib.sha256(data)
    hasher.update(repr(box).encode())
    digest = hasher.digest()[:16]
    if (looks := _decoded.get(digest)) is None:
        pixels = decode(data, box, least=4 * _GRID)
        looks = _difference_hash(pixels) + resize(pixels, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).tobytes()
        if len(_decoded) >= 2 * MOST_COMPARED:  # 55 MB
            _decoded.clear()
        _decoded[digest] = looks
    return digest + looks


def _difference_hash(pixels: Pixels) -> bytes:
    """Whether each cell of an 8 x 8 grid is darker than the cell to its right, and than the one below."""
    image = Image.fromarray(pixels)
    grey = np.asarray(image.convert("L").resize((_GRID, _GRID), Image.Resampling.BILINEAR))
    corner = grey[:-1, :-1]
    return np.packbits([corner < grey[:-1, 1:], corner < grey[1:, :-1]]).tobytes()


def is_readable(marks: Marks) -> NDArray[np.bool_]:
    return np.asarray(marks["digest"].any(axis=1))


def identical(marks: Marks) -> Indices:
    """A number for each image, shared by those with the same bytes and box."""
    digests = np.ascontiguousarray(marks["digest"]).view("V16").ravel()
    return np.asarray(np.unique(digests, return_inverse=True)[1], np.int64)


def alike(
    marks: Marks, same: Indices, labels: Indices | None = None, within: Sequence[Likeness] = NEAR_COPY
) -> Indices:
    """A number for each image, shared by those that a chain of look-alikes joins. `same` is from `identical`.

    Two images of one label look alike if they meet one of `within`, and any two if they meet `COPY`. -1 is no label.
    """
    firsts = np.unique(same, return_index=True)[1]
    usable = np.flatnonzero(is_readable(marks)[firsts])
    known = np.full(len(marks), -1) if labels is None else labels
    groups = np.arange(len(firsts))
    for candidates in _near_hashes(marks["hash"][firsts[usable]], max(each.bits for each in (COPY, *within))):
        pairs = usable[candidates]
        pairs = pairs[:, groups[pairs[0]] != groups[pairs[1]]]
        first, second = firsts[pairs]
        bits, levels = _distances(marks[first], marks[second])
        one_label = (known[first] == known[second]) & (known[first] >= 0)
        near_copies = one_label & np.any([each.holds(bits, levels) for each in within], axis=0)
        groups = _joined(groups, pairs[:, near_copies | COPY.holds(bits, levels)])
    return groups[same]


def originals(marks: Marks, labels: Indices, within: Sequence[Likeness] = NEAR_COPY) -> Indices:
    """For each image, the position of the first that it looks like, which may be its own. See `alike`."""
    groups = alike(marks, identical(marks), labels, within)
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return np.where(is_readable(marks), firsts[numbers], np.arange(len(marks)))


def _near_hashes(hashes: NDArray[np.uint64], bits: int) -> Iterator[Indices]:
    """Batches (2 x N) of the pairs of positions whose hashes are at most `bits` apart. A pair may come again.

    Few hashes are compared each with each. Many are sorted from each of their 16 bytes in turn, and compared with their
    neighbours in those orders. So the time grows as a sort's does, and the least alike pairs may be missed.
    """
    few = len(hashes) <= _EVERY_PAIR
    for byte in range(1 if few else 16):
        keys = np.roll(hashes.view(np.uint8), -byte, axis=1).view(">u8")[:, 0]
        order = np.argsort(keys.astype(np.uint64), kind="stable")
        high, low = np.ascontiguousarray(hashes[order].T)
        for gap in range(1, len(hashes) if few else _NEIGHBOURS + 1):
            apart = np.bitwise_count(high[gap:] ^ high[:-gap]) + np.bitwise_count(low[gap:] ^ low[:-gap])
            met = np.flatnonzero(apart <= bits)
            for start in range(0, len(met), _PAIRS_AT_ONCE):
                yield order[met[start : start + _PAIRS_AT_ONCE] + np.array([[0], [gap]])]


def _distances(first: Marks, second: Marks) -> tuple[Indices, NDArray[np.float32]]:
    """The two measures of `Likeness` for each pair."""
    bits = np.bitwise_count(first["hash"] ^ second["hash"]).sum(axis=1)
    one, other = first["colours"].astype(np.float32), second["colours"].astype(np.float32)
    ratio = (one.sum(axis=1, keepdims=True) + 1) / (other.sum(axis=1, keepdims=True) + 1)
    half_gain = np.sqrt(ratio.clip(1 / _MOST_GAIN, _MOST_GAIN))
    # Matching the brightness would tint a white background that was the same in both, so it may only help.
    matched = np.abs(one / half_gain - other * half_gain).mean(axis=1)
    return bits, np.minimum(matched, np.abs(one - other).mean(axis=1))


def _joined(groups: Indices, pairs: Indices) -> Indices:
    """Merge the groups of each pair. A group is numbered by its lowest member."""
    while (groups[pairs[0]] != groups[pairs[1]]).any():
        ends = groups[pairs]
        np.minimum.at(groups, ends.max(axis=0), ends.min(axis=0))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups
