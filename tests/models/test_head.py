import numpy as np
import pytest
import torch
import torch.nn.functional as F

from arcray.models import collectives
from arcray.models.head import MarginHead, class_range
from arcray.models.margins import arcface, class_margins
from arcray.recipes.schema import Loss
from tests.workers import on_workers

SIZES = np.array([1, 16, 81, 10000, 5, 7, 300])  # seven classes, which neither 2 nor 3 workers divide
TARGETS = torch.tensor([0, 6, 3, 3, -1, 5, 1, 2, 4, -1, 6, 0])
LOSSES = [
    Loss(),
    Loss(kind="cosface", scale=30.0, margin=0.55, min_margin=None, sub_centers=1),
    Loss(scale=30.0, margin=0.3, min_margin=None, sub_centers=1, label_smoothing=0.1),
]


def make_head(loss, sizes=SIZES, batch_size=12):
    return MarginHead(sizes, 8, loss, batch_size=batch_size, seed=3, device=torch.device("cpu"))


def embeddings():
    return torch.randn(len(TARGETS), 8, generator=torch.Generator().manual_seed(0))


def dense_loss(vectors, centres, loss):
    """The textbook formula in fp64, with angles and a one-hot matrix."""
    vectors, targets = vectors[TARGETS >= 0], TARGETS[TARGETS >= 0]
    cosines = torch.einsum("bd,ckd->bck", F.normalize(vectors, dim=1), F.normalize(centres, dim=2)).amax(2)
    margins = torch.from_numpy(class_margins(SIZES, loss.margin, loss.min_margin))[targets, None]
    angles = cosines.acos() + margins
    shifted = torch.where(angles < torch.pi, angles.cos(), cosines - margins * margins.sin())
    shifted = shifted if loss.kind == "arcface" else cosines - margins
    logits = loss.scale * torch.where(F.one_hot(targets, len(SIZES)).bool(), shifted, cosines)
    return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=loss.label_smoothing)


def shard_results(loss):
    rank, world = collectives.rank(), collectives.world_size()
    head, mine = make_head(loss), embeddings().chunk(world)[rank].requires_grad_()
    value = head(mine, TARGETS.chunk(world)[rank])
    value.backward()
    return value.item(), (mine.grad / world).numpy(), head.active.grad.numpy()  # DDP would divide by `world`


def all_shard_results():
    return [shard_results(loss) for loss in LOSSES]


def test_dynamic_margins_follow_class_size():
    assert class_margins(SIZES[:4], 0.5, 0.05) == pytest.approx([0.5, 0.25, 0.16667, 0.05], abs=1e-5)


def test_arcface_on_both_sides_of_pi():
    assert arcface(torch.tensor([0.6, -0.95]), torch.tensor(0.5)).tolist() == pytest.approx([0.143009, -1.189713], 1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_and_gradients_equal_the_dense_formula(loss):
    vectors, centres = embeddings().double().requires_grad_(), make_head(loss).centres.double().requires_grad_()
    expected = dense_loss(vectors, centres, loss)
    expected.backward()
    value, vector_gradient, centre_gradient = shard_results(loss)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(vector_gradient, vectors.grad, atol=1e-4)
    np.testing.assert_allclose(centre_gradient, centres.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("world", [2, 3])
def test_sharded_head_equals_the_plain_one(world):
    by_rank = on_workers(world, all_shard_results)
    for number, (value, vector_gradient, centre_gradient) in enumerate(all_shard_results()):
        values, vector_parts, centre_parts = zip(*(results[number] for results in by_rank), strict=True)
        assert values == pytest.approx([value] * world, rel=1e-5)
        np.testing.assert_allclose(np.concatenate(vector_parts), vector_gradient, atol=1e-4)
        np.testing.assert_allclose(np.concatenate(centre_parts), centre_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_finite_at_a_cosine_of_one_with_equal_class_sizes(sign):
    head = make_head(Loss(sub_centers=1), sizes=np.full(7, 4))
    head.centres[:, 0] = torch.eye(7, 8)
    vectors = (sign * torch.eye(7, 8)).requires_grad_()
    value = head(vectors, torch.arange(7))
    value.backward()
    assert all(tensor.isfinite().all() for tensor in (value, vectors.grad, head.active.grad))


def test_shards_cover_the_classes_once():
    assert [class_range(7, rank, 3) for rank in range(3)] == [range(3), range(3, 5), range(5, 7)]


def test_new_centres_start_at_their_photos_and_only_once():
    head, vectors = make_head(Loss(centre_init="embedding")), embeddings()
    head(vectors, TARGETS)
    mean = F.normalize(vectors[TARGETS == 3]).mean(0)
    assert (F.cosine_similarity(head.centres[3], mean[None]) > 0.98).all()
    assert not torch.equal(head.centres[3, 0], head.centres[3, 1])
    started = head.centres.clone()
    head(-vectors, TARGETS)
    assert torch.equal(head.centres, started)


def test_sampling_keeps_every_class_of_the_batch():
    head = make_head(Loss(class_sampling=0.1), sizes=np.ones(200, np.int64))
    targets = torch.tensor([199, 0, 57, 57, -1, 120])
    draws = [set(head.sample(targets).tolist()) for _ in range(2)]
    assert all(len(rows) == 20 and rows >= {0, 57, 120, 199} for rows in draws)
    assert draws[0] != draws[1]
