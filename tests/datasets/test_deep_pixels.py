import struct
import time
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest

from arcray.datasets.decode import MAX_SIDE, BadImage, decode, decode_resized, image_size
from arcray.datasets.resize import resize
from tests.datasets.photos import picture

COLOUR = np.asarray(picture(0, (64, 48))) / 255
GREY = COLOUR[..., 1]


def saved(values, suffix=".tif"):
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tif" else []
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values, plain)[1].tobytes()


def error_of(data, shares):
    return np.abs(decode(data, least=999) - np.atleast_3d(shares) * 255).mean()


@pytest.mark.parametrize("shares", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("black", "white", "kind", "suffix"),
    [
        (0, 1.02, "float32", ".tif"),
        (0, 1, "float64", ".tif"),
        (0, 6, "float32", ".tif"),
        (600, 4500, "float32", ".tif"),
        (-1, 1, "float32", ".tif"),
        (0, 0.001, "float32", ".tif"),
        (0, 4095, "uint16", ".png"),
        (0, 4095, "uint16", ".pnm"),
        (0, 4095, "uint16", ".jp2"),
        (0, 255, "uint16", ".tif"),
        (29_000, 30_500, "uint16", ".png"),
        (-1000, 2000, "int16", ".tif"),
        (0, 4e9, "uint32", ".tif"),
        (-128, 127, "int8", ".tif"),
    ],
)
def test_any_number_range_gives_the_picture(shares, black, white, kind, suffix):
    data = saved((black + shares * (white - black)).astype(kind), suffix)
    assert image_size(data) == (64, 48)
    assert error_of(data, shares) < 4


@pytest.mark.parametrize(("white", "kind"), [(1, "float32"), (255, "float32"), (65535, "uint16")])
def test_a_dull_photo_in_the_usual_range_is_not_stretched(white, kind):
    dull = 0.3 + 0.2 * GREY
    assert error_of(saved((dull * white).astype(kind)), dull) < 0.6


@pytest.mark.parametrize("suffix", [".ppm", ".jp2"])
def test_a_dark_photo_of_8_bits_is_not_stretched(suffix):
    assert error_of(saved((COLOUR * 20).astype("uint8"), suffix), COLOUR * 20 / 255) < 2


@pytest.mark.parametrize("stray", [65535, np.nan, np.inf, -3.4e38])
def test_a_stray_value_does_not_hide_the_picture(stray):
    values = (GREY * 900).astype(np.float32)
    values[0, 0] = stray
    assert error_of(saved(values), GREY) < 4


def black_png(width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = zlib.compress(bytes(min((width + 1) * height, 10**6)))
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [MAX_SIDE + 1, 5_000_000, 100_000_000])
def test_each_side_is_limited(side):
    started = time.monotonic()
    for data in (black_png(1, side), black_png(side, 1)):
        for read in (image_size, lambda data: decode(data, least=8), lambda data: decode_resized(data, sizes=[8])):
            with pytest.raises(BadImage, match="over the limit of 65,535 pixels a side"):
                read(data)
    assert time.monotonic() - started < 5


def test_long_images_leave_no_memory_behind():
    tracemalloc.start()
    for side in range(MAX_SIDE - 20, MAX_SIDE):
        resize(np.zeros((side, 1, 3), np.uint8), (32, 32))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**20


def test_a_pointer_is_named():
    with pytest.raises(BadImage, match="Git LFS pointer"):
        decode(b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", least=8)
