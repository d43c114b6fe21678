"""SiLU, GELU and their slopes, for use inside other kernels."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        return tl.sigmoid(x)
    else:
        # One special-function instruction, where an exponential and a division take two: that unit limits SiLU.
        return 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    opening = sigmoid(x)
    return opening + x * opening * (1 - opening)


@triton.jit
def gelu_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """`KIND` is "exact", or "quick" for OpenAI's CLIP."""
    if KIND == "quick":
        return silu(1.702 * x) * (1 / 1.702), silu_slope(1.702 * x)
    else:
        # Abramowitz and Stegun 26.2.17, within 1e-7. It is half of erf's work, and the slope needs its density too.
        density, t = 0.3989422804 * tl.exp2(-0.7213475204 * x * x), 1 / (1 + 0.2316419 * tl.abs(x))
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        below = tl.where(x < 0, density * t * series, 1 - density * t * series)
        return x * below, below + x * density
