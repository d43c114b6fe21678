"""The blocks of timm's and open_clip's plain ViTs, on their own parameters.

Both halves of a block have one form, x + out(mix(into(LayerNorm(x)))), where `mix` is attention or GELU. The products
are cuBLAS's, and each pass between two of them is one kernel.
"""

import sys
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers.activations import GELU
from timm.layers.attention import Attention
from timm.layers.drop import DropPath
from timm.layers.layer_scale import LayerScale
from timm.layers.mlp import Mlp
from timm.layers.norm import LayerNorm
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from arcray.models.kernels.attention import HEAD_WIDTHS, attend, attention_gradient
from arcray.models.kernels.tokens import layer_norm, layer_norm_gradients, pointwise, pointwise_gradient


@dataclass(frozen=True)
class _Half:
    norm: Any
    into: tuple[Tensor, Tensor | None]
    mix: int | str
    """The number of heads, or the kind of GELU."""
    out: Any
    scale: nn.Module
    drop_path: Any = None


def _weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    """Left in fp32, as the product sums it."""
    dy, x = dy.flatten(0, 1).T, x.flatten(0, 1)
    return dy @ x if x.dtype == torch.float32 else torch.mm(dy, x, out_dtype=torch.float32)


class _Residual(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, half: _Half, dtype: torch.dtype, factor: Tensor | None, x: Tensor, *weights: Tensor
    ) -> Tensor:
        gain, shift = weights[:2]
        into, into_bias, out, out_bias = (weight.to(dtype) for weight in weights[2:])
        normed, statistics = layer_norm(x, gain, shift, half.norm.eps, dtype)
        wide = F.linear(normed, into, into_bias)
        mixed, logs = attend(wide, half.mix) if isinstance(half.mix, int) else (pointwise(wide, gelu=half.mix), None)
        ctx.mix = half.mix
        ctx.save_for_backward(factor, x, gain, statistics, normed, into, wide, logs, mixed, out)
        return pointwise(F.linear(mixed, out, out_bias), factor=factor, skip=x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        factor, x, gain, statistics, normed, into, wide, logs, mixed, out = ctx.saved_tensors
        dy = dy.contiguous()
        dbranch, dout_bias = pointwise_gradient(dy, normed, factor=factor)
        dout = _weight_gradient(dbranch, mixed) if ctx.needs_input_grad[-2] else None
        if logs is None:
            dwide, dinto_bias = pointwise_gradient(dbranch @ out, wide, gelu=ctx.mix)
        else:
            dwide = attention_gradient(dbranch @ out, wide, mixed, logs)
            dinto_bias = dwide.sum((0, 1), dtype=torch.float32)
        dinto = _weight_gradient(dwide, normed) if ctx.needs_input_grad[-4] else None
        first = layer_norm_gradients(dwide @ into, x, gain, statistics, dy)
        return None, None, None, *first, dinto, dinto_bias, dout, dout_bias


def _block(block: nn.Module, halves: tuple[_Half, _Half], x: Tensor, *others: object, **named: object) -> Tensor:
    if any(other is not None and other is not False for other in (*others, *named.values())):  # such as a mask
        plain: Tensor = type(block).forward(block, x, *others, **named)
        return plain
    where, x = x.device.type, x.contiguous()
    dtype = torch.get_autocast_dtype(where) if torch.is_autocast_enabled(where) else x.dtype
    with torch.autocast(where, enabled=False):
        for half in halves:
            out = half.out.weight, half.out.bias
            if (gamma := getattr(half.scale, "gamma", None)) is not None:
                out = gamma[:, None] * out[0], gamma * out[1]
            drops = isinstance(half.drop_path, DropPath) and half.drop_path.training
            factor = half.drop_path(x.new_ones(len(x), 1, 1, dtype=torch.float32)) if drops else None
            x = _Residual.apply(half, dtype, factor, x, half.norm.weight, half.norm.bias, *half.into, *out)
    return x


def _gelu_kind(act: nn.Module) -> str:
    if type(act) is GELU or (type(act) is nn.GELU and act.approximate == "none"):
        return "exact"
    return "quick" if type(act).__name__ == "QuickGELU" else ""  # each library has its own


def _all_are(layers: list[object], *kinds: type) -> bool:
    """Exactly, since the layers are not called: a subclass, such as an adapter, would be passed over."""
    return all(type(layer) in kinds for layer in layers)


def _timm_halves(block: Any) -> tuple[_Half, _Half] | None:
    attn, mlp = block.attn, block.mlp
    if type(attn) is not Attention or type(mlp) is not Mlp:
        return None
    plain = (
        _all_are([attn.qkv, attn.proj, mlp.fc1, mlp.fc2], nn.Linear)
        and _all_are(
            [attn.q_norm, attn.k_norm, attn.norm, mlp.norm, getattr(attn, "gate", None)], nn.Identity, NoneType
        )
        and _all_are([block.norm1, block.norm2], LayerNorm, nn.LayerNorm)
        and _all_are([block.ls1, block.ls2, block.drop_path1, block.drop_path2], nn.Identity, LayerScale, DropPath)
    )
    if not plain:
        return None
    return (
        _Half(block.norm1, (attn.qkv.weight, attn.qkv.bias), attn.num_heads, attn.proj, block.ls1, block.drop_path1),
        _Half(block.norm2, (mlp.fc1.weight, mlp.fc1.bias), _gelu_kind(mlp.act), mlp.fc2, block.ls2, block.drop_path2),
    )


def _clip_halves(block: Any) -> tuple[_Half, _Half] | None:
    attn, mlp = block.attn, block.mlp
    if type(attn).__module__ != type(block).__module__ or not _all_are(
        [attn.out_proj, mlp.c_fc, mlp.c_proj], nn.Linear
    ):
        return None
    return (
        _Half(block.ln_1, (attn.in_proj_weight, attn.in_proj_bias), attn.num_heads, attn.out_proj, block.ls_1),
        _Half(block.ln_2, (mlp.c_fc.weight, mlp.c_fc.bias), _gelu_kind(mlp.gelu), mlp.c_proj, block.ls_2),
    )


def _does_more(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or (isinstance(layer, nn.Dropout) and layer.p))


def _halves(block: nn.Module) -> tuple[_Half, _Half] | None:
    """None for any other module, and for variants that the kernels do not compute."""
    clip = getattr(sys.modules.get("open_clip.transformer"), "ResidualAttentionBlock", None)  # slow to import
    halves = _timm_halves(block) if type(block) is Block else _clip_halves(block) if type(block) is clip else None
    if halves is None or any(map(_does_more, block.modules())):
        return None
    attention, mlp = halves
    biased = all(bias is not None for half in halves for bias in (half.norm.bias, half.into[1], half.out.bias))
    return halves if biased and mlp.mix and attention.out.in_features / int(attention.mix) in HEAD_WIDTHS else None


def fuse_transformer(blocks: list[nn.Module]) -> set[nn.Module]:
    """Give the blocks another `forward`, and return those that have it. They stay trainable and save as before."""
    fused = {block: halves for block in blocks if (halves := _halves(block))}
    for block, halves in fused.items():
        block.forward = partial(_block, block, halves)
    return set(fused)
