"""One worker's batches for a stage, from the image feed or from cached features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arcray.datasets.blocks import TrainingBlocks, pixels_key
from arcray.datasets.plan import EpochPlan
from arcray.models import collectives
from arcray.training.features import StageFeatures
from arcray.training.job import Job, Worker


@dataclass(frozen=True)
class Batch:
    inputs: NDArray[Any]
    targets: NDArray[np.int64]
    unreadable: dict[int, str]
    """Rows of the corpus, with the reason. Their targets are -1."""


def _batch(inputs: NDArray[Any], targets: NDArray[np.int64], rows: NDArray[np.int64], reasons: NDArray[Any]) -> Batch:
    bad = reasons != ""
    return Batch(inputs, np.where(bad, -1, targets), dict(zip(rows[bad].tolist(), reasons[bad], strict=True)))


def _from_features(features: StageFeatures, plan: EpochPlan, steps: range) -> Iterator[Batch]:
    views = [view.read() for view in features.augmented]
    for step in steps:
        slots = plan.take(step, step + 1, collectives.rank())
        # Each image cycles through its views, and a batch mixes them.
        chosen = (slots.epochs + slots.rows) % len(views)
        parts = [view.take(slots.rows[chosen == number]) for number, view in enumerate(views)]
        order = np.argsort(np.argsort(chosen, kind="stable"))
        inputs, reasons = (np.concatenate(column)[order] for column in zip(*parts, strict=True))
        yield _batch(inputs, slots.targets, slots.rows, reasons)


def stage_batches(job: Job, worker: Worker, name: str, plan: EpochPlan, steps: range) -> Iterator[Batch]:
    if name in job.features:
        yield from _from_features(job.features[name], plan, steps)
        return
    size = job.recipe.stages[name].size
    blocks = TrainingBlocks(job.corpus.table["path"], plan, steps, collectives.rank(), size, job.recipe.augment)
    for block in worker.stream(blocks):
        for start in range(0, len(block["row"]), blocks.step_images):
            span = slice(start, start + blocks.step_images)
            yield _batch(*(block[key][span] for key in (pixels_key(size), "target", "row", "reason")))
