"""Folding BatchNorm into the convolution before it, which saves inference a pass over each feature map."""

from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, EdgeResidual, InvertedResidual
from timm.models.efficientnet import EfficientNet, EfficientNetFeatures
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

# Layers whose `forward` gives each of these convolutions' output to that BatchNorm and to nothing else.
_PAIRS: dict[type[nn.Module], dict[str, str]] = {
    EfficientNet: {"conv_stem": "bn1", "conv_head": "bn2"},
    EfficientNetFeatures: {"conv_stem": "bn1"},
    DepthwiseSeparableConv: {"conv_dw": "bn1", "conv_pw": "bn2"},
    InvertedResidual: {"conv_pw": "bn1", "conv_dw": "bn2", "conv_pwl": "bn3"},
    EdgeResidual: {"conv_exp": "bn1", "conv_pwl": "bn2"},
    BasicBlock: {"conv1": "bn1", "conv2": "bn2"},
    Bottleneck: {"conv1": "bn1", "conv2": "bn2", "conv3": "bn3"},
}


def fold_batch_norm(model: nn.Module) -> None:
    """Rewrite an eval-mode model in place. It computes the same, but can no longer be trained or saved."""
    for layer in list(model.modules()):
        for conv_name, norm_name in _PAIRS.get(type(layer), {}).items():
            conv, norm = getattr(layer, conv_name), getattr(layer, norm_name)
            if type(conv) in (nn.Conv2d, Conv2dSame) and type(norm) in (nn.BatchNorm2d, BatchNormAct2d):
                setattr(layer, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(layer, norm_name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
