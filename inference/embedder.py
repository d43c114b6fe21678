"""The one interface through which any model turns decoded images into vectors."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from arcray.core.errors import UserError
from arcray.core.fast_paths import Precision
from arcray.core.storage import PathLike, read_record
from arcray.inference.catalogue import bare_network, is_backbone_name, model_folder, read_descriptor
from arcray.inference.descriptors import Descriptor, Joined, Leaf, multi_scale
from arcray.models.acceleration import accelerate_inference, allow_compiling, has_kernels
from arcray.models.folding import fold_batch_norm
from arcray.models.network import Network
from arcray.models.precision import autocast_dtype
from arcray.models.store import RECORD
from arcray.models.transfer import to_device
from arcray.recipes.schema import Geometry, Model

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
        self._compiled, self._compiled_batch = False, 0
        self._lock: AbstractContextManager[object] = nullcontext()

    def prepare(self, device: torch.device, precision: Precision = "auto", *, compiled: bool = False) -> None:
        """Move to `device` and take a faster form there. With `compiled`, the first call of `embed` is slow."""
        self.descriptor.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._compiled, self._lock = compiled, threading.Lock()
        for leaf in self._leaves():
            leaf.autocast = autocast_dtype(device, leaf.network, training=False, precision=precision)
            if compiled:
                accelerate_inference(leaf.network, kernels=has_kernels(device) and leaf.autocast is not None)
            else:
                fold_batch_norm(leaf.network)

    def repays_compiling(self, images: int, *, on_gpu: bool) -> bool:
        """Whether a worker that embeds this many gains more than it waits."""
        pixels = images * min(_side(leaf.network.geometry) for leaf in self._leaves()) ** 2
        return pixels >= (_GPU_REPAYS if on_gpu else _CPU_REPAYS)

    @torch.inference_mode()
    def embed(self, pixels: Mapping[int, NDArray[np.uint8] | Tensor]) -> NDArray[np.float32]:
        """uint8 N x S x S x 3 for each S in `sizes`, to N x `dim`. Callers look for rows that are not finite.

        Tensors must be on the device. Once prepared, two threads may call this: one call's transfers then overlap
        the other's work.
        """
        count = len(pixels[self.sizes[0]])
        for size in self.sizes:
            array = pixels[size]
            if array.shape != (count, size, size, 3) or array.dtype not in (np.uint8, torch.uint8):
                raise ValueError(f"Expected uint8 pixels {(count, size, size, 3)}, not {array.dtype} {array.shape}.")
        device = next(self.descriptor.parameters()).device
        vectors = torch.empty(count, self.dim, pin_memory=device.type == "cuda")
        step = self._batch(count, device)
        if self._compiled:
            allow_compiling()
        for start in range(0, count, step):
            rows = slice(start, start + step)
            batch = {size: self._on_device(pixels[size][rows], step, device) for size in self.sizes}
            with self._lock:
                vectors[rows].copy_(self.descriptor(batch)[: count - start], non_blocking=True)
        if device.type == "cuda":
            # An event, since waiting for the stream would wait for the other thread's work too.
            torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)).synchronize()
        return vectors.numpy().copy()

    def _batch(self, count: int, device: torch.device) -> int:
        """Cut `count` images evenly. Compiled code has one batch size, which the first call sets."""
        most = min(batch_size(leaf.network.geometry, device, fused=self._compiled) for leaf in self._leaves())
        even = math.ceil(count / math.ceil(count / most)) if count else 1
        with self._lock:
            self._compiled_batch = self._compiled_batch or even
        return self._compiled_batch if self._compiled else even

    def _on_device(self, pixels: NDArray[np.uint8] | Tensor, batch: int, device: torch.device) -> Tensor:
        sent = pixels if isinstance(pixels, Tensor) else to_device(pixels, device)
        if self._compiled and len(sent) < batch:
            sent = F.pad(sent, (0, 0, 0, 0, 0, 0, 0, batch - len(sent)))
        return sent.permute(0, 3, 1, 2)

    def _leaves(self) -> list[Leaf]:
        return [module for module in self.descriptor.modules() if isinstance(module, Leaf)]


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


def untrained(config: Model, size: int) -> Embedder:
    """A recipe's backbone before training, with its own pooling, at the accepted size nearest to `size`."""
    return Embedder(Leaf(bare_network(config, size)))


def from_network(network: Network, *, scales: Sequence[float] = (1.0,)) -> Embedder:
    """Embeds with a copy of the network as it is now, so training can go on undisturbed."""
    return Embedder(multi_scale(copy.deepcopy(network), None, scales))


def feature_extractor(network: Network) -> Embedder:
    """Like `from_network`, but gives `network.features` as they are. Its fingerprint ignores the neck."""
    return Embedder(Leaf(copy.deepcopy(network), raw_features=True))
