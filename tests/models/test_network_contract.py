"""What every backbone and pooling must do, and what frozen parts must not."""

import pytest
import torch
from safetensors.torch import save_file

from arcray.core.errors import UserError
from arcray.models.precision import autocast_dtype
from arcray.models.store import load_network, network_fingerprint, save_network
from tests.models.tiny import B0, CLIP, CNN, RESNET, SWIN, VIT, changed, make, nudge, pixels, snapshot

CASES = {
    "efficientnet-gem": (CNN, {}),
    "efficientnet-dolg-stride": (CNN, {"pooling": "dolg", "stem_stride": 1}),
    "resnet-token": (RESNET, {"pooling": "token", "neck": "none"}),
    "resnet-dolg": (RESNET, {"pooling": "dolg", "learn_gem_p": False, "neck": "linear-bn"}),
    "convnext-mean": ("timm:test_convnext", {"pooling": "mean", "neck": "linear-silu"}),
    "convnext-dolg": ("timm:test_convnext", {"pooling": "dolg"}),
    "mobilenet-gem": ("timm:mobilenetv3_small_050", {}),
    "mobilenet-token": ("timm:mobilenetv3_small_050", {"pooling": "token"}),
    "vit-token-overlap": (VIT, {"pooling": "token", "size": 40, "patch_stride": 12}),
    "vit-registers-mean": ("timm:test_vit2", {"pooling": "mean"}),
    "vit-attention-pool-gem": ("timm:test_vit3", {}),
    "vit-attention-pool-token": ("timm:test_vit3", {"pooling": "token"}),
    "dinov3-overlap": ("timm:vit_small_patch16_dinov3", {"size": 40, "patch_stride": 12}),
    "hybrid": (SWIN, {"pooling": "mean", "cnn": B0, "cnn_level": 2, "size": 56}),
    "clip-token": (CLIP, {"pooling": "token", "neck": "linear"}),
    "clip-gem-overlap": (CLIP, {"patch_stride": 6}),
}


@pytest.mark.parametrize(("backbone", "settings"), CASES.values(), ids=CASES)
def test_trains_saves_and_loads(backbone, settings, tmp_path):
    network = make(backbone, **settings)
    images = pixels(network.geometry.size)
    assert network.features(images).shape == (3, network.feature_width)
    network.set_checkpointing(True)
    network(images).square().sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    owned = [id(parameter) for part in network.parts() for parameter in network.part_parameters(part)]
    assert sorted(owned) == sorted(map(id, network.parameters()))

    save_network(network, tmp_path / "model")
    random_state = torch.get_rng_state()
    loaded = load_network(tmp_path / "model")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded(images).shape == (3, network.dim)
    torch.testing.assert_close(loaded(images), network.eval()(images))
    assert network_fingerprint(loaded) == network_fingerprint(network.to(memory_format=torch.channels_last))


@pytest.mark.parametrize("case", ["efficientnet-dolg-stride", "vit-token-overlap"])
def test_compiles_as_one_graph(case):
    network = make(CASES[case][0], **CASES[case][1])
    images = pixels(network.geometry.size)
    torch.testing.assert_close(torch.compile(network, fullgraph=True, backend="eager")(images), network(images))


def test_autocast_leaves_the_neck_in_fp32():
    network = make().eval()
    with torch.autocast("cpu", torch.bfloat16):
        features, embeddings = network.features(pixels()), network(pixels())
    assert torch.equal(embeddings, network.project(features))


def test_precision_settings():
    cpu, network = torch.device("cpu"), make()
    assert autocast_dtype(cpu, network, training=True) is None
    assert autocast_dtype(cpu, network, training=True, precision="bf16") is torch.bfloat16
    assert autocast_dtype(cpu, network, training=False, precision="fp32") is None


