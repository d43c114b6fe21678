"""Images of more than 8 bits a sample, as 8-bit pictures in which their content can be seen."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from arcray.datasets.references import MAX_FILE_BYTES, BadImage

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_OVERSHOOT = 0.1  # of the range, as sharpening and resampling leave it
_LEAST_PEAK = 1 / 4
_LEAST_SPREAD = 1 / 16
_OUTLIERS = 0.001  # at each end, such as hot pixels
_SAMPLE_SIDE = 512
_NO_DATA = 1e30  # beyond this, a float marks a gap in a map or a depth image
_PLANAR = "a TIFF of deep samples in separate planes, which must be saved interleaved"
_DEPTH_UNTOLD = ("PPM", "JPEG2000")  # Pillow does not say how many bits their colours had
_PNG_DEPTH = 24  # the header's byte that gives the bits of a sample


class DeepTiff(ImageFile.ImageFile):
    """A TIFF whose samples Pillow cannot read, such as 64-bit or coloured floats. OpenCV decodes it."""

    format = "TIFF"

    def _open(self) -> None:
        assert self.fp is not None
        self._data = self.fp.read()
        tags = TiffImagePlugin.ImageFileDirectory_v2(self._data[: 16 if b"+" in self._data[2:4] else 8])
        self.fp.seek(tags.next)
        tags.load(self.fp)
        self._size = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        self._mode = "RGB"
        channels = tags.get(Tag.SamplesPerPixel, 1)
        if channels not in (1, 3, 4):
            raise BadImage(f"a TIFF of {channels} channels, which is neither grey nor RGB")
        if channels > 1 and _is_planar(tags):
            raise BadImage(_PLANAR)
        bits = tags.get(Tag.BitsPerSample, (1,))[0]
        if bits < 32 and tags.get(Tag.SampleFormat, (1,))[0] == 3:
            raise BadImage(f"a TIFF of {bits}-bit floats, which must be saved with 32")
        if self.width * self.height * channels * bits > 8 * MAX_FILE_BYTES:
            raise BadImage(f"over the limit of {MAX_FILE_BYTES:,} bytes when decoded")

    def load(self) -> Any:
        if self._data:
            picture = _picture(_samples(self._data))
            self._data = b""
            self.im, self._size, self._mode = picture.im, picture.size, picture.mode
        return Image.Image.load(self)


def in_8_bits(image: Image.Image, data: bytes) -> Image.Image:
    """The loaded `image` of the file `data`, with its samples in 8 bits."""
    tags = getattr(image, "tag_v2", {})
    bits = data[_PNG_DEPTH] if image.format == "PNG" else tags.get(Tag.BitsPerSample, (8,))[0]
    signed = tags.get(Tag.SampleFormat, (1,))[0] == 2
    if image.mode == "L" and signed:
        return Image.fromarray(_scaled(np.asarray(image).view(np.int8), 127))
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        if image.mode == "I" and not signed:
            values = values.view(np.uint32)
        grey = _scaled(values, 4095 if bits == 12 else 65535)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    # Of 16-bit colour Pillow keeps the high byte, which is next to nothing of a 12-bit sensor's values.
    if (bits == 16 or image.format in _DEPTH_UNTOLD) and image.mode in ("RGB", "RGBA"):
        if _is_planar(tags) and tags.get(Tag.Compression, 1) == 1:  # Pillow garbles these too
            raise BadImage(_PLANAR)
        high_bytes = np.asarray(image)[..., :3]
        if not high_bytes.any() or _shown_range(high_bytes, 255) != (0, 255):
            if _is_planar(tags):
                return Image.fromarray(_scaled(high_bytes, 255))
            samples = _samples(data)
            if bits == 16 or (samples is not None and samples.itemsize > 1):
                return _picture(samples)
    return image


def _is_planar(tags: Mapping[int, Any]) -> bool:
    """Whether each channel is stored apart, which OpenCV garbles in a deep TIFF."""
    return bool(tags.get(Tag.PlanarConfiguration) == 2)


def _samples(data: bytes) -> NDArray[Any] | None:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)


def _picture(values: NDArray[Any] | None) -> Image.Image:
    if values is None:
        raise BadImage("damaged: its samples cannot be decoded")
    white = 255 if values.itemsize == 1 else 65535
    if values.ndim == 2:
        return Image.fromarray(_scaled(values, white))
    picture = Image.fromarray(_scaled(values[..., 2::-1], white))
    if values.shape[2] == 4 and (opaque := values[..., 3].max()) > 0:
        picture.putalpha(Image.fromarray(_between(values[..., 3], 0, float(opaque))))
    return picture


def _scaled(values: NDArray[Any], integer_white: int) -> NDArray[np.uint8]:
    return _between(values, *_shown_range(values, integer_white))


def _between(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    shares = (np.clip(values.astype(np.float32), black, white) - black) / (white - black)
    return np.asarray(np.rint(np.nan_to_num(shares) * 255), np.uint8)


def _shown_range(values: NDArray[Any], integer_white: int) -> tuple[float, float]:
    """The values that become black and white: the format's usual ones, unless those would hide the picture."""
    steps = [max(1, side // _SAMPLE_SIDE) for side in values.shape[:2]]
    sample = values[:: steps[0], :: steps[1]].astype(np.float64)
    sample = sample[np.abs(sample) < _NO_DATA]
    if not sample.size:
        return 0, 1
    low, high = np.quantile(sample, [_OUTLIERS, 1 - _OUTLIERS]).tolist()
    if low == high:  # a few marks on a plain ground
        low, high = float(sample.min()), float(sample.max())
    white = integer_white
    if values.dtype.kind == "f":
        white = 1 if high <= 1 + _OVERSHOOT else 255
    fits = low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white
    visible = high > _LEAST_PEAK * white and high - low > _LEAST_SPREAD * white
    return (0, white) if low == high or (fits and visible) else (low, high)
