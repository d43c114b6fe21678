"""`arcray train`: a recipe and labelled photos to a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from arcray.core.compute import DEFAULT_WAIT, Cluster, Compute, Device
from arcray.core.progress import say
from arcray.core.storage import PathLike, locate, output_folder
from arcray.datasets.manifest import Data
from arcray.datasets.sources import open_sets
from arcray.datasets.splits import as_begun
from arcray.ray_jobs.chores import logged_session
from arcray.ray_jobs.features import shared_caches, stage_features
from arcray.ray_jobs.trainer import fit
from arcray.recipes.loader import load_recipe
from arcray.recipes.schema import Recipe
from arcray.training.job import Job
from arcray.training.members import EnsembleTraining
from arcray.training.run_folder import RUN_RECORD, RunFolder
from arcray.training.setup import Training, TrainResult
from arcray.web.report import refresh_report


def train(
    recipe: PathLike | Recipe,
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    overrides: Sequence[str] = (),
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> TrainResult:
    """Train `recipe` on `data` (one or more of `[NAME=]PATH`). The same call again continues an unfinished run."""
    compute, resolved = Compute(workers, device, wait), load_recipe(recipe, overrides)
    folder = RunFolder(locate(out))
    sets = sets_for(folder, resolved, open_sets(data, resolved.seed))
    with prepared(resolved, sets, folder, compute) as training:
        result = complete(training, compute)
    refresh_report(result.out)
    return result


def sets_for(folder: RunFolder, recipe: Recipe, sets: Sequence[Data]) -> Sequence[Data]:
    """`sets`, with their queries drawn as they were when training began in `folder`."""

    def began_on(data: Sequence[Data]) -> bool:
        networks = _training(recipe, data, folder, None).networks
        return any(each.folder.has_trained_on(each.survey.photos) for each in networks)

    return as_begun(sets, began_on) if (folder.path / RUN_RECORD).exists() else sets


def _training(
    recipe: Recipe, data: Sequence[Data], folder: RunFolder, workers: int | None
) -> Training | EnsembleTraining:
    return (EnsembleTraining if recipe.members else Training)(recipe, data, folder, workers)


@contextmanager
def prepared(
    recipe: Recipe, data: Sequence[Data], folder: RunFolder, compute: Compute
) -> Iterator[Training | EnsembleTraining]:
    """Check all that can be checked, then hold the run folder. Ray has not started."""
    training = _training(recipe, data, folder, compute.workers)
    for note in dict.fromkeys([note for each in data for note in each.notes] + training.notes):
        say(note)
    with output_folder(folder.path, RUN_RECORD, training.check_folder):
        training.claim()
        yield training


def complete(training: Training | EnsembleTraining, compute: Compute) -> TrainResult:
    if pending := [each for each in training.networks if each.unfinished]:
        jobs = [each.job for each in pending]
        images = [job.corpus.table["path"] for job in jobs]
        with shared_caches(jobs), logged_session(compute, training.folder.ray_log, images) as cluster:
            for each in pending:
                each.check_workers(cluster.place().count)
            for each in pending:
                _train_network(each, cluster)
    result = training.finish()
    say(f"Model: {result.model}\nRe-ranking: {result.rerank}. {result.rerank_reason}")
    return result


def _train_network(training: Training, cluster: Cluster) -> None:
    job, where = training.job, "GPU" if cluster.on_gpu else "CPU"
    say(f"Training {job.folder.path.name} on {cluster.place().count} {where} worker(s). {training.overview}")
    train_stages(job, training.unfinished, training.survey.version, cluster)


def train_stages(job: Job, stages: Sequence[str], images: str, cluster: Cluster) -> None:
    """Those of `stages` that are unfinished, in order. `images` is the `version` of their survey."""
    while stages := [name for name in stages if not job.folder.stage(name).exists()]:
        # One start of the workers serves all stages, up to the next whose features must be extracted first.
        cached = [name for name in stages if job.recipe.stages[name].cached_views]
        features = {}
        if stages[0] in cached:
            features[stages[0]] = stage_features(job, cached.pop(0), images, cluster)
        fit(replace(job, features=features), stages[: stages.index(cached[0])] if cached else stages, cluster)
