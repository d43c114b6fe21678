"""The one interface through which any model turns decoded images into vectors."""

import copy
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from arcray.core.errors import UserError
from arcray.core.fast_paths import Precision, fast_paths_on
from arcray.core.progress import say
from arcray.core.storage import PathLike, read_record
from arcray.inference.catalogue import bare_network, is_backbone_name, model_folder, read_descriptor
from arcray.inference.descriptors import Descriptor, Joined, Leaf, leaves, multi_scale
from arcray.inference.forms import Runner, choose_runner
from arcray.models.acceleration import allow_compiling
from arcray.models.gpu import check_device
from arcray.models.network import Network
from arcray.models.store import RECORD
from arcray.models.transfer import to_device
from arcray.recipes.schema import Geometry, Model

Images = Mapping[int, NDArray[np.uint8] | Tensor]
"""uint8 N x S x S x 3, by S."""

CALLS_AT_ONCE = 2
"""Of `Embedder.embed`, to keep a GPU busy."""
# Pixels in one forward pass: few enough for a CPU's caches, and for the largest recipes on a 16 GB GPU.
_CPU_PIXELS = 8 * 224**2
_GPU_PIXELS = 128 * 224**2
_FUSED_GPU_PIXELS = 32 * 768**2
# Pixels for one worker from which compiling saves more than the minute or so that it takes. CPUs gain little.
_CPU_REPAYS = 500_000 * 224**2
_GPU_REPAYS = 20_000 * 768**2


class Embedder:
    """Picklable. It runs in fp32 where its weights lie until `prepare` is called."""

    def __init__(self, descriptor: Descriptor, rerank: str = "none") -> None:
        self.descriptor = descriptor.eval()
        self.sizes = descriptor.sizes
        self.dim = descriptor.dim
        self.fingerprint = descriptor.fingerprint
        self.rerank = rerank
        self.members = descriptor.widths if isinstance(descriptor, Joined) else ()
        """The widths of a concatenated ensemble's members."""
        self.runner: Runner | None = Runner(self.descriptor)
        """The form in use. After `prepare`, it is None until the first images have chosen one."""
        self._geometries = [leaf.network.geometry for leaf in leaves(descriptor)]
        self._most_images: int | None = None
        self._compiled_batch = 0
        self._lock: AbstractContextManager[object] = nullcontext()

    def prepare(
        self,
        device: torch.device,
        precision: Precision = "auto",
        *,
        compiled: bool = False,
        most_images: int | None = None,
        tell: Callable[[str], None] = say,
    ) -> None:
        """Move to `device`. The first call of `embed` takes the fastest form there that agrees with fp32.

        With `compiled`, that call is slow. `most_images` caps a forward pass, and `tell` hears of a form that fails.
        """
        check_device(device)
        self.descriptor.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._most_images, self._lock, self._compiles = most_images, threading.Lock(), compiled
        self._choose = partial(choose_runner, self.descriptor, precision=precision, compiled=compiled, tell=tell)
        self.runner = None if fast_paths_on() else Runner(self.descriptor)

    def repays_compiling(self, images: int, *, on_gpu: bool) -> bool:
        """Whether a worker that embeds this many gains more than it waits."""
        pixels = images * min(map(_side, self._geometries)) ** 2
        return pixels >= (_GPU_REPAYS if on_gpu else _CPU_REPAYS)

    def embed(self, pixels: Images) -> NDArray[np.float32]:
        """uint8 N x S x S x 3 for each S in `sizes`, to N x `dim`. A row is not finite only if it is so in fp32.

        Tensors must be on the device. Once prepared, two threads may call this: one call's transfers then overlap
        the other's work.
        """
        count = len(pixels[self.sizes[0]])
        for size in self.sizes:
            array = pixels[size]
            if array.shape != (count, size, size, 3) or array.dtype not in (np.uint8, torch.uint8):
                raise ValueError(f"Expected uint8 pixels {(count, size, size, 3)}, not {array.dtype} {array.shape}.")
        if not count:
            return np.empty((0, self.dim), np.float32)
        with torch.inference_mode():
            runner = self._runner_for(pixels, count)
            vectors = self._run(runner, pixels, count)
            overflowed = np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist()
            if overflowed and runner.descriptor is not self.descriptor:
                again = {size: pixels[size][overflowed] for size in self.sizes}
                vectors[overflowed] = self._run(Runner(self.descriptor), again, len(overflowed))
        return vectors

    def _runner_for(self, pixels: Images, count: int) -> Runner:
        with self._lock:
            if self.runner is None:
                # Compiled code has one batch size, which the first call sets.
                step = self._compiled_batch = self._even_batch(count, fused=self._compiles)
                self.runner = self._choose(self._on_device(pixels, slice(step), step))
            return self.runner

    def _run(self, runner: Runner, pixels: Images, count: int) -> NDArray[np.float32]:
        device = self._device
        vectors = torch.empty(count, self.dim, pin_memory=device.type == "cuda")
        step = self._compiled_batch if runner.compiled else self._even_batch(count, fused=False)
        if runner.compiled:
            allow_compiling()
        for start in range(0, count, step):
            rows = slice(start, start + step)
            batch = self._on_device(pixels, rows, step if runner.compiled else 0)
            with self._lock:
                vectors[rows].copy_(runner(batch)[: count - start], non_blocking=True)
        if device.type == "cuda":
            # An event, since waiting for the stream would wait for the other thread's work too.
            torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)).synchronize()
        return vectors.numpy().copy()

    @property
    def _device(self) -> torch.device:
        return next(self.descriptor.parameters()).device

    def _even_batch(self, count: int, *, fused: bool) -> int:
        """The batch size that cuts `count` images into the fewest passes, and those as alike as can be."""
        most = min(batch_size(geometry, self._device, fused=fused) for geometry in self._geometries)
        return math.ceil(count / math.ceil(count / min(most, self._most_images or most)))

    def _on_device(self, pixels: Images, rows: slice, least: int) -> dict[int, Tensor]:
        """Some rows as N x 3 x S x S on the device, padded with black images to `least`."""
        batch = {}
        for size in self.sizes:
            images = pixels[size][rows]
            sent = images if isinstance(images, Tensor) else to_device(images, self._device)
            if len(sent) < least:
                sent = F.pad(sent, (0, 0, 0, 0, 0, 0, 0, least - len(sent)))
            batch[size] = sent.permute(0, 3, 1, 2)
        return batch


