"""The fast form of a network for long jobs: fused kernels where arcray has them, and torch.compile elsewhere.

A fast form is a twin that shares the network's weights, so the plain network is always there to compare with and to
fall back on. Blocks are compiled one by one, and those of one shape share their code: seconds, where the whole network
takes minutes. torch and Triton keep that code on disk, for later stages, trials and restarts.
"""

import copy
from functools import partial
from typing import Any

import torch
from timm.layers.drop import DropPath
from torch import Tensor, nn

from arcray.core.fast_paths import Form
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


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 8


def compiled_forms(device: torch.device, *, half_precision: bool) -> list[Form]:
    """The forms that `accelerate_training` and `accelerate_inference` can give on a device, fastest first."""
    return ["kernels", "compile"] if half_precision and has_kernels(device) else ["compile"]


def twin[M: nn.Module](module: M) -> M:
    """A copy whose layers can be replaced, and whose parameters and buffers are the original's own."""
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, shared)


def accelerate_training(network: Network, *, kernels: bool) -> Network:
    """Return a faster twin of `network`. Training the twin trains `network`."""
    fast = twin(network)
    fused: set[nn.Module] = set()
    if kernels:
        from arcray.models.kernels.mbconv_training import fuse_for_training
        from arcray.models.kernels.transformer import fuse_transformer
        from arcray.models.kernels.window_attention import fuse_window_attention

        fused = fuse_for_training(fast) | fuse_transformer(repeated_blocks(fast.backbone))
        fuse_window_attention(fast)
    for layer in drop_paths(fast):
        kept = torch.tensor(1 - layer.drop_prob, device=fast.normalise.shift.device)
        layer.register_buffer("kept", kept, persistent=False)
        layer.forward = partial(_drop_path, layer)  # type: ignore[method-assign]
    _compile(fast, but=fused)
    return fast


def accelerate_inference(network: Network, form: Form, cnn_dtype: torch.dtype) -> Network:
    """Return a twin of an eval-mode network on its device, in `form` and with BatchNorm folded. It can only embed.

    `cnn_dtype` is the type in which the kernels compute an EfficientNet's blocks.
    """
    fast = twin(network)
    fused: set[nn.Module] = set()
    if form == "kernels":
        from arcray.models.kernels.mbconv_inference import fuse_for_inference
        from arcray.models.kernels.window_attention import fuse_window_attention

        fused = fuse_for_inference(fast, cnn_dtype)
        fuse_window_attention(fast)
    fold_batch_norm(fast)
    if form != "eager":
        _compile(fast, but=fused)
    return fast


def accelerated_blocks(fast: Network) -> dict[str, nn.Module]:
    """The modules, by name, that `accelerate_training` gave a fused or compiled `forward`."""
    replaced = {name: module for name, module in fast.named_modules() if "forward" in vars(module)}
    return {name: module for name, module in replaced.items() if not isinstance(module, DropPath)}


def drop_paths(network: Network) -> list[DropPath]:
    """The layers of stochastic depth, in their usual form."""
    return [module for module in network.modules() if type(module) is DropPath and module.scale_by_keep]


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
        # Only `forward`, so that hooks run outside the compiled code.
        module.forward = torch.compile(module.forward, dynamic=False)
