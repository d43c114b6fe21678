import io
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from arcray.core.storage import StorageError
from arcray.datasets import reading
from arcray.datasets.decode import BadImage, decode, decode_resized, load_resized, plain_jpeg
from arcray.datasets.references import MAX_FILE_BYTES, with_box
from tests.datasets.photos import picture, save


def torch_resize(image, size):
    pixels = torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(image, orientation):
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return {"exif": image.getexif()}


@settings(max_examples=60)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 120))
def test_resize_is_torchs_antialiased_bilinear(width, height, size):
    image = picture(0, (width, height), detail=64)
    found = decode_resized(encoded(image, "BMP"), sizes=[size, 128])
    for side, pixels in found.items():
        assert pixels.dtype == np.uint8
        np.testing.assert_allclose(pixels, np.asarray(image.resize((side, side), Image.BILINEAR), float), atol=2)
    if min(width, height, size) > 1:
        np.testing.assert_allclose(found[size], torch_resize(image, size), atol=1.01)


@pytest.mark.parametrize("shape", [(2000, 1500), (4000, 20)])
def test_fine_stripes_do_not_alias(tmp_path, shape):
    stripes = np.broadcast_to((np.arange(shape[0]) % 18 < 9).astype(np.uint8) * 255, shape[::-1])
    pixels = load_resized([save(Image.fromarray(stripes), tmp_path / "a.png")], [16])[0][16]
    assert np.abs(pixels - 127.5).max() < 8


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("side", [193, 385, 769])
def test_reduced_decoding_stays_faithful(tmp_path, suffix, side):
    path = save(picture(0, (side + 30, side), detail=48), tmp_path / f"a.{suffix}")
    error = load_resized([path], [32])[0][32][0] - torch_resize(Image.open(path), 32)
    assert np.abs(error).mean() < 1.5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    stored = picture(0, detail=3)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    path = save(stored, tmp_path / f"a.{suffix}", exif=stored.getexif())
    upright = ImageOps.exif_transpose(stored)
    assert np.abs(load_resized([path], [16])[0][16][0] - torch_resize(upright, 16)).mean() < 6
    assert np.abs(decode(Path(path).read_bytes(), least=32) - np.asarray(upright, dtype=float)).mean() < 8


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("L", 90, "a.jpg", {}, (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "a.jpg", {}, (255, 0, 0)),
        ("RGB", (0, 0, 200), "a.jpg", {"progressive": True}, (0, 0, 200)),
        ("RGB", (0, 0, 200), "a.jpg", {"format": "PNG"}, (0, 0, 200)),
        ("P", (10, 200, 30), "a.gif", {}, (10, 200, 30)),
        ("P", (10, 200, 30), "a.png", {"transparency": 0}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "a.png", {}, (127, 127, 255)),
        ("RGBA", (0, 0, 255, 255), "a.png", {}, (0, 0, 255)),
        ("LA", (0, 0), "a.png", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "a.png", {}, (100, 100, 100)),
        ("F", 0.2, "a.tif", {}, (51, 51, 51)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, name, options, expected):
    path = save(Image.new(mode, (20, 20), colour), tmp_path / name, **options)
    assert np.abs(load_resized([path], [8])[0][8] - np.array(expected)).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_in_the_upright_image(kind, orientation):
    stored = picture(0, (400, 320))
    data, upright = encoded(stored, kind, **turned(stored, orientation)), ImageOps.exif_transpose(stored)
    for size in (16, 100):
        found = decode_resized(data, (20.4, 60, 250, 9999), sizes=[size])[size]
        assert np.abs(found - torch_resize(upright.crop((20, 60, 250, upright.height)), size)).mean() < 2.5


def test_heic_is_read():
    found = decode(Path(__file__).with_name("halves.heic").read_bytes(), least=999)
    assert found.shape == (64, 32, 3)  # stored on its side
    np.testing.assert_allclose([found[8, 16], found[56, 16]], [(200, 0, 0), (0, 0, 200)], atol=8)


def test_plain_jpegs_are_told_from_others():
    image = picture(0)
    plain = encoded(image, **turned(image, 6))
    assert plain_jpeg(plain) == (48, 36, 6)
    assert plain_jpeg(encoded(image, subsampling=0)) == (48, 36, 1)
    others = [encoded(image.convert(mode)) for mode in ("L", "CMYK")]
    others += [encoded(image, progressive=True), encoded(image, keep_rgb=True), encoded(image, "PNG"), plain[:-9], b""]
    assert not any(map(plain_jpeg, others))


def test_bad_files_get_a_reason_and_spare_their_neighbours(tmp_path):
    good, png = (save(picture(0, (200, 200), detail=50), tmp_path / name) for name in ("good.jpg", "good.png"))
    jpeg, bmp = Path(good).read_bytes(), encoded(picture(0), "BMP")
    size_at = jpeg.index(b"\xff\xc0") + 5
    contents = {
        "empty": b"",
        "cut": jpeg[:4000],
        "cut-png": Path(png).read_bytes()[:4000],
        "page": b"<html>Not found</html>",
        "vast": jpeg[:size_at] + struct.pack(">HH", 30_000, 30_000) + jpeg[size_at + 4 :],
        "vast-bmp": bmp[:18] + struct.pack("<II", 30_000, 30_000) + bmp[26:],
        "long": jpeg,
        "padded": jpeg[:-2] + bytes(64) + jpeg[-2:],
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.jpg").write_bytes(content)
    os.truncate(tmp_path / "long.jpg", MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.jpg")
    paths = [str(tmp_path / f"{name}.jpg") for name in ("absent", "pipe", *contents, "good")]
    batches, reasons = load_resized([with_box(good, (300, 0, 400, 50)), *paths], [50])
    assert reasons == [
        *("the box holds no pixel of the image", "missing", "not a file", "empty", "truncated", "truncated"),
        *("not an image", "over the limit of 400,000,000 pixels", "over the limit of 175,000,000 pixels"),
        *("over the limit of 1,073,741,824 bytes", None, None),
    ]
    np.testing.assert_allclose(batches[50][-2:], [torch_resize(Image.open(good), 50)] * 2, atol=1.01)


@pytest.mark.parametrize("least", [20, 999])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_an_end_marker_does_not_hide_a_cut(options, least):
    jpeg = encoded(picture(0, (200, 200), detail=50), **options)
    cuts = [len(jpeg) // 3, len(jpeg) * 4 // 5, jpeg.rfind(b"\xff\xd4")]
    for cut in cuts if "restart_marker_rows" in options else cuts[:2]:
        with pytest.raises(BadImage, match="truncated"):
            decode(jpeg[:cut] + b"\xff\xd9", least=least)


@pytest.mark.parametrize("least", [20, 999])
def test_the_quirks_of_cameras_are_accepted(least):
    image = picture(0, (203, 201), detail=50)
    jpeg, framed = encoded(image), encoded(ImageOps.expand(image, 40, (128, 128, 128)))
    scan = jpeg.index(b"\xff\xda")
    quirks = [
        (jpeg, jpeg[:-4] + jpeg[-2:]),
        (jpeg, jpeg[: scan + 12] + b"\0" + jpeg[scan + 13 :]),  # a wrong range of frequencies, as in phones' panoramas
        (jpeg, jpeg + b"a motion photo's video"),
        (framed, framed[:-2] + bytes(64) + framed[-2:]),
    ]
    for sound, quirky in quirks:
        found, wanted = (decode(data, least=least, fast=False).astype(float) for data in (quirky, sound))
        assert np.abs(found - wanted).mean() < 0.5


def test_a_failing_disk_is_not_a_bad_image(monkeypatch):
    def stale(*_):
        raise OSError(116, "Stale file handle")

    monkeypatch.setattr(reading, "_bytes", stale)
    with pytest.raises(StorageError, match="Stale file handle"):
        load_resized(["/mount/a.jpg"], [8])


SAMPLES = [encoded(picture(0), kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(SAMPLES), st.integers(0, 700), st.binary(max_size=4), st.none() | st.integers(0, 2000))
def test_any_damage_gives_pixels_or_a_reason(data, place, written, length):
    data = (data[:place] + written + data[place + len(written) :])[:length]
    plain_jpeg(data)
    try:
        pixels = decode_resized(data, sizes=[8])[8]
    except BadImage as error:
        assert str(error)
    else:
        assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
