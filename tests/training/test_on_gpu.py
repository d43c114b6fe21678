"""The compiled and graphed step against the plain one."""

from unittest import mock

import numpy as np
import pytest
import torch

from arcray.models import collectives
from arcray.models.head import MarginHead
from arcray.recipes.schema import Loss, Runtime, Stage
from arcray.training import step as step_module
from arcray.training.graphs import Graphed
from tests.models.tiny import B0, CLIP, SWIN, VIT, make, pixels
from tests.workers import on_workers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BATCH, STEPS, CLASSES = 16, 6, 10
NETWORKS = {
    "dolg": {"backbone": B0, "pooling": "dolg", "size": 96},
    "swin": {"backbone": SWIN, "pooling": "mean", "size": 224},
    "vit": {"backbone": VIT, "pooling": "token", "neck": "linear", "size": 160},
    "clip": {"backbone": CLIP, "pooling": "token", "size": 72},
}


def trained(name, *, compiled=True, graphs=True, precision="auto", accumulation=1):
    """Each step's loss, and how far every weight moved."""
    device, settings = torch.device("cuda", 0), NETWORKS[name] | {"drop_path": 0.0}
    network, stage = make(**settings), Stage(size=settings["size"], batch_size=BATCH, optimizer="sgd", lr=1e-5)
    head = MarginHead(np.arange(1, CLASSES + 1), network.dim, Loss(), batch_size=BATCH, seed=0, device=device)
    runtime = Runtime(precision=precision)
    step = step_module.TrainStep(network, head, stage, runtime, accumulation=accumulation, compiled=compiled)
    start, losses = torch.cat([p.detach().flatten() for p in network.parameters()]), []
    own = slice(collectives.rank(), None, collectives.world_size())
    with mock.patch.object(step_module, "graphed", step_module.graphed if graphs else lambda embed, *_, **__: embed):
        for number in range(STEPS):
            torch.manual_seed(number)
            images = pixels(stage.size, BATCH, number).permute(0, 2, 3, 1)
            step(images[own].to(device), ((torch.arange(BATCH) + number) % CLASSES)[own].to(device), 1.0)
            losses.append(step.tallies[0].item())
    assert any(isinstance(module, Graphed) for module in step._embed.modules()) == (compiled and graphs)
    moved = torch.cat([p.detach().flatten() for p in network.parameters()]) - start
    return np.diff(losses, prepend=0), moved.cpu().numpy()


def errors(found, wanted):
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)])


@pytest.mark.parametrize("name", NETWORKS)
def test_the_fast_step_is_as_close_to_fp32_as_plain_bf16_is(name):
    exact = trained(name, compiled=False, precision="fp32")
    fast, plain = errors(trained(name), exact), errors(trained(name, compiled=False), exact)
    assert (fast < 2 * plain + 5e-3).all()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", ["dolg", "vit"])
def test_graphs_change_no_result(name, accumulation):
    found = errors(*(trained(name, graphs=graphs, accumulation=accumulation) for graphs in (True, False)))
    assert found.max() < 5e-3


def _share(accumulation):
    return trained("vit", accumulation=accumulation)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_two_graphed_workers_train_as_one_does(accumulation):
    """They share the GPU, so they meet through gloo."""
    first, second = on_workers(2, _share, accumulation)
    assert np.array_equal(first[1], second[1])
    assert errors(first, trained("vit")).max() < 0.05
