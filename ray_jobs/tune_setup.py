"""A search on its data: all that can be checked before Ray starts, and the job that each trial runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from arcray.core.errors import UserError, check_choice
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location
from arcray.datasets.corpus import Corpus
from arcray.datasets.manifest import Data
from arcray.recipes.schema import Geometry, Recipe
from arcray.retrieval.selection import validation_scores
from arcray.training.checks import StageShape, check_classes, check_layouts, stage_shapes
from arcray.training.job import Job
from arcray.training.run_folder import RunFolder
from arcray.training.setup import Training
from arcray.training.stages import write_start
from arcray.tune_spaces.space import Space, Values
from arcray.tune_spaces.trial import Trial

_SHAPING = {*Geometry.model_fields, "train", "last_blocks", "new_head"}


def trial_folder(out: Location, number: int) -> RunFolder:
    return RunFolder(out / "trials" / f"{number:03d}")


@dataclass(frozen=True)
class TrialFolder(RunFolder):
    """A run folder that finds in `shared` what all trials have in common."""

    shared: RunFolder
    shared_stages: tuple[str, ...]
    shares_start: bool

    @property
    def features(self) -> Location:
        return self.shared.features

    @property
    def start(self) -> Location:
        return self.shared.start if self.shares_start else super().start

    def stage(self, name: str) -> Location:
        return self.shared.stage(name) if name in self.shared_stages else super().stage(name)


@dataclass(frozen=True)
class TrialJobs:
    """What a trial's process needs to know of the search."""

    space: Space
    base: Job
    """In the shared folder."""
    images: str
    """The corpus's fingerprint."""
    out: Location

    def job(self, number: int, values: Values) -> Job:
        recipe, base = self.space.trial_recipe(values), self.base.recipe
        shared = self.base.folder, tuple(self.space.shared), _untrained(recipe) == _untrained(base)
        unshared, own = set(), recipe.augment != base.augment
        for name in self.space.searched:
            unshared |= {name} if own else set()
            own = own or not set(recipe.stages[name].train) <= {"neck", "head"}
        folder = TrialFolder(trial_folder(self.out, number).path, *shared)
        return Job(recipe, folder, self.base.corpus, unshared=frozenset(unshared))


def _untrained(recipe: Recipe) -> object:
    first = next(iter(recipe.stages.values()))
    return recipe.model.model_dump(exclude={"dropout"}), first.geometry, recipe.init and first.new_head


class Tuning:
    """One space on its data, checked. Nothing is written."""

    def __init__(self, space: Space, data: Sequence[Data], out: Location, workers: int | None) -> None:
        settings, recipe = space.settings, space.trial_recipe({})
        data = [_some_classes(each, settings.classes, settings.seed) if settings.classes else each for each in data]
        self.space, self._workers, self._shapes = space, workers or 1, dict[str, list[StageShape]]()
        self.training = Training(recipe, data, RunFolder(out / "shared"), workers)
        self.jobs = TrialJobs(space, self.training.job, self.training.survey.version, out)
        self.notes = [*(note for each in data for note in each.notes), *self.training.notes, *space.notes]
        _check_metric(settings.metric, self.training.job.corpus)
        for probe in space.probes:
            try:
                self._check(probe)
            except UserError as error:
                raise UserError(f"The space allows {probe}, which cannot be trained. {error}") from None

    @property
    def identity(self) -> dict[str, str]:
        """Fingerprints of what decides a trial's score. The budget is free to change."""
        run, settings = self.training.identity, self.space.settings
        space = settings.model_dump(include={"parameters", "metric", "grace_epochs", "seed"}, exclude_defaults=True)
        base = fingerprint(run.settings, run.stages)
        return {"space": fingerprint(space), "photos": run.photos, "base": base, "places": run.places}

    @property
    def all_cached(self) -> bool:
        """Whether trials only ever read features that all of them share."""
        jobs = [self.jobs.job(0, probe) for probe in self.space.probes]
        return all(j.recipe.stages[n].cached_views and n not in j.unshared for j in jobs for n in self.space.searched)

    def prepare(self, trial: Trial) -> None:
        """The driver's part of a trial, since only it may fetch weights."""
        self._check(trial.values)
        job = self.jobs.job(trial.number, trial.values)
        write_start(job.recipe, job.folder)

    def _check(self, values: Values) -> None:
        whole, trial = self.space.recipe(values), self.space.trial_recipe(values)
        # Building a network takes a while, and most values leave it as it is.
        shaping = [stage.model_dump(include=_SHAPING) for stage in whole.stages.values()]
        centres = whole.init and whole.loss.sub_centers  # they must match those that `init` brings
        key = fingerprint(whole.model.model_dump(exclude={"dropout"}), whole.augment.model_dump(), shaping, centres)
        if key not in self._shapes:
            self._shapes[key] = stage_shapes(whole)
        shapes = [replace(s, stage=trial.stages[s.name]) for s in self._shapes[key] if s.name in trial.stages]
        check_layouts(shapes, self._workers)
        check_classes(trial, self.training.job.corpus, self._workers)


def _some_classes(data: Data, count: int, seed: int) -> Data:
    labels = pc.unique(data.train["label"]).sort()
    chosen = labels.take(np.random.default_rng([seed, 2]).permutation(len(labels))[:count])
    return replace(data, manifest=data.manifest.filter(pc.is_in(data.manifest["label"], chosen)))


def _check_metric(metric: str, corpus: Corpus) -> None:
    """Any vectors show which scores the validation photos give."""
    holdout = corpus.holdout
    photos, vectors = (
        corpus.table.take(holdout.rows),
        np.random.default_rng(0).random((len(holdout.rows), 8), np.float32),
    )
    known = validation_scores(vectors, photos["label"], holdout.unseen, photos["domain"]) if len(photos) else {}
    if not known:
        raise UserError(
            "The data is too small to spare validation photos, so trials could not be scored. Add photos or classes, "
            "or raise validation.photos with --set."
        )
    check_choice("metric", metric, known)
