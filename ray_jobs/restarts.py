"""Which failures of a group of training workers deserve another start, and the notices that forestall them."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace

import ray
import ray.train
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.failure_handling.default import RETRYABLE_CONTROLLER_ERRORS

from arcray.core.compute import Cluster
from arcray.core.errors import ArcrayError
from arcray.core.fast_paths import FORM_NAMES, forms_from, step_down_notice
from arcray.core.progress import say
from arcray.models import collectives
from arcray.ray_jobs.resize import as_it_is_now
from arcray.training.job import Activity, Job, Notice

_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory|running low on memory", re.IGNORECASE)
# Each regrouping costs a start of the workers, so nodes that arrive together should be taken in together.
_GROWTH_SECONDS = 60.0


def _lines(error: BaseException) -> list[str]:
    return [line.strip() for line in f"{type(error).__name__}: {error}".splitlines()]


def out_of_memory(error: BaseException) -> str | None:
    """The line of the error that says so, if there is one."""
    return next((line for line in reversed(_lines(error)) if _OUT_OF_MEMORY.search(line)), None)


def cause_of(error: BaseException) -> str:
    """One line. Ray Train's errors hold a worker's traceback, which ends with the cause."""
    causes = [line for line in _lines(error) if re.match(r"[\w.]*(Error|Exception)\b.*: ", line)]
    return re.sub(r"^(Arcray|User)Error: ", "", (causes or _lines(error))[-1])


class Restarts:
    """Lets a job go on after faults for as long as it gets further between them.

    If a restart gets no further, the next one does without what the workers died in: a fast form, or validation.
    """

    def __init__(self, job: Job, stages: Sequence[str], wait: float) -> None:
        self.job = job
        """As the next start should run it."""
        self._stages, self._wait = stages, wait
        self._furthest, self._fruitless, self._waiting_since = self._position(), 0, time.monotonic()

    def _position(self) -> tuple[int, str]:
        folder = self.job.folder
        left = [name for name in self._stages if not folder.stage(name).exists()]
        return -len(left), max((path.name for name in left[:1] for path in folder.checkpoints(name)), default="")

    def allow(self, failure: Exception | None, suspect: Activity | None = None) -> None:
        """Raises if starting again would not help. A `failure` of None is a stop that the workers chose."""
        again = f"The same command continues from the last checkpoint. Log: {self.job.folder.ray_log}"
        if isinstance(failure, ray.train.ControllerError):
            unplaced = isinstance(failure.controller_failure, RETRYABLE_CONTROLLER_ERRORS)
            if not unplaced or time.monotonic() - self._waiting_since > self._wait:
                raise ArcrayError(f"{failure}\n{again}")
            say("Waiting for the workers to start.")
            return
        self._waiting_since = time.monotonic()
        if failure is None:
            return
        most = self.job.recipe.runtime.restarts
        if line := out_of_memory(failure):
            if most and suspect and suspect.kind in ("graphs", "validation"):  # the others would free no memory
                self._step_down(suspect, line[:200])
                return
            raise ArcrayError(f"{line}\nLower the stage's worker_batch, or set activation_checkpointing. {again}")
        if (position := self._position()) > self._furthest:
            self._furthest, self._fruitless = position, 0
        if self._fruitless and suspect and suspect.kind != "eager":
            self._step_down(suspect, f"a restart made no progress ({cause_of(failure)[:200]})")
        elif self._fruitless >= most:
            raise ArcrayError(f"{failure}\n{self._fruitless} restart(s) reached no new checkpoint. {again}")
        self._fruitless += 1
        say(f"A worker stopped, so training starts again from its last checkpoint. ({cause_of(failure)[:200]})")

    def _step_down(self, suspect: Activity, cause: str) -> None:
        job, stage = self.job, suspect.stage
        if suspect.kind == "validation":
            self.job = replace(job, unvalidated=job.unvalidated | {stage})
            say(f"Stage {stage} goes on without validation, and so chooses no re-ranking: {cause}.")
            return
        slower = forms_from(suspect.kind)[1]
        self.job = replace(job, fastest={**job.fastest, stage: slower})
        say(step_down_notice(f"Stage {stage}", FORM_NAMES[suspect.kind], FORM_NAMES[slower], cause))


class Lookout:
    """A worker's source of notices. `cluster` is as the job first found it."""

    def __init__(self, cluster: Cluster, least: int | None) -> None:
        self._cluster, self._least, self._interval = cluster, least, _GROWTH_SECONDS
        self._doomed: set[str] = set()
        self._wishes: list[object] = []
        self._looked = 0.0

    def __call__(self) -> Notice | None:
        # Ray's public way to ask is a barrier across the workers, and the loop has one of its own.
        warning = get_train_context().preemption_context.preemption_info
        if warning is not None and not self._doomed.issuperset(warning.preempted_node_ids):
            self._doomed.update(warning.preempted_node_ids)
            return "preemption"
        return "more workers" if collectives.rank() == 0 and self._may_grow() else None

    def _may_grow(self) -> bool:
        cluster, count = self._cluster, collectives.world_size()
        if not (missing := cluster.place().count - count):
            return False
        if not self._wishes:
            # Tasks that fit nowhere bring the autoscaler, and unlike a placement group they end with this worker.
            wish = ray.remote(num_gpus=int(cluster.on_gpu), num_cpus=0 if cluster.on_gpu else min(cluster.node_cpus))
            self._wishes = [wish(lambda: None).remote() for _ in range(missing)]
            self._looked = time.monotonic()
        if time.monotonic() - self._looked < self._interval:
            return False
        self._looked = time.monotonic()
        return as_it_is_now(cluster, self._least).place().count > count
