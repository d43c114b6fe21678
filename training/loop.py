"""One worker's way through one stage. Every recipe runs on this loop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from arcray.core.errors import ArcrayError
from arcray.core.fast_paths import Form
from arcray.datasets.plan import EpochPlan, Layout
from arcray.datasets.tally import Tally
from arcray.models import collectives
from arcray.models.acceleration import can_compile
from arcray.models.transfer import to_device
from arcray.training.batches import stage_batches
from arcray.training.checkpoint import StageState, restore_checkpoint
from arcray.training.drift import Drift
from arcray.training.forms import Observer
from arcray.training.job import Activity, EpochDone, Job, Note, StageDone, StageOpened, StepsDone, Worker
from arcray.training.saver import Need, Saver, newest_sound
from arcray.training.schedule import rate_factor
from arcray.training.stages import opening_head, opening_network, seed_for
from arcray.training.step import TrainStep
from arcray.training.validation import Validator, rerank_stage

# Reading the tallies makes the host wait for the device, so it happens once in this many quick steps. A preemption
# notice is seen only then, so slow steps are counted by the clock.
_QUICK_STEPS_BETWEEN_REPORTS, _SECONDS_BETWEEN_REPORTS = 25, 10
STEPS_THAT_REPAY_COMPILING = 2000
MAX_SKIPPED_STEPS = 3
"""Non-finite steps that stop the run, unless a whole report passes without one in between."""


@dataclass
class _Window:
    """What this worker saw since the last report."""

    started: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    steps: int = 0
    images: int = 0
    unreadable: dict[int, str] = field(default_factory=dict)


class StageLoop:
    def __init__(self, job: Job, worker: Worker, name: str) -> None:
        recipe, stage = job.recipe, job.recipe.stages[name]
        self._job, self._worker, self._name, self._stage = job, worker, name, stage
        data = job.corpus.stage_data(stage)
        layout = Layout.of(stage.batch_size, collectives.world_size(), stage.worker_batch)
        self._labels, self._plan = data.labels, EpochPlan(data, layout, recipe.seed, name)
        self._steps = stage.epochs_run * self._plan.steps_per_epoch
        network = opening_network(recipe, name, job.folder)
        head = opening_head(recipe, name, job.folder, data, network.dim, worker.device)
        self._drift = Drift(network, head)
        on_gpu, fastest = worker.device.type == "cuda", self._fastest_form()
        observer = Observer(lambda form: worker.report(Activity(name, form)), lambda text: worker.report(Note(text)))
        self._step = TrainStep(
            network, head, stage, recipe.runtime, accumulation=layout.accumulation, fastest=fastest, observer=observer
        )
        self._validator = Validator(job, worker, name, network, layout.share, may_compile=fastest != "eager")
        saved = newest_sound(job, worker, name)
        self._state = restore_checkpoint(saved, self._step, self._labels) if saved else StageState()
        self._report_every, self._rarest = 1, _QUICK_STEPS_BETWEEN_REPORTS if on_gpu or name in job.features else 1
        self._saver, self._recent_skips = Saver(job, worker, name, self._step, self._labels), 0
        self._tally = Tally(len(data.rows), "training photos")
        self._tally.add(self._state.step * stage.batch_size, self._state.unreadable)

    def _fastest_form(self) -> Form:
        device, setting = self._worker.device, self._job.recipe.runtime.compile
        long = self._name not in self._job.features and self._steps >= STEPS_THAT_REPAY_COMPILING
        repays = device.type == "cuda" and long and can_compile(device)
        if setting == "always" or (setting == "auto" and repays):
            return self._job.fastest.get(self._name, "graphs")
        return "eager"

    def run(self) -> None:
        with closing(self._saver):
            self._run()

    def _run(self) -> None:
        state, device, per_epoch = self._state, self._worker.device, self._plan.steps_per_epoch
        self._worker.report(StageOpened(self._name, state.step, self._steps, self._stage.batch_size))
        if len(state.epochs) < state.step // per_epoch:  # the checkpoint was taken before this epoch's validation
            self._end_epoch()
        batches = stage_batches(self._job, self._worker, self._name, self._plan, range(state.step, self._steps))
        window = _Window()
        asked = window.started
        for batch in batches:
            window.waited += time.monotonic() - asked
            # Dropout is then a function of the step, so a resumed run draws what an undisturbed one would.
            torch.manual_seed(seed_for(self._job.recipe.seed, self._name, state.step, collectives.rank()))
            factor = rate_factor(self._stage, state.step, per_epoch)
            self._step(to_device(batch.inputs, device), to_device(batch.targets, device), factor)
            state.step += 1
            window.steps += 1
            window.images += int((batch.targets >= 0).sum())
            window.unreadable |= batch.unreadable
            epoch_ended = state.step % per_epoch == 0
            if epoch_ended or window.steps == self._report_every:
                needs = self._settle(window, self._stage.lr * factor)
                if epoch_ended:
                    self._share_statistics()
                # The checkpoint comes first, so that a failure in validation costs no training.
                if state.step < self._steps or self._validator.has_work:
                    self._saver.follow(needs, state, epoch_ended=epoch_ended, validates=self._validator.has_work)
                if epoch_ended:
                    self._end_epoch()
                window = _Window()
            asked = time.monotonic()
        state.drift = self._drift.measure(self._step.network, self._step.head)
        if rerank_stage(self._job) == self._name:
            with self._validating():
                state.rerank = self._validator.rerank_choice()
        self._saver.finish(state)
        self._worker.report(StageDone(self._name, state))

    def _settle(self, window: _Window, rate: float) -> list[Need]:
        """Pool the workers' windows, stop on trouble, and report. Returns their needs of a checkpoint."""
        state = self._state
        loss, skipped, own_failures = self._step.tallies.tolist()
        self._step.tallies.zero_()
        pooled = collectives.gather_objects(
            (window, time.monotonic() - window.started, own_failures, self._saver.need())
        )
        windows, spans, failures, needs = zip(*pooled, strict=True)
        seconds = max(spans)  # the same on every worker, since they must report at the same step
        self._report_every = min(self._rarest, math.ceil(window.steps * _SECONDS_BETWEEN_REPORTS / seconds))
        ids = self._job.corpus.table["id"]
        unreadable = {ids[row].as_py(): reason for each in windows for row, reason in each.unreadable.items()}
        state.unreadable |= unreadable
        images = sum(each.images for each in windows)
        self._tally.add(images + len(unreadable), unreadable)
        self._check_skips(int(skipped), window.steps, [rank for rank, count in enumerate(failures) if count])
        counted = round(images * (1 - skipped / window.steps))
        state.epoch_loss, state.epoch_images = state.epoch_loss + loss, state.epoch_images + counted
        mean_loss = loss / counted if counted else None
        waited = min(max(each.waited for each in windows) / seconds, 1.0)
        self._worker.report(StepsDone(self._name, state.step, mean_loss, rate, images / seconds, waited))
        return list(needs)

    def _check_skips(self, skipped: int, steps: int, ranks: list[int]) -> None:
        state = self._state
        state.skipped_steps += skipped
        self._recent_skips = self._recent_skips + skipped if skipped else 0
        if self._recent_skips >= MAX_SKIPPED_STEPS or state.skipped_steps == self._steps:
            source = f"the network on worker(s) {', '.join(map(str, ranks))}" if ranks else "the head or the gradients"
            raise ArcrayError(
                f"The loss was not finite {self._recent_skips} times in stage '{self._name}', epoch "
                f"{(state.step - 1) // self._plan.steps_per_epoch + 1}, by step {state.step}; it arose in {source}. "
                f"Those steps changed no weight. Lower stages.{self._name}.lr, or set clip_norm or warmup_epochs."
            )

    def _share_statistics(self) -> None:
        """Each worker keeps its own BatchNorm statistics; the first one's are saved, so those are validated."""
        collectives.copy_from_first([b for name, b in self._step.network.named_buffers() if "running" in name])

    @contextmanager
    def _validating(self) -> Iterator[None]:
        self._worker.report(Activity(self._name, "validation"))
        self._step.make_room()
        yield
        self._worker.report(Activity(self._name, self._step.choice.form))

    def _end_epoch(self) -> None:
        state = self._state
        figures = {"epoch": float(len(state.epochs) + 1)}
        if state.epoch_images:
            figures["loss"] = state.epoch_loss / state.epoch_images
        if self._validator.has_work:
            with self._validating():
                figures |= self._validator.scores()
        state.epochs.append(figures)
        state.epoch_loss, state.epoch_images = 0.0, 0
        self._worker.report(EpochDone(self._name, state.step, state.epochs[-1]))
