"""BatchNorm with what follows it (SiLU, a squeeze-excite gate, a shortcut) on N x H x W x C maps, a pass at a time.

`norm` is fp32 (4, C): the scale and shift that the layer applies, then those that standardise its input. Sums are
taken in parts and added up in a fixed order, so a step can be repeated exactly. C is a multiple of 8.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from arcray.models.kernels.activation import silu, silu_slope
from arcray.models.kernels.depthwise import channel_group

_RUNTIME = ["PIXELS", "SPAN", "EIGHTHS"]


@triton.jit
def _place(PIXELS: int, SPAN: int, EIGHTHS: int, BC: tl.constexpr) -> tl.tuple:
    """This program's image, channels and pixels. Passing C / 8 lets one kernel serve every width with 16-byte loads."""
    C, first = EIGHTHS * 8, tl.program_id(1) * SPAN
    return C, tl.program_id(2).to(tl.int64), tl.program_id(0) * BC + tl.arange(0, BC), first, min(first + SPAN, PIXELS)


@triton.jit
def _row(TABLE: tl.tensor, row: tl.tensor, C: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.load(TABLE + row * C + c[None, :], c[None, :] < C, 0.0)


@triton.jit
def _store_sums(SUMS: tl.tensor, sums: tl.tuple, C: tl.tensor, c: tl.tensor) -> None:
    SUMS += (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * len(sums) * C + c
    for n in tl.static_range(len(sums)):
        tl.store(SUMS + n * C, tl.sum(sums[n], 0), c < C)


@triton.jit(do_not_specialize=_RUNTIME)
def _forward(
    X: tl.tensor, NORM: tl.tensor, GATE: tl.tensor, SKIP: tl.tensor, Y: tl.tensor, SUMS: tl.tensor, ACT: tl.constexpr,
    PIXELS: int, SPAN: int, EIGHTHS: int, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    C, image, c, first, stop = _place(PIXELS, SPAN, EIGHTHS, BC)
    if NORM is not None:
        scale, shift = _row(NORM, 0, C, c), _row(NORM, 1, C, c)
    if GATE is not None:
        gate = _row(GATE, image, C, c)
    values, squares = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
    for start in range(first, stop, BP):
        p = start + tl.arange(0, BP)[:, None]
        at, inside = (image * PIXELS + p) * C + c[None, :], (p < stop) & (c[None, :] < C)
        value = tl.load(X + at, inside, 0.0).to(tl.float32)
        if NORM is not None:
            value = value * scale + shift
        if ACT:
            value = silu(value)
        if GATE is not None:
            value *= gate
        if SKIP is not None:
            value += tl.load(SKIP + at, inside, 0.0)
        if Y is not None:
            tl.store(Y + at, value, inside)
        value = tl.where(p < stop, value, 0.0)
        values += value
        squares += value * value
    if SUMS is not None:
        _store_sums(SUMS, (values, squares), C, c)


@triton.jit(do_not_specialize=_RUNTIME)
def _gradient_sums(
    DY: tl.tensor, X: tl.tensor, NORM: tl.tensor, SUMS: tl.tensor, ACT: tl.constexpr, GATED: tl.constexpr,
    PIXELS: int, SPAN: int, EIGHTHS: int, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    C, image, c, first, stop = _place(PIXELS, SPAN, EIGHTHS, BC)
    scale, shift = _row(NORM, 0, C, c), _row(NORM, 1, C, c)
    sums = (tl.zeros((BP, BC), tl.float32),) * (5 if GATED else 2)
    for start in range(first, stop, BP):
        p = start + tl.arange(0, BP)[:, None]
        at, inside = (image * PIXELS + p) * C + c[None, :], (p < stop) & (c[None, :] < C)
        x, dy = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(DY + at, inside, 0.0).to(tl.float32)
        standard, z = x * _row(NORM, 2, C, c) + _row(NORM, 3, C, c), x * scale + shift
        dz = dy * silu_slope(z) if ACT else dy
        added = (sums[0] + dz, sums[1] + dz * standard)
        if GATED:
            slope = tl.where(p < stop, silu_slope(z), 0.0)
            added += (sums[2] + slope, sums[3] + slope * standard, sums[4] + dy * silu(z))
        sums = added
    _store_sums(SUMS, sums, C, c)


@triton.jit(do_not_specialize=_RUNTIME)
def _backward(
    DY: tl.tensor, X: tl.tensor, NORM: tl.tensor, TOTALS: tl.tensor, GATE: tl.tensor, DMEAN: tl.tensor, DX: tl.tensor,
    SHARE: float, ACT: tl.constexpr, PIXELS: int, SPAN: int, EIGHTHS: int, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    C, image, c, first, stop = _place(PIXELS, SPAN, EIGHTHS, BC)
    scale, shift, tilt = _row(NORM, 0, C, c), _row(NORM, 1, C, c), _row(TOTALS, 1, C, c) * SHARE
    # dx = scale * (dz - mean(dz) - standard * mean(dz * standard)), with the last two terms as a line in x.
    slope, level = tilt * _row(NORM, 2, C, c), tilt * _row(NORM, 3, C, c) + _row(TOTALS, 0, C, c) * SHARE
    if GATE is not None:
        gate, dmean = _row(GATE, image, C, c), _row(DMEAN, image, C, c)
    for start in range(first, stop, BP):
        p = start + tl.arange(0, BP)[:, None]
        at, inside = (image * PIXELS + p) * C + c[None, :], (p < stop) & (c[None, :] < C)
        x, dz = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(DY + at, inside, 0.0).to(tl.float32)
        if GATE is not None:
            dz = dz * gate + dmean
        if ACT:
            dz *= silu_slope(x * scale + shift)
        tl.store(DX + at, scale * (dz - x * slope - level), inside)


@triton.jit(do_not_specialize=["COUNT", "C"])
def _settle(
    TOTALS: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, MEAN: tl.tensor, VARIANCE: tl.tensor, STEPS: tl.tensor,
    NORM: tl.tensor, MOMENTUM: float, EPS: float, COUNT: int, C: int, BC: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * BC + tl.arange(0, BC)
    mean, variance = tl.load(MEAN + c, c < C, 0.0), tl.load(VARIANCE + c, c < C, 1.0)
    if TOTALS is not None:
        old_mean, old_variance = mean, variance
        mean = tl.load(TOTALS + c, c < C, 0.0) / COUNT
        variance = tl.maximum(tl.load(TOTALS + C + c, c < C, 0.0) / COUNT - mean * mean, 0.0, tl.PropagateNan.ALL)
        tl.store(MEAN + c, old_mean + MOMENTUM * (mean - old_mean), c < C)
        tl.store(VARIANCE + c, old_variance + MOMENTUM * (variance * COUNT / (COUNT - 1) - old_variance), c < C)
        tl.atomic_add(STEPS + c, 1, c == 0)
    spread = tl.rsqrt(variance + EPS)
    scale = tl.load(WEIGHT + c, c < C, 0.0) * spread
    rows = (scale, tl.load(BIAS + c, c < C, 0.0) - mean * scale, spread, -mean * spread)
    for n in tl.static_range(4):
        tl.store(NORM + n * C + c, rows[n], c < C)


class _Pass:
    """How a map is shared among about so many programs, which take `tile` values at a time.

    The counts come from timing EfficientNet-B5 on an H200. Each sum that a program must reduce favours fewer of them.
    """

    def __init__(self, x: Tensor, programs: int, tile: int) -> None:
        images, height, width, channels = x.shape
        group = channel_group(channels)
        groups, step = triton.cdiv(channels, group), tile // group
        span = step * triton.cdiv(triton.cdiv(height * width, step), triton.cdiv(programs, images * groups))
        self._x, self._grid = x, (groups, triton.cdiv(height * width, span), images)
        self._sizes = height * width, span, channels // 8, step, group

    def sums(self, count: int) -> Tensor:
        return self._x.new_empty(len(self._x), self._grid[1], count, self._x.shape[3], dtype=torch.float32)

    def run(self, kernel: Any, *arguments: object) -> None:
        kernel[self._grid](*arguments, *self._sizes)


def moments(x: Tensor, norm: Tensor | None = None) -> Tensor:
    """(N, parts, 2, C): sums of the values and of their squares. With `norm`, the values are SiLU(norm(x))."""
    each = _Pass(x, 1024, 4096)
    sums = each.sums(2)
    each.run(_forward, x, norm, None, None, None, sums, norm is not None)
    return sums


def settle(layer: nn.BatchNorm2d, x: Tensor, sums: Tensor | None = None) -> Tensor:
    """The `norm` of `layer` for `x`, whose moments may be known. In training, the layer's statistics move."""
    channels = x.shape[3]
    totals = (moments(x) if sums is None else sums).sum((0, 1)) if layer.training else None
    norm = x.new_empty(4, channels, dtype=torch.float32)
    _settle[(triton.cdiv(channels, 128),)](
        totals, layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.num_batches_tracked, norm,
        layer.momentum, layer.eps, x.numel() // channels, channels, 128,
    )  # fmt: skip
    return norm


def normalise(x: Tensor, norm: Tensor, *, act: bool, gate: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
    """act(norm(x)) * gate + skip, where `gate` is (N, C)."""
    y = torch.empty_like(x)
    _Pass(x, 4096, 4096).run(_forward, x, norm, gate, skip, y, None, act)
    return y


def gradient_sums(dy: Tensor, x: Tensor, norm: Tensor, *, act: bool, gated: bool = False) -> Tensor:
    """(N, parts, 2, C): the gradients of the layer's bias and weight.

    `gated` adds the same two for dy = 1, and then the gradient of a gate. One pass so gives all that squeeze-excite
    needs, although the gradient that reaches the layer depends on the gate's own.
    """
    each = _Pass(x, 512 if gated else 2048, 1024)
    sums = each.sums(5 if gated else 2)
    each.run(_gradient_sums, dy, x, norm, sums, act, gated)
    return sums


def input_gradient(
    dy: Tensor, x: Tensor, norm: Tensor, totals: Tensor, *, act: bool, training: bool, excited: tuple[Tensor, ...] = ()
) -> Tensor:
    """`totals` (2, C) are the gradients of bias and weight. With `excited`, `dy` stands for dy * first + second."""
    dx, share = torch.empty_like(x), x.shape[3] / x.numel() if training else 0.0
    _Pass(x, 4096, 1024).run(_backward, dy, x, norm, totals, *(excited or (None, None)), dx, share, act)
    return dx
