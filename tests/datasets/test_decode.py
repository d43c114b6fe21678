from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from arcray.datasets import decode
from arcray.datasets.decode import decode_fast, load_resized
from tests.datasets.photos import picture, save


def torch_resize(image, size):
    pixels = torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_resize_is_torchs_antialiased_bilinear(tmp_path, suffix):
    path = save(picture(0, (203, 97), detail=64), tmp_path / f"a.{suffix}")
    batches, reasons = load_resized([path], [32, 128])
    assert reasons == [None]
    for size, batch in batches.items():
        assert batch.dtype == np.uint8
        np.testing.assert_allclose(batch[0], torch_resize(Image.open(path), size), atol=1.01)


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
    assert np.abs(decode_fast(path, 32) - np.asarray(upright, dtype=float)).mean() < 8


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
        ("LA", (0, 0), "a.png", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "a.png", {}, (100, 100, 100)),
        ("F", 0.2, "a.tif", {}, (51, 51, 51)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, name, options, expected):
    path = save(Image.new(mode, (20, 20), colour), tmp_path / name, **options)
    assert np.abs(load_resized([path], [8])[0][8] - np.array(expected)).max() <= 2


def test_bad_files_get_a_reason_and_spare_their_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", 50_000)
    good, png = (save(picture(0, (200, 200), detail=50), tmp_path / name) for name in ("good.jpg", "good.png"))
    save(picture(0, (300, 200)), tmp_path / "large.jpg")
    jpeg = Path(good).read_bytes()
    contents = {
        "empty": b"",
        "cut": jpeg[:4000],
        "cut-png": Path(png).read_bytes()[:4000],
        "page": b"<html>Not found</html>",
        "padded": jpeg[:-2] + bytes(64) + jpeg[-2:],
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.jpg").write_bytes(content)
    batches, reasons = load_resized([str(tmp_path / f"{n}.jpg") for n in ("absent", "large", *contents, "good")], [64])
    limit = decode._TOO_LARGE
    assert reasons == ["missing", limit, "empty", "truncated", "truncated", "not an image", None, None]
    np.testing.assert_allclose(batches[64][-2:], [torch_resize(Image.open(good), 64)] * 2, atol=1.01)
