"""The winners' shapes at their real sizes, and the changes between stages."""

import pytest
import torch
import torch.nn.functional as F

from arcray.core.errors import UserError
from arcray.models import timm_source
from arcray.models.network import reshape
from arcray.recipes.schema import Geometry
from tests.models.tiny import B0, CNN, SWIN, VIT, changed, make, nudge, pixels, snapshot


def shape_entering(module, network):
    seen = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        size = network.geometry.size
        assert network(torch.zeros(2, 3, size, size, dtype=torch.uint8)).shape == (2, network.dim)
    return [level.shape[1:] for level in seen[0]] if isinstance(seen[0], tuple) else seen[0].shape[1:]


@pytest.mark.parametrize(
    ("net", "size", "stem_stride", "levels"),
    [("b5", 768, None, [(176, 48, 48), (512, 24, 24)]), ("b7", 448, 1, [(224, 56, 56), (640, 28, 28)])],
)
def test_dolg_shapes(net, size, stem_stride, levels):
    with torch.device("meta"):
        settings = {"pooling": "dolg", "dolg_width": 1024, "size": size, "stem_stride": stem_stride}
        network = make(f"timm:tf_efficientnet_{net}", **settings)
        assert shape_entering(network.pooling, network) == levels
    assert network.feature_width == 2048


@pytest.mark.parametrize(
    ("swin", "net", "geometry", "entering", "stages"),
    [
        ("window7_224", "b3", Geometry(size=448, cnn_level=2), (48, 56, 56), 3),
        ("window7_224", "b3", Geometry(size=896, cnn_level=3), (136, 56, 56), 5),
        ("window7_224", "b5", Geometry(size=448, cnn_level=3, stem_stride=1), (176, 56, 56), 5),
        ("window12_384", "b6", Geometry(size=384, cnn_level=2, stem_stride=1), (72, 96, 96), 3),
    ],
)
def test_hybrid_shapes(swin, net, geometry, entering, stages):
    with torch.device("meta"):
        plain = make(f"timm:swin_base_patch4_{swin}", cnn=f"timm:tf_efficientnet_{net}", size=int(swin[-3:]))
        network = reshape(plain, geometry, None)
        assert shape_entering(network.cnn.projection, network) == entering
    assert (len(network.cnn.body.blocks), network.feature_width) == (stages, 1024)
    assert (plain.is_transformer, network.is_transformer) == (True, False)


def test_clip_token_counts():
    with torch.device("meta"):
        network = make("open_clip:ViT-H-14/laion2b_s32b_b79k", pooling="token", neck="linear", dim=64, size=224)
        for geometry, tokens in [
            (Geometry(), 257),
            (Geometry(size=280), 401),
            (Geometry(size=290, patch_stride=12), 577),
        ]:
            network = reshape(network, geometry, None)
            assert shape_entering(network.backbone.body.transformer, network) == (tokens, 1280)
    assert network.feature_width == 1024
    assert network.preprocess.mean == pytest.approx((0.48145466, 0.4578275, 0.40821073))


def test_positions_are_resized_from_the_learnt_table():
    network = make(VIT, size=48)
    nudge(network)
    larger = reshape(network, Geometry(size=64, patch_stride=12), None)
    old, new = network.backbone.body.pos_embed[0], larger.backbone.body.pos_embed[0]
    expected = F.interpolate(old[1:].T.reshape(1, -1, 3, 3), size=(5, 5), mode="bicubic", align_corners=False)
    assert torch.equal(new[0], old[0])
    torch.testing.assert_close(new[1:], expected.flatten(2)[0].T)
    assert changed(larger, snapshot(network)) == {"backbone.body.pos_embed"}


def test_stride_trick_keeps_the_weights_and_can_be_undone():
    network = make(size=64).eval()
    dense = reshape(network, Geometry(size=64, stem_stride=1), None)
    assert changed(dense, snapshot(network)) == set()
    assert shape_entering(dense.pooling, dense)[-1] == 2 * shape_entering(network.pooling, network)[-1]
    assert torch.equal(reshape(dense, Geometry(size=64), None)(pixels(64)), network(pixels(64)))


def test_grafting_keeps_what_was_learnt():
    published = timm_source.create(B0, download=False, features_only=True).state_dict()
    plain = make(SWIN, cnn=B0, size=28)
    middle = reshape(plain, Geometry(size=56, cnn_level=2), published)
    assert changed(middle.cnn.body, published) == set()
    assert all(name.startswith("cnn.") for name in changed(middle, snapshot(plain)))
    nudge(middle.cnn)

    final = reshape(middle, Geometry(size=112, cnn_level=3), published)
    fresh = changed(final, snapshot(middle))
    assert all(name.startswith(("cnn.body.blocks.3.", "cnn.body.blocks.4.", "cnn.projection.")) for name in fresh)
    assert not {name for name in changed(final.cnn.body, published) if f"cnn.body.{name}" in fresh}
    assert changed(reshape(final, Geometry(size=56, cnn_level=3, stem_stride=1), published), snapshot(final)) == set()
    with pytest.raises(UserError, match="cnn_level is null"):
        reshape(final, Geometry(size=112), published)


def test_a_shrunken_swin_window_reads_the_middle_of_its_bias_table():
    small = make(SWIN, size=112).eval()
    full = reshape(small, Geometry(size=224), None)
    biases = [network.backbone.body.layers[3].blocks[0].attn._get_rel_pos_bias() for network in (small, full)]
    assert torch.equal(biases[0].view(-1, 4, 4, 4, 4), biases[1].view(-1, 7, 7, 7, 7)[:, :4, :4, :4, :4])

    reference = timm_source.create(SWIN, download=False).eval()
    reference.load_state_dict(full.backbone.body.state_dict())
    images = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(full.backbone(images).mean((2, 3)), reference(images))


@pytest.mark.parametrize(
    ("backbone", "settings", "message"),
    [
        ("resnet18", {}, "timm:NAME"),
        ("timm:resnet18x", {}, "Did you mean 'resnet18'"),
        ("timm:resnet18.a1_in1", {}, "Did you mean 'resnet18.a1_in1k'"),
        ("open_clip:ViT-B-33/openai", {}, "no model 'ViT-B-33'"),
        ("open_clip:ViT-B-32/opnai", {}, "Did you mean 'openai'"),
        (VIT, {"size": 50}, "nearest size that works is 48"),
        (VIT, {"stem_stride": 1}, "stem_stride 1 does not apply"),
        (VIT, {"patch_stride": 17}, "skip pixels"),
        (VIT, {"pooling": "dolg"}, "needs a CNN"),
        (SWIN, {"pooling": "dolg"}, "needs a CNN"),
        (SWIN, {"size": 256}, "nearest size that works is 224"),
        (SWIN, {"size": 224, "cnn_level": 2}, "Set model.cnn"),
        (SWIN, {"size": 384, "cnn": B0, "cnn_level": 2}, "nearest size that works is 448"),
        (CNN, {"cnn": B0}, "needs a Swin"),
        (CNN, {"patch_stride": 4}, "patch_stride 4 does not apply"),
        ("timm:test_convnext", {"stem_stride": 1}, "stem of stride 2"),
    ],
)
def test_refusals_name_the_fix(backbone, settings, message):
    with torch.device("meta"), pytest.raises(UserError, match=message):
        make(backbone, **settings)
