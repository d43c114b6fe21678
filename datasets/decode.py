"""Image files to upright RGB pixels, and the resize that evaluation uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

Pixels = NDArray[np.uint8]

# Just under the size at which Pillow refuses a file itself.
MAX_PIXELS = 175_000_000

_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels"
# Naming the formats keeps out those that Pillow hands to other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# Reduced-scale decoding filters differently from the resize. The difference fades while this much shrinking remains.
_FAITHFUL_MARGIN = 3
# For each EXIF orientation: whether to swap the axes, and then the steps down the rows and along the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class BadImage(Exception):
    """A file cannot be read as an image. The message is a short reason."""


@dataclass(frozen=True)
class _Stored:
    """An image as the file stores it, perhaps reduced by a whole factor."""

    pixels: Pixels
    extent: tuple[float, float]
    """Width and height in those pixels; a reduction leaves the last column and row only partly covered."""
    orientation: int


def load_resized(paths: Sequence[str], sizes: Sequence[int]) -> tuple[dict[int, Pixels], list[str | None]]:
    """uint8 N x S x S x 3 for each size S, from one decode, by an antialiased bilinear resize.

    The list gives None for each path that was read and the reason for each that was not. The pixels of those are
    zero and must not be used.
    """
    batches = {size: np.zeros((len(paths), size, size, 3), np.uint8) for size in sizes}
    reasons: list[str | None] = [None] * len(paths)
    for slot, path in enumerate(paths):
        try:
            stored = _read(path, max(sizes) * _FAITHFUL_MARGIN, fast=False)
        except BadImage as error:
            reasons[slot] = str(error)
            continue
        image = Image.fromarray(stored.pixels)
        for size, batch in batches.items():
            resized = image.resize((size, size), Image.Resampling.BILINEAR, box=(0, 0, *stored.extent))
            batch[slot] = _upright(np.asarray(resized), stored.orientation)
    return batches, reasons


def decode_fast(path: str, least: int) -> Pixels:
    """Upright uint8 H x W x 3 by every shortcut, reduced as far as leaves both sides `least` pixels or more."""
    stored = _read(path, least, fast=True)
    return np.ascontiguousarray(_upright(stored.pixels, stored.orientation))


def _read(path: str, least: int, fast: bool) -> _Stored:
    try:
        with Path(path).open("rb") as file:
            return _decode(file, least, fast)
    except BadImage:
        raise
    except FileNotFoundError:
        raise BadImage("missing") from None
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except Exception as error:  # Pillow's plugins report damage with many unrelated exception types
        if isinstance(error, OSError) and error.strerror:
            raise BadImage(error.strerror.lower()) from error
        raise BadImage("truncated" if "truncated" in str(error).lower() else f"damaged: {error}") from error


def _decode(file: BinaryIO, least: int, fast: bool) -> _Stored:
    start = file.read(12)
    if not start:
        raise BadImage("empty")
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        heic = start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1")
        raise BadImage("HEIC is not supported; convert it to JPEG" if heic else "not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)

    # libjpeg-turbo scales by any number of eighths, but has vector code only for the powers of two.
    factor = next((factor for factor in (8, 4, 2) if min(image.size) >= least * factor), 1)
    pixels = None
    if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
        pixels = _decode_jpeg(file, image.size, factor, fast)
    if pixels is None:
        image.load()
        pixels = np.asarray(_to_rgb(image).reduce(factor))
    # Read last, because Pillow turns a TIFF as it loads, and then drops the tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return _Stored(pixels, (image.width / factor, image.height / factor), orientation)


def _decode_jpeg(file: BinaryIO, size: tuple[int, int], factor: int, fast: bool) -> Pixels | None:
    """None for a file with any irregularity: Pillow then tells harmless padding from a file cut short."""
    width, height = (math.ceil(side / factor) for side in size)
    file.seek(0)
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(
            file.read(), fastdct=fast, fastupsample=fast, min_width=width, min_height=height, strict=True
        )
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (height, width) else None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        grey = np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    swap, down, along = _TURNS.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::along]
