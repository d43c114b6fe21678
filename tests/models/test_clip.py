import open_clip
import pytest
import torch
from safetensors.torch import save_file

from arcray.core.errors import UserError
from arcray.models.network import reshape
from arcray.recipes.schema import Geometry
from tests.models.tiny import CLIP, make, pixels, register_clip


@pytest.fixture
def clip():
    register_clip()
    torch.manual_seed(5)
    return open_clip.create_model("tiny-tower").eval()


def tower(weights, file, **settings):
    save_file(weights, file)
    return make(CLIP, weights=str(file), pooling="token", neck="none", **settings).eval()


def encode(clip, images):
    mean, std = (torch.tensor(clip.visual.preprocess_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return clip.encode_image((images / 255 - mean) / std)


@pytest.mark.parametrize("whole", [True, False])
def test_matches_open_clip(clip, whole, tmp_path):
    network = tower((clip if whole else clip.visual).state_dict(), tmp_path / "clip.safetensors")
    torch.testing.assert_close(network(pixels()), encode(clip, pixels()))


@pytest.mark.parametrize(("size", "antialias"), [(48, False), (24, True)])
def test_matches_open_clips_position_resize(clip, size, antialias, tmp_path):
    weights = clip.state_dict()
    network = reshape(tower(weights, tmp_path / "clip.safetensors"), Geometry(size=size), None)
    resized = open_clip.create_model("tiny-tower", force_image_size=size).eval()
    open_clip.model.resize_pos_embed(weights, resized, antialias=antialias)
    resized.load_state_dict(weights)
    torch.testing.assert_close(network(pixels(size)), encode(resized, pixels(size)))


def test_a_missing_weight_is_an_error(clip, tmp_path):
    weights = clip.state_dict()
    del weights["visual.ln_post.bias"]
    with pytest.raises(UserError, match=r"ln_post\.bias"):
        tower(weights, tmp_path / "clip.safetensors")


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(published):
        raise OSError("no route")

    monkeypatch.setattr(open_clip, "download_pretrained", offline)
    with torch.device("meta"), pytest.raises(UserError, match=r"no route.*model\.weights"):
        make("open_clip:ViT-B-32/openai", pretrained=True, size=224)


def test_other_towers_keep_their_size_and_pooling():
    with torch.device("meta"):
        network = make("open_clip:RN50/openai", pooling="token", size=224)
        assert network.features(torch.zeros(2, 3, 224, 224)).shape == (2, 1024)
        with pytest.raises(UserError, match="nearest size that works is 224"):
            reshape(network, Geometry(size=256), None)
        with pytest.raises(UserError, match="Use token"):
            make("open_clip:RN50/openai", size=224)
