"""The recognition job: one label and a confidence for each query."""

import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arcray.core.compute import DEFAULT_WAIT, Compute, Device
from arcray.core.errors import UserError
from arcray.core.storage import Location, PathLike
from arcray.ray_jobs.shards import actor_shards
from arcray.retrieval.arrays import encode, positions, text
from arcray.retrieval.embeddings import open_together
from arcray.retrieval.part_errors import restarting_after_updates
from arcray.retrieval.recognition import NonLandmarks, predict
from arcray.retrieval.rerank import VOTERS
from arcray.retrieval.results import Predictions
from arcray.retrieval.results_writer import check_output, write_predictions
from arcray.retrieval.search import Labelled, Searcher, check_search

_MIN_QUANTILE_QUERIES = 20


@dataclass(frozen=True)
class RecognitionResult:
    path: Location
    queries: int
    train: int
    non_landmarks: int
    seconds: float


@restarting_after_updates
def recognize(
    queries: PathLike,
    train: PathLike,
    *,
    out: PathLike,
    non_landmarks: PathLike | None = None,
    quantile_transform: bool = False,
    shards: int | None = None,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> RecognitionResult:
    """Predict each query's label from the labelled embeddings `train`, and write `out`, a .csv or .parquet file.

    Looking like the embeddings `non_landmarks` counts against training photos and queries. `quantile_transform` first
    makes each dimension Gaussian over the queries, so each answer then depends on the other queries.
    """
    started, compute = time.monotonic(), Compute(workers, device, wait)
    sets = open_together([queries, train, *([] if non_landmarks is None else [non_landmarks])])
    asked, reference, *others = sets
    codes, names = encode(reference.require_labels())
    check_search(asked.vectors, reference.vectors, VOTERS, [], None)
    if quantile_transform and asked.count < _MIN_QUANTILE_QUERIES:
        raise UserError(
            f"The quantile transform is fitted on the queries and needs {_MIN_QUANTILE_QUERIES} of them, "
            f"but {asked.path} has {asked.count}. Leave it off."
        )
    unanswered = len(asked.skipped)
    ids = pa.concat_arrays([asked.ids, text(asked.skipped["id"])])
    path = check_output(out, sets, [ids, names])

    with actor_shards([reference, *others], shards, compute) as actors:
        votes = predict(
            Searcher(actors, progress=True),
            asked.vectors,
            Labelled(reference.vectors, codes),
            NonLandmarks(others[0].vectors, positions(asked.ids, others[0].ids)) if others else None,
            members=asked.meta.members,
            quantile_transform=quantile_transform,
        )
    labels = pa.concat_arrays([names.take(votes.labels), pa.nulls(unanswered, pa.string())])
    write_predictions(path, Predictions(ids, labels, np.pad(votes.confidence, (0, unanswered))))
    seconds = time.monotonic() - started
    return RecognitionResult(path, asked.count, reference.count, sum(each.count for each in others), seconds)
