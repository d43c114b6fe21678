"""`arcray run` and `arcray demo`: labelled photos to a trained model and scored search results, on one Ray."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

from arcray.core.compute import DEFAULT_WAIT, Compute, Device
from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.storage import Location, PathLike, locate, read_record, write_record
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.datasets.sources import open_sets
from arcray.inference.embedder import open_model, untrained
from arcray.models.store import RECORD
from arcray.ray_jobs.chores import logged_session
from arcray.ray_jobs.evaluate import RESULTS, Domain, domains_of, evaluate, publish_results
from arcray.ray_jobs.leaks import state_leaks
from arcray.ray_jobs.train import complete, prepared, sets_for
from arcray.recipes.chain import needs_train
from arcray.recipes.loader import load_recipe
from arcray.recipes.schema import Recipe
from arcray.retrieval.pooling import join_results, pool_scores
from arcray.training.run_folder import RunFolder
from arcray.training.setup import TrainResult
from arcray.training.stages import seeded
from arcray.web.report import refresh_report


@dataclass(frozen=True)
class RunResult:
    training: TrainResult
    results: Location | None
    """The final ranking; None if the data has nothing to search."""
    metrics: dict[str, Any]
    """As in `metrics.json`."""


def run(
    recipe: PathLike | Recipe,
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    overrides: Sequence[str] = (),
    allow_removal: bool = False,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> RunResult:
    """Train, embed, search, re-rank, score and report. The same call again does only what is left.

    Earlier results stay until new ones are ready. Many photos that have gone leave them only with `allow_removal`.
    """
    compute, resolved, folder = Compute(workers, device, wait), load_recipe(recipe, overrides), RunFolder(locate(out))
    sets = sets_for(folder, resolved, open_sets(data, resolved.seed, training=bool(resolved.stages)))
    domains = domains_of(resolved, sets, folder.path)
    with prepared(resolved, sets, folder, compute) as training, ExitStack() as stack:
        photos = [table["path"] for domain in domains for table in (domain.queries, domain.gallery)]
        photos += [each.job.corpus.table["path"] for each in training.networks if each.unfinished]
        start_ray = cache(lambda: stack.enter_context(logged_session(compute, folder.ray_log, photos)))
        if any(each.unfinished for each in training.networks):
            start_ray()
        trained = complete(training, compute)
        if not domains:
            say("The data has no queries and gallery, so there is nothing to search.")
            refresh_report(folder.path)
            return RunResult(trained, None, {})
        model = read_record(folder.model / RECORD, "model")
        labelled = needs_train(trained.rerank)
        images = [domain.fingerprint(with_labelled=labelled) for domain in domains]
        inputs = fingerprint(model, resolved.search.model_dump(), resolved.runtime.precision, images)
        stored = read_record(folder.metrics, "metrics") if folder.metrics.exists() else {}
        present = (folder.path / RESULTS).exists() and all(domain.has_results for domain in domains)
        current = stored.get("inputs") == inputs and present and not folder.outdated_mark.exists()
        if not current or any(domain.can_embed_more(with_labelled=labelled) for domain in domains):
            folder.outdated_mark.write_bytes(b"")
            start_ray()
            stored = _measure(resolved, domains, folder, compute, allow_removal)
            stored |= {"rerank": trained.rerank, "rerank_reason": trained.rerank_reason, "inputs": inputs}
            _publish(domains, folder, stored)
        stored = state_leaks(stored, domains, sets, folder)
    say(f"Results: {folder.path / RESULTS}")
    refresh_report(folder.path)
    return RunResult(trained, folder.path / RESULTS, stored)


def _measure(
    recipe: Recipe, domains: Sequence[Domain], folder: RunFolder, compute: Compute, allow_removal: bool
) -> dict[str, Any]:
    model = open_model(folder.model, scales=recipe.search.scales)
    before = None
    if recipe.stages and recipe.search.score_untrained:
        size = list(recipe.stages.values())[-1 if recipe.model.cnn is None else 0].size
        with seeded(recipe.seed):
            before = untrained(recipe.model, size, recipe.search.scales)
    scores = evaluate(recipe, domains, model, before, compute, allow_removal=allow_removal)
    if len(domains) == 1:
        return scores[0]
    named = {each.data.name: found for each, found in zip(domains, scores, strict=True) if found}
    return pool_scores(list(named.values())) | {"domains": named}


def _publish(domains: Sequence[Domain], folder: RunFolder, metrics: dict[str, Any]) -> None:
    """Swap in the finished results. `metrics.json` says that they belong together, so it is written last."""
    folder.metrics.unlink(missing_ok=True)
    for domain in domains:
        publish_results(domain)
    if len(domains) > 1:
        join_results({str(each.data.name): each.folder / RESULTS for each in domains}, folder.path / RESULTS)
    write_record(folder.metrics, "metrics", metrics)
    folder.outdated_mark.unlink()


def demo(
    *, out: PathLike = "runs/demo", workers: int | None = None, device: Device = "auto", wait: float = DEFAULT_WAIT
) -> RunResult:
    """`run` with the `demo` recipe on the grocery photos that ship with arcray."""
    if not DEMO_PHOTOS.is_dir():
        raise UserError(
            "The demo's photos are missing, as in a job's upload. Remove /datasets/grocery-demo/ from .rayignore, "
            "or copy that folder to a bucket and use `arcray run demo --data s3://...`."
        )
    say("The photos are from the Grocery Store Dataset by Klasson, Zhang and Kjellström (MIT licence).")
    return run("demo", DEMO_PHOTOS, out=out, workers=workers, device=device, wait=wait)
