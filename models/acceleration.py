"""The fast form of a network for long jobs: fused kernels where arcray has them, and torch.compile elsewhere.

Blocks are compiled one by one, so those of one shape share their code: seconds, where the whole network takes minutes.
torch and Triton keep that code on disk, for later stages, trials and restarts.
"""

from functools import partial
from typing import Any

import torch
from timm.layers.drop import DropPath
from torch import Tensor, nn

from arcray.core.toolchain import builds_for_cpu, builds_for_gpu
from arcray.models.backbone import repeated_blocks
from arcray.models.folding import fold_batch_norm
from arcray.models.network import Network

# An ensemble's blocks have many shapes, and past this limit torch would quietly stop compiling.
_MOST_VERSIONS = 256


def can_compile(device: torch.device) -> bool:
    return builds_for_cpu() if device.type == "cpu" else builds_for_gpu()


def allow_compiling() -> None:
    """Call it on each thread that runs an accelerated network: torch keeps these settings for one thread."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MOST_VERSIONS
    torch._dynamo.config.suppress_errors = True  # a block that will not compile runs as it is, with a warning


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 8


def accelerate_training(network: Network, *, kernels: bool) -> None:
    """The network still trains and saves as before, but can no longer be reshaped."""
    fused: set[nn.Module] = set()
    if kernels:
        from arcray.models.kernels.mbconv_training import fuse_for_training
        from arcray.models.kernels.transformer import fuse_transformer
        from arcray.models.kernels.window_attention import fuse_window_attention

        fused = fuse_for_training(network) | fuse_transformer(repeated_blocks(network.backbone))
        fuse_window_attention(network)
    for module in network.modules():
        if type(module) is DropPath and module.scale_by_keep:
            kept = torch.tensor(1 - module.drop_prob, device=network.normalise.shift.device)
            module.register_buffer("kept", kept, persistent=False)
            module.forward = partial(_drop_path, module)  # type: ignore[method-assign]
    _compile(network, but=fused)


def accelerate_inference(network: Network, *, kernels: bool) -> None:
    """For an eval-mode network on its device, which can then only embed."""
    fused: set[nn.Module] = set()
    if kernels:
        from arcray.models.kernels.mbconv_inference import fuse_for_inference
        from arcray.models.kernels.window_attention import fuse_window_attention

        fused = fuse_for_inference(network, torch.float16)
        fuse_window_attention(network)
    fold_batch_norm(network)
    _compile(network, but=fused)


def _drop_path(layer: Any, x: Tensor) -> Tensor:
    """Each block has its own rate. As a tensor, that does not make it a separate compilation."""
    if not layer.training:
        return x
    factor: Tensor = (torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < layer.kept) / layer.kept
    return x * factor.to(x.dtype)


def _compile(network: Network, *, but: set[nn.Module]) -> None:
    allow_compiling()
    blocks = [block for part in network.parts().values() for block in repeated_blocks(part) if block not in but]
    for module in (network.normalise, *blocks, network.pooling):
        module.compile(dynamic=False)
