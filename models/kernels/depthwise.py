"""Depthwise convolution on N x H x W x C maps, forward and backward.

A program takes `BP` runs of `RUN` neighbouring pixels in a row, and `BC` channels. Each pixel that it loads serves
every tap in that row of the kernel, from registers. Weights are (K * K, C), and their type is that of the arithmetic.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from arcray.models.kernels.activation import silu

# Enough programs to fill any GPU. Each one ends by reducing K * K sums, so more of them only cost.
_BACKWARD_PROGRAMS = 528


@dataclass(frozen=True)
class Window:
    """A square kernel. `before` is the zeros above and to the left, and `output` the height and width it gives."""

    side: int
    stride: int
    before: tuple[int, int]
    output: tuple[int, int]


@triton.jit(do_not_specialize=["H", "WI", "HO", "WO", "TOP", "LEFT"])
def _forward(
    X: tl.tensor, W: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, SUMS: tl.tensor,
    H: int, WI: int, HO: int, WO: int, TOP: int, LEFT: int,
    C: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, RUN: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = (C + BC - 1) // BC
    tile, image = tl.program_id(0) // GROUPS, tl.program_id(1).to(tl.int64)
    channels = tl.program_id(0) % GROUPS * BC + tl.arange(0, BC)
    c, p = channels[None, :], tile * BP + tl.arange(0, BP)[:, None]
    y, x = p % HO, p // HO * RUN
    top, left = y * STRIDE - TOP, x * STRIDE - LEFT
    X += ((image * H + top) * WI + left) * C + c
    sums = (tl.zeros((BP, BC), W.dtype.element_ty),) * RUN
    for i in tl.static_range(K):
        row = (top + i >= 0) & (top + i < H) & (c < C)
        pixels = ()
        for j in tl.static_range((RUN - 1) * STRIDE + K):
            inside = row & ((left + j).to(tl.uint32) < WI)
            pixels += (tl.load(X + j * C, inside, 0.0).to(W.dtype.element_ty),)
        for j in tl.static_range(K):
            weight = tl.load(W + (i * K + j) * C + c % C)
            added = ()
            for r in tl.static_range(RUN):
                added += (tl.fma(pixels[r * STRIDE + j], weight, sums[r]),)
            sums = added
        X += WI * C

    Y += ((image * HO + y) * WO + x) * C + c
    first, second = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
    if BIAS is not None:
        bias = tl.load(BIAS + c % C)
    for r in tl.static_range(RUN):
        value = sums[r].to(tl.float32)
        if BIAS is not None:
            value = silu(value + bias)
        tl.store(Y + r * C, value, (x + r < WO) & (c < C))
        value = tl.where(x + r < WO, value, 0.0)
        first += value
        second += value * value
    MOMENTS: tl.constexpr = 2 if BIAS is None else 1
    SUMS += (image * (tl.num_programs(0) // GROUPS) + tile) * MOMENTS * C + channels
    tl.store(SUMS, tl.sum(first, 0), channels < C)
    if BIAS is None:
        tl.store(SUMS + C, tl.sum(second, 0), channels < C)


@triton.jit(do_not_specialize=["N", "H", "WI", "HO", "WO", "TOP"])
def _backward(
    DY: tl.tensor, X: tl.tensor, NORM: tl.tensor, W: tl.tensor, DX: tl.tensor, DW: tl.tensor,
    N: int, H: int, WI: int, HO: int, WO: int, TOP: int, LEFT: tl.constexpr,
    C: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, RUN: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Walks over the input, since each pair of an input and an output pixel feeds both gradients."""
    BEHIND: tl.constexpr = (K - 1 - LEFT) // STRIDE
    channels = tl.program_id(0) * BC + tl.arange(0, BC)
    c = channels[None, :]
    per_image = H * tl.cdiv(WI, RUN)
    taps = (tl.zeros((BP, BC), tl.float32),) * (K * K)
    for start in range(tl.program_id(1) * BP, N * per_image, tl.num_programs(1) * BP):
        p = start + tl.arange(0, BP)[:, None]
        image, y, x = (p // per_image).to(tl.int64), p % H, p % per_image // H * RUN
        live = (image < N) & (c < C)
        at = ((image * H + y) * WI + x) * C + c
        inputs = ()
        for r in tl.static_range(RUN):
            value = tl.load(X + at + r * C, live & (x + r < WI), 0.0).to(tl.float32)
            if NORM is not None:
                value = silu(value * tl.load(NORM + c % C) + tl.load(NORM + C + c % C))
                value = tl.where(x + r < WI, value, 0.0)
            inputs += (value,)
        sums = (tl.zeros((BP, BC), tl.float32),) * RUN
        left = x // STRIDE - BEHIND
        updated = ()
        for i in tl.static_range(K):
            reach = y + TOP - i
            row = live & (reach >= 0) & (reach < HO * STRIDE) & (reach % STRIDE == 0)
            source = DY + ((image * HO + reach // STRIDE) * WO + left) * C + c
            gradients = ()
            for j in tl.static_range(BEHIND + (RUN - 1 + LEFT) // STRIDE + 1):
                gradients += (tl.load(source + j * C, row & ((left + j).to(tl.uint32) < WO), 0.0).to(tl.float32),)
            for j in tl.static_range(K):
                weight, tap = tl.load(W + (i * K + j) * C + c % C), taps[i * K + j]
                added = ()
                for r in tl.static_range(RUN):
                    total = sums[r]
                    if (r + LEFT + j) % STRIDE == 0:  # the same as r + LEFT - j, for a stride of 1 or 2
                        gradient = gradients[(BEHIND * STRIDE + r + LEFT - j) // STRIDE]
                        total, tap = tl.fma(gradient, weight, total), tl.fma(gradient, inputs[r], tap)
                    added += (total,)
                sums = added
                updated += (tap,)
        taps = updated
        for r in tl.static_range(RUN):
            tl.store(DX + at + r * C, sums[r], live & (x + r < WI))
    for t in tl.static_range(K * K):
        tl.store(DW + (tl.program_id(1) * K * K + t) * C + channels, tl.sum(taps[t], 0), channels < C)


def channel_group(channels: int) -> int:
    return 32 if channels <= 32 or channels == 144 else 64


def _forward_tiles(channels: int, window: Window, weight: Tensor) -> dict[str, int]:
    """Four channels to a thread. In fp32 a stride's longer run would not fit the registers."""
    group = channel_group(channels)
    return {"RUN": 8 if weight.dtype == torch.float16 else 8 // window.stride, "BP": 512 // group, "BC": group}


def _backward_tiles(channels: int, window: Window) -> dict[str, int]:
    if window.stride == 2:
        return {"RUN": 4, "BP": 16, "BC": 32}
    if window.side == 5:
        return {"RUN": 8, "BP": 4, "BC": 32, "num_warps": 2}
    group = channel_group(channels)
    return {"RUN": 8, "BP": 256 // group, "BC": group}


def depthwise(x: Tensor, weight: Tensor, window: Window, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The convolution, and sums over its pixels in parts: (N, parts, 2, C) of the values and of their squares.

    With `bias`, that is added and SiLU applied, and the sums are (N, parts, 1, C) of the values alone.
    """
    images, height, width, channels = x.shape
    tiles = _forward_tiles(channels, window, weight)
    parts = triton.cdiv(window.output[0] * triton.cdiv(window.output[1], tiles["RUN"]), tiles["BP"])
    y = x.new_empty(images, *window.output, channels)
    sums = x.new_empty(images, parts, 2 if bias is None else 1, channels, dtype=torch.float32)
    _forward[parts * triton.cdiv(channels, tiles["BC"]), images](
        x, weight, bias, y, sums, height, width, *window.output, *window.before, channels, window.side, window.stride,
        **tiles,
    )  # fmt: skip
    return y, sums


def depthwise_gradients(
    dy: Tensor, x: Tensor, norm: Tensor | None, weight: Tensor, window: Window
) -> tuple[Tensor, Tensor]:
    """The gradients of the convolution's input and weight. With `norm`, that input was SiLU(norm(x)), not `x`."""
    images, height, width, channels = x.shape
    tiles = _backward_tiles(channels, window)
    groups = triton.cdiv(channels, tiles["BC"])
    parts = triton.cdiv(images * height * triton.cdiv(width, tiles["RUN"]), tiles["BP"])
    parts = min(parts, max(1, _BACKWARD_PROGRAMS // groups))
    dx, dw = torch.empty_like(x), weight.new_empty(parts, *weight.shape)
    _backward[groups, parts](
        dy, x, norm, weight, dx, dw, images, height, width, *window.output, *window.before, channels, window.side,
        window.stride, **tiles,
    )  # fmt: skip
    return dx, dw.sum(0)
