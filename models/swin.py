"""Swin at any token grid that fits its windows, and the CNN that can replace its patch embedding."""

import math
from collections.abc import Mapping
from typing import Any

from timm.models.swin_transformer import get_relative_position_index
from torch import Tensor, nn

from arcray.core.errors import UserError
from arcray.models import timm_source
from arcray.models.backbone import Backbone
from arcray.models.cnn import Stem
from arcray.recipes.schema import Geometry


class Swin(Backbone):
    is_transformer = True

    def __init__(self, name: str, body: Any, *, summary: bool) -> None:
        super().__init__(name, body, summary=summary, width=body.num_features, **timm_source.description(body))
        self.token_width: int = body.embed_dim
        self._stride: int = body.patch_embed.patch_size[0]
        self._windows: list[int] = [stage.blocks[0].window_size[0] for stage in body.layers]

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.body.forward_features(images)
        return tokens.mean((1, 2)) if self.summary else tokens.permute(0, 3, 1, 2)

    def take_tokens(self, stride: int) -> None:
        """Drop the patch embedding and its LayerNorm: the input becomes N x H x W x C tokens, `stride` pixels apart."""
        self.body.patch_embed = nn.Identity()
        self._stride = stride

    def accepts(self, size: int) -> bool:
        # timm would pad any other grid with zeros that the real tokens then attend to.
        stages = zip(self._grids(size), self._windows, strict=True)
        return size % self._stride == 0 and all(grid <= window or grid % window == 0 for grid, window in stages)

    def size_rule(self) -> str:
        return (
            f"with a token every {self._stride} px, each stage's token grid must fit in one window "
            f"of {self._windows[0]} or fill whole windows"
        )

    def set_geometry(self, geometry: Geometry) -> None:
        self.refuse(geometry, "stem_stride", "patch_stride")
        self.require_size(geometry.size)
        if not isinstance(self.body.patch_embed, nn.Identity):
            self.body.patch_embed.set_input_size((geometry.size, geometry.size))
        for stage, grid, window in zip(self.body.layers, self._grids(geometry.size), self._windows, strict=True):
            for block in stage.blocks:
                _set_window(block.attn, window, min(grid, window))
                block.set_input_size((grid, grid), (window, window))

    def _grids(self, size: int) -> list[int]:
        return [math.ceil(size // self._stride / 2**stage) for stage in range(len(self._windows))]


def _set_window(attention: Any, full: int, side: int) -> None:
    """A smaller window reads its offsets from the full bias table, where timm would squeeze the table and lose it."""
    index = get_relative_position_index(full, full, device=attention.relative_position_bias_table.device)
    index = index.view(full, full, full, full)[:side, :side, :side, :side]
    attention.relative_position_index = index.reshape(side * side, side * side)
    attention.window_size, attention.window_area = (side, side), side * side


class Graft(nn.Module):
    """One feature level of a CNN, projected to Swin's tokens (N x H x W x `token_width`)."""

    def __init__(self, name: str, level: int, token_width: int) -> None:
        super().__init__()
        self.level = level
        self.body = timm_source.create(name, download=False, features_only=True, out_indices=(level,))
        (info,) = self.body.feature_info.get_dicts()
        if getattr(self.body, "output_fmt", None) == "NHWC":
            raise UserError(f"model.cnn {name} is not a CNN. Choose an EfficientNet.")
        if "stage" in info:  # EfficientNet would go on to run the later stages and discard them
            self.body.blocks = self.body.blocks[: info["stage"]]
        self.projection = nn.Conv2d(info["num_chs"], token_width, 1)
        self._reduction: int = info["reduction"]
        self._stem = Stem(name, self.body)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.projection(self.body(images)[0])
        return tokens.permute(0, 2, 3, 1)

    def inherit(self, published: Mapping[str, Tensor] | None, earlier: "Graft | None") -> None:
        """Take each CNN stage from the `earlier` graft if that had it, else from the `published` weights."""
        own = self.body.state_dict()
        known = {**(own if published is None else published), **(earlier.body.state_dict() if earlier else {})}
        self.body.load_state_dict({key: known[key] for key in own})

    def set_stem_stride(self, stride: int | None) -> int:
        """Returns the pixels between tokens."""
        self._stem.set_stride(stride)
        return self._reduction // 2 if stride else self._reduction
