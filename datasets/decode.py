"""The bytes of an image file to upright RGB pixels."""

import io
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from arcray.datasets.deep_pixels import TIFF_STARTS, DeepTiff, in_8_bits
from arcray.datasets.reading import read_all
from arcray.datasets.references import BadImage as BadImage
from arcray.datasets.references import Box, parse
from arcray.datasets.resize import Pixels as Pixels
from arcray.datasets.resize import resize

MAX_PIXELS = 175_000_000  # just under the size at which Pillow refuses a file itself
MAX_JPEG_PIXELS = 400_000_000  # a JPEG is reduced as it is decoded, and phones take 200 megapixels
MAX_SIDE = 65_535  # a JPEG's own limit; the cost of a resize follows the longer side, however few the pixels

_LARGEST_KEPT_BYTES = 31 * 2**20
_LIFTING_THE_LIMIT = threading.Lock()
_JPEG_START = b"\xff\xd8\xff"
_POINTERS = {b"version https://git-lfs": "Git LFS", b"/annex/objects/": "git-annex"}
_EARLY_END, _FILLER = re.compile("premature end of data segment|marker 0xd9 instead of RST"), 128
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# Naming the formats keeps out those that Pillow hands to other programs, such as EPS.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# Reduced-scale decoding filters differently from the resize. The difference fades while this much shrinking remains.
FAITHFUL_MARGIN = 3
# For each EXIF orientation: whether to swap the axes, and then the steps down the rows and along the columns.
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class PlainJpeg(NamedTuple):
    """The size is as stored, before the EXIF orientation (1 to 8) is applied."""

    width: int
    height: int
    orientation: int


@dataclass(frozen=True)
class _Stored:
    """An image, or its box, as the file stores it, perhaps reduced by a whole factor."""

    pixels: Pixels
    extent: tuple[float, float]
    """Width and height in those pixels; a reduction leaves the last column and row only partly covered."""
    orientation: int


def each_image[T](paths: Sequence[str], use: Callable[[bytes, Box | None], T]) -> Iterator[T | BadImage]:
    """What `use` makes of the bytes and box of each image, or why it is bad."""
    # Once glibc has freed a block this large, it keeps smaller ones for reuse instead of faulting each in afresh.
    np.empty(_LARGEST_KEPT_BYTES, np.uint8)
    for path, data in zip(paths, read_all(paths), strict=True):
        try:
            yield data if isinstance(data, BadImage) else use(data, parse(path).box)
        except BadImage as error:
            yield BadImage(str(error))  # without the traceback, which holds the file's bytes


def load_resized(paths: Sequence[str], sizes: Sequence[int]) -> tuple[dict[int, Pixels], list[str | None]]:
    """uint8 N x S x S x 3 for each size S, from one decode, by an antialiased bilinear resize.

    The list gives None for each path that was read and the reason for each that was not. The pixels of those are
    zero and must not be used.
    """
    batches = {size: np.zeros((len(paths), size, size, 3), np.uint8) for size in sizes}
    reasons: list[str | None] = [None] * len(paths)
    for slot, found in enumerate(each_image(paths, partial(decode_resized, sizes=sizes))):
        if isinstance(found, BadImage):
            reasons[slot] = str(found)
            continue
        for size, pixels in found.items():
            batches[size][slot] = pixels
    return batches, reasons


def decode_resized(data: bytes, box: Box | None = None, *, sizes: Sequence[int]) -> dict[int, Pixels]:
    """The image as evaluation sees it: upright uint8 S x S x 3 for each size S. Raises BadImage."""
    stored = _decode(data, box, max(sizes) * FAITHFUL_MARGIN, fast=False)
    return {size: _upright(resize(stored.pixels, (size, size), stored.extent), stored.orientation) for size in sizes}


def decode(data: bytes, box: Box | None = None, *, least: int, fast: bool = True) -> Pixels:
    """Upright uint8 H x W x 3, reduced by 2, 4 or 8 if that leaves both sides `least` pixels. Raises BadImage.

    `fast` takes libjpeg's rougher arithmetic.
    """
    stored = _decode(data, box, least, fast)
    return np.ascontiguousarray(_upright(stored.pixels, stored.orientation))


def plain_jpeg(data: bytes) -> PlainJpeg | None:
    """From the header and the end alone: whether this is a whole, baseline, 8-bit YCbCr JPEG within the limit."""
    if not (data.startswith(_JPEG_START) and data.endswith(b"\xff\xd9")):
        return None
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in b"\xc0\xc1\xda":
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    if data[at : at + 2] not in (b"\xff\xc0", b"\xff\xc1") or data[at + 4 : at + 5] != b"\x08":
        return None
    try:
        with _explained():
            image, (_, _, colours, sampling) = _open(data), simplejpeg.decode_jpeg_header(data)
    except BadImage:
        return None
    usual = colours == "YCbCr" and sampling in ("444", "422", "420", "440")
    return PlainJpeg(*image.size, _orientation(image)) if usual else None


