"""Attention among all of an image's tokens (Dao, 2023), straight on the packed queries, keys and values.

It is cut to a ViT's shapes. The class token leaves a remainder, which gets a small tile of its own, and a head of 80
channels is held as parts of 64 and 16. The gradients come from two passes without atomics, so they repeat exactly.

T tokens, C channels, D of them in a head. A program keeps `KEPT` tokens and meets the others `MET` at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

HEAD_WIDTHS = (16, 32, 48, 64, 80, 96)
_LOG2_E = tl.constexpr(1.4426950408889634)
_TILES = {"KEPT": 64, "MET": 64, "num_stages": 2}


@triton.constexpr_function
def _remainder_tile(tokens: int, tile: int) -> int:
    return max(16, 1 << (tokens % tile - 1).bit_length())


@triton.constexpr_function
def _padded(tokens: int) -> int:
    """The length of a row of totals, which lets them be loaded several at once."""
    return (tokens + 15) // 16 * 16


@triton.constexpr_function
def _first_part(width: int) -> int:
    return 1 << width.bit_length() - 1


@triton.jit
def _load(START: tl.tensor, t: tl.tensor, T: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    FIRST: tl.constexpr = _first_part(D)
    rows, real = START + t[:, None] * STRIDE, t[:, None] < T
    parts = (tl.load(rows + tl.arange(0, FIRST)[None, :], real, 0.0),)
    if D > FIRST:
        parts += (tl.load(rows + FIRST + tl.arange(0, D - FIRST)[None, :], real, 0.0),)
    return parts


@triton.jit
def _store(START: tl.tensor, t: tl.tensor, T: tl.constexpr, STRIDE: tl.constexpr, parts: tl.tuple) -> None:
    for n in tl.static_range(len(parts)):
        columns = n * parts[0].shape[1] + tl.arange(0, parts[n].shape[1])
        tl.store(START + t[:, None] * STRIDE + columns[None, :], parts[n], t[:, None] < T)


@triton.jit
def _zeros(like: tl.tuple) -> tl.tuple:
    parts = ()
    for n in tl.static_range(len(like)):
        parts += (tl.zeros(like[n].shape, tl.float32),)
    return parts


@triton.jit
def _times(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled = ()
    for n in tl.static_range(len(parts)):
        scaled += (parts[n] * factor,)
    return scaled


@triton.jit
def _products(kept: tl.tuple, met: tl.tuple) -> tl.tensor:
    total = tl.dot(kept[0], tl.trans(met[0]))
    if len(kept) > 1:
        total = tl.dot(kept[1], tl.trans(met[1]), total)
    return total


@triton.jit
def _add_mix(totals: tl.tuple, weights: tl.tensor, met: tl.tuple) -> tl.tuple:
    added, weights = (), weights.to(met[0].dtype)
    for n in tl.static_range(len(met)):
        added += (tl.dot(weights, met[n], totals[n]),)
    return added


@triton.jit
def _meet_all(meet: tl.constexpr, state: tl.tuple, given: tl.tuple, T: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
              MET: tl.constexpr) -> tl.tuple:  # fmt: skip
    for start in range(0, T // MET * MET, MET):
        state = meet(state, given, start + tl.arange(0, MET), T, C, D, False)
    if T % MET:
        state = meet(state, given, T // MET * MET + tl.arange(0, _remainder_tile(T, MET)), T, C, D, True)
    return state


@triton.jit
def _place(T: tl.constexpr, C: tl.constexpr, D: tl.constexpr, KEPT: tl.constexpr) -> tl.tuple:
    """The kept tokens, and where this image's head starts in a packed array, a plain one, and one of totals."""
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    t = tl.program_id(0) * KEPT + tl.arange(0, KEPT)
    return t, image * T * 3 * C + head * D, image * T * C + head * D, (image * (C // D) + head) * _padded(T)


@triton.jit
def _mix_values(state: tl.tuple, given: tl.tuple, t: tl.tensor, T: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
                LAST: tl.constexpr) -> tl.tuple:  # fmt: skip
    mixed, peak, total = state
    QKV, q = given
    scores = _products(q, _load(QKV + C, t, T, 3 * C, D))
    if LAST:
        scores = tl.where(t[None, :] < T, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * (_LOG2_E * D**-0.5))
    weights, fade = tl.exp2(scores * (_LOG2_E * D**-0.5) - higher[:, None]), tl.exp2(peak - higher)
    mixed = _add_mix(_times(mixed, fade[:, None]), weights, _load(QKV + 2 * C, t, T, 3 * C, D))
    return mixed, higher, total * fade + tl.sum(weights, 1)


@triton.jit
def _forward(
    QKV: tl.tensor, OUT: tl.tensor, LOGS: tl.tensor,
    T: tl.constexpr, C: tl.constexpr, D: tl.constexpr, KEPT: tl.constexpr, MET: tl.constexpr,
) -> None:  # fmt: skip
    t, packed, plain, totals = _place(T, C, D, KEPT)
    q = _load(QKV + packed, t, T, 3 * C, D)
    state = _zeros(q), tl.full((KEPT,), float("-inf"), tl.float32), tl.zeros((KEPT,), tl.float32)
    mixed, peak, total = _meet_all(_mix_values, state, (QKV + packed, q), T, C, D, MET)
    _store(OUT + plain, t, T, C, _times(mixed, (1 / total)[:, None]))
    tl.store(LOGS + totals + t, peak + tl.log2(total), t < _padded(T))


@triton.jit
def _mix_keys(dq: tl.tuple, given: tl.tuple, t: tl.tensor, T: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
              LAST: tl.constexpr) -> tl.tuple:  # fmt: skip
    QKV, q, dout, logs, means = given
    k = _load(QKV + C, t, T, 3 * C, D)
    weights = tl.exp2(_products(q, k) * (_LOG2_E * D**-0.5) - logs[:, None])
    if LAST:
        weights = tl.where(t[None, :] < T, weights, 0.0)
    return _add_mix(dq, weights * (_products(dout, _load(QKV + 2 * C, t, T, 3 * C, D)) - means[:, None]), k)


@triton.jit
def _query_gradients(
    DOUT: tl.tensor, QKV: tl.tensor, OUT: tl.tensor, LOGS: tl.tensor, MEANS: tl.tensor, DQKV: tl.tensor,
    T: tl.constexpr, C: tl.constexpr, D: tl.constexpr, KEPT: tl.constexpr, MET: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves in MEANS each query's weighted mean of the gradients of its weights."""
    t, packed, plain, totals = _place(T, C, D, KEPT)
    q, dout, out = _load(QKV + packed, t, T, 3 * C, D), _load(DOUT + plain, t, T, C, D), _load(OUT + plain, t, T, C, D)
    means = tl.zeros((KEPT,), tl.float32)
    for n in tl.static_range(len(q)):
        means += tl.sum(dout[n].to(tl.float32) * out[n].to(tl.float32), 1)
    tl.store(MEANS + totals + t, means, t < _padded(T))
    given = QKV + packed, q, dout, tl.load(LOGS + totals + t, t < T, 0.0), means
    _store(DQKV + packed, t, T, 3 * C, _times(_meet_all(_mix_keys, _zeros(q), given, T, C, D, MET), D**-0.5))


@triton.jit
def _mix_queries(state: tl.tuple, given: tl.tuple, t: tl.tensor, T: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
                 LAST: tl.constexpr) -> tl.tuple:  # fmt: skip
    dk, dv = state
    QKV, DOUT, LOGS, MEANS, k, v = given
    q, dout = _load(QKV, t, T, 3 * C, D), _load(DOUT, t, T, C, D)
    weights = tl.exp2(_products(k, q) * (_LOG2_E * D**-0.5) - tl.load(LOGS + t, t < _padded(T), 0.0)[None, :])
    dscores = weights * (_products(v, dout) - tl.load(MEANS + t, t < _padded(T), 0.0)[None, :])
    return _add_mix(dk, dscores, q), _add_mix(dv, weights, dout)


@triton.jit
def _key_gradients(
    DOUT: tl.tensor, QKV: tl.tensor, LOGS: tl.tensor, MEANS: tl.tensor, DQKV: tl.tensor,
    T: tl.constexpr, C: tl.constexpr, D: tl.constexpr, KEPT: tl.constexpr, MET: tl.constexpr,
) -> None:  # fmt: skip
    t, packed, plain, totals = _place(T, C, D, KEPT)
    k, v = _load(QKV + packed + C, t, T, 3 * C, D), _load(QKV + packed + 2 * C, t, T, 3 * C, D)
    given = QKV + packed, DOUT + plain, LOGS + totals, MEANS + totals, k, v
    dk, dv = _meet_all(_mix_queries, (_zeros(k), _zeros(v)), given, T, C, D, MET)
    _store(DQKV + packed + C, t, T, 3 * C, _times(dk, D**-0.5))
    _store(DQKV + packed + 2 * C, t, T, 3 * C, dv)


def _launch(kernel: triton.JITFunction, out: Tensor, heads: int, *arrays: Tensor) -> None:
    images, tokens, width = out.shape
    kernel[triton.cdiv(tokens, _TILES["KEPT"]), heads, images](*arrays, tokens, width, width // heads, **_TILES)


def attend(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """(N, T, 3 * C) to (N, T, C), and the binary logarithms of the softmax's denominators."""
    images, tokens, width = qkv.shape
    out = qkv.new_empty(images, tokens, width // 3)
    logs = qkv.new_empty(images, heads, _padded(tokens), dtype=torch.float32)
    _launch(_forward, out, heads, qkv, out, logs)
    return out, logs


def attention_gradient(dout: Tensor, qkv: Tensor, out: Tensor, logs: Tensor) -> Tensor:
    dqkv, means, heads = torch.empty_like(qkv), torch.empty_like(logs), logs.shape[1]
    _launch(_query_gradients, out, heads, dout, qkv, out, logs, means, dqkv)
    _launch(_key_gradients, out, heads, dout, qkv, logs, means, dqkv)
    return dqkv
