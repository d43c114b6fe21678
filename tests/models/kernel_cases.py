"""The fused kernels against the models that they stand in for. test_kernels.py runs this file in its own process.

Without a GPU, Triton's interpreter computes them.
"""

import copy

import pytest
import torch
from timm.layers import QuickGELU
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from timm.models.swin_transformer import SwinTransformerBlock
from timm.models.vision_transformer import Block
from torch import nn

from arcray.core.fast_paths import Mismatch
from arcray.models.acceleration import twin
from arcray.models.backbone import repeated_blocks
from arcray.models.kernels import mbconv_training
from arcray.models.kernels.mbconv_inference import fuse_for_inference
from arcray.models.kernels.mbconv_training import fuse_for_training
from arcray.models.kernels.transformer import fuse_transformer
from arcray.models.kernels.window_attention import fuse_window_attention
from arcray.training.comparison import Pair
from tests.models.tiny import B0, CLIP, SWIN, VIT, make, pixels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Kernel, stride, padding, expansion, channels in and out, height and width.
BLOCKS = [
    (3, 1, "", 1, 24, 24, 9, 11),
    (3, 2, "same", 6, 24, 16, 6, 10),
    (3, 2, "", 3, 8, 16, 7, 9),
    (5, 1, "same", 3, 24, 24, 5, 9),
    (5, 2, "same", 3, 8, 40, 9, 10),
    (5, 2, "", 3, 8, 8, 6, 17),
]