def file_format(data: bytes) -> str:
    """Pillow's name for it, such as JPEG. Raises BadImage."""
    with _explained():
        return str(_open(data).format)


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height that the header states, which may be before the image is turned. Raises BadImage."""
    with _explained():
        return _open(data).size


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BadImage, ImportError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise BadImage("too large for the memory at hand") from None
    except Exception as error:  # Pillow's plugins report damage with many unrelated exception types
        said = " ".join(str(error).split())
        raise BadImage("truncated" if "truncated" in said.lower() else f"damaged: {said}") from error


def _open(data: bytes) -> Image.Image:
    """Reads the header only."""
    if not data:
        raise BadImage("empty")
    image: Image.Image
    if data.startswith(_JPEG_START):
        image, limit = _open_jpeg(data), MAX_JPEG_PIXELS
    else:
        image, limit = _open_other(data), MAX_PIXELS
    if image.width * image.height > limit:
        raise BadImage(f"over the limit of {limit:,} pixels")
    if max(image.size) > MAX_SIDE:
        raise BadImage(f"over the limit of {MAX_SIDE:,} pixels a side")
    return image


def _open_jpeg(data: bytes) -> Image.Image:
    """Ours is the limit on JPEGs. Pillow's is lower and holds for the whole process, so it is lifted only briefly."""
    with _LIFTING_THE_LIMIT:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _open_other(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data.startswith(TIFF_STARTS):
            return DeepTiff(io.BytesIO(data))
        if store := next((name for start, name in _POINTERS.items() if data.startswith(start)), None):
            raise BadImage(f"a {store} pointer, whose image has not been fetched") from None
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS:
            raise BadImage("not an image") from None
    from pi_heif import HeifImageFile  # loads two large libraries

    image: Image.Image = HeifImageFile(io.BytesIO(data))
    return image


def _decode(data: bytes, box: Box | None, least: int, fast: bool) -> _Stored:
    with _explained():
        image = _open(data)
        if image.format != "JPEG":
            image.load()  # before the size and the orientation, as Pillow turns a TIFF now and drops its tag
        orientation, (width, height) = _orientation(image), image.size
        left, top, right, bottom = _stored_box(box, width, height, orientation) if box else (0, 0, width, height)
        # libjpeg-turbo scales by any number of eighths, but has vector code only for the powers of two.
        factor = next((factor for factor in (8, 4, 2) if min(right - left, bottom - top) >= least * factor), 1)
        if image.format == "JPEG":
            pixels = _decode_jpeg(data, image, factor, fast)
        else:
            pixels = _to_rgb(in_8_bits(image, data), factor)
    if not box:
        return _Stored(pixels, (width / factor, height / factor), orientation)
    left, top, right, bottom = ((edge + factor // 2) // factor for edge in (left, top, right, bottom))
    return _Stored(pixels[top:bottom, left:right], (right - left, bottom - top), orientation)


def _decode_jpeg(data: bytes, image: Image.Image, factor: int, fast: bool) -> Pixels:
    (width, height), fault = (math.ceil(side / factor) for side in image.size), ""
    if image.mode != "CMYK":
        # Any irregularity goes to Pillow, which tells harmless padding from a file cut short.
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                data, fastdct=fast, fastupsample=fast, min_width=width, min_height=height, strict=True
            )
            if pixels.shape[:2] == (height, width):
                return pixels
        except ValueError as error:
            fault = str(error)
    image.draft(None, (image.width // factor, image.height // factor))
    pixels = _to_rgb(image, 1)
    # Where an end marker follows the cut, libjpeg only warns, and fills in with grey or leaves the picture blurred.
    # It gives the same warning for cameras that drop the last few bits, which spoils a corner and no whole row.
    if _EARLY_END.search(fault) and (image.info.get("progressive") or (pixels[-1] == _FILLER).all()):
        raise BadImage("truncated")
    return pixels


def _to_rgb(image: Image.Image, factor: int) -> Pixels:
    if image.has_transparency_data and (image.mode != "RGBA" or np.asarray(image.getchannel("A")).min() < 255):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.reduce(factor) if factor > 1 else image)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # a damaged tag does not spoil the pixels
        return 1
    return int(orientation) if orientation in TURNS else 1


def _stored_box(box: Box, width: int, height: int, orientation: int) -> tuple[int, int, int, int]:
    """A box in the upright image as whole pixels of the stored one, cut to its edges."""
    swap, down, along = TURNS[orientation]
    spans = []
    for ends, side, step in (
        (box[::2], height if swap else width, along),
        (box[1::2], width if swap else height, down),
    ):
        start, stop = (round(min(max(end, 0), side)) for end in ends)
        if start >= stop:
            raise BadImage("the box holds no pixel of the image")
        spans.append((start, stop) if step > 0 else (side - stop, side - start))
    (left, right), (top, bottom) = reversed(spans) if swap else spans
    return left, top, right, bottom


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    swap, down, along = TURNS[orientation]
    pixels = cast(Pixels, cv2.transpose(pixels)) if swap else pixels
    if down < 0 or along < 0:
        pixels = cast(Pixels, cv2.flip(pixels, -1 if down == along else 0 if down < 0 else 1))
    return pixels
