"""Photos into the server and out of it. What goes out is encoded anew, so it carries nothing but pixels."""

import ctypes
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import simplejpeg
from starlette.exceptions import HTTPException

from arcray.core.errors import ArcrayError, UserError
from arcray.datasets.decode import Pixels, decode, decode_resized, each_image, image_size
from arcray.datasets.references import BadImage, Box
from arcray.datasets.resize import resize
from arcray.inference.loaded import Resized

MAX_UPLOAD_PIXELS = 64_000_000

_LARGE_PIXELS = 16_000_000
_QUALITY = 85
_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 512  # beside its JPEG, for its key and its place in the cache


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes
    box: Box | None = None

    def resized(self, sizes: Sequence[int]) -> Resized:
        with self._checked():
            return decode_resized(self.data, self.box, sizes=sizes)

    def preview(self, side: int) -> tuple[bytes, int, int]:
        """A JPEG, and the width and height of the whole photo when upright."""
        with self._checked() as stored:
            pixels = decode(self.data, least=side)
        short, long = sorted(stored)
        width, height = (long, short) if pixels.shape[1] > pixels.shape[0] else (short, long)
        return _jpeg(pixels, side), width, height

    @contextmanager
    def _checked(self) -> Iterator[tuple[int, int]]:
        """A small file can unfold to gigabytes, so its header is judged first."""
        width = height = 0
        try:
            width, height = image_size(self.data)
            if width * height > MAX_UPLOAD_PIXELS:
                limit = f"over the limit of {MAX_UPLOAD_PIXELS:,}"
                raise HTTPException(413, f"{self.name} has {width} x {height} pixels, {limit}. Send a smaller photo.")
            yield width, height
        except BadImage as error:
            raise UserError(f"Cannot use {self.name}: {error}.") from None
        finally:
            if width * height > _LARGE_PIXELS:
                _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc would keep what a large photo took, hundreds of megabytes for each decoding thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def parse_box(text: str | None) -> Box | None:
    if text is None:
        return None
    try:
        left, top, right, bottom = map(float, text.split(","))
        if math.isfinite(left + top + right + bottom):
            return left, top, right, bottom
    except ValueError:
        pass
    raise UserError(f"The box '{text}' is not four numbers. Write left,top,right,bottom in pixels.")


class Thumbnails:
    """Gallery photos as JPEGs. Those last asked for are kept, up to `most_bytes`. Any thread may call it."""

    def __init__(self, most_bytes: int = _CACHE_BYTES) -> None:
        self._kept: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._room = most_bytes
        self._lock = threading.Lock()

    def get(self, path: str, side: int) -> bytes:
        key = path, side
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        jpeg = _thumbnail(path, side)
        with self._lock:
            if key not in self._kept:
                self._kept[key] = jpeg
                self._room -= len(jpeg) + _ENTRY_BYTES
            while self._room < 0:
                _, oldest = self._kept.popitem(last=False)
                self._room += len(oldest) + _ENTRY_BYTES
        return jpeg


def _thumbnail(path: str, side: int) -> bytes:
    """Of what a gallery's `path` refers to: a file or a member of a shard, perhaps cropped."""
    try:
        found = next(each_image([path], lambda data, box: _jpeg(decode(data, box, least=side), side)))
    except UserError as error:  # about a bucket or its credentials, which are not the caller's to know or mend
        raise ArcrayError(str(error)) from error
    if isinstance(found, BadImage):
        raise HTTPException(404, f"The photo cannot be shown: {found}.")
    return found


def _jpeg(pixels: Pixels, side: int) -> bytes:
    height, width = pixels.shape[:2]
    if (scale := side / max(height, width)) < 1:
        pixels = resize(pixels, (max(1, round(width * scale)), max(1, round(height * scale))))
    encoded: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), _QUALITY)
    return encoded
