"""Vision transformers at any input size, with patches that may overlap."""

import math
from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcray.core.errors import UserError
from arcray.models.backbone import Backbone
from arcray.models.timm_source import description
from arcray.recipes.schema import Geometry


def resize_positions(table: Tensor, prefix: int, grid: int) -> nn.Parameter:
    """A position table (... x tokens x width) for a `grid` x `grid` image. Its first `prefix` rows are kept."""
    kept, rows = table.detach()[..., :prefix, :], table.detach()[..., prefix:, :]
    old = math.isqrt(rows.shape[-2])
    if old != grid:
        planes = rows.reshape(1, old, old, -1).permute(0, 3, 1, 2)
        # Growing follows the Universal Image Embedding winner; shrinking would alias without the filter.
        planes = F.interpolate(planes, size=(grid, grid), mode="bicubic", antialias=grid < old)
        rows = planes.permute(0, 2, 3, 1).reshape(*table.shape[:-2], grid * grid, -1)
    return nn.Parameter(torch.cat([kept, rows], dim=-2))


class PatchTransformer(Backbone):
    """A backbone whose tokens come from one strided convolution."""

    is_transformer = True

    @property
    @abstractmethod
    def patches(self) -> nn.Conv2d: ...

    @abstractmethod
    def _set_grid(self, size: int, grid: int) -> None: ...

    def accepts(self, size: int) -> bool:
        kernel, stride = self.patches.kernel_size[0], self.patches.stride[0]
        return size >= kernel and (size - kernel) % stride == 0

    def size_rule(self) -> str:
        return f"patches of {self.patches.kernel_size[0]} px, {self.patches.stride[0]} px apart, must cover it exactly"

    def set_geometry(self, geometry: Geometry) -> None:
        self.refuse(geometry, "stem_stride")
        kernel = self.patches.kernel_size[0]
        stride = geometry.patch_stride or kernel
        if stride > kernel:
            raise UserError(f"patch_stride {stride} would skip pixels in {self.name}. Use {kernel} or less.")
        self.patches.stride = (stride, stride)
        self.require_size(geometry.size)
        self._set_grid(geometry.size, (geometry.size - kernel) // stride + 1)


class Vit(PatchTransformer):
    """timm's ViT and EVA families, which include DINOv2, DINOv3 and SigLIP."""

    def __init__(self, name: str, body: Any, *, summary: bool) -> None:
        super().__init__(name, body, summary=summary, width=body.num_features, **description(body))
        if not summary:
            body.attn_pool = None
        # timm's other checks assume that patches never overlap.
        body.patch_embed.strict_img_size = True
        body.patch_embed.dynamic_img_pad = False

    @property
    def patches(self) -> nn.Conv2d:
        conv: nn.Conv2d = self.body.patch_embed.proj
        return conv

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.body.forward_features(images)
        if self.summary:
            pooled: Tensor = self.body.forward_head(tokens, pre_logits=True)
            return pooled
        # Models that were trained to average keep their last LayerNorm in `fc_norm`; in the rest it does nothing.
        patches: Tensor = self.body.fc_norm(tokens[:, self.body.num_prefix_tokens :])
        return patches.transpose(1, 2).unsqueeze(-1)

    def _set_grid(self, size: int, grid: int) -> None:
        body, embed = self.body, self.body.patch_embed
        if body.pos_embed is not None:
            body.pos_embed = resize_positions(body.pos_embed, body.pos_embed.shape[1] - embed.num_patches, grid)
        embed.img_size, embed.grid_size, embed.num_patches = (size, size), (grid, grid), grid * grid
        if hasattr(getattr(body, "rope", None), "update_feat_shape"):
            body.rope.update_feat_shape(embed.grid_size)