@pytest.mark.parametrize(("major", "train", "embed"), [(7, None, torch.float16), (9, torch.bfloat16, torch.float16)])
def test_gpu_precision_follows_its_generation(major, train, embed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert [autocast_dtype(torch.device("cuda"), make(), training=flag) for flag in (True, False)] == [train, embed]
    assert autocast_dtype(torch.device("cuda"), make(VIT), training=False) == train


def changed_by_a_step(network):
    before = snapshot(network)
    network.train()(pixels(network.geometry.size)).square().sum().backward()
    torch.optim.SGD(network.parameters(), lr=0.1, weight_decay=0.1).step()
    return changed(network, before)


@pytest.mark.parametrize("parts", [["neck"], ["backbone"], ["pooling", "neck"]])
def test_frozen_parts_stay_bit_identical(parts):
    network = make(pooling="dolg")
    network.set_trainable([*parts, "head"], None)
    assert {name.split(".")[0] for name in changed_by_a_step(network)} == set(parts)


def test_only_the_graft_learns_under_a_frozen_swin():
    network = make(SWIN, cnn=B0, cnn_level=2, size=56)
    network.set_trainable(["cnn"], None)
    assert {name.split(".")[0] for name in changed_by_a_step(network)} == {"cnn"}


def test_dropout_stays_on_and_stochastic_depth_off_when_frozen():
    network = make(VIT, dropout=0.5, drop_path=0.5, neck="linear")
    network.set_trainable(["head"], None)
    features = network.train().features(pixels(count=8))
    assert torch.equal(features, network.features(pixels(count=8)))
    assert not torch.equal(network.project(features), network.project(features))


@pytest.mark.parametrize(
    ("backbone", "pooling", "tail"),
    [
        (VIT, "token", ("body.blocks.5.", "body.norm.")),
        (CNN, "gem", ("body.blocks.4.0.", "body.conv_head.", "body.bn2.")),
        (CNN, "dolg", ("body.blocks.4.0.",)),
        (RESNET, "gem", ("body.layer4.0.",)),
        (SWIN, "mean", ("body.layers.3.blocks.1.", "body.norm.")),
        (CLIP, "token", ("body.transformer.resblocks.1.", "body.ln_post.", "projection.")),
    ],
)
def test_last_blocks(backbone, pooling, tail):
    network = make(backbone, pooling=pooling, size=28 if backbone == SWIN else 32)
    network.set_trainable(["backbone"], 1)
    parameters = dict(network.backbone.named_parameters())
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    assert trained == {name for name in parameters if name.startswith(tail)}
    assert all(name.removeprefix("backbone.").startswith(tail) for name in changed_by_a_step(network))


def test_too_many_last_blocks():
    with pytest.raises(UserError, match="has 6 blocks"):
        make(VIT).set_trainable(["backbone"], 7)


def test_orthogonal_neck():
    linear = make(neck_init="orthogonal").neck[0]
    torch.testing.assert_close(linear.weight @ linear.weight.T, torch.eye(16))
    assert not linear.bias.any()


@pytest.mark.parametrize("pooling", ["gem", "dolg"])
def test_weights_file_is_loaded_and_not_needed_again(pooling, tmp_path):
    donor, file = make(pooling="token").backbone, tmp_path / "donor.safetensors"
    nudge(donor)
    save_file(donor.body.state_dict(), file)
    save_network(make(weights=str(file), pooling=pooling), tmp_path / "model")
    file.unlink()
    assert changed(load_network(tmp_path / "model").backbone, donor.state_dict()) == set()


@pytest.mark.parametrize("fault", ["absent", "garbage", "incomplete", "other model"])
def test_bad_weights_file(fault, tmp_path):
    file = tmp_path / "weights.safetensors"
    if fault == "garbage":
        file.write_text("not tensors")
    elif fault != "absent":
        weights = make(CNN if fault == "incomplete" else RESNET).backbone.body.state_dict()
        weights.popitem(last=False)
        save_file(weights, file)
    with pytest.raises(UserError, match="Cannot load"):
        make(weights=str(file))


def test_damaged_model_folder(tmp_path):
    save_network(make(), tmp_path / "model")
    (tmp_path / "model" / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot read"):
        load_network(tmp_path / "model")
