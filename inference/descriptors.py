"""Every kind of model as a module from pixels to vectors. Embedding and export both run these."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcray.core.fingerprint import fingerprint
from arcray.models.network import Network, at_size
from arcray.models.store import features_fingerprint, network_fingerprint, tensors_fingerprint

Pixels = Mapping[int, Tensor]
"""uint8 N x 3 x S x S, by S."""


class Descriptor(nn.Module):
    """Maps `Pixels` at each of `sizes` to fp32 N x `dim`."""

    def __init__(self, sizes: Sequence[int], dim: int, digest: str, spaces: frozenset[str] = frozenset()) -> None:
        super().__init__()
        self.sizes = tuple(sorted(set(sizes)))
        self.dim = dim
        self.fingerprint = digest
        # Descriptors that have one of these in common give vectors that can be averaged.
        self.spaces = spaces | {digest}


class Leaf(Descriptor):
    """One network at its own size: unit embeddings, or with `raw_features` what enters its neck."""

    def __init__(self, network: Network, *, raw_features: bool = False) -> None:
        sizes = [network.geometry.size]
        if raw_features:
            super().__init__(sizes, network.feature_width, features_fingerprint(network))
        else:
            neck = network.neck.state_dict()
            projection = [fingerprint(network.config.backbone, tensors_fingerprint(neck))] if neck else []
            super().__init__(sizes, network.dim, network_fingerprint(network), frozenset(projection))
        self.network = network.eval()
        self.raw_features = raw_features
        self.autocast: torch.dtype | None = None

    def forward(self, pixels: Pixels) -> Tensor:
        images = pixels[self.sizes[0]]
        with torch.autocast(images.device.type, self.autocast, enabled=self.autocast is not None):
            features = self.network.features(images)
        return features if self.raw_features else F.normalize(self.network.project(features))


class Joined(Descriptor):
    """The weighted unit vectors of several descriptors, side by side or averaged, then normalised."""

    def __init__(
        self, members: Sequence[Descriptor], weights: Sequence[float], combine: Literal["concat", "mean"]
    ) -> None:
        sizes = [size for member in members for size in member.sizes]
        self.weights = [float(weight) for weight in weights]
        digest = fingerprint(combine, self.weights, [member.fingerprint for member in members])
        if combine == "concat":
            super().__init__(sizes, sum(member.dim for member in members), digest)
        else:
            super().__init__(sizes, members[0].dim, digest, frozenset().union(*(member.spaces for member in members)))
        self.members = nn.ModuleList(members)
        self.combine = combine
        self.widths = tuple(member.dim for member in members if combine == "concat")

    def forward(self, pixels: Pixels) -> Tensor:
        vectors = [weight * member(pixels) for member, weight in zip(self.members, self.weights, strict=True)]
        return F.normalize(torch.cat(vectors, dim=1) if self.combine == "concat" else torch.stack(vectors).sum(0))


class Mapped(Descriptor):
    """n(matrix @ v + bias) for the unit vectors v of another descriptor."""

    matrix: Tensor
    bias: Tensor

    def __init__(self, source: Descriptor, matrix: Tensor, bias: Tensor, aligned_to: str | None) -> None:
        mapping = tensors_fingerprint({"matrix": matrix, "bias": bias})
        spaces = {fingerprint(space, mapping) for space in source.spaces} | ({aligned_to} if aligned_to else set())
        super().__init__(source.sizes, len(matrix), fingerprint(source.fingerprint, mapping), frozenset(spaces))
        self.source = source
        self.register_buffer("matrix", matrix)
        self.register_buffer("bias", bias)

    def forward(self, pixels: Pixels) -> Tensor:
        return F.normalize(F.linear(self.source(pixels), self.matrix, self.bias))


def leaves(descriptor: Descriptor) -> list[Leaf]:
    return [module for module in descriptor.modules() if isinstance(module, Leaf)]


def multi_scale(network: Network, size: int | None, scales: Sequence[float]) -> Descriptor:
    """The mean over `scales` times `size`, each rounded to a size that the network accepts and counted once."""
    size = network.geometry.size if size is None else size
    network.backbone.require_size(size)
    sizes = sorted({network.backbone.nearest_size(scale * size) for scale in scales})
    leaves = [Leaf(network if side == network.geometry.size else at_size(network, side)) for side in sizes]
    return leaves[0] if len(leaves) == 1 else Joined(leaves, [1.0] * len(leaves), "mean")
