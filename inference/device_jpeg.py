"""Decoding and resizing on the model's device, and the choice of when that pays."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import decode_jpeg

from arcray.datasets.blocks import Block
from arcray.datasets.decode import TURNS, BadImage
from arcray.datasets.encoded import DECODED, as_pixels
from arcray.models.streams import side_stream

_PIXELS_AT_ONCE = 2**27
STARVED = 0.15
"""The share of its time that a GPU may wait for images before the feed counts as the limit."""
_WINDOW_SECONDS = 15.0
_RESTART_SECONDS = 60.0


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _resize(image: Tensor, orientation: int, out: Tensor) -> None:
    """Evaluation's own resize, from 3 x H x W as stored to upright S x S x 3."""
    resized = F.interpolate(image[None].float(), out.shape[:2], mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    swap, *steps = TURNS[orientation]
    resized = resized.transpose(0, 1) if swap else resized
    flips = [axis for axis, step in enumerate(steps) if step < 0]
    out.copy_((resized.flip(flips) if flips else resized).round_())


def decode_block(block: Block, sizes: tuple[int, ...], device: torch.device) -> tuple[dict[int, Tensor], Block]:
    """uint8 N x S x S x 3 for each size from one of `EncodedBlocks`, and that block with any further reasons."""
    if device.type != "cuda":
        return _decode(block, sizes, device)
    # nvJPEG writes into freed memory without waiting for the work still queued on it. A stream has its own memory.
    decoding, computing = side_stream(device, "decoding"), torch.cuda.current_stream(device)
    with torch.cuda.stream(decoding):
        pixels, block = _decode(block, sizes, device)
    computing.wait_stream(decoding)
    for batch in pixels.values():
        batch.record_stream(computing)
    return pixels, block


def _decode(block: Block, sizes: tuple[int, ...], device: torch.device) -> tuple[dict[int, Tensor], Block]:
    data, orientations, reasons = list(block["data"]), block["orientation"].tolist(), block["reason"].copy()
    pixels = {size: torch.zeros(len(data), size, size, 3, dtype=torch.uint8, device=device) for size in sizes}
    jpegs = np.flatnonzero(orientations)
    areas = np.cumsum([np.prod(simplejpeg.decode_jpeg_header(data[slot])[:2]) for slot in jpegs])
    for slots in np.split(jpegs, np.flatnonzero(np.diff(areas // _PIXELS_AT_ONCE)) + 1) if len(jpegs) else ():
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        try:
            with warnings.catch_warnings(action="ignore"):  # torchvision 0.29 points to a library of its own
                images = decode_jpeg([_tensor(data[slot]) for slot in slots], "RGB", device)
        except RuntimeError:  # one damaged file fails the batch, so the usual decoder judges each
            for slot in slots:
                orientations[slot] = DECODED
                try:
                    data[slot] = as_pixels(data[slot], None, sizes)
                except BadImage as error:
                    reasons[slot] = str(error)
            continue
        for slot, image in zip(slots, images, strict=True):
            for batch in pixels.values():
                _resize(image, orientations[slot], batch[slot])
    for slot, orientation in enumerate(orientations):
        if orientation == DECODED and not reasons[slot]:
            for size, part in zip(sizes, _tensor(data[slot]).split([3 * size**2 for size in sizes]), strict=True):
                pixels[size][slot] = part.view(size, size, 3)
    return pixels, block | {"reason": reasons}


@dataclass
class DecoderChoice:
    """Starts on CPUs. If the GPUs starve and enough work is left, tries them, and keeps whichever was faster."""

    workers: int
    may_move: bool = True
    on_gpu: bool = False
    waiting: float = 0.0
    """The share of the last window that the GPUs spent without work."""
    _cpu_rate: float = 0.0
    _window: list[tuple[float, int, float]] = field(default_factory=list)

    def switches(self, now: float, images: int, idle: float, left: int) -> bool:
        """Note a finished block, and the seconds that its worker was idle before it. True if the choice changed."""
        self._window.append((now, images, idle))
        seconds = now - self._window[0][0]
        if seconds < _WINDOW_SECONDS:
            return False
        _, counts, idles = zip(*self._window[1:], strict=True)
        rate, self.waiting, self._window = sum(counts) / seconds, sum(idles) / seconds / self.workers, []
        if not self.may_move:
            return False
        if self.on_gpu:
            self.may_move, self.on_gpu = False, left / rate - left / self._cpu_rate < _RESTART_SECONDS
            return not self.on_gpu
        self._cpu_rate = rate
        self.on_gpu = self.waiting > STARVED and self.waiting * left / rate > 2 * _RESTART_SECONDS
        return self.on_gpu
