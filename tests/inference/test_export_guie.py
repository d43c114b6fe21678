import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

import arcray
from arcray.core.errors import ArcrayError, UserError
from arcray.inference.embedder import from_network, open_model
from arcray.inference.ensemble import write_ensemble, write_mapped
from arcray.inference.export_guie import export_guie
from arcray.inference.reduction import random_projection
from tests.inference.stored import stored
from tests.models.tiny import CLIP, CNN, make

HOST = """
import sys, numpy, torch
sys.modules.update(arcray=None, timm=None, open_clip=None)
model = torch.jit._serialization.load("saved_model.pt")
too_new = {"aten::scaled_dot_product_attention", "aten::gelu", "aten::pad"}
assert not too_new & {node.kind() for node in model.inlined_graph.nodes()}
images = [torch.from_numpy(image).permute(2, 0, 1)[None] for image in numpy.load("images.npz").values()]
numpy.save("found.npy", torch.cat([model(image) for image in images]).numpy())
"""


def test_the_zip_matches_its_model_without_arcray(tmp_path):
    members = [
        stored(tmp_path / "vit", size=40, patch_stride=12),
        stored(tmp_path / "dolg", CNN, pooling="dolg"),
        stored(tmp_path / "clip", CLIP, pooling="token"),
    ]
    write_ensemble(members, tmp_path / "joined")
    write_mapped(tmp_path / "joined", tmp_path / "reduced", *random_projection(48, 24, seed=0))
    embedder = open_model(tmp_path / "reduced")
    export_guie(embedder, tmp_path / "submission.zip")

    random = np.random.default_rng(1)
    images = [random.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in [(20, 31), (40, 40), (150, 90)]]
    np.savez(tmp_path / "images.npz", *images)
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        assert archive.namelist() == ["saved_model.pt"]
        archive.extractall(tmp_path)
    subprocess.run([sys.executable, "-I", "-c", HOST], cwd=tmp_path, check=True)

    resized = {
        size: np.stack([Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR) for image in images])
        for size in embedder.sizes
    }
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), embedder.embed(resized), atol=5e-3)


def test_refuses_more_than_64_dimensions(tmp_path):
    with pytest.raises(UserError, match="65 dimensions"):
        export_guie(from_network(make(dim=65)), tmp_path / "submission.zip")


def test_a_wrong_export_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.inference.export_guie._attend", lambda query, *_, **__: query + 100)
    with pytest.raises(ArcrayError, match="differs from its model"):
        export_guie(from_network(make(CLIP)), tmp_path / "submission.zip")
    assert list(tmp_path.iterdir()) == []


def test_only_our_own_submission_is_replaced(tmp_path):
    model, out = stored(tmp_path / "model"), tmp_path / "mine.zip"
    for member in ("photo.jpg", "saved_model.pt"):
        with zipfile.ZipFile(out, "w") as archive:
            archive.writestr(member, "mine")
        with pytest.raises(UserError, match="not an export"):
            arcray.export(model, format="guie", out=out)
        assert zipfile.Path(out, member).read_text() == "mine"
    out.unlink()
    for _ in range(2):
        arcray.export(model, format="guie", out=out)


def test_a_network_that_cannot_be_traced_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.inference.export.AnySize.forward", lambda _, images: "not a tensor")
    with pytest.raises(ArcrayError, match="cannot export this model as guie"):
        export_guie(from_network(make()), tmp_path / "submission.zip")
