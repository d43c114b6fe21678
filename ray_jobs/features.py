"""Fills the feature cache for a stage whose backbone is frozen."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np

from arcray.core.compute import Cluster
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.sharing import watched
from arcray.core.storage import Location, locate
from arcray.inference.embedder import feature_extractor
from arcray.ray_jobs.infer import infer
from arcray.training.features import StageFeatures, make_room, plan_view, writing_view
from arcray.training.job import Job
from arcray.training.stages import opening_network
from arcray.training.validation import rerank_stage


def _cache_folder(job: Job, name: str, cluster: Cluster) -> Location:
    if name in job.unshared:
        return job.folder.own_features
    if job.recipe.runtime.cache_dir is not None:
        return locate(job.recipe.runtime.cache_dir) / "features"
    if not cluster.private:
        return job.folder.features
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "arcray" / "features"


@contextmanager
def shared_caches(jobs: Sequence[Job]) -> Iterator[None]:
    """A session in this block refuses a `cache_dir` that another node cannot see."""
    with ExitStack() as stack:
        for recipe in (job.recipe for job in jobs):
            if recipe.runtime.cache_dir is not None and any(stage.cached_views for stage in recipe.stages.values()):
                (folder := locate(recipe.runtime.cache_dir)).mkdir(parents=True, exist_ok=True)
                stack.enter_context(watched(folder))
        yield


def stage_features(job: Job, name: str, images: str, cluster: Cluster) -> StageFeatures:
    """`images` is the `version` of the corpus's survey. Only the views that the cache lacks are computed."""
    recipe, stage, holdout = job.recipe, job.recipe.stages[name], job.corpus.holdout
    extractor = feature_extractor(opening_network(recipe, name, job.folder))
    source = fingerprint(extractor.fingerprint, images, recipe.runtime.precision)
    common = _cache_folder(job, name, cluster), source, job.corpus.table["path"]
    rows = job.corpus.stage_data(stage).rows
    views = [
        plan_view(*common, rows, stage.size, (recipe.augment, recipe.seed, n)) for n in range(stage.cached_views or 0)
    ]
    augmented, plain = [view for view, _ in views], None
    if stage.holdout and len(holdout.rows):
        wanted = np.concatenate([holdout.rows, holdout.references]) if rerank_stage(job) == name else holdout.rows
        views.append(plan_view(*common, wanted, stage.size, None))
        plain = views[-1][0]
    if missing := [(view, blocks) for view, blocks in views if not view.is_current(blocks)]:
        sources = [blocks for _, blocks in missing]
        make_room(common[0], 4 * extractor.dim * sum(len(blocks.rows) for blocks in sources))
        with closing(infer(extractor, sources, cluster, f"Features for {name}", recipe.runtime.precision)) as results:
            # Each view is published as soon as it is whole, so an interrupted job loses one at most.
            for source, parts in groupby(results, lambda done: done.source):
                with writing_view(missing[source][0], sources[source].rows, extractor.dim) as writer:
                    for done in parts:
                        writer.add(done.rows, done.vectors, done.reasons)
    else:
        say(f"Stage {name} reuses the features in {common[0]}.")
    return StageFeatures(augmented, plain)
