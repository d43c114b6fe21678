"""The learning rate over a stage."""

import math

from arcray.recipes.schema import Stage


def rate_factor(stage: Stage, step: int, steps_per_epoch: int) -> float:
    """The rate at `step` (from 0) as a share of its peak: a linear warm-up, then the stage's schedule."""
    warmup = round(stage.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    if stage.schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (stage.epochs * steps_per_epoch - warmup)))
    return 0.1 ** sum(step // steps_per_epoch >= epoch for epoch in stage.drop_epochs)
