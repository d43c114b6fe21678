"""Which half-precision type, if any, pays on a device."""

import torch

from arcray.core.fast_paths import Precision
from arcray.models.network import Network


def autocast_dtype(
    device: torch.device, network: Network, *, training: bool, precision: Precision = "auto"
) -> torch.dtype | None:
    """The type for `torch.autocast`, or None to stay in fp32."""
    if precision != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    if device.type == "cuda":
        # BatchNorm keeps a CNN's values in fp16's range, and its three more bits keep embeddings close to fp32's.
        if torch.cuda.get_device_capability(device)[0] >= 8 and (training or network.is_transformer):
            return torch.bfloat16
        # Older GPUs only emulate bf16, and training in fp16 would need loss scaling.
        return None if training else torch.float16
    # On CPUs, bf16 does not speed up the backward pass of convolutions.
    pays = network.is_transformer or not training
    return torch.bfloat16 if device.type == "cpu" and pays and torch.cpu._is_avx512_bf16_supported() else None
