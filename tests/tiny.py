"""A recipe that trains in a second, and ways to train it without Ray."""

import torch
from safetensors.torch import load_file

from arcray.datasets.blocks import load_in_process
from arcray.datasets.sources import open_sets
from arcray.models.head_store import head_labels, load_head_rows
from arcray.recipes.loader import load_recipe
from arcray.recipes.schema import Recipe
from arcray.training.job import StepsDone, Worker
from arcray.training.loop import StageLoop
from arcray.training.run_folder import RunFolder
from arcray.training.setup import Training

DIM = 16
# No BatchNorm and no dropout, so that the worker count changes nothing but rounding.
TINY = {
    "model": {"backbone": "timm:test_vit", "pretrained": False, "pooling": "token", "neck": "linear", "dim": DIM},
    "loss": {"scale": 16.0},
    "stages": {"one": {"size": 32, "epochs": 2, "batch_size": 10, "optimizer": "sgd", "lr": 0.002}},
    "validation": {"photos": 0.1, "classes": 0.25},
    "runtime": {"precision": "fp32"},
}
WITH_BATCH_NORM = ["model.backbone=timm:test_efficientnet", "model.pooling=gem", "model.neck=linear-bn-prelu"]


class Interrupted(Exception):
    pass


def tiny_recipe(*overrides):
    return load_recipe(Recipe.model_validate(TINY), overrides)


def claimed(recipe, data, out):
    training = Training(recipe, open_sets(data, recipe.seed), RunFolder(out), None)
    training.claim()
    return training


def train_stages(job, stop_at=None):
    """The unfinished stages in this process; the events. With `stop_at`, fail when that step is reported."""
    events = []

    def report(event):
        if isinstance(event, StepsDone) and event.step == stop_at:
            raise Interrupted
        events.append(event)

    for name in job.recipe.stages:
        if not job.folder.stage(name).exists():
            StageLoop(job, Worker(torch.device("cpu"), load_in_process, report), name).run()
    return events


def learnt(folder, sub_centers=3):
    """A checkpoint's or a run's weights, with its class centres whatever their sharding."""
    labels = head_labels(folder / "head")
    centres = torch.zeros(len(labels), sub_centers, DIM)
    load_head_rows(folder / "head", labels, {"centres": centres})
    return load_file(folder / "model" / "weights.safetensors") | {"centres": centres}
