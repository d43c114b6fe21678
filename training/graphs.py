"""A network's forward and backward passes as two CUDA graphs, so that thousands of launches become two.

Only the network is captured. Collectives, the head and the optimiser stay outside, so the same graphs serve any
worker count, accumulation and schedule.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: "Graphed", inputs: Tensor, *parameters: Tensor) -> Tensor:
        ctx.graphed = graphed
        return graphed.replay_forward(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.graphed.replay_backward(gradient)


class Graphed(nn.Module):
    """`module` for inputs shaped like `example`. Each forward pass must be followed by its backward pass."""

    def __init__(self, module: nn.Module, example: Tensor, stream: torch.cuda.Stream, *, accumulates: bool) -> None:
        super().__init__()
        self.module, self._accumulates = module, accumulates
        self._learning = _learning(module)
        self._inputs, self._forward, self._backward = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on using the GPU meanwhile.
        with torch.cuda.graph(self._forward, stream=stream, capture_error_mode="thread_local"):
            outputs = module(self._inputs)
        self._outputs: Tensor = outputs.detach()
        self._output_gradient = torch.empty_like(outputs)
        with torch.cuda.graph(self._backward, self._forward.pool(), stream, capture_error_mode="thread_local"):
            self._gradients = torch.autograd.grad(
                outputs, self._learning, self._output_gradient, materialize_grads=True
            )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Replay.apply(self, inputs, *self._learning)
        return outputs

    def replay_forward(self, inputs: Tensor) -> Tensor:
        self._inputs.copy_(inputs)
        self._forward.replay()
        return self._outputs.clone()

    def replay_backward(self, gradient: Tensor) -> Sequence[Tensor]:
        self._output_gradient.copy_(gradient)
        self._backward.replay()
        # Autograd adopts these as `.grad`. Where a step has several passes, the next would overwrite them.
        if self._accumulates:
            return torch._foreach_mul(self._gradients, 1.0)
        return [each.detach() for each in self._gradients]


def _learning(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _waits_for_host(module: nn.Module, example: Tensor) -> bool:
    """Runs both passes twice: once to compile and tune them, and once to see whether a graph can hold them."""

    def both_passes() -> None:
        torch.autograd.grad(module(example).sum(), _learning(module), allow_unused=True)

    both_passes()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        both_passes()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def graphed(module: nn.Module, example: Tensor, *, accumulates: bool) -> nn.Module:
    """`module` itself if it cannot be captured. Its statistics and the random state are left as they were."""
    statistics, stream = [buffer.clone() for buffer in module.buffers()], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.random.fork_rng([example.device]):
        with torch.cuda.stream(stream):
            waits = _waits_for_host(module, example)
        torch.cuda.synchronize()
        result = module if waits else Graphed(module, example, stream, accumulates=accumulates)
    for buffer, before in zip(module.buffers(), statistics, strict=True):
        buffer.copy_(before)
    return result
