"""`arcray plan`: what each stage of a recipe will take, worked out before any of it is trained."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from arcray.core.compute import Compute, Device
from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import PathLike
from arcray.core.timing import seconds_per_call
from arcray.datasets.corpus import Corpus, build_corpus, epoch_limits
from arcray.datasets.plan import EpochPlan, Layout
from arcray.datasets.sources import open_sets, show_notes
from arcray.models.gpu import check_device, release_gpu_memory
from arcray.models.head import MarginHead
from arcray.models.network import build_network
from arcray.models.precision import autocast_dtype
from arcray.recipes.loader import load_members, load_recipe
from arcray.recipes.schema import Recipe
from arcray.training.checks import StageShape, check_classes, check_layouts, stage_shapes
from arcray.training.forms import Embed
from arcray.training.stages import seeded
from arcray.training.step import TrainStep

# Without data, the plan is for GLDv2's cleaned list.
ASSUMED_IMAGES, ASSUMED_CLASSES = 1_580_470, 81_313
_TIMING_SECONDS = 1.5
_CPU_TIMING_BYTES = 2**31


@dataclass(frozen=True)
class StageForecast:
    name: str
    size: int
    parameters: int
    """The network's, without the class centres."""
    trainable: int
    classes: int
    epochs: int
    steps: int
    layout: Layout
    memory_bytes: int
    """On one worker: weights, gradients, optimiser state and the activations kept for the backward pass."""
    hours: float | None
    """None without data."""


def plan(
    recipe: PathLike | Recipe,
    data: PathLike | Sequence[PathLike] = (),
    *,
    overrides: Sequence[str] = (),
    workers: int | None = None,
    device: Device = "auto",
) -> list[StageForecast]:
    """Check a recipe and size up its stages. With `data`, also time a few steps of each on this machine."""
    compute, resolved = Compute(workers, device), load_recipe(recipe, overrides)
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if data and device == "gpu" and not gpus:
        raise UserError("This machine has no GPU to time. Use --device cpu, or leave out --data.")
    target, count = torch.device("cuda" if gpus else "cpu"), compute.workers or max(gpus, 1)
    sets = show_notes(open_sets(data, resolved.seed)) if data else None
    if sets:
        check_device(target)
    forecasts = []
    for member, each in (load_members(resolved) if resolved.members else {"": resolved}).items():
        shapes, corpus = stage_shapes(each), build_corpus(sets, each) if sets else None
        check_layouts(shapes, count)
        if corpus is not None:
            check_classes(each, corpus, count)
        forecasts += [_forecast(member, each, shape, corpus, count, target, device == "gpu") for shape in shapes]
    return forecasts


def _forecast(
    member: str, recipe: Recipe, shape: StageShape, corpus: Corpus | None, workers: int, device: torch.device, gpu: bool
) -> StageForecast:
    stage, network = shape.stage, shape.network
    layout = Layout.of(stage.batch_size, workers, stage.worker_batch)
    images, classes, distinct = int(np.clip(ASSUMED_IMAGES, *epoch_limits(stage))), ASSUMED_CLASSES, 0
    if corpus is not None:
        data = corpus.stage_data(stage)
        images = EpochPlan(data, layout, recipe.seed, shape.name).images_per_epoch
        classes, distinct = len(data.labels), len(data.rows)
    steps, shard = stage.epochs_run * math.ceil(images / stage.batch_size), math.ceil(classes / workers)
    parameters = sum(p.numel() for p in network.parameters())
    trainable = sum(p.numel() for p in network.parameters() if p.requires_grad)
    centres = shard * recipe.loss.sub_centers * network.dim
    copies = 1 + (int(stage.momentum > 0) if stage.optimizer == "sgd" else 2)  # a gradient, and the moments
    halved = gpu or autocast_dtype(device, network, training=True, precision=recipe.runtime.precision) is not None
    per_image = shape.activation_bytes // (2 if halved and recipe.runtime.precision != "fp32" else 1)
    logits = 3 * 4 * layout.share * workers * shard * recipe.loss.sub_centers
    state = 4 * (parameters + centres + copies * (trainable + centres * ("head" in stage.train)))
    hours = None
    if corpus is not None:
        batch = (
            layout.share if device.type == "cuda" else min(layout.share, max(2, _CPU_TIMING_BYTES // (per_image + 1)))
        )
        try:
            training, extracting = _seconds_per_image(recipe, shape, shard, batch, device)
        finally:
            release_gpu_memory()
        seconds = steps * stage.batch_size * training + (stage.cached_views or 0) * distinct * extracting
        hours = seconds / workers / 3600
    memory = state + logits + per_image * layout.share
    name = f"{member}/{shape.name}".removeprefix("/")
    return StageForecast(
        name, stage.size, parameters, trainable, classes, stage.epochs_run, steps, layout, memory, hours
    )


def _seconds_per_image(
    recipe: Recipe, shape: StageShape, classes: int, batch: int, device: torch.device
) -> tuple[float, float]:
    """Of the real step with random weights, and of extracting features if the stage caches them."""
    say(f"Timing stage {shape.name} at {shape.stage.size} px, {batch} images at a time.")
    stage, memory = shape.stage, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cpu" and batch * shape.activation_bytes > memory / 2:
        stage = stage.model_copy(update={"activation_checkpointing": True})  # this machine could not train it otherwise
    with seeded(recipe.seed):
        network = build_network(recipe.model, stage.geometry, pretrained=False)
        head = MarginHead(np.ones(classes, np.int64), network.dim, recipe.loss, batch_size=batch, seed=0, device=device)
        step = TrainStep(network, head, stage, recipe.runtime, accumulation=1, fastest="eager")
        pixels = torch.randint(256, (batch, stage.size, stage.size, 3), dtype=torch.uint8, device=device)
        targets = torch.arange(batch, device=device) % classes
        try:
            if not stage.cached_views:
                return _time(lambda: step(pixels, targets, 0.0), device) / batch, 0.0
            features = torch.randn(batch, network.feature_width, device=device)
            training = _time(lambda: step(features, targets, 0.0), device) / batch
            embed = Embed(
                network.eval(), autocast_dtype(device, network, training=False, precision=recipe.runtime.precision)
            )
            with torch.no_grad():
                return training, _time(lambda: embed(pixels[:32]), device) / len(pixels[:32])
        except torch.OutOfMemoryError:
            raise UserError(
                f"Stage '{shape.name}': {batch} images at a time do not fit this GPU. Lower its worker_batch."
            ) from None


def _time(work: Callable[[], object], device: torch.device) -> float:
    finish = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    return seconds_per_call(work, finish, _TIMING_SECONDS)
