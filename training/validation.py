"""Scores during training. Each worker embeds a share of the photos, and searches its share of a benchmark."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from arcray.core.errors import ArcrayError
from arcray.datasets.blocks import ImageBlocks, pixels_key
from arcray.inference.descriptors import Leaf
from arcray.inference.embedder import Embedder
from arcray.models import collectives
from arcray.models.acceleration import twin
from arcray.models.gpu import gpu_settings
from arcray.models.network import Network
from arcray.models.transfer import to_device
from arcray.retrieval.engine import is_small
from arcray.retrieval.ranking import Ranking, merge_slices
from arcray.retrieval.scoring import score_ranking
from arcray.retrieval.search import Searcher
from arcray.retrieval.selection import choose_rerank, validation_scores
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.vectors import ArrayVectors
from arcray.training.features import View
from arcray.training.job import Benchmark, Job, Note, Worker

Vectors = NDArray[np.float32]
Rows = NDArray[np.int64]

_DEPTH = 100
_RESULTS_AT_ONCE = 2**22  # of all workers together


class Validator:
    """All workers call each method together; only the first gets a result.

    It embeds `batch` images at a time at most, which is training's own number, and so needs less memory than a step.
    """

    def __init__(self, job: Job, worker: Worker, name: str, network: Network, batch: int, *, may_compile: bool) -> None:
        self._job, self._worker, self._network = job, worker, network
        self._batch, self._may_compile = batch, may_compile
        self._holdout = job.corpus.holdout
        wanted = name not in job.unvalidated
        self._has_holdout = wanted and job.recipe.stages[name].holdout and len(self._holdout.rows) > 0
        self._benchmark = job.benchmark if wanted else None
        self.has_work = self._has_holdout or self._benchmark is not None
        self._cached = job.features[name].plain if name in job.features else None

    def _from_features(self, cached: View, rows: Rows) -> Iterator[tuple[Vectors, NDArray[Any]]]:
        features, reasons = cached.read().take(rows)
        device, network = self._worker.device, twin(self._network).eval()
        with torch.no_grad(), gpu_settings(device, tf32=False):
            vectors = F.normalize(network.project(to_device(features, device)), dim=1)
        yield vectors.cpu().numpy(), reasons

    def _from_images(self, table: pa.Table, rows: Rows) -> Iterator[tuple[Vectors, NDArray[Any]]]:
        device, size = self._worker.device, self._network.geometry.size
        embedder = Embedder(Leaf(twin(self._network)))
        embedder.prepare(
            device,
            self._job.recipe.runtime.precision,
            compiled=self._may_compile and embedder.repays_compiling(len(rows), on_gpu=device.type == "cuda"),
            most_images=self._batch,
            tell=lambda text: self._worker.report(Note(text)),
        )
        for block in self._worker.stream(ImageBlocks(table["path"], rows, (size,))):
            yield embedder.embed({size: block[pixels_key(size)]}), block["reason"]

    def _own_vectors(self, table: pa.Table, rows: Rows, cached: View | None = None) -> tuple[Vectors, Rows]:
        """Unit vectors of this worker's share of the readable rows, and their places in `rows`."""
        places = np.array_split(np.arange(len(rows)), collectives.world_size())[collectives.rank()]
        parts = self._from_features(cached, rows[places]) if cached else self._from_images(table, rows[places])
        found = [(np.empty((0, self._network.dim), np.float32), np.empty(0, object)), *parts]
        vectors, reasons = (np.concatenate(column) for column in zip(*found, strict=True))
        vectors, places = vectors[reasons == ""], places[reasons == ""]
        # A network's own failure is a miss; only unreadable files drop out.
        failed = ~(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))
        failures, count = np.sum(collectives.gather_objects([failed.sum(), len(failed)]), axis=0)
        if count and failures == count:
            raise ArcrayError("The network's output is zero or not finite for every photo. Lower the stage's lr.")
        # Search refuses a zero vector, and a random one scores no better than chance.
        drawn = np.random.default_rng(collectives.rank()).standard_normal((failed.sum(), vectors.shape[1]))
        vectors[failed] = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
        return vectors, places

    def _labelled(self, rows: Rows) -> tuple[Vectors, pa.Table, Rows]:
        """The vectors, labels and places of the readable rows. Empty on all workers but the first."""
        table = self._job.corpus.table
        vectors, usable = (_joined(each) for each in self._own_vectors(table, rows, self._cached))
        return vectors, table.select(["label", "domain"]).take(rows[usable]), usable

    def _benchmark_scores(self, benchmark: Benchmark) -> dict[str, float]:
        gallery, gallery_rows = self._own_vectors(benchmark.gallery, np.arange(len(benchmark.gallery)))
        queries, query_rows = gallery, gallery_rows
        if not benchmark.same_set:
            queries, query_rows = self._own_vectors(benchmark.queries, np.arange(len(benchmark.queries)))
        on_gpu = self._worker.device.type == "cuda"
        ranking = rank_across_workers(_joined(queries, to_all=True), gallery, benchmark.same_set, on_gpu=on_gpu)
        query_ids = benchmark.queries["id"].take(_joined(query_rows))
        gallery_ids = benchmark.gallery["id"].take(_joined(gallery_rows))
        scores = collectives.on_first(lambda: score_ranking(ranking, query_ids, gallery_ids, benchmark.truth))
        return {"benchmark/map@100": scores["map@100"]} if scores else {}

    def scores(self) -> dict[str, float]:
        scores = {}
        if self._has_holdout:
            vectors, photos, usable = self._labelled(self._holdout.rows)
            unseen = self._holdout.unseen[usable]
            found = collectives.on_first(lambda: validation_scores(vectors, photos["label"], unseen, photos["domain"]))
            scores = {f"validation/{name}": value for name, value in (found or {}).items()}
        if self._benchmark is not None:
            scores |= self._benchmark_scores(self._benchmark)
        return scores

    def rerank_choice(self) -> dict[str, Any] | None:
        if not self._has_holdout:
            return None
        vectors, photos, usable = self._labelled(self._holdout.rows)
        references, reference_photos, _ = self._labelled(self._holdout.references)
        unseen = self._holdout.unseen[usable]
        # The model of `init` may have trained on the held-out classes, and then nothing shows what new ones score.
        by_labels = self._job.recipe.init is None
        return collectives.on_first(
            lambda: choose_rerank(
                vectors, photos["label"], unseen, references, reference_photos["label"], by_labels=by_labels
            )
        )


