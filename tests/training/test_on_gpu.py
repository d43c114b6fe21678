"""The compiled and graphed step against the plain one. `make test-gpu` runs these."""

from contextlib import nullcontext
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

import arcray
from arcray.models import collectives
from arcray.models.acceleration import has_kernels
from arcray.models.head import MarginHead
from arcray.recipes.schema import Loss, Model, Runtime, Stage
from arcray.self_checks import sample_images, sample_network
from arcray.training.graphs import Graphed
from arcray.training.step import TrainStep
from tests.models.tiny import B0, CLIP, SWIN, VIT, register_clip
from tests.tiny import tiny_recipe
from tests.workers import on_workers

DEVICE = torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(not (torch.cuda.is_available() and has_kernels(DEVICE)), reason="needs a recent GPU")

BATCH, STEPS, CLASSES = 16, 6, 10
LOSS = Loss(scale=16.0, sub_centers=1)  # which of several centres is the nearest would turn on rounding
NETWORKS = {
    "dolg": (Model(backbone=B0, pooling="dolg", dolg_width=64, neck="linear", dim=16), 128),
    "swin": (Model(backbone=SWIN, pooling="mean", neck="linear", dim=16), 112),
    "vit": (Model(backbone=VIT, pooling="token", neck="linear", dim=16), 160),
    "clip": (Model(backbone=CLIP, pretrained=False, pooling="token", neck="linear", dim=16), 72),
}
# An optimiser that never updates is 1.0 from the right weights, so a bound must stay well under that.
LOOSEST_BOUND = 0.5


def make_step(name, fastest, precision="auto", accumulation=1):
    config, size = NETWORKS[name]
    if name == "clip":
        register_clip()
    network, stage = sample_network(config, size), Stage(size=size, batch_size=BATCH, optimizer="sgd", lr=1e-5)
    head = MarginHead(np.arange(1, CLASSES + 1), network.dim, LOSS, batch_size=BATCH, seed=0, device=DEVICE)
    return TrainStep(network, head, stage, Runtime(precision=precision), accumulation=accumulation, fastest=fastest)


def train(step, between_steps=lambda: None):
    """Each step's loss, and how far every weight moved."""
    network, own = step.network, slice(collectives.rank(), None, collectives.world_size())
    start, losses = torch.cat([p.detach().flatten() for p in network.parameters()]), []
    for number in range(STEPS):
        torch.manual_seed(number)
        images = torch.from_numpy(sample_images(BATCH, network.geometry.size, number))
        step(images[own].to(DEVICE), ((torch.arange(BATCH) + number) % CLASSES)[own].to(DEVICE), 1.0)
        losses.append(step.tallies[0].item())
        between_steps()
    moved = torch.cat([p.detach().flatten() for p in network.parameters()]) - start
    return np.diff(losses, prepend=0), moved.cpu().numpy()


@cache
def trained(name, fastest="graphs", precision="auto", accumulation=1):
    step = make_step(name, fastest, precision, accumulation)
    torch._dynamo.utils.counters.clear()
    found = train(step)
    assert (step.choice.form, step.choice.failures) == (fastest, {})
    assert bool(torch._dynamo.utils.counters["stats"]["unique_graphs"]) == (fastest != "eager")
    assert any(isinstance(module, Graphed) for module in step._embed.modules()) == (fastest == "graphs")
    return found


def errors(found, wanted):
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)])


def assert_as_close_to_fp32_as_plain_bf16(found, name):
    exact = trained(name, "eager", "fp32")
    bound = np.minimum(2 * errors(trained(name, "eager"), exact) + 5e-3, LOOSEST_BOUND)
    assert (errors(found, exact) < bound).all(), f"errors {errors(found, exact)}, bounds {bound}"


@pytest.mark.parametrize("name", NETWORKS)
def test_the_fast_step_is_as_close_to_fp32_as_plain_bf16_is(name):
    assert_as_close_to_fp32_as_plain_bf16(trained(name), name)


@pytest.mark.parametrize("name", NETWORKS)
def test_that_bound_refuses_an_update_that_falls_short(name):
    losses, moved = trained(name)
    with pytest.raises(AssertionError):
        assert_as_close_to_fp32_as_plain_bf16((losses, 0.45 * moved), name)


@pytest.mark.parametrize(("name", "accumulation"), [("dolg", 1), ("dolg", 2), ("vit", 1), ("vit", 2)])
def test_graphs_change_no_result(name, accumulation, monkeypatch):
    # cuDNN's usual gradients of convolutions add up in any order, so two runs would differ without any graph.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    found = [trained.__wrapped__(name, form, accumulation=accumulation) for form in ("graphs", "kernels")]
    assert errors(*found).max() < 5e-3


def test_a_kernel_with_a_wrong_gradient_is_given_up_in_dolg():
    from arcray.models.kernels import mbconv_training

    def halved_taps(*arguments):
        of_input, of_taps = usual(*arguments)
        return of_input, of_taps / 2

    usual, step = mbconv_training.depthwise_gradients, make_step("dolg", "graphs")
    # Compiling all of its blocks instead would take minutes.
    uncompiled = mock.patch.object(torch, "compile", lambda function, **_: function)
    with mock.patch.object(mbconv_training, "depthwise_gradients", halved_taps), uncompiled:
        found = train(step)
    assert "the gradient of conv_dw.weight is off" in step.choice.failures["kernels"]
    assert_as_close_to_fp32_as_plain_bf16(found, "dolg")


def test_a_replay_with_a_wrong_gradient_is_given_up():
    def one_lost(graphs, gradient):
        gradients = list(usual(graphs, gradient))
        gradients[-2] = torch.zeros_like(gradients[-2])
        return gradients

    usual, step = Graphed.replay_backward, make_step("vit", "graphs")
    with mock.patch.object(Graphed, "replay_backward", one_lost):
        found = train(step)
    assert (step.choice.form, list(step.choice.failures)) == ("kernels", ["graphs"])
    assert errors(found, trained("vit")).max() < 5e-3


def _share(accumulation, crowded):
    step = make_step("vit", "graphs", accumulation=accumulation)
    with mock.patch.object(torch.cuda, "mem_get_info", lambda: (0, 0)) if crowded else nullcontext():
        found = train(step, step.make_room)
    assert (step.choice.form, step._embed is None) == ("graphs", crowded)
    return found


@pytest.mark.parametrize(("accumulation", "crowded"), [(1, True), (2, False)])
def test_two_graphed_workers_train_as_one_does(accumulation, crowded):
    """They share the GPU, so they meet through gloo. On a crowded one, they capture again after making room."""
    first, second = on_workers(2, _share, accumulation, crowded)
    assert np.array_equal(first[1], second[1])
    assert errors(first, trained("vit")).max() < 0.05


def test_plan_and_search_give_their_memory_back(photos, tmp_path):
    from benchmarks.search import RandomVectors

    RandomVectors(200_000, 512, 0).save(tmp_path / "gallery")
    RandomVectors(100, 512, 1).save(tmp_path / "queries")
    torch.cuda.empty_cache()
    before, slack = torch.cuda.memory_reserved(), 2**27  # for cuBLAS's workspaces
    recipe = tiny_recipe(f"model.backbone={B0}", "stages.one={size: 224, batch_size: 32}")
    for job in (
        lambda: arcray.plan(recipe, photos, device="gpu"),
        lambda: arcray.search(tmp_path / "queries", tmp_path / "gallery", out=tmp_path / "r.parquet", device="gpu"),
    ):
        torch.cuda.reset_peak_memory_stats()
        job()
        assert torch.cuda.memory_reserved() < before + slack < torch.cuda.max_memory_reserved()
