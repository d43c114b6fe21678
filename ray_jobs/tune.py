"""`arcray tune`: a space and labelled photos to the best recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from arcray.core.compute import DEFAULT_WAIT, MAX_CONCURRENT, Cluster, Compute, Device
from arcray.core.errors import ArcrayError, UserError
from arcray.core.progress import say
from arcray.core.storage import Location, PathLike, atomic_file, locate, output_folder
from arcray.datasets.manifest import Data
from arcray.datasets.sources import open_sets
from arcray.datasets.splits import as_begun
from arcray.ray_jobs.chores import logged_session
from arcray.ray_jobs.features import shared_caches, stage_features
from arcray.ray_jobs.train import train_stages
from arcray.ray_jobs.tune_ledger import BEST_RECIPE, SEARCH_RECORD, Ledger, runs_again, stored_search
from arcray.ray_jobs.tune_search import run_trials
from arcray.ray_jobs.tune_setup import Tuning
from arcray.recipes.schema import Recipe
from arcray.training.run_folder import RunFolder
from arcray.tune_spaces.loader import load_space
from arcray.tune_spaces.plots import write_plots
from arcray.tune_spaces.report import rows_of, write_trials
from arcray.tune_spaces.trial import BASE, Trial, ranked


@dataclass(frozen=True)
class TuneResult:
    out: Location
    recipe: Location
    """`best.yaml`."""
    best: Trial
    trials: list[Trial]
    """By number; the first is the base recipe."""
    metric: str
    table: list[dict[str, Any]]
    """The rows of `trials.csv`, best first."""


def tune(
    space: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    base: PathLike | Recipe | None = None,
    overrides: Sequence[str] = (),
    trials: int | None = None,
    minutes: float | None = None,
    classes: int | None = None,
    metric: str | None = None,
    concurrent: int | None = None,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> TuneResult:
    """Search `space` on validation photos drawn from `data`. The same call again continues an unfinished search.

    `base` replaces the space's base recipe, and `overrides` change it. `workers` is for each trial.
    """
    compute, folder = Compute(workers, device, wait), locate(out)
    if concurrent is not None and not 1 <= concurrent <= MAX_CONCURRENT:
        raise UserError(f"--concurrent is {concurrent}; it must be from 1 to {MAX_CONCURRENT}.")
    options = {"trials": trials, "minutes": minutes, "classes": classes, "metric": metric}
    searched = load_space(space, base, overrides, options)

    def began_on(sets: Sequence[Data]) -> bool:
        shared = Tuning(searched, sets, folder, workers).training
        stored = shared.folder.identity()
        return stored is not None and stored.photos == shared.survey.photos

    sets: Sequence[Data] = open_sets(data, searched.base.seed)
    if (folder / SEARCH_RECORD).exists():
        sets = as_begun(sets, began_on)
    tuning = Tuning(searched, sets, folder, workers)
    for note in dict.fromkeys(tuning.notes):
        say(note)

    def check() -> None:
        stored_search(folder, searched, tuning.identity)
        tuning.training.check_folder()

    with output_folder(folder, SEARCH_RECORD, check):
        ledger = Ledger(folder, searched, tuning.identity)
        if ledger.upcoming() is not None:
            tuning.training.claim()
            images, log = [tuning.jobs.base.corpus.table["path"]], RunFolder(folder).ray_log
            at_once = 1 if tuning.all_cached else min(concurrent or 1, searched.settings.trials)  # light trials share
            with shared_caches([tuning.jobs.base]), logged_session(compute, log, images, at_once) as cluster:
                _search(tuning, ledger, cluster, concurrent)
        return _finish(tuning, ledger)


def _search(tuning: Tuning, ledger: Ledger, cluster: Cluster, concurrent: int | None) -> None:
    space, jobs = tuning.space, tuning.jobs
    say(tuning.training.overview)
    if ended := sum(trial.status != "unfinished" for trial in ledger.trials.values()):
        say(f"The search continues after {ended} trial(s).")
    if space.shared:
        tuning.training.check_workers(cluster.place().count)
        say(f"All trials start from stage {space.shared[-1]}, which is trained once.")
        train_stages(jobs.base, space.shared, jobs.images, cluster)
    if space.base.stages[space.searched[0]].cached_views:
        stage_features(jobs.base, space.searched[0], jobs.images, replace(cluster, workers=None))
    each = cluster.for_trials(space.settings.trials, concurrent, cached=tuning.all_cached)
    worker = each.place()
    where = f"{worker.gpus:.2g} GPU" if cluster.on_gpu else f"{worker.threads} core(s)"
    say(f"Running {each.trials} trial(s) at a time, each on {worker.count} worker(s) with {where}.")
    run_trials(tuning, ledger, each)


def _finish(tuning: Tuning, ledger: Ledger) -> TuneResult:
    space, out, trials = tuning.space, ledger.out, list(ledger.trials.values())
    ledger.prune(set())  # all again, since a stopped trial may still have been writing
    table, best, base = rows_of(space, trials), ranked(trials)[0], trials[BASE]
    write_trials(out / "trials.csv", table)
    if best.status == "finished":
        with atomic_file(out / BEST_RECIPE) as draft:
            draft.write_text(space.recipe(best.values).as_yaml(), encoding="utf-8")
        write_plots(out / "plots", space, trials)
    if best.status != "finished" or ledger.gave_up:
        last = next(trial for trial in reversed(trials) if trial.error)
        what = "Trial after trial failed, so the search stopped" if ledger.gave_up else "No trial finished"
        raise ArcrayError(f"{what}; see {out / 'trials.csv'}. Trial {last.number}: {last.error}")
    if base.status != "finished":
        say(f"The base recipe has no score to compare with. {base.error}")
    if runs_again(base):
        say("The same command tries the base again; add --concurrent 1 if it lacked memory.")
    return TuneResult(out, out / BEST_RECIPE, best, trials, space.settings.metric, table)
