import copy

import numpy as np
import pytest
import torch

from arcray.models.head import MarginHead
from arcray.models.network import build_network
from arcray.recipes.schema import Stage
from arcray.training.schedule import rate_factor
from arcray.training.step import TrainStep
from tests.tiny import WITH_BATCH_NORM, tiny_recipe

PIXELS = torch.randint(256, (10, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(10) % 5


def make_step(*overrides, classes=5, accumulation=1):
    recipe = tiny_recipe(*overrides)
    stage = recipe.stages["one"]
    torch.manual_seed(0)
    network = build_network(recipe.model, stage.geometry, pretrained=False)
    sizes = np.arange(1, classes + 1)
    head = MarginHead(sizes, network.dim, recipe.loss, batch_size=10, seed=0, device=torch.device("cpu"))
    return TrainStep(network, head, stage, recipe.runtime, accumulation=accumulation, fastest="eager")


def state(step):
    return copy.deepcopy(step.network.state_dict() | {"centres": step.head.centres})


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(("name", "plain"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW), ("sgd", None)])
def test_the_tuned_step_equals_a_plain_clipped_one(name, plain):
    settings = f"stages.one={{optimizer: {name}, lr: 1e-4, weight_decay: 0.01, clip_norm: 1, backbone_lr_ratio: 0.1}}"
    step, twin = (make_step(*WITH_BATCH_NORM, settings) for _ in range(2))
    backbone = list(twin.network.backbone.parameters())
    others = [*twin.network.pooling.parameters(), *twin.network.neck.parameters(), twin.head.active]
    groups = [{"params": backbone, "lr": 1e-5}, {"params": others, "lr": 1e-4}]
    optimizer = plain(groups, weight_decay=0.01) if plain else torch.optim.SGD(groups, momentum=0.9, weight_decay=0.01)
    start = state(step)
    for _ in range(2):
        step(PIXELS, TARGETS, 1.0)
        optimizer.zero_grad()
        (twin.head(twin.network(PIXELS.permute(0, 3, 1, 2)), TARGETS) / 10).backward()
        torch.nn.utils.clip_grad_norm_(backbone + others, 1.0)
        optimizer.step()
    ours, theirs = state(step), state(twin)
    for key in ("centres", "neck.0.weight", "backbone.body.conv_stem.weight"):
        assert (ours[key] - theirs[key]).norm() < 0.02 * (theirs[key] - start[key]).norm()


@pytest.mark.parametrize("settings", [{"accumulation": 2}, {"overrides": ["stages.one.activation_checkpointing=true"]}])
def test_saving_memory_changes_no_result(settings):
    plain, frugal = make_step(), make_step(*settings.get("overrides", ()), accumulation=settings.get("accumulation", 1))
    plain(PIXELS, TARGETS, 1.0)
    frugal(PIXELS, TARGETS, 1.0)
    torch.testing.assert_close(state(frugal), state(plain), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("part", "prefix"), [("backbone", "backbone."), ("neck", "neck."), ("head", "centres")])
def test_frozen_parts_stay_bit_identical(part, prefix):
    step = make_step(*WITH_BATCH_NORM, f"stages.one={{train: [{part}], optimizer: adamw, weight_decay: 0.1}}")
    before = state(step)
    step(PIXELS, TARGETS, 1.0)
    moved = changed(before, state(step))
    assert moved
    assert all(name.startswith(prefix) for name in moved)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_non_finite_step_reaches_no_weight_statistic_or_moment(optimizer):
    step = make_step(*WITH_BATCH_NORM, f"stages.one.optimizer={optimizer}", "loss.centre_init=embedding")
    before, moments = state(step), copy.deepcopy(step.optimizer.shared_state | step.optimizer.class_state)
    step(PIXELS.float().index_fill(0, torch.tensor(3), torch.nan), TARGETS, 1.0)
    assert all(name.endswith("num_batches_tracked") for name in changed(before, state(step)))
    assert not changed(moments, step.optimizer.shared_state | step.optimizer.class_state)
    assert step.tallies.tolist() == [0, 1, 1]
    step(PIXELS, TARGETS, 1.0)
    assert "neck.0.weight" in changed(before, state(step))
    assert all(tensor.isfinite().all() for tensor in state(step).values())


def test_momentum_and_decay_leave_unsampled_classes_alone():
    step = make_step("loss.class_sampling=0.1", "stages.one.weight_decay=0.1", classes=200, accumulation=2)
    for _ in range(3):
        before = step.head.centres.clone()
        step(PIXELS, TARGETS, 1.0)
        moved = (step.head.centres != before).flatten(1).any(1)
        assert moved.sum() == 20
        assert moved[:5].all()


def test_schedules():
    def factors(**settings):
        return [rate_factor(Stage(epochs=3, **settings), step, 2) for step in range(6)]

    assert factors(warmup_epochs=1.0) == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)
    assert factors(schedule="step", drop_epochs=[1, 2]) == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert factors(schedule="constant") == [1] * 6