@pytest.fixture(autouse=True)
def _exact_reference():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def unsettled(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor += 0.2 * (torch.rand_like(tensor) if name.endswith("var") else torch.randn_like(tensor))
    return module.to(DEVICE, memory_format=torch.channels_last)


def block_and_input(kernel, stride, padding, expansion, inputs, outputs, height, width, **more):
    torch.manual_seed(0)
    settings = {"stride": stride, "pad_type": padding, "act_layer": nn.SiLU, "se_layer": SqueezeExcite} | more
    if expansion == 1:
        block = DepthwiseSeparableConv(inputs, outputs, kernel, **settings)
    else:
        block = InvertedResidual(inputs, outputs, kernel, exp_ratio=expansion, **settings)
    return unsettled(block), torch.randn(3, height, width, inputs, device=DEVICE).permute(0, 3, 1, 2)


def error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


def trained(module, x):
    """The output, every gradient and every statistic after one pass."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = module(x)
    (y * torch.randn(y.shape, device=DEVICE)).sum().backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
    return {"y": y, "dx": x.grad} | gradients | dict(module.named_buffers())


def assert_same(found, wanted, tolerance):
    assert found.keys() == wanted.keys()
    assert {name: error(found[name], wanted[name]) for name in wanted if wanted[name].any()} == {
        name: pytest.approx(0, abs=tolerance) for name in wanted if wanted[name].any()
    }


@pytest.mark.parametrize("shape", BLOCKS)
@torch.no_grad()
def test_an_inference_block_is_within_half_precision_of_fp32(shape):
    block, x = block_and_input(*shape)
    model = nn.Sequential(block).eval()
    wanted = model(x)
    assert fuse_for_inference(model, torch.float16) == {model[0]}
    assert error(model(x), wanted) < 2e-3


@pytest.mark.parametrize(("stride", "size"), [(None, 18), (1, 9)])
@torch.no_grad()
def test_the_stem_follows_the_stride_trick(stride, size):
    body = unsettled(make(B0, stem_stride=stride)).eval().backbone.body
    x = torch.randn(2, 3, size, size, device=DEVICE)
    wanted = body.bn1(body.conv_stem(x))
    fuse_for_inference(body, torch.float16)
    assert error(body.bn1(body.conv_stem(x)), wanted) < 2e-3


@pytest.mark.parametrize("settings", [{"pooling": "dolg"}, {"backbone": SWIN, "cnn": B0, "cnn_level": 2, "size": 56}])
def test_every_block_of_dolg_and_of_a_hybrid_is_fused(settings):
    network = make(**{"backbone": B0} | settings)
    blocks = sum(isinstance(module, InvertedResidual | DepthwiseSeparableConv) for module in network.modules())
    saved = list(network.state_dict())
    assert len(fuse_for_inference(copy.deepcopy(network).eval(), torch.float16)) == blocks > 0
    assert len(fuse_for_training(network)) == blocks
    assert list(network.state_dict()) == saved


@torch.no_grad()
def test_a_grafted_cnn_gives_the_same_tokens():
    network = unsettled(make(SWIN, cnn=B0, cnn_level=1, size=28)).eval()
    images = network.normalise(pixels(28, 1).to(DEVICE))
    wanted = network.cnn(images)
    fuse_for_inference(network, torch.float16)
    with torch.autocast(DEVICE, torch.float16):
        assert error(network.cnn(images), wanted) < 5e-3


def test_other_blocks_are_left_alone():
    model = nn.Sequential(*(block_and_input(*BLOCKS[1], **odd)[0] for odd in ({"act_layer": nn.ReLU}, {"dilation": 2})))
    assert not fuse_for_training(model)


@pytest.mark.parametrize("shape", BLOCKS)
def test_a_training_block_gives_the_same_gradients_and_statistics(shape):
    block, x = block_and_input(*shape)
    fused = copy.deepcopy(block)
    assert fuse_for_training(fused) == {fused}
    assert_same(trained(fused, x), trained(block, x), 5e-4)


@pytest.mark.parametrize(("training", "drop_path"), [(False, 0.0), (True, 0.4)])
def test_frozen_statistics_and_stochastic_depth(training, drop_path):
    block, x = block_and_input(*BLOCKS[3], drop_path_rate=drop_path)
    fused = copy.deepcopy(block.train(training))
    fuse_for_training(fused)
    assert_same(trained(fused, x), trained(block, x), 5e-4)


@pytest.mark.parametrize(("side", "window", "shift"), [(14, 7, 3), (14, 7, 0), (4, 4, 0)])
def test_window_attention_gives_the_same_gradients(side, window, shift):
    torch.manual_seed(0)
    block = SwinTransformerBlock(64, (side, side), 2, window_size=window, shift_size=shift).to(DEVICE)
    nn.init.normal_(block.attn.relative_position_bias_table)
    fused, x = copy.deepcopy(block), torch.randn(2, side, side, 64, device=DEVICE)
    fuse_window_attention(fused)
    assert "_attn" in vars(fused)
    assert_same(trained(fused, x), trained(block, x), 5e-3)  # a GPU multiplies fp32 tiles in TF32


@pytest.mark.parametrize(
    ("width", "heads", "tokens", "settings"),
    [
        (160, 2, 65, {}),
        (16, 1, 64, {"init_values": 0.5, "drop_path": 0.4}),
        (48, 1, 19, {"act_layer": QuickGELU}),
    ],
)
def test_a_transformer_block_gives_the_same_gradients(width, heads, tokens, settings):
    torch.manual_seed(0)
    block = unsettled(Block(width, heads, mlp_ratio=1.5, qkv_bias=True, **settings))
    block.attn.qkv.weight.data *= 3  # or attention would be almost even
    fused, x = copy.deepcopy(block), torch.randn(3, tokens, width, device=DEVICE)
    assert fuse_transformer([fused]) == {fused}
    assert_same(trained(fused, x), trained(block, x), 5e-3 if DEVICE == "cuda" else 1e-5)


@pytest.mark.parametrize("backbone", [VIT, CLIP])
def test_whole_vits_are_fused_and_their_frozen_blocks_stay_so(backbone):
    network = unsettled(make(backbone, pooling="token", neck="linear"))
    network.set_trainable(["backbone"], last_blocks=1)
    fused, images = copy.deepcopy(network), pixels(count=1).to(DEVICE).float()
    assert len(fuse_transformer(repeated_blocks(fused))) == len(repeated_blocks(fused)) > 0
    assert_same(trained(fused, images), trained(network, images), 5e-3)
    assert [p.grad is None for p in fused.parameters()] == [p.grad is None for p in network.parameters()]


@pytest.mark.parametrize("odd", [{"qk_norm": True}, {"qkv_bias": False}, {"act_layer": nn.ReLU}, {"proj_drop": 0.1}])
def test_other_transformer_blocks_are_left_alone(odd):
    assert not fuse_transformer([Block(32, 2, **{"qkv_bias": True} | odd), Block(88, 1, qkv_bias=True)])


def test_a_block_with_a_users_own_layer_or_hook_is_left_alone():
    class Adapted(nn.Linear):
        pass

    blocks = adapted, wrapped, hooked, plain = [Block(32, 2, qkv_bias=True) for _ in range(4)]
    adapted.attn.qkv, wrapped.mlp.fc2 = Adapted(32, 96), nn.Sequential(wrapped.mlp.fc2)
    hooked.mlp.register_forward_hook(lambda layer, inputs, output: 2 * output)
    assert fuse_transformer(blocks) == {plain}


def test_trainings_own_comparison_passes_the_kernels_and_notices_a_wrong_gradient(monkeypatch):
    block, x = block_and_input(*BLOCKS[1])
    fused = twin(block)
    fuse_for_training(fused)
    pair = Pair("the block", fused.forward, block, fused, ((x.requires_grad_(),), {}), None)
    assert pair.check(tf32=False) < 0.5
    usual = mbconv_training.depthwise_gradients
    monkeypatch.setattr(mbconv_training, "depthwise_gradients", lambda *a: (usual(*a)[0], 0.9 * usual(*a)[1]))
    with pytest.raises(Mismatch, match=r"the gradient of conv_dw\.weight"):
        pair.check(tf32=False)
