"""timm models that are built for one input size, or give several feature maps."""

import pytest
import torch

from arcray.core.errors import UserError
from arcray.models.network import at_size, reshape
from arcray.models.store import load_network, save_network
from arcray.recipes.schema import Geometry
from tests.models.tiny import make, pixels


@pytest.mark.parametrize("backbone", ["timm:swinv2_cr_tiny_224", "timm:maxvit_pico_rw_256"])
def test_another_size_keeps_the_weights_and_trains(backbone, tmp_path):
    first = make(backbone, size=64).eval()
    second = reshape(first, Geometry(size=96))
    before, after = first.state_dict(), second.state_dict()
    same = [name for name in before if before[name].shape == after[name].shape]
    assert len(same) > 0.9 * len(before) and all(torch.equal(before[name], after[name]) for name in same)
    torch.testing.assert_close(at_size(first, 96)(pixels(96)), second(pixels(96)))

    second.train()(pixels(96)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in second.parameters())
    save_network(second, tmp_path / "model")
    torch.testing.assert_close(load_network(tmp_path / "model")(pixels(96)), second.eval()(pixels(96)))


def test_the_published_size_stays_the_default():
    with torch.device("meta"):
        assert not make("timm:swinv2_tiny_window8_256", size=256).backbone.accepts(224)
        assert make("timm:maxvit_tiny_tf_224", size=448)(torch.empty(2, 3, 448, 448)).shape[0] == 2


def test_a_size_that_timm_cannot_build_names_one_that_it_can():
    with pytest.raises(UserError, match="nearest size that works is 96"), torch.device("meta"):
        make("timm:maxvit_pico_rw_256", size=100)


def test_several_feature_maps_need_token_pooling():
    with pytest.raises(UserError, match=r"timm:coat_tiny gives several\. Set model\.pooling to token"):
        make("timm:coat_tiny", size=224)
    assert make("timm:coat_tiny", size=224, pooling="token")(pixels(224, count=2)).shape[0] == 2
