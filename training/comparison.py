"""Compares a fast form of the training step with the plain one: outputs, gradients and BatchNorm's statistics.

Blocks are compared one at a time, each on its real input, since a whole network's bf16 gradients are too noisy.
A result may be a few times as far from the fp32 one as the plain block's own result is.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from arcray.core.fast_paths import Mismatch
from arcray.models.acceleration import accelerated_blocks, drop_paths, twin
from arcray.models.gpu import gpu_settings
from arcray.models.head import MarginHead
from arcray.models.network import Network

_NOISE_FACTOR = 3.0
# Of a tensor's size. Sound bf16 forms round at other points than the plain one: by up to 7% where it errs by under 1%.
_FP32_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.1
# Some gradients are zero but for rounding, as of a bias before BatchNorm. They are judged on their neighbours' scale.
_LEAST_SHARE_OF_TYPICAL = 0.25
_FEWEST_VALUES = 4  # with fewer, a tensor's size and its noise are both a matter of chance

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's positional and keyword arguments."""
Results = dict[str, dict[str, Tensor]]
"""One pass's tensors by kind, such as `gradient of`, and then by name."""


@contextmanager
def undisturbed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the module's buffers and the random state back after the block."""
    before = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, value in before:
            buffer.copy_(value)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def run_passes(function: Callable[..., Any], owner: nn.Module, inputs: Inputs, dtype: torch.dtype | None) -> Results:
    """Run `function` forward under autocast to `dtype`, and backward from a fixed random gradient.

    `owner` holds its parameters and buffers, which stay as they were. Nothing here waits for the device.
    """
    inputs = tree_map_only(Tensor, _detached, inputs)
    device = _tensors(inputs)[0].device
    sources = {f"input {number}": tensor for number, tensor in enumerate(_tensors(inputs))}
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
    learning = {name: parameter for name, parameter in owner.named_parameters() if parameter.requires_grad}
    buffers = {name: buffer for name, buffer in owner.named_buffers() if "running" in name}
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    with undisturbed(owner, device):
        args, kwargs = tree_map_only(Tensor, torch.clone, inputs)  # a block may work in place
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            outputs = _tensors(function(*args, **kwargs))
        gradients = _gradients(outputs, sources | learning)
        changes = {name: buffer - before[name] for name, buffer in buffers.items()}
    return {
        "output": {str(number): output.detach() for number, output in enumerate(outputs)},
        "gradient at": {name: gradients[name] for name in sources if name in gradients},
        "gradient of": {name: gradients[name] for name in learning if name in gradients},
        "change of": changes,
    }


def _gradients(outputs: list[Tensor], sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs:
        return {}
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    # In the layout of the output, as in training, and with values that any of the types holds exactly.
    seeds = [
        torch.empty_like(output).copy_(torch.randn(output.shape, generator=generator, device=output.device).bfloat16())
        for output in outputs
    ]
    found = torch.autograd.grad(outputs, list(sources.values()), seeds, materialize_grads=True)
    return dict(zip(sources, found, strict=True))


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32)) / math.sqrt(max(tensor.numel(), 1))


def check_results(where: str, fast: Results, plain: Results, exact: Results, *, half_precision: bool) -> float:
    """Raise Mismatch if `fast` is much further from `exact` than `plain` is. Return the largest share of a bound."""
    tolerance = _HALF_TOLERANCE if half_precision else _FP32_TOLERANCE
    closest_call = 0.0
    for kind, tensors in exact.items():
        sizes = {name: _rms(tensor) for name, tensor in tensors.items()}
        for name, wanted in tensors.items():
            found = fast[kind].get(name)
            if found is None or found.shape != wanted.shape:
                raise Mismatch(f"in {where}, the {kind} {name} is missing or has another shape")
            scale = max(sizes[name], _LEAST_SHARE_OF_TYPICAL * statistics.median(sizes.values()))
            if wanted.numel() < _FEWEST_VALUES:
                scale = max(sizes.values())
            error = _rms(found - wanted)
            allowed = _NOISE_FACTOR * _rms(plain[kind][name] - wanted) + tolerance * scale
            if not error <= allowed:  # NaN fails too
                raise Mismatch(f"in {where}, the {kind} {name} is off by {error:.2g}, where {allowed:.2g} is allowed")
            closest_call = max(closest_call, error / allowed if error else 0.0)
    return closest_call


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class Pair:
    """The fast and the plain form of one block, and an input for both."""

    name: str
    fast: Callable[..., Any]
    plain: Callable[..., Any]
    owner: nn.Module
    inputs: Inputs
    dtype: torch.dtype | None

    def check(self, *, tf32: bool) -> float:
        """As `check_results`. `tf32` is the setting that training has."""
        device = _tensors(self.inputs)[0].device
        fast = run_passes(self.fast, self.owner, self.inputs, self.dtype)
        with gpu_settings(device, tf32=tf32):
            plain = run_passes(self.plain, self.owner, self.inputs, self.dtype)
        # Compiled dropout draws other numbers than eager dropout. So must these two, for the noise to include that.
        torch.rand((), device=device)
        with gpu_settings(device, tf32=False):
            exact = run_passes(self.plain, self.owner, tree_map_only(Tensor, _widened, self.inputs), None)
        return check_results(self.name, fast, plain, exact, half_precision=self.dtype is not None)


def block_pairs(fast: Network, plain: Network, forward: Callable[[], Tensor], dtype: torch.dtype | None) -> list[Pair]:
    """Run `fast` forward and backward, which compiles it, and return one pair for each kind of block in it.

    Blocks of one class and shape run the same code, so the first stands for all. Call it within `undisturbed(fast)`:
    it turns off stochastic depth, whose draws differ between the two forms.
    """
    reference = twin(plain)
    for fast_layer, plain_layer in zip(drop_paths(fast), drop_paths(reference), strict=True):
        fast_layer.get_buffer("kept").fill_(1.0)
        plain_layer.drop_prob = 0.0
    pairs: dict[object, Pair] = {}

    def record(name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        tensors = [*_tensors((args, kwargs, output)), *block.parameters(), *block.buffers()]
        kind = type(block), block.training, *((each.shape, each.dtype, each.requires_grad) for each in tensors)
        if kind not in pairs:
            inputs = tree_map_only(Tensor, _detached, (args, kwargs))
            pairs[kind] = Pair(name, block.forward, reference.get_submodule(name), block, inputs, dtype)

    blocks = accelerated_blocks(fast)
    hooks = [block.register_forward_hook(partial(record, name), with_kwargs=True) for name, block in blocks.items()]
    try:
        embeddings = forward()
        if embeddings.requires_grad:
            embeddings.sum().backward()
    finally:
        fast.zero_grad()
        for hook in hooks:
            hook.remove()
    for name, buffer in plain.named_buffers():
        if fast.get_buffer(name) is not buffer:
            raise Mismatch(f"the network replaces its buffer {name}, where a fast form needs it changed in place")
    return list(pairs.values())


def head_pair(head: MarginHead, fast: Callable[..., Tensor], images: int, *, through: bool) -> Pair:
    """The head's terms for random embeddings. `through` says whether their gradient goes on into the network."""
    device, classes, dim = head.active.device, len(head.active), head.active.shape[2]
    unit = F.normalize(torch.randn(images, dim, device=device)).requires_grad_(through)
    numbers = torch.arange(images, device=device)
    inputs: Inputs = (unit, numbers % classes, numbers % 4 < 3), {}
    return Pair("the margin head", fast, partial(MarginHead.shard_terms, head), head, inputs, None)
