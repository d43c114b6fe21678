import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import timm
from PIL import Image
from timm.models.swin_transformer import _create_swin_transformer

import arcray
from arcray.datasets.decode import load_resized
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.inference.embedder import open_model
from arcray.inference.ensemble import write_ensemble, write_mapped
from arcray.inference.reduction import random_projection
from tests.inference.stored import stored
from tests.models.tiny import CLIP, CNN, SWIN

OWN = "python:tests.models.own_nets:Small"
HOST = """
import sys, numpy
sys.modules.update(arcray=None, timm=None, open_clip=None)
import onnxruntime, torch
program, session = torch.export.load("model.pt2").module(), onnxruntime.InferenceSession("model.onnx")
batches = [batch.transpose(0, 3, 1, 2) for batch in numpy.load("images.npz").values()]
numpy.savez(
    "found.npz",
    pt2=torch.cat([program(torch.from_numpy(batch)) for batch in batches]).numpy(),
    onnx=numpy.concatenate([session.run(["embeddings"], {"images": batch})[0] for batch in batches]),
)
"""


@pytest.fixture
def short_swin(monkeypatch):
    """Two blocks in place of twelve, one of them shifted."""
    real = timm.create_model

    def create(name, **options):
        if "swin" not in name:
            return real(name, **options)
        return _create_swin_transformer(name, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4, **options)

    monkeypatch.setattr(timm, "create_model", create)


def test_exports_of_every_family_match_embed_without_arcray(tmp_path, short_swin):
    members = [
        stored(tmp_path / "vit", size=40, patch_stride=12),
        stored(tmp_path / "dolg", CNN, pooling="dolg"),
        stored(tmp_path / "clip", CLIP, pooling="token"),
        stored(tmp_path / "hybrid", SWIN, cnn=CNN, cnn_level=1),
    ]
    write_ensemble(members, tmp_path / "joined")
    write_mapped(tmp_path / "joined", tmp_path / "model", *random_projection(64, 24, seed=0))
    for format in ("pt2", "onnx"):
        written = arcray.export(tmp_path / "model", format=format, out=tmp_path / f"model.{format}")
        assert b"descriptors.py" not in written.read_bytes()

    photos = [Image.open(file) for file in sorted((DEMO_PHOTOS / "test").glob("*/*.jpg"))[:15:3]]
    shapes = [(1, 1, 1), (1, 32, 32), (2, 32, 90), (5, 21, 17), (3, 150, 40), (1, 90, 160)]
    batches = [np.stack([photo.resize(size) for photo in photos[:count]]) for count, *size in shapes]
    np.savez(tmp_path / "images.npz", *batches)
    subprocess.run([sys.executable, "-I", "-c", HOST], cwd=tmp_path, check=True)

    files = [tmp_path / f"{index}.png" for index in range(sum(map(len, batches)))]
    for file, image in zip(files, (image for batch in batches for image in batch), strict=True):
        Image.fromarray(image).save(file)
    embedder = open_model(tmp_path / "model")
    wanted = embedder.embed(load_resized(list(map(str, files)), embedder.sizes)[0])
    for found in np.load(tmp_path / "found.npz").values():
        np.testing.assert_allclose(found, wanted, atol=5e-3)


def test_large_weights_go_beside_a_multi_scale_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.inference.export._ONNX_WEIGHT_BYTES", 0)
    model, options = stored(tmp_path / "model", OWN, dim=64), {"size": 48, "scales": [0.5, 1]}
    session = onnxruntime.InferenceSession(arcray.export(model, format="onnx", out=tmp_path / "out/a.onnx", **options))
    embedder = open_model(model, **options)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"a.onnx", f"a.{embedder.fingerprint[:12]}.data"}
    assert session.get_modelmeta().custom_metadata_map["fingerprint"] == embedder.fingerprint
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]


@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_only_our_own_export_is_replaced_and_never_by_a_wrong_one(tmp_path, monkeypatch, format):
    model, out = stored(tmp_path / "model", OWN, dim=3), tmp_path / f"model.{format}"
    out.write_text("mine")
    with pytest.raises(arcray.UserError, match="not an export"):
        arcray.export(model, format=format, out=out)
    assert out.read_text() == "mine"
    out.unlink()
    old = arcray.export(model, format=format, out=out).read_bytes()
    monkeypatch.setattr("arcray.inference.export.AnySize.forward", lambda _, images: images.float().mean((2, 3)) * 0)
    with pytest.raises(arcray.ArcrayError, match="differs from its model"):
        arcray.export(model, format=format, out=out)
    assert out.read_bytes() == old


def test_the_file_must_suit_the_format(tmp_path):
    with pytest.raises(arcray.UserError, match=r"must name a \.onnx file"):
        arcray.export(CNN, format="onnx", out=tmp_path / "weights.safetensors")
