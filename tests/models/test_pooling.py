import pytest
import torch

from arcray.models.pooling import Dolg, GeM, orthogonal_part


def test_gem_worked_example():
    features = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
    assert GeM(3.0, learn=False)(features).item() == pytest.approx(2.92402, abs=1e-5)


def test_gem_is_finite_where_half_precision_is_not():
    features = torch.tensor([100.0, -1.0], dtype=torch.float16).view(1, 2, 1, 1)
    gem = GeM(3.0, learn=True)
    pooled = gem(features)
    pooled.sum().backward()
    assert pooled[0].tolist() == pytest.approx([100.0, 1e-6], rel=1e-4)
    assert gem.p.grad.isfinite().all()


def test_fusion_worked_example():
    fused = orthogonal_part(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]))
    assert fused[0].tolist() == pytest.approx([-0.32, 0.24], abs=1e-6)


@pytest.fixture
def dolg():
    torch.manual_seed(0)
    return Dolg(6, 10, 8, [1, 2], GeM(3.0, learn=True)), torch.randn(4, 6, 8, 8), torch.randn(4, 10, 4, 4)


def test_fused_local_part_is_orthogonal_to_the_global_one(dolg):
    layers, fine, coarse = dolg
    local, whole = layers((fine, coarse)).chunk(2, dim=1)
    assert local.norm(dim=1).min() > 1e-3
    assert torch.cosine_similarity(local, whole).abs().max() < 1e-5


def test_pooling_first_equals_fusing_first(dolg):
    layers, fine, coarse = dolg
    local = layers.local(fine)
    whole = layers.whole(coarse)[:, :, None, None].expand_as(local)
    fused_first = torch.cat([orthogonal_part(local, whole), whole], dim=1).mean((2, 3))
    torch.testing.assert_close(layers((fine, coarse)), fused_first)
