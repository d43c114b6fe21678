"""Checkpoints: `model/`, `head/`, `state.json` and, within a stage, the optimiser. Any worker count can read them."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from arcray.core.storage import read_record, write_record
from arcray.models import collectives
from arcray.models.head import MarginHead
from arcray.models.head_store import load_head_rows, save_head
from arcray.models.store import load_network, save_network
from arcray.training.step import TrainStep


@dataclass
class StageState:
    """How far a stage has come, and what it has found."""

    step: int = 0
    epoch_loss: float = 0.0
    """Summed over the current epoch's `epoch_images` so far."""
    epoch_images: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    """Each finished epoch's loss and scores."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Image ids, with the reason."""
    skipped_steps: int = 0
    drift: dict[str, float] = field(default_factory=dict)
    rerank: dict[str, Any] | None = None
    """The choice made on validation data, if this stage made it."""


def read_state(folder: Path) -> StageState:
    return StageState(**read_record(folder / "state.json", "checkpoint"))


def head_tensors(head: MarginHead) -> dict[str, Tensor]:
    return {"centres": head.centres, "fresh": head.fresh}


def owned_labels(head: MarginHead, labels: pa.Array) -> pa.Array:
    return labels[head.owned.start : head.owned.stop]


def save_checkpoint(folder: Path, step: TrainStep, labels: pa.Array, state: StageState, *, final: bool) -> None:
    """Every worker calls this. The folder appears only when all have written their shard."""
    first, draft = collectives.rank() == 0, folder.with_name(".draft")
    if first:
        shutil.rmtree(draft, ignore_errors=True)
    collectives.barrier()
    save_head(draft / "head", labels, head_tensors(step.head) | ({} if final else step.optimizer.class_state))
    if first:
        save_network(step.network, draft / "model")
        write_record(draft / "state.json", "checkpoint", asdict(state))
        if not final:
            shared = {name: value.cpu().contiguous() for name, value in step.optimizer.shared_state.items()}
            save_file(shared, draft / "optimizer.safetensors")
    collectives.barrier()
    if first:
        draft.rename(folder)
    collectives.barrier()


@torch.no_grad()
def restore_checkpoint(folder: Path, step: TrainStep, labels: pa.Array) -> StageState:
    step.network.load_state_dict(load_network(folder / "model").state_dict())
    tensors = head_tensors(step.head) | step.optimizer.class_state
    load_head_rows(folder / "head", owned_labels(step.head, labels), tensors)
    stored = load_file(folder / "optimizer.safetensors")
    for name, value in step.optimizer.shared_state.items():
        value.copy_(stored[name])
    return read_state(folder)
