"""Decoding and resizing on the model's device, and the choice of when that pays."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import decode_jpeg

from arcray.core.fast_paths import Mismatch, describe_failure
from arcray.datasets.blocks import Block
from arcray.datasets.decode import TURNS, BadImage
from arcray.datasets.encoded import DECODED, as_pixels
from arcray.models.streams import side_stream

_PIXELS_AT_ONCE = 2**27
# Sound decoders differ in how they widen chroma, and the CPU's reduces large photos as it decodes.
_MOST_LEVELS_APART = 5.0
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


class DeviceDecoder:
    """Turns blocks of `EncodedBlocks` into pixels on a device. One thread at a time may call it.

    The first JPEG of each kind is compared with the CPU feed's pixels. After a mismatch, the CPU decodes everything.
    """

    def __init__(self, sizes: tuple[int, ...], device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self.errors: dict[str, float] = {}
        """For each kind of JPEG met so far, the first one's mean difference from the CPU's pixels, in levels of 255."""
        self.failure: str | None = None
        """Why the device no longer decodes."""

    def __call__(self, block: Block) -> tuple[dict[int, Tensor], Block]:
        """uint8 N x S x S x 3 for each size, and the block with any further reasons."""
        if self._device.type != "cuda":
            return self._decode(block)
        # nvJPEG writes into freed memory without waiting for the work still queued on it. A stream has its own memory.
        decoding, computing = side_stream(self._device, "decoding"), torch.cuda.current_stream(self._device)
        with torch.cuda.stream(decoding):
            pixels, block = self._decode(block)
        computing.wait_stream(decoding)
        for batch in pixels.values():
            batch.record_stream(computing)
        return pixels, block

    def _decode(self, block: Block) -> tuple[dict[int, Tensor], Block]:
        sizes, count = self._sizes, len(block["data"])
        pixels = {size: torch.zeros(count, size, size, 3, dtype=torch.uint8, device=self._device) for size in sizes}
        left, reasons = block["reason"] == "", block["reason"].copy()
        jpegs = np.flatnonzero(block["orientation"] != DECODED)
        areas = np.cumsum([np.prod(simplejpeg.decode_jpeg_header(block["data"][slot])[:2]) for slot in jpegs])
        for slots in np.split(jpegs, np.flatnonzero(np.diff(areas // _PIXELS_AT_ONCE)) + 1) if len(jpegs) else ():
            left[slots] = self.failure is not None or not self._decode_jpegs(block, slots.tolist(), pixels)
        for slot in np.flatnonzero(left).tolist():
            data = block["data"][slot]
            try:
                decoded = data if block["orientation"][slot] == DECODED else as_pixels(data, None, sizes)
            except BadImage as error:
                reasons[slot] = str(error)
                continue
            for size, part in zip(sizes, _tensor(decoded).split([3 * size**2 for size in sizes]), strict=True):
                pixels[size][slot] = part.view(size, size, 3)
        return pixels, block | {"reason": reasons}

    def _decode_jpegs(self, block: Block, slots: list[int], pixels: dict[int, Tensor]) -> bool:
        """Fill these slots of `pixels` on the device. False if the CPU must do them."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        try:
            with warnings.catch_warnings(action="ignore"):  # torchvision 0.29 points to a library of its own
                images = decode_jpeg([_tensor(block["data"][slot]) for slot in slots], "RGB", self._device)
            for slot, image in zip(slots, images, strict=True):
                for batch in pixels.values():
                    _resize(image, int(block["orientation"][slot]), batch[slot])
                self._check(block["data"][slot], [batch[slot] for batch in pixels.values()])
        except Mismatch as error:
            self.failure = describe_failure(error)
            return False
        except (RuntimeError, BadImage) as error:
            # One damaged file fails the whole batch, so the CPU judges each. A decoder that never works is given up.
            if not self.errors:
                self.failure = describe_failure(error)
            return False
        return True

    def _check(self, data: bytes, found: list[Tensor]) -> None:
        kind = " ".join(simplejpeg.decode_jpeg_header(data)[2:])  # the colour space and the chroma subsampling
        if kind in self.errors:
            return
        wanted = _tensor(as_pixels(data, None, self._sizes)).float()
        error = float((torch.cat([image.flatten() for image in found]).cpu() - wanted).abs().mean())
        if error > _MOST_LEVELS_APART:
            raise Mismatch(f"a {kind} JPEG's pixels are {error:.1f} levels from the CPU's")
        self.errors[kind] = error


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

    def stay_on_cpus(self) -> None:
        self.may_move = self.on_gpu = False