def _side(geometry: Geometry) -> int:
    return geometry.size * (2 if geometry.stem_stride else 1)


def batch_size(geometry: Geometry, device: torch.device, *, fused: bool = False) -> int:
    """Images in one forward pass without gradients."""
    pixels = _CPU_PIXELS if device.type == "cpu" else _FUSED_GPU_PIXELS if fused else _GPU_PIXELS
    return max(1, pixels // _side(geometry) ** 2)


def open_model(model: PathLike, *, size: int | None = None, scales: Sequence[float] = (1.0,)) -> Embedder:
    """Open a run folder, a model folder, `timm:NAME` or `open_clip:NAME/TAG`.

    `size` replaces the size of every network in the model, and must suit them as it is. `scales` multiply that size.
    """
    if size is not None and not 16 <= size <= 4096:
        raise UserError(f"size {size} is out of range. Give 16 to 4096 pixels.")
    if not scales or not all(0 < scale < math.inf for scale in scales):
        raise UserError(f"scales {list(scales)} cannot work. Give one or more positive numbers.")
    if is_backbone_name(model):
        return Embedder(multi_scale(bare_network(Model(backbone=str(model)), size), size, scales))
    folder = model_folder(model)
    return Embedder(read_descriptor(folder, size, scales), read_record(folder / RECORD, "model")["rerank"])


def untrained(config: Model, size: int, scales: Sequence[float] = (1.0,)) -> Embedder:
    """A recipe's backbone before training, with its own pooling, at the accepted size nearest to `size`."""
    return Embedder(multi_scale(bare_network(config, size), None, scales))


def from_network(network: Network, *, scales: Sequence[float] = (1.0,)) -> Embedder:
    """Embeds with a copy of the network as it is now, so training can go on undisturbed."""
    return Embedder(multi_scale(copy.deepcopy(network), None, scales))


def feature_extractor(network: Network) -> Embedder:
    """Like `from_network`, but gives `network.features` as they are. Its fingerprint ignores the neck."""
    return Embedder(Leaf(copy.deepcopy(network), raw_features=True))
