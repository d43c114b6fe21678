import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import ExifTags, Image

from arcray.datasets.blocks import ImageBlocks, pixels_key
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.datasets.encoded import DECODED, EncodedBlocks
from arcray.inference import device_jpeg
from arcray.inference.device_jpeg import DecoderChoice, DeviceDecoder

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = (48, 96)


def mixed_files(folder, subsampling="4:2:0"):
    """Every orientation, then a progressive JPEG, a PNG, a cut file and a missing one."""
    photo = Image.open(next(DEMO_PHOTOS.glob("train/*/*.jpg"))).resize((200, 150))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        photo.save(folder / f"{orientation}.jpg", exif=exif, subsampling=subsampling)
    photo.save(folder / "a.jpg", progressive=True)
    photo.save(folder / "b.png")
    (folder / "c.jpg").write_bytes((folder / "1.jpg").read_bytes()[:2000])
    paths = [*map(str, sorted(folder.iterdir())), str(folder / "gone.jpg")]
    return ImageBlocks(pa.chunked_array([paths]), np.arange(len(paths)), SIZES)


def assert_agrees_with_the_cpu_feed(images, levels=1):
    """Returns the decoder."""
    wanted, encoded = images.load(0), EncodedBlocks.of(images).load(0)
    assert encoded["orientation"].tolist() == [*range(1, 9), *[DECODED] * 4]
    decoder = DeviceDecoder(SIZES, DEVICE)
    pixels, block = decoder(encoded)
    assert block["reason"].tolist() == wanted["reason"].tolist() == [""] * 10 + ["truncated", "missing"]
    for size in SIZES:
        assert np.abs(pixels[size].cpu().numpy().astype(int) - wanted[pixels_key(size)]).mean((1, 2, 3)).max() < levels
    return decoder


# Cameras write 4:2:0, and decoders differ in how they widen its chroma.
@pytest.mark.parametrize(("subsampling", "levels"), [("4:4:4", 1), ("4:2:2", 2), ("4:2:0", 2)])
def test_decoding_on_the_device_agrees_with_the_cpu_feed(tmp_path, monkeypatch, subsampling, levels):
    monkeypatch.setattr(device_jpeg, "_PIXELS_AT_ONCE", 100_000)
    decoder = assert_agrees_with_the_cpu_feed(mixed_files(tmp_path, subsampling), levels)
    assert decoder.failure is None and len(decoder.errors) == 1


def test_a_device_that_decodes_wrongly_is_given_up(tmp_path, monkeypatch):
    usual = device_jpeg.decode_jpeg
    monkeypatch.setattr(device_jpeg, "decode_jpeg", lambda *arguments: [bgr.flip(0) for bgr in usual(*arguments)])
    assert "levels from the CPU's" in assert_agrees_with_the_cpu_feed(mixed_files(tmp_path)).failure


def test_a_batch_that_the_device_refuses_loses_no_image(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("nvjpeg failed")

    monkeypatch.setattr(device_jpeg, "decode_jpeg", refuse)
    assert_agrees_with_the_cpu_feed(mixed_files(tmp_path))


def switches(choice, rate, idle, left):
    return any([choice.switches(second, rate, idle, left) for second in range(16)])  # noqa: C419


def test_decoding_moves_only_when_a_long_job_starves():
    assert not switches(DecoderChoice(1), 1000, 0.05, 10**7)
    assert not switches(DecoderChoice(1), 1000, 0.5, 10**4)
    assert not switches(DecoderChoice(1, may_move=False), 1000, 0.5, 10**7)
    assert switches(DecoderChoice(1), 1000, 0.5, 10**7)


def test_the_faster_decoder_is_kept():
    for gpu_rate, on_gpu in ((2000, True), (500, False)):
        choice = DecoderChoice(1)
        switches(choice, 1000, 0.5, 10**7)
        switches(choice, gpu_rate, 0.0, 10**7)
        assert not switches(choice, 1000, 0.5, 10**7)
        assert choice.on_gpu == on_gpu
