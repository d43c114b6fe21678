"""The antialiased bilinear resize as small matrix products: Pillow's result, two to three times as fast."""

import math
from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

_BAND = 8  # output rows to a product; more would multiply mostly by zeros
# A filter takes under 48 bytes for each pixel of its longer side, so these two bound the cache at 48 MiB.
_CACHED_FILTERS = 256
_CACHED_SIDE = 4096


def resize(pixels: Pixels, size: tuple[int, int], extent: tuple[float, float] | None = None) -> Pixels:
    """`extent` (width, height), which is by default all of `pixels`, resized to `size`."""
    cv2.setNumThreads(1)  # Ray runs one task on each core
    height, width = pixels.shape[:2]
    across, down = extent or (width, height)
    if (across, down) == (width, height) and width <= size[0] and height <= size[1]:
        return cast(Pixels, cv2.resize(pixels, size))  # enlarging cannot alias
    return _resize_and_turn(_resize_and_turn(pixels, down, size[1]), across, size[0])


def _resize_and_turn(pixels: Pixels, extent: float, count: int) -> Pixels:
    """Resizes to `count` rows, and swaps the axes. Only a band at a time is in floats, so it stays in the cache."""
    rows = pixels.reshape(len(pixels), -1)
    bands = _cached_bands if max(len(rows), count) <= _CACHED_SIDE else _bands
    starts, weights = bands(len(rows), extent, count)
    out = np.empty((len(starts), _BAND, rows.shape[1]), np.uint8)
    for start, matrix, band in zip(starts, weights, out, strict=True):
        cv2.convertScaleAbs(matrix @ rows[start : start + matrix.shape[1]].astype(np.float32), band)
    return cast(Pixels, cv2.transpose(out.reshape(-1, *pixels.shape[1:])[:count]))


def _bands(length: int, extent: float, count: int) -> tuple[list[int], NDArray[np.float32]]:
    """For each band of output rows: the first input row that it draws on, and the triangle filter's weights."""
    ratio = extent / count
    reach = max(ratio, 1)
    centres = (
        np.minimum(np.arange(math.ceil(count / _BAND) * _BAND), count - 1).reshape(-1, _BAND) + 0.5
    ) * ratio - 0.5
    span = min(math.ceil((_BAND - 1) * ratio + 2 * reach) + 1, length)
    starts = np.clip(np.ceil(centres[:, 0] - reach), 0, length - span)
    offsets = (centres - starts[:, None]).astype(np.float32)
    weights = np.maximum(0, np.float32(reach) - np.abs(np.arange(span, dtype=np.float32) - offsets[:, :, None]))
    return starts.astype(int).tolist(), weights / weights.sum(axis=2, keepdims=True)


_cached_bands = lru_cache(_CACHED_FILTERS)(_bands)