def _joined(array: NDArray[Any], *, to_all: bool = False) -> NDArray[Any]:
    return np.concatenate([array[:0], *collectives.gather_arrays(array, to_all=to_all)])


def rank_across_workers(queries: Vectors, own_gallery: Vectors, same_set: bool, *, on_gpu: bool) -> Ranking:
    """Search a gallery of which each worker holds a part, in the order of their ranks. The first gets the ranking."""
    counts = collectives.gather_objects(len(own_gallery))
    if not len(queries) or not sum(counts):
        return Ranking.empty(len(queries))
    first_row, depth = sum(counts[: collectives.rank()]), _DEPTH + same_set
    searcher = Searcher(LocalShards(gpu=on_gpu and not is_small(len(queries), *own_gallery.shape)))
    searcher.load(ArrayVectors(own_gallery))
    step = max(1, _RESULTS_AT_ONCE // (depth * len(counts)))
    merged = []
    for start in range(0, len(queries), step):
        found = searcher.nearest(queries[start : start + step], depth)
        if parts := collectives.gather_to_first(Ranking(found.rows + first_row, found.scores)):
            merged.append(merge_slices(parts, depth))
    if not merged:
        return Ranking.empty(len(queries))
    ranking = Ranking.stack(merged)
    return ranking.drop_one(ranking.rows == np.arange(len(queries))[:, None]) if same_set else ranking


def rerank_stage(job: Job) -> str | None:
    """The stage that decides on re-ranking: the last whose network has not seen the validation photos."""
    held = [name for name, stage in job.recipe.stages.items() if stage.holdout]
    return held[-1] if held and job.recipe.search.rerank == "auto" and len(job.corpus.holdout.rows) else None
