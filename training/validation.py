"""Scores during training. Every worker embeds a share of the photos, and the first one ranks them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from arcray.core.errors import ArcrayError
from arcray.datasets.blocks import ImageBlocks, pixels_key
from arcray.inference.embedder import batch_size
from arcray.models import collectives
from arcray.models.network import Network
from arcray.models.precision import autocast_dtype
from arcray.models.transfer import to_device
from arcray.retrieval.scoring import score_ranking
from arcray.retrieval.search import rank
from arcray.retrieval.selection import choose_rerank, validation_scores
from arcray.training.features import View
from arcray.training.job import Benchmark, Job, Worker
from arcray.training.step import Embed

Vectors = NDArray[np.float32]


class Validator:
    """All workers call each method together; only the first gets a result."""

    def __init__(self, job: Job, worker: Worker, name: str, network: Network) -> None:
        self._job, self._worker, self._network = job, worker, network
        self._batch_size = batch_size(network.geometry, worker.device)
        self._holdout = job.corpus.holdout
        self.has_holdout = job.recipe.stages[name].holdout and len(self._holdout.rows) > 0
        self._cached = job.features[name].plain if name in job.features else None
        dtype = autocast_dtype(worker.device, network, training=False, precision=job.recipe.runtime.precision)
        self._embed = Embed(network, dtype)

    def _inputs(self, table: pa.Table, rows: NDArray[np.int64], cached: View | None) -> Iterator[tuple[Any, Any]]:
        if cached is not None:
            yield cached.read().take(rows)
            return
        size = self._network.geometry.size
        for block in self._worker.stream(ImageBlocks(table["path"], rows, (size,))):
            yield block[pixels_key(size)], block["reason"]

    @torch.no_grad()
    def _vectors(
        self, table: pa.Table, rows: NDArray[np.int64], cached: View | None = None
    ) -> tuple[Vectors, NDArray[np.int64]]:
        """Unit vectors of the readable rows, and which those are. Empty on all workers but the first."""
        mine = np.array_split(rows, collectives.world_size())[collectives.rank()]
        found = [np.empty((0, self._network.dim), np.float32)]
        self._network.eval()
        for inputs, reasons in self._inputs(table, mine, cached):
            for start in range(0, len(inputs), self._batch_size):
                span = slice(start, start + self._batch_size)
                unit = F.normalize(self._embed(to_device(inputs[span], self._worker.device)).float(), dim=1)
                unit = unit.nan_to_num(0, 0, 0)  # a network's own failure is a miss; only unreadable files drop out
                found.append(np.where((reasons[span] == "")[:, None], unit.cpu().numpy(), np.float32("nan")))
        self._network.train()
        vectors = np.concatenate([found[0], *collectives.gather_to_first(np.concatenate(found))])
        usable = np.flatnonzero(np.isfinite(vectors).all(axis=1))
        vectors = vectors[usable]
        failed = ~vectors.any(axis=1)
        if len(vectors) and failed.all():
            raise ArcrayError("The network's output is zero or not finite for every photo. Lower the stage's lr.")
        # Search refuses a zero vector, and a random one scores no better than chance.
        vectors[failed] = np.random.default_rng(0).standard_normal((failed.sum(), vectors.shape[1]))
        return vectors, usable

    def _labelled(self, rows: NDArray[np.int64]) -> tuple[Vectors, pa.Table, NDArray[np.int64]]:
        vectors, usable = self._vectors(self._job.corpus.table, rows, self._cached)
        return vectors, self._job.corpus.table.select(["label", "domain"]).take(rows[usable]), usable

    def _benchmark_scores(self, benchmark: Benchmark) -> dict[str, float]:
        def embed(table: pa.Table) -> tuple[Vectors, pa.ChunkedArray]:
            vectors, usable = self._vectors(table, np.arange(len(table)))
            return vectors, table["id"].take(usable)

        gallery, gallery_ids = embed(benchmark.gallery)
        queries, query_ids = (gallery, gallery_ids) if benchmark.same_set else embed(benchmark.queries)
        if collectives.rank() > 0:
            return {}
        ranking = rank(queries, gallery, 100, same_set=benchmark.same_set)
        return {"benchmark/map@100": score_ranking(ranking, query_ids, gallery_ids, benchmark.truth)["map@100"]}

    def scores(self) -> dict[str, float]:
        scores = {}
        if self.has_holdout:
            vectors, photos, usable = self._labelled(self._holdout.rows)
            if collectives.rank() == 0:
                found = validation_scores(vectors, photos["label"], self._holdout.unseen[usable], photos["domain"])
                scores = {f"validation/{name}": value for name, value in found.items()}
        if self._job.benchmark is not None:
            scores |= self._benchmark_scores(self._job.benchmark)
        return scores

    def rerank_choice(self) -> dict[str, Any] | None:
        vectors, photos, usable = self._labelled(self._holdout.rows)
        references, reference_photos, _ = self._labelled(self._holdout.references)
        if collectives.rank() > 0:
            return None
        unseen = self._holdout.unseen[usable]
        # The model of `init` may have trained on the held-out classes, and then nothing shows what new ones score.
        by_labels = self._job.recipe.init is None
        return choose_rerank(
            vectors, photos["label"], unseen, references, reference_photos["label"], by_labels=by_labels
        )


def rerank_stage(job: Job) -> str | None:
    """The stage that decides on re-ranking: the last whose network has not seen the validation photos."""
    held = [name for name, stage in job.recipe.stages.items() if stage.holdout]
    return held[-1] if held and job.recipe.search.rerank == "auto" and len(job.corpus.holdout.rows) else None
