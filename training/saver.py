"""When a stage is checkpointed, and which checkpoint it continues from. Writing runs beside the training steps."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from arcray.core.errors import ArcrayError
from arcray.core.storage import Location, remove_tree
from arcray.models import collectives
from arcray.training.checkpoint import Snapshot, StageState, checkpoint_damage, save_checkpoint, snapshot_checkpoint
from arcray.training.job import Job, Note, Notice, Worker
from arcray.training.step import TrainStep

_LAST_WRITE_SECONDS = 60
_WORTH_SECURING_SECONDS = 60  # less training than this is quicker to repeat than to wait for in every epoch


class Regroup(ArcrayError):
    """The workers stopped at a checkpoint, so that more of them can start from it."""


@dataclass(frozen=True)
class Need:
    """One worker's view of whether to write a checkpoint now."""

    unsaved_seconds: float
    writing: bool
    notice: Notice | None


def newest_sound(job: Job, worker: Worker, name: str) -> Location | None:
    """The checkpoint that all workers continue from. Damaged ones are removed on the way to it."""
    found = job.folder.checkpoints(name) if collectives.rank() == 0 else []
    while found and (damage := checkpoint_damage(found[-1])):
        remove_tree(found.pop())
        instead = "the one before it" if found else "its start"
        worker.report(Note(f"A checkpoint is damaged, so stage {name} goes back to {instead}: {damage}"))
    return collectives.gather_objects(found[-1] if found else None)[0]


class Saver:
    """All workers call `follow` and `finish` together."""

    def __init__(self, job: Job, worker: Worker, name: str, step: TrainStep, labels: pa.Array) -> None:
        self._job, self._worker, self._name, self._step, self._labels = job, worker, name, step, labels
        self._saved_at, self._owed = time.monotonic(), False
        self._writer = threading.Thread()
        self._failure: Exception | None = None

    def need(self) -> Need:
        """Raises what the last write failed with."""
        writing = self._writer.is_alive()
        if not writing:
            self._wait()
        return Need(time.monotonic() - self._saved_at, writing, self._worker.notice())

    def follow(self, needs: Sequence[Need], state: StageState, *, epoch_ended: bool, validates: bool) -> None:
        """Act on all the workers' needs. An epoch's checkpoint is put off while the last is still being written.

        If the stage `validates` and much training is unsaved, wait for the write: validation could end the process.
        """
        unsaved = max(need.unsaved_seconds for need in needs)
        overdue = unsaved > 60 * self._job.recipe.runtime.checkpoint_minutes
        secures = epoch_ended and validates and unsaved > _WORTH_SECURING_SECONDS
        notices = {need.notice for need in needs} - {None}
        self._owed |= epoch_ended
        if notices or overdue or secures or (self._owed and not any(need.writing for need in needs)):
            self._wait()
            path = self._job.folder.checkpoint(self._name, state.step)
            snapshot = snapshot_checkpoint(path, self._step, self._labels, state, final=False)
            self._writer = threading.Thread(target=self._write, args=(snapshot,), name="checkpoint", daemon=True)
            self._writer.start()
            self._saved_at, self._owed = time.monotonic(), False
        if "preemption" in notices:
            self._worker.report(Note(f"A node is about to be taken away, so step {state.step:,} gets a checkpoint."))
        if secures or "more workers" in notices:
            self._wait()
            collectives.barrier()  # the first worker to leave takes the others with it
        if "more workers" in notices:
            raise Regroup

    def finish(self, state: StageState) -> None:
        self._wait()
        path = self._job.folder.stage(self._name)
        save_checkpoint(path, self._step, self._labels, state, final=True, check=self._job.check_turn)
        self._prune()

    def close(self) -> None:
        """After a failure, the checkpoint under way is still worth having. It may be waiting for a dead worker."""
        if self._writer.is_alive():
            self._writer.join(_LAST_WRITE_SECONDS)

    def _write(self, snapshot: Snapshot) -> None:
        try:
            snapshot.write(check=self._job.check_turn)
            self._prune()
        except Exception as error:
            self._failure = error

    def _wait(self) -> None:
        if self._writer.is_alive():
            self._writer.join()
        if self._failure is not None:
            raise self._failure

    def _prune(self) -> None:
        if collectives.rank() == 0:
            self._job.folder.prune(self._name)
