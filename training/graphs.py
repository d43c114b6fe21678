"""A network's forward and backward passes as two CUDA graphs, so that thousands of launches become two.

Only the network is captured. Collectives, the head and the optimiser stay outside, so the same graphs serve any
worker count, accumulation and schedule.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from arcray.training.comparison import Inputs, check_results, run_passes, undisturbed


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
        self._learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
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


@contextmanager
def _host_waits_refused() -> Iterator[None]:
    """A graph cannot hold a wait for the host, and a capture that meets one leaves CUDA in disorder."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def graphed(module: nn.Module, example: Tensor, *, accumulates: bool) -> tuple[Graphed, float]:
    """Capture `module`, and compare a replay with the uncaptured passes. Its statistics and the random state stay.

    Returns the graphs, and the comparison's largest share of a bound. Raises if they cannot be captured or disagree.
    """
    inputs: Inputs = (example,), {}
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = run_passes(module, module, inputs, None)
        with _host_waits_refused():
            second = run_passes(module, module, inputs, None)  # how far it is from the first is the noise
    torch.cuda.synchronize()
    with undisturbed(module, example.device):
        # On other values, so that the comparison notices any that the graphs hold fixed.
        graphs = Graphed(module, example.flip(0, 1), stream, accumulates=accumulates)
    replayed = run_passes(graphs, module, inputs, None)
    return graphs, check_results("the graphs' replay", replayed, second, first, half_precision=True)
