"""Attention that learns in float32 on CPUs, where torch's bfloat16 backward pass is far slower at usual sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


class _WideAttention(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or not (args and args[0].requires_grad):
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            mixed = func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})
        return mixed.to(args[0].dtype)


def _forward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _WideAttention():
        return usual(*args, **kwargs)


@contextmanager
def wide_attention(blocks: list[nn.Module]) -> Iterator[None]:
    """Hold it over both passes. It goes block by block, so that activation checkpointing repeats the same work."""
    plain = [block for block in blocks if "forward" not in vars(block)]
    for block in plain:
        vars(block)["forward"] = partial(_forward, block.forward)
    try:
        yield
    finally:
        for block in plain:
            del vars(block)["forward"]
