import shutil

import numpy as np
import pytest
import torch

from arcray.core.errors import UserError
from arcray.inference.alignment import procrustes
from arcray.inference.embedder import open_model
from arcray.inference.ensemble import write_ensemble, write_mapped
from arcray.inference.reduction import group_average
from arcray.models.store import load_network
from tests.inference.stored import embed, stored, unit
from tests.models.tiny import CNN, RESNET, make


def test_concat_weights_act_squared_and_the_folder_stands_alone(tmp_path):
    members = [stored(tmp_path / "a"), stored(tmp_path / "b", CNN, size=48, dim=8)]
    a, b = map(embed, members)
    write_ensemble(members, tmp_path / "out", weights=[1, 2], combine="concat", rerank="soft")
    for member in members:
        shutil.rmtree(member)
    embedder, joined = open_model(tmp_path / "out"), embed(tmp_path / "out")
    assert (embedder.sizes, embedder.dim, embedder.rerank) == ((32, 48), 24, "soft")
    np.testing.assert_allclose(joined @ joined.T, (a @ a.T + 4 * b @ b.T) / 5, atol=1e-6)


def test_mean_of_members_under_one_projection(tmp_path):
    members = [stored(tmp_path / "a"), stored(tmp_path / "b", tuned=1, size=48)]
    write_ensemble(members, tmp_path / "out", weights=[1, 3], combine="mean")
    np.testing.assert_allclose(embed(tmp_path / "out"), unit(embed(members[0]) + 3 * embed(members[1])), atol=1e-6)


@pytest.mark.parametrize("neck", ["linear", "none"])
def test_mean_of_independent_members_needs_alignment(neck, tmp_path):
    a, b, c = (stored(tmp_path / name, seed=seed, neck=neck) for seed, name in enumerate("abc"))
    out, aligned = tmp_path / "out", tmp_path / "aligned"
    with pytest.raises(UserError, match="Align one to the other"):
        write_ensemble([a, b], out, combine="mean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]

    write_mapped(b, aligned, *procrustes(embed(b, 80), embed(a, 80)), aligned_to=open_model(a).fingerprint)
    write_ensemble([aligned, a], out, combine="mean")
    np.testing.assert_allclose(embed(out), unit(embed(a) + embed(aligned)), atol=1e-6)
    for stranger in (b, c):
        with pytest.raises(UserError, match="Align one to the other"):
            write_ensemble([aligned, stranger], out, combine="mean")


def test_soup_is_one_network_in_its_members_space(tmp_path):
    members = [stored(tmp_path / "a", tuned=1), stored(tmp_path / "b", tuned=2)]
    write_ensemble(members, tmp_path / "soup", weights=[1, 2], combine="soup")
    a, b, soup = (load_network(folder).state_dict() for folder in (*members, tmp_path / "soup"))
    for name, tensor in soup.items():
        torch.testing.assert_close(tensor, ((a[name] + 2 * b[name]) / 3).to(tensor.dtype))
    write_ensemble([tmp_path / "soup", members[0]], tmp_path / "out", combine="mean")
    assert open_model(tmp_path / "out").dim == 16


@pytest.mark.parametrize(("settings", "message"), [({"size": 48}, "differ in size"), ({"seed": 1}, "did not start")])
def test_soup_refuses_strangers(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        write_ensemble([stored(tmp_path / "a"), stored(tmp_path / "b", **settings)], tmp_path / "out", combine="soup")


def test_mapped_model(tmp_path):
    model, random = stored(tmp_path / "a"), np.random.default_rng(0)
    matrix, bias = random.standard_normal((4, 16)), random.standard_normal(4)
    write_mapped(model, tmp_path / "out", matrix, bias)
    np.testing.assert_allclose(embed(tmp_path / "out"), unit(embed(model) @ matrix.T + bias), atol=1e-6)
    with pytest.raises(UserError, match="cannot map the 16 dimensions"):
        write_mapped(model, tmp_path / "out", matrix[:, :8], bias)


def test_mapped_timm_name_needs_no_hub_afterwards(tmp_path, monkeypatch):
    weights, reduction = make(RESNET).backbone.body.state_dict(), group_average(96, 8)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights))
    expected = unit(embed(RESNET) @ reduction.matrix.T)
    write_mapped(RESNET, tmp_path / "out", *reduction)
    weights.clear()
    np.testing.assert_allclose(embed(tmp_path / "out"), expected, atol=1e-6)


def test_never_overwrites_other_files_or_its_members(tmp_path):
    model = stored(tmp_path / "a")
    with pytest.raises(UserError, match="could not be made again"):
        write_ensemble([model], tmp_path)
    with pytest.raises(UserError, match="made from"):
        write_ensemble([model], model)
    with pytest.raises(UserError, match="one positive weight"):
        write_ensemble([model], tmp_path / "out", weights=[1, 1])
