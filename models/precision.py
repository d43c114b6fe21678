"""Which half-precision type, if any, is safe and pays on a device."""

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
        # fp16 has three more bits than bf16, but a narrow range. Training in it would also need loss scaling.
        if not training and _is_batch_normalised(network):
            return torch.float16
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else None  # older ones emulate it
    # On CPUs, bf16 does not speed up the backward pass of convolutions.
    pays = network.is_transformer or not training
    return torch.bfloat16 if device.type == "cpu" and pays and torch.cpu._is_avx512_bf16_supported() else None


def _is_batch_normalised(network: Network) -> bool:
    """Whether BatchNorm is the backbone's only normalisation, which keeps its values within fp16's range.

    With LayerNorm and its kin, the residual stream is never normalised, and grows without bound.
    """
    kinds = {type(module).__name__ for module in network.backbone.modules()}
    norms = [kind for kind in kinds if "Norm" in kind]
    return bool(norms) and all("BatchNorm" in kind for kind in norms)
