"""`arcray score`, which joins the readers of photos to the scoring of results."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.core.progress import say, visible
from arcray.core.storage import PathLike
from arcray.core.tables import Source, source_of
from arcray.datasets.benchmarks import find_benchmark
from arcray.datasets.gldv2 import solution_in
from arcray.datasets.manifest import Data
from arcray.datasets.sources import open_images, read_data, show_notes
from arcray.datasets.splits import NO_DRAW
from arcray.datasets.tables import lists_images
from arcray.retrieval import scoring
from arcray.retrieval.results import Predictions, Results, read_results
from arcray.retrieval.truth import Truth, read_truth, truth_by_label
from arcray.training.answers import truth_of
from arcray.training.leaks import find_leaks, leak_scores, leak_warning


def score(
    results: PathLike, truth: PathLike, metric: scoring.Metrics = None, *, gallery: PathLike | None = None
) -> dict[str, Any]:
    """Score a result file against a solution file, a run's `truth.parquet`, or a data set by its own protocol.

    With `gallery`, both it and `truth` are labelled photos as `embed` took them, and equal labels match.
    Where the photos are given, queries that have a copy among the others are counted as `leaked`.
    """
    found = read_results(results)
    if gallery is None:
        task = "recognition" if isinstance(found, Predictions) else "retrieval"
        answers, data = _truth(source_of(truth), task)
        scores = scoring.score(found, answers, metric)
        if data is None or data.queries is None or data.gallery is None:
            return scores
        return scores | _leaks(found, answers, scores, data.queries, data.gallery, [data.train])
    queries, searched = open_images(truth, scored=True), open_images(gallery, scored=True)
    same_place = source_of(truth).path.resolve() == source_of(gallery).path.resolve()
    same_set = same_place and queries["id"].equals(searched["id"])
    answers = truth_by_label(queries, searched, same_set)
    scores = scoring.score(found, answers, metric)
    return scores | _leaks(found, answers, scores, queries, searched, [])


def _leaks(
    found: Results | Predictions,
    truth: Truth,
    scores: Mapping[str, Any],
    queries: pa.Table,
    gallery: pa.Table,
    trained: Sequence[pa.Table],
) -> dict[str, Any]:
    """Warn of queries that have a copy in the other photos, and return what that adds to `scores`."""
    if isinstance(found, Predictions) or not (leaks := find_leaks(found, truth, queries, gallery, trained)):
        return {}
    added = leak_scores(found, truth, leaks, scoring.metric_names(scores))
    query, reason = next(iter(leaks.items()))
    say(f"{leak_warning({**scores, **added})} For example, {visible(query)} is {visible(reason)}.")
    return added


def _truth(source: Source, task: str) -> tuple[Truth, Data | None]:
    """The right answers, and the data set if they come from one."""
    path = source.path
    source.allow(source.options)
    if path.is_dir() and (solution := solution_in(path, task)):
        return read_truth(Source(solution, source.options)), None
    if benchmark := find_benchmark(path):  # its lists are enough, without the photos
        source.allow(())
        data = benchmark()
    elif path.is_dir() or (path.is_file() and lists_images(source)):
        data = read_data(source, NO_DRAW)
        show_notes([data])
    else:
        return read_truth(source), None
    if (found := truth_of(data)) is None:
        raise UserError(
            f"{path} has no split into labelled queries and a gallery. To score by the labels of these queries, add "
            "--gallery PHOTOS. For a split that a run drew, give its truth.parquet."
        )
    return found, data
