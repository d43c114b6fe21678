import pickle

import numpy as np
import pytest
import timm
import torch

from arcray.core.errors import UserError
from arcray.inference.embedder import feature_extractor, from_network, open_model, untrained
from arcray.models.store import network_fingerprint, save_network
from arcray.recipes.schema import Model
from tests.inference.stored import arrays, embed, stored, unit
from tests.models.tiny import B0, CNN, RESNET, SWIN, VIT, changed, make, nudge, pixels, snapshot

CPU = torch.device("cpu")


@pytest.mark.parametrize(("backbone", "pooling"), [(B0, "gem"), (CNN, "dolg"), (RESNET, "mean"), (VIT, "token")])
def test_prepared_embedder_matches_its_network(backbone, pooling):
    network = make(backbone, pooling=pooling)
    nudge(network)
    before, embedder = snapshot(network), from_network(network)
    shipped, batch = pickle.loads(pickle.dumps(embedder)), arrays([32])
    batch[32].flags.writeable = False
    embedder.prepare(CPU, "fp32")
    shipped.prepare(CPU, "bf16")
    assert network.training and not changed(network, before)

    expected = unit(network.eval()(pixels()).detach().numpy())
    np.testing.assert_allclose(embedder.embed(batch), expected, atol=1e-5)
    assert shipped.embed(batch).dtype == np.float32
    assert (shipped.embed(batch) * expected).sum(1).min() > 0.99


def test_a_batch_of_any_length():
    embedder, batch = from_network(make(size=224)), arrays([224], count=11)[224]
    one_by_one = np.concatenate([embedder.embed({224: image[None]}) for image in batch])
    np.testing.assert_allclose(embedder.embed({224: batch}), one_by_one, atol=1e-5)
    assert embedder.embed({224: batch[:0]}).shape == (0, 16)
    with pytest.raises(ValueError, match="Expected uint8"):
        embedder.embed({224: batch[:, :200]})


def test_broken_weights_give_vectors_that_cannot_pass_for_good_ones():
    network = make()
    network.neck[0].bias.data[0] = torch.nan
    assert np.isnan(from_network(network).embed(arrays([32]))).all()


def test_opens_a_run_or_its_model(tmp_path):
    network = make()
    save_network(network, tmp_path / "model", rerank="soft")
    for embedder in (open_model(tmp_path), open_model(str(tmp_path / "model"))):
        assert (embedder.sizes, embedder.dim, embedder.rerank) == ((32,), 16, "soft")
        assert embedder.fingerprint == network_fingerprint(network)
    with pytest.raises(UserError, match="no model at"):
        open_model(tmp_path / "other")


def test_scales_are_rounded_and_averaged(tmp_path):
    model = stored(tmp_path / "model", size=48)
    embedder = open_model(model, scales=[0.7071, 1, 1.4142])
    assert embedder.sizes == (32, 48, 64)
    assert len({embedder.fingerprint, open_model(model).fingerprint, open_model(model, size=64).fingerprint}) == 3
    expected = unit(sum(embed(model, size=size) for size in embedder.sizes))
    np.testing.assert_allclose(embedder.embed(arrays(embedder.sizes)), expected, atol=1e-6)
    with pytest.raises(UserError, match="nearest size that works is 48"):
        open_model(model, size=50)


def test_a_timm_name_gives_the_backbones_own_output(monkeypatch):
    reference = timm.create_model("test_resnet", num_classes=0).eval()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: reference.state_dict())
    mean, std = (torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = reference((pixels(224) / 255 - mean) / std).detach().numpy()
    np.testing.assert_allclose(embed(RESNET), unit(expected), atol=1e-5)


def test_untrained_hybrid_is_the_plain_swin():
    embedder = untrained(Model(backbone=SWIN, cnn=B0, pretrained=False), 120)
    assert (embedder.sizes, embedder.dim) == ((112,), 768)


def test_features_are_raw_and_keyed_without_the_neck():
    network = make().eval()
    extractor = feature_extractor(network)
    np.testing.assert_allclose(extractor.embed(arrays([32])), network.features(pixels()).detach(), rtol=1e-5)
    assert feature_extractor(make(neck="linear", dim=8, dropout=0.2)).fingerprint == extractor.fingerprint
    nudge(network.pooling)
    others = [network, make(seed=1), make(size=48), make(stem_stride=1), make(pooling="mean")]
    assert extractor.fingerprint not in {feature_extractor(other).fingerprint for other in others}
