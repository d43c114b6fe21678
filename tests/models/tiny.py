"""Small networks with random weights."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

from arcray.models.network import Network, build_network
from arcray.recipes.schema import Geometry, Model

CNN = "timm:test_efficientnet"
RESNET = "timm:test_resnet"
VIT = "timm:test_vit"
B0 = "timm:tf_efficientnet_b0"
SWIN = "timm:swin_tiny_patch4_window7_224"
CLIP = "open_clip:tiny-tower"


@cache
def register_clip() -> None:
    import open_clip

    architecture = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tiny-tower.json")
        file.write_text(json.dumps(architecture))
        open_clip.add_model_config(file)


def make(backbone: str = CNN, *, seed: int = 0, **settings) -> Network:
    """`settings` are fields of `Model` or of `Geometry`."""
    if backbone.startswith(CLIP):
        register_clip()
    geometry = {"size": 32} | {name: settings.pop(name) for name in Geometry.model_fields if name in settings}
    config = Model(**{"backbone": backbone, "pretrained": False, "dim": 16, "dolg_width": 16} | settings)
    torch.manual_seed(seed)
    return build_network(config, Geometry(**geometry), pretrained=True)


def pixels(size: int = 32, count: int = 3, seed: int = 0) -> torch.Tensor:
    """uint8 N x 3 x S x S, channels last."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator).permute(0, 3, 1, 2)


def nudge(module: nn.Module, seed: int = 1) -> None:
    """Move every weight and statistic a little, as training would."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.01 * torch.randn(tensor.shape, generator=generator)


def snapshot(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(module: nn.Module, before: dict[str, torch.Tensor]) -> set[str]:
    """The tensors that are new or differ from a snapshot."""
    now = module.state_dict()
    return {name for name in now if name not in before or not torch.equal(now[name], before[name])}
