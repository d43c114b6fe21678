"""`arcray.load`: a model in this process, without Ray."""

import io
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from arcray.core.compute import Device
from arcray.core.errors import ArcrayError, UserError, check_choice
from arcray.core.fast_paths import Precision, resolve_precision
from arcray.core.storage import Remote, locate
from arcray.datasets.decode import BadImage, Pixels, decode_resized
from arcray.datasets.reading import read_all
from arcray.datasets.references import parse, shown
from arcray.datasets.resize import resize
from arcray.inference.embedder import Embedder, open_model

Photo = str | os.PathLike[str] | Remote | bytes | Image.Image | NDArray[np.uint8]
Resized = dict[int, Pixels]
"""One image as uint8 S x S x 3, by S."""

_CHUNK = 64


class LoadedModel:
    """Gives the vectors that `arcray embed` gives. Threads may share one."""

    def __init__(self, embedder: Embedder, device: torch.device, precision: Precision = "auto") -> None:
        embedder.prepare(device, precision)
        self._embedder = embedder
        self.device = device
        self.dim = embedder.dim
        self.sizes = embedder.sizes
        self.fingerprint = embedder.fingerprint
        self.rerank = embedder.rerank
        """The re-ranking that the model chose on validation data."""

    def __repr__(self) -> str:
        return f"LoadedModel(dim={self.dim}, sizes={self.sizes}, device='{self.device}')"

    def embed(self, images: Photo | Iterable[Photo]) -> NDArray[np.float32]:
        """Unit vectors: N x `dim` for several images, or `dim` values for one.

        An image is a path, the bytes of a file, a PIL image, or a uint8 array H x W x 3 (RGB), H x W x 4 or H x W.
        """
        if _is_one(images):
            return np.asarray(self.embed([images])[0])  # type: ignore[list-item]
        numbered, parts = enumerate(images), [np.empty((0, self.dim), np.float32)]  # type: ignore[arg-type]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # A PIL image is read here and now, as the caller's iterator may close it, or give it twice.
            while chunk := [(index, _detached(index, image)) for index, image in islice(numbered, _CHUNK)]:
                parts.append(self.embed_resized(list(pool.map(lambda each: self._resized(*each), chunk))))
        return np.concatenate(parts)

    def embed_resized(self, images: Sequence[Resized]) -> NDArray[np.float32]:
        vectors = self._embedder.embed({size: np.stack([image[size] for image in images]) for size in self.sizes})
        if not np.isfinite(vectors).all():
            raise ArcrayError("The model gives values that are not finite. Its weights may be damaged.")
        return vectors

    def _resized(self, index: int, image: str | bytes | Pixels) -> Resized:
        if isinstance(image, np.ndarray):
            return {size: resize(image, (size, size)) for size in self.sizes}
        try:
            data, box = (image, None) if isinstance(image, bytes) else (next(read_all([image])), parse(image).box)
            if isinstance(data, BadImage):
                raise data
            return decode_resized(data, box, sizes=self.sizes)
        except BadImage as error:
            name = shown(image) if isinstance(image, str) else f"image {index}"
            raise UserError(f"Cannot embed {name}: {error}. Give an image file, or a list of them.") from None


def load(
    model: str | Path,
    *,
    size: int | None = None,
    scales: Sequence[float] = (1.0,),
    precision: Precision = "auto",
    device: Device = "auto",
) -> LoadedModel:
    """Open a run folder, a model folder, `timm:NAME` or `open_clip:NAME/TAG`. The options are `arcray embed`'s."""
    check_choice("device", device, get_args(Device))
    precision = resolve_precision(precision)
    if device == "gpu" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU on this machine. Set the device to cpu.")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return LoadedModel(
        open_model(model, size=size, scales=scales), torch.device("cuda" if on_gpu else "cpu"), precision
    )


def _is_one(images: object) -> bool:
    if isinstance(images, np.ndarray | torch.Tensor) and images.dtype != object:
        return images.ndim in (2, 3)
    return isinstance(images, str | bytes) or not isinstance(images, Iterable)


def _detached(index: int, image: Any) -> str | bytes | Pixels:
    """A path, a file's bytes or RGB pixels."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike | Remote):
        return str(image) if "\0" in str(image) else str(locate(image))
    if isinstance(image, np.ndarray | torch.Tensor):
        image = _from_array(index, image.numpy(force=True) if isinstance(image, torch.Tensor) else image)
    if not isinstance(image, Image.Image):
        raise UserError(f"Image {index} is a {type(image).__name__}. Give a path, bytes, a PIL image or an array.")
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "RGB" and not upright.has_transparency_data and min(upright.size):
            return np.asarray(upright)
        # As a lossless file, so that transparency and deep or inked colours have the one treatment that files get.
        file = io.BytesIO()
        upright.save(file, "PNG" if "transparency" in upright.info else "TIFF", compression="raw")
    except (OSError, ValueError, SystemError) as error:
        raise UserError(f"Cannot embed image {index}: {error}. Give a whole image.") from error
    return file.getvalue()


def _from_array(index: int, array: NDArray[Any]) -> Image.Image:
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2 or not array.size:
        raise UserError(
            f"Image {index} is a {array.dtype} array of the shape {array.shape}. "
            "Give uint8 values from 0 to 255, as height x width x 3."
        )
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)
