"""What a training worker is given, and what it reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import torch

from arcray.core.fast_paths import Form
from arcray.datasets.blocks import Stream
from arcray.datasets.corpus import Corpus
from arcray.recipes.schema import Recipe
from arcray.retrieval.truth import Truth
from arcray.training.checkpoint import StageState
from arcray.training.features import StageFeatures
from arcray.training.run_folder import RunFolder


@dataclass(frozen=True)
class Benchmark:
    """The data's own queries, for `validation.log_benchmark`."""

    queries: pa.Table
    gallery: pa.Table
    same_set: bool
    truth: Truth


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    folder: RunFolder
    corpus: Corpus
    features: Mapping[str, StageFeatures] = field(default_factory=dict)
    """For each stage with `cached_views`."""
    benchmark: Benchmark | None = None
    unshared: frozenset[str] = frozenset()
    """Stages whose features no other run could use, so they stay out of the common cache."""
    steer: "Callable[[Event], None] | None" = None
    """Every worker calls it with each event. It ends the job by raising an `ArcrayError` on all of them."""
    turn: str | None = None
    """From `RunFolder.new_turn`, for workers that could outlive their driver."""
    fastest: Mapping[str, Form] = field(default_factory=dict)
    """The fastest form left to a stage whose workers kept dying in a faster one."""
    unvalidated: frozenset[str] = frozenset()
    """Stages whose workers kept dying in validation."""

    def check_turn(self) -> None:
        if self.turn is not None:
            self.folder.check_turn(self.turn)


@dataclass(frozen=True)
class StageOpened:
    stage: str
    step: int
    steps: int
    batch_size: int


@dataclass(frozen=True)
class StepsDone:
    stage: str
    step: int
    loss: float | None
    rate: float
    images_per_second: float
    feed_wait: float
    """The share of the time spent waiting for batches, by the worker that waited most."""


@dataclass(frozen=True)
class EpochDone:
    stage: str
    step: int
    figures: dict[str, float]


@dataclass(frozen=True)
class StageDone:
    stage: str
    state: StageState


@dataclass(frozen=True)
class Activity:
    """What the workers do from now on: train in some form, or validate. If they die, it is the suspect."""

    stage: str
    kind: Form | Literal["validation"]


@dataclass(frozen=True)
class Note:
    message: str


Event = StageOpened | StepsDone | EpochDone | StageDone | Activity | Note
Notice = Literal["preemption", "more workers"]


@dataclass(frozen=True)
class Worker:
    """How one process computes, gets its images and is heard. Only the first worker's events are wanted."""

    device: torch.device
    stream: Stream
    report: Callable[[Event], None]
    notice: Callable[[], Notice | None] = lambda: None
    """News of the cluster that calls for a checkpoint, each told once."""
