"""`python -m benchmarks.baseline_script train|embed RECIPE TABLE OUT`: the baseline as a whole program."""

import csv
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import StackDataset, Subset

from arcray.recipes.loader import load_recipe
from benchmarks import baseline

_WARM_BATCHES = 25 if torch.cuda.is_available() else 3


def _each_batch(photos: Any, batch: int, work: Callable[[Any], object], *, shuffle: bool) -> None:
    for number, loaded in enumerate(baseline.loader(photos, batch, os.cpu_count() or 1, shuffle=shuffle)):
        if number == _WARM_BATCHES:
            started = time.perf_counter()
        work(loaded)
    print(f"{(len(photos) - _WARM_BATCHES * batch) / (time.perf_counter() - started):.1f} images/s")


def main(job: str, recipe_file: str, table: str, out: str) -> None:
    recipe, device = load_recipe(recipe_file), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    (stage,) = recipe.stages.values()
    with open(table, newline="") as file:  # noqa: PTH123
        paths, labels = zip(*((row["path"], int(row["label"])) for row in csv.DictReader(file)), strict=True)
    photos = baseline.Photos(paths, stage.size, augment=job == "train")
    if job == "train":
        step = baseline.Trainer(recipe.model, stage, max(labels) + 1, device)
        drawn = torch.randperm(len(paths))[: (stage.max_steps or len(paths)) * stage.batch_size].tolist()
        _each_batch(
            Subset(StackDataset(photos, labels), drawn), stage.batch_size, lambda loaded: step(*loaded), shuffle=True
        )
        torch.save(step.state(), out)
    else:
        embed, parts = baseline.embed_step(recipe.model, stage, device), []
        _each_batch(photos, stage.batch_size, lambda images: parts.append(embed(images)), shuffle=False)
        np.save(out, torch.cat(parts).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
