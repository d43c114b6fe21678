"""Turns the first worker's events into progress bars, a line for each epoch and TensorBoard curves."""

from contextlib import ExitStack

from tensorboardX import SummaryWriter

from arcray.core.progress import Bar, bar, say
from arcray.training.job import EpochDone, Event, StageDone, StageOpened, StepsDone
from arcray.training.run_folder import RunFolder

_SHOWN = {
    "loss": "loss",
    "validation/map@100": "validation mAP@100",
    "validation/map@100/unseen": "on unseen classes",
    "benchmark/map@100": "benchmark mAP@100",
}
_DRIFT = {"projection": "the projection moved by {:.1%}", "centre_degrees": "inherited centres turned {:.1f} degrees"}


class Monitor:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._stage = folder, ExitStack()
        self._bar: Bar
        self._curves: SummaryWriter
        self._step = self._batch_size = 0

    def close(self) -> None:
        self._stage.close()

    def show(self, event: Event) -> None:
        match event:
            case StageOpened(stage, step, steps, batch_size):
                self.close()
                if step:
                    say(f"Stage {stage} continues from step {step:,} of {steps:,}.")
                self._step, self._batch_size = step, batch_size
                curves = SummaryWriter(str(self._folder.tensorboard / stage), purge_step=step + 1, flush_secs=10)
                self._curves = self._stage.enter_context(curves)
                self._bar = self._stage.enter_context(bar(f"Stage {stage}", steps * batch_size, done=step * batch_size))
            case StepsDone(_, step, loss, rate, images_per_second, feed_wait):
                figures = {"rate": rate, "images_per_second": images_per_second, "feed_wait": feed_wait}
                self._plot("step/", figures if loss is None else figures | {"loss": loss}, step)
                self._bar.advance((step - self._step) * self._batch_size, "" if loss is None else f"loss {loss:.3f}")
                self._step = step
            case EpochDone(stage, step, figures):
                self._plot("", figures, step)
                shown = ", ".join(f"{title} {figures[key]:.3f}" for key, title in _SHOWN.items() if key in figures)
                say(f"Stage {stage}, epoch {figures['epoch']:.0f}: {shown}")
            case StageDone(stage, state):
                self._plot("drift/", state.drift, state.step)
                self.close()
                notes = [_DRIFT[name].format(value) for name, value in state.drift.items()]
                if state.skipped_steps:
                    notes.append(f"{state.skipped_steps} step(s) with a non-finite loss were skipped")
                say("; ".join([f"Stage {stage} is done", *notes]) + ".")

    def _plot(self, prefix: str, figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            self._curves.add_scalar(prefix + name.replace("@", "_at_"), value, step)
