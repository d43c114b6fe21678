"""The search job: nearest neighbours over sharded embeddings or an index, re-ranked and written to a file."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

from arcray.core.compute import DEFAULT_WAIT, Compute, Device
from arcray.core.errors import UserError
from arcray.core.storage import Location, PathLike, locate
from arcray.core.tables import release_memory
from arcray.ray_jobs.shards import actor_shards
from arcray.retrieval.arrays import Ints
from arcray.retrieval.embeddings import open_embeddings, open_together
from arcray.retrieval.engine import is_small
from arcray.retrieval.finder import Finder, calibrated, labelled_for, resolve, threshold_of
from arcray.retrieval.index_files import IndexVectors
from arcray.retrieval.ivf import has_gpu_build
from arcray.retrieval.journal import journal
from arcray.retrieval.mapped import Subset
from arcray.retrieval.narrowing import NO_ROW, Narrowing, Where, values_of
from arcray.retrieval.part_errors import restarting_after_updates
from arcray.retrieval.results_writer import check_output, results_writer
from arcray.retrieval.search import Searcher, check_search


@dataclass(frozen=True)
class SearchResult:
    path: Location
    queries: int
    gallery: int
    k: int
    """The most results for a query: fewer than were asked for if the gallery has no more."""
    shards: int
    rerank: str
    """The re-ranking that was applied; never `auto`."""
    seconds: float
    unmatched: int = 0
    """Queries that a filter or threshold left without any result."""


def search(
    queries: PathLike,
    gallery: PathLike,
    *,
    out: PathLike,
    k: int = 100,
    shards: int | None = None,
    rerank: str = "auto",
    train: PathLike | None = None,
    one_per_label: bool = False,
    where: Where | None = None,
    no_match: bool | float = False,
    min_score: float | None = None,
    memory: float | None = None,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> SearchResult:
    """Write the `k` best gallery images for each query to `out`, a .csv or .parquet file.

    `queries`, `gallery` and `train` are embeddings; re-ranking predicts labels from `train`. `auto` is the re-ranking
    that the queries' model chose on validation data. `memory` is the GiB of vectors that each worker may hold; a larger
    share is searched a slice at a time. After an interruption, the same call does only what is left.

    Results can be narrowed to the best of each label, to rows whose columns match `where`, and to those that score at
    least `min_score`. With `no_match`, a query gets none unless one exceeds the model's cosine, or the one given.
    """
    return search_many(
        queries,
        gallery,
        {rerank: out},
        k=k,
        shards=shards,
        train=train,
        one_per_label=one_per_label,
        where=where,
        no_match=no_match,
        min_score=min_score,
        memory=memory,
        workers=workers,
        device=device,
        wait=wait,
    )[rerank]


@restarting_after_updates
def search_many(
    queries: PathLike,
    gallery: PathLike,
    outs: Mapping[str, PathLike],
    *,
    k: int = 100,
    shards: int | None = None,
    train: PathLike | None = None,
    one_per_label: bool = False,
    where: Where | None = None,
    no_match: bool | float = False,
    min_score: float | None = None,
    memory: float | None = None,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> dict[str, SearchResult]:
    """`search` under several re-rankings at once. `outs` gives each one's file, and the result has the same keys."""
    started, compute = time.monotonic(), Compute(workers, device, wait)
    asked, searched, *reference = sets = open_together([queries, gallery, *([] if train is None else [train])])
    stored = (asked if asked.meta.model else searched).meta.rerank
    reranks = {name: resolve(name, stored, has_train=bool(reference)) for name in outs}
    used = set(reranks.values())
    labelled = labelled_for(used, reference[0] if reference else None)
    check_search(asked.vectors, searched.vectors, k, used, labelled)
    threshold = threshold_of(no_match, calibrated(*reranks.values(), stored))
    # Two sets of the same photos are opened as one, but each has its own columns.
    described = open_embeddings(gallery) if where and searched.path != locate(gallery) else None
    narrowing = Narrowing.of(searched, where, one_per_label, min_score, described)
    if not narrowing.most:
        filtered = described or searched
        raise UserError(f"No image of {filtered.path} passes the filter. {values_of(filtered, where or {})}")
    unanswered = asked.skipped["id"]
    paths = {name: check_output(out, sets, [asked.ids, unanswered, searched.ids]) for name, out in outs.items()}
    if len(set(paths.values())) != len(paths) or not paths:
        raise UserError("Give at least one re-ranking, and a file of its own for each.")

    held = [searched, *reference] if labelled else [searched]
    index = searched.vectors if isinstance(searched.vectors, IndexVectors) else None
    approximation = asdict(index.approximation) if index and index.approximation else None
    work = asked.count + (searched.count if labelled else 0), sum(each.count for each in held), asked.dim
    for_cpus = index and approximation and not (index.method == "ivf-pq" and has_gpu_build())
    if device == "auto" and (for_cpus or is_small(*work)):  # a small search is done before a GPU would be ready
        compute = replace(compute, device="cpu")
    memory = index.memory if index and memory is None else memory
    once = used == {"none"} and narrowing.takes_all_of(searched.count) and asked.count * max(k, 256) <= 2**22
    settings = [k, sorted(used), threshold, min_score, one_per_label, repr(where), approximation]
    unmatched = dict.fromkeys(paths, 0)
    release_memory()
    with (
        journal(next(iter(paths.values())), sets, settings) as parts,
        actor_shards(held, shards, compute, memory, once=once) as actors,
        ExitStack() as files,
    ):
        writers = {
            name: files.enter_context(results_writer(path, asked.ids, searched.ids, unanswered.to_pylist()))
            for name, path in paths.items()
        }
        searcher = Searcher(actors, progress=True, remember=parts.answer)

        def holding(rows: Ints) -> Searcher:
            searcher.load(Subset(searched.vectors, rows))
            return searcher

        finder = Finder(searcher, searched.vectors, used, labelled, asked.vectors).narrowed(narrowing, holding)
        for rows, vectors in searcher.chunks("Searching", asked.vectors, finder.depth(k)):
            found = parts.answers(sorted(used), partial(finder.find, vectors, k, threshold, rows))
            for name, write in writers.items():
                write(found[reranks[name]])
                unmatched[name] += int((found[reranks[name]].rows == NO_ROW).all(axis=1).sum())
        parts.check_inputs()
    depth, seconds = min(k, narrowing.most, searched.count - (asked is searched)), time.monotonic() - started
    return {
        name: SearchResult(
            path, asked.count, searched.count, depth, actors.count, reranks[name], seconds, unmatched[name]
        )
        for name, path in paths.items()
    }
