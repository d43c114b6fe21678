"""The one interface through which any model turns decoded images into vectors."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from arcray.core.errors import UserError
from arcray.core.storage import read_record
from arcray.inference.catalogue import bare_network, is_backbone_name, model_folder, read_descriptor
from arcray.inference.descriptors import Descriptor, Joined, Leaf, multi_scale
from arcray.models.folding import fold_batch_norm
from arcray.models.network import Network
from arcray.models.precision import Precision, autocast_dtype
from arcray.models.store import RECORD
from arcray.recipes.schema import Geometry, Model

# Pixels in one forward pass: few enough for a CPU's caches, and for the largest recipes on a 16 GB GPU.
_CPU_PIXELS = 8 * 224**2
_GPU_PIXELS = 128 * 224**2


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

    def prepare(self, device: torch.device, precision: Precision = "auto") -> None:
        """Move to `device` and take the fastest form there."""
        fold_batch_norm(self.descriptor)
        self.descriptor.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for leaf in self._leaves():
            leaf.autocast = autocast_dtype(device, leaf.network, training=False, precision=precision)

    @torch.inference_mode()
    def embed(self, pixels: Mapping[int, NDArray[np.uint8]]) -> NDArray[np.float32]:
        """uint8 N x S x S x 3 for each S in `sizes`, to N x `dim`. Callers look for rows that are not finite."""
        count = len(pixels[self.sizes[0]])
        for size in self.sizes:
            array = pixels[size]
            if array.shape != (count, size, size, 3) or array.dtype != np.uint8:
                raise ValueError(f"Expected uint8 pixels {(count, size, size, 3)}, not {array.dtype} {array.shape}.")
        device = next(self.descriptor.parameters()).device
        step = min(batch_size(leaf.network.geometry, device) for leaf in self._leaves())
        vectors = torch.empty(count, self.dim, device=device)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            # torch.tensor copies, which the read-only arrays of Ray's object store need.
            batch = {size: torch.tensor(pixels[size][rows], device=device).permute(0, 3, 1, 2) for size in self.sizes}
            vectors[rows] = self.descriptor(batch)
        return vectors.cpu().numpy()

    def _leaves(self) -> list[Leaf]:
        return [module for module in self.descriptor.modules() if isinstance(module, Leaf)]


def batch_size(geometry: Geometry, device: torch.device) -> int:
    """Images in one forward pass without gradients."""
    side = geometry.size * (2 if geometry.stem_stride else 1)
    return max(1, (_CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS) // side**2)


def open_model(model: str | Path, *, size: int | None = None, scales: Sequence[float] = (1.0,)) -> Embedder:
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
