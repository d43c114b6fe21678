"""What a transformer does to N x T x C tokens between its products: LayerNorm, GELU and the shortcut.

Each backward pass also sums over the tokens for the parameters' gradients, in parts and in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arcray.models.kernels.activation import gelu_and_slope

# Enough programs to fill a GPU, and no more, since each leaves sums to be added up.
_POINTWISE_PROGRAMS, _NORM_PROGRAMS = 2048, 528


@triton.jit
def _tile(start: tl.tensor, c: tl.tensor, ROWS: int, C: tl.constexpr, BR: tl.constexpr) -> tl.tuple:
    r = start + tl.arange(0, BR)[:, None]
    return r, r.to(tl.int64) * C + c[None, :], (r < ROWS) & (c[None, :] < C)


@triton.jit(do_not_specialize=["ROWS", "T"])
def _pointwise(
    X: tl.tensor, FACTOR: tl.tensor, SKIP: tl.tensor, Y: tl.tensor, ROWS: int, T: int,
    C: tl.constexpr, GELU: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = (C + BC - 1) // BC
    r, at, inside = _tile(
        tl.program_id(0) // GROUPS * BR, tl.program_id(0) % GROUPS * BC + tl.arange(0, BC), ROWS, C, BR
    )
    value = tl.load(X + at, inside, 0.0).to(tl.float32)
    if GELU is not None:
        value, _ = gelu_and_slope(value, GELU)
    if FACTOR is not None:
        value *= tl.load(FACTOR + r // T, r < ROWS, 0.0)
    if SKIP is not None:
        value += tl.load(SKIP + at, inside, 0.0)
    tl.store(Y + at, value, inside)


@triton.jit(do_not_specialize=["ROWS", "T"])
def _pointwise_gradient(
    DY: tl.tensor, X: tl.tensor, FACTOR: tl.tensor, DX: tl.tensor, SUMS: tl.tensor, ROWS: int, T: int,
    C: tl.constexpr, GELU: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    c, sums = tl.program_id(0) * BC + tl.arange(0, BC), tl.zeros((BR, BC), tl.float32)
    for start in range(tl.program_id(1) * BR, ROWS, tl.num_programs(1) * BR):
        r, at, inside = _tile(start, c, ROWS, C, BR)
        value = tl.load(DY + at, inside, 0.0).to(tl.float32)
        if GELU is not None:
            _, slope = gelu_and_slope(tl.load(X + at, inside, 0.0).to(tl.float32), GELU)
            value *= slope
        if FACTOR is not None:
            value *= tl.load(FACTOR + r // T, r < ROWS, 0.0)
        tl.store(DX + at, value, inside)
        sums += value
    tl.store(SUMS + tl.program_id(1) * C + c, tl.sum(sums, 0), c < C)


@triton.jit(do_not_specialize=["ROWS"])
def _norm(
    X: tl.tensor, W: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, STATISTICS: tl.tensor, ROWS: int, EPS: float,
    C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.arange(0, BC)
    r, at, inside = _tile(tl.program_id(0) * BR, c, ROWS, C, BR)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    mean = tl.sum(x, 1, keep_dims=True) / C
    centred = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / C + EPS)
    tl.store(Y + at, centred * scale * tl.load(W + c, c < C)[None, :] + tl.load(BIAS + c, c < C)[None, :], inside)
    tl.store(STATISTICS + 2 * r, mean, r < ROWS)
    tl.store(STATISTICS + 2 * r + 1, scale, r < ROWS)


@triton.jit(do_not_specialize=["ROWS"])
def _norm_gradient(
    DY: tl.tensor, X: tl.tensor, W: tl.tensor, STATISTICS: tl.tensor, DSKIP: tl.tensor, DX: tl.tensor, SUMS: tl.tensor,
    ROWS: int, C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.arange(0, BC)
    weight = tl.load(W + c, c < C, 0.0)[None, :]
    dweight, dbias = tl.zeros((BR, BC), tl.float32), tl.zeros((BR, BC), tl.float32)
    for start in range(tl.program_id(0) * BR, ROWS, tl.num_programs(0) * BR):
        r, at, inside = _tile(start, c, ROWS, C, BR)
        x, dy = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(DY + at, inside, 0.0).to(tl.float32)
        dskip, scale = tl.load(DSKIP + at, inside, 0.0), tl.load(STATISTICS + 2 * r + 1, r < ROWS, 0.0)
        standard, dz = (x - tl.load(STATISTICS + 2 * r, r < ROWS, 0.0)) * scale, dy * weight
        shared = standard * tl.sum(dz * standard, 1, keep_dims=True) + tl.sum(dz, 1, keep_dims=True)
        tl.store(DX + at, dskip + (dz - shared * (1 / C)) * scale, inside)
        dweight += dy * standard
        dbias += dy
    SUMS += tl.program_id(0) * 2 * C + c
    tl.store(SUMS, tl.sum(dweight, 0), c < C)
    tl.store(SUMS + C, tl.sum(dbias, 0), c < C)


def pointwise(
    x: Tensor, *, gelu: str | None = None, factor: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    """GELU(x) * factor + skip, with those that are given. `factor` has a value for each image."""
    (images, tokens, width), tiles = x.shape, {"BR": 8, "BC": 256}
    y = torch.empty_like(x if skip is None else skip)
    grid = (triton.cdiv(images * tokens, tiles["BR"]) * triton.cdiv(width, tiles["BC"]),)
    _pointwise[grid](x, factor, skip, y, images * tokens, tokens, width, gelu, **tiles)
    return y


def pointwise_gradient(
    dy: Tensor, x: Tensor, *, gelu: str | None = None, factor: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and its sum over all tokens. Without `gelu`, only the type of `x` matters."""
    (images, tokens, width), tiles = dy.shape, {"BR": 16, "BC": 128}
    groups = triton.cdiv(width, tiles["BC"])
    parts = min(triton.cdiv(images * tokens, tiles["BR"]), triton.cdiv(_POINTWISE_PROGRAMS, groups))
    dx, sums = x.new_empty(dy.shape), x.new_empty(parts, width, dtype=torch.float32)
    _pointwise_gradient[groups, parts](dy, x, factor, dx, sums, images * tokens, tokens, width, gelu, **tiles)
    return dx, sums.sum(0)


def _whole_rows(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"BR": max(1, 1024 // columns), "BC": columns}


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result in `dtype`, and each token's mean and reciprocal deviation."""
    rows, width, tiles = x.shape[0] * x.shape[1], x.shape[2], _whole_rows(x.shape[2])
    y, statistics = torch.empty_like(x, dtype=dtype), x.new_empty(rows, 2, dtype=torch.float32)
    grid = (triton.cdiv(rows, tiles["BR"]),)
    _norm[grid](x, weight, bias, y, statistics, rows, eps, width, **tiles)
    return y, statistics


def layer_norm_gradients(dy: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, dskip: Tensor) -> list[Tensor]:
    """Of `x`, with `dskip` added, and of the weight and the bias."""
    rows, width, tiles = len(statistics), x.shape[2], _whole_rows(x.shape[2])
    parts = min(triton.cdiv(rows, tiles["BR"]), _NORM_PROGRAMS)
    dx, sums = torch.empty_like(x), statistics.new_empty(parts, 2, width)
    _norm_gradient[(parts,)](dy, x, weight, statistics, dskip, dx, sums, rows, width, **tiles)
    return [dx, *sums.sum(0)]
