"""Turns the first worker's events into progress bars, a line for each epoch and TensorBoard curves."""

from contextlib import ExitStack

from arcray.core.progress import Bar, bar, say
from arcray.training.curves import Curves, open_curves
from arcray.training.job import Activity, EpochDone, Event, Job, Note, StageDone, StageOpened, StepsDone

_SHOWN = {
    "loss": "loss",
    "validation/map@100": "validation mAP@100",
    "validation/map@100/unseen": "on unseen classes",
    "benchmark/map@100": "benchmark mAP@100",
}
_DRIFT = {"projection": "the projection moved by {:.1%}", "centre_degrees": "inherited centres turned {:.1f} degrees"}
_FEED_SECONDS, _FEED_LIMITS = 60, 0.25


class Monitor:
    def __init__(self, job: Job) -> None:
        self._folder, self._stage = job.folder, ExitStack()
        self._feed_told = set(job.features)  # cached features have no feed
        self._waits: list[tuple[float, float]] = []
        self._bar: Bar
        self._curves: Curves
        self._step = self._batch_size = 0
        self.activity: Activity | None = None
        """The last that was reported in the present stage."""

    def close(self) -> None:
        self._stage.close()

    def show(self, event: Event) -> None:
        match event:
            case Note(message):
                say(message)
            case Activity():
                self.activity = event
            case StageOpened(stage, step, steps, batch_size):
                self.close()
                self.activity = None
                if step:
                    say(f"Stage {stage} continues from step {step:,} of {steps:,}.")
                self._step, self._batch_size, self._waits = step, batch_size, []
                self._curves = self._stage.enter_context(open_curves(self._folder.tensorboard / stage, step))
                self._bar = self._stage.enter_context(bar(f"Stage {stage}", steps * batch_size, done=step * batch_size))
            case StepsDone(stage, step, loss, rate, images_per_second, feed_wait):
                figures = {"rate": rate, "images_per_second": images_per_second, "feed_wait": feed_wait}
                self._curves.plot("step/", figures if loss is None else figures | {"loss": loss}, step)
                images, self._step = (step - self._step) * self._batch_size, step
                self._bar.advance(images, "" if loss is None else f"loss {loss:.3f}")
                if images_per_second and stage not in self._feed_told:
                    self._judge_feed(stage, images / images_per_second, feed_wait)
            case EpochDone(stage, step, figures):
                self._curves.plot("", figures, step)
                shown = ", ".join(f"{title} {figures[key]:.3f}" for key, title in _SHOWN.items() if key in figures)
                say(f"Stage {stage}, epoch {figures['epoch']:.0f}: {shown}")
            case StageDone(stage, state):
                self._curves.plot("drift/", state.drift, state.step)
                self.close()
                notes = [_DRIFT[name].format(value) for name, value in state.drift.items()]
                if state.skipped_steps:
                    notes.append(f"{state.skipped_steps} step(s) with a non-finite loss were skipped")
                say("; ".join([f"Stage {stage} is done", *notes]) + ".")

    def _judge_feed(self, stage: str, seconds: float, share: float) -> None:
        self._waits.append((seconds, seconds * share))
        later = self._waits[1:]  # the first report includes the feed's start
        if (total := sum(span for span, _ in later)) < _FEED_SECONDS:
            return
        del self._waits[1:]
        if (waiting := sum(waited for _, waited in later) / total) > _FEED_LIMITS:
            self._feed_told.add(stage)
            say(
                f"Stage {stage} waits for images {waiting:.0%} of the time. More CPUs would help, or faster storage, "
                "or smaller files from `arcray data pack`."
            )
