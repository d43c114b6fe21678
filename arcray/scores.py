"""`arcray score`, which joins the readers of photos to the scoring of results."""

from typing import Any

from arcray.core.errors import UserError
from arcray.core.storage import PathLike, locate
from arcray.retrieval import scoring
from arcray.retrieval.truth import truth_by_label


def score(
    results: PathLike, truth: PathLike, metric: scoring.Metrics = None, *, gallery: PathLike | None = None
) -> dict[str, Any]:
    """Score a result file against a solution file or a run's `truth.parquet`.

    With `gallery`, both it and `truth` are labelled photos as `embed` took them, and equal labels match.
    """
    if gallery is None:
        if locate(truth).is_dir():
            raise UserError(f"{truth} is a folder. To score by the labels of these queries, add --gallery PHOTOS.")
        return scoring.score(results, truth, metric)
    from arcray.datasets.sources import open_images  # it loads the image libraries, which a solution file never needs

    same_set = locate(truth).resolve() == locate(gallery).resolve()
    return scoring.score(results, truth_by_label(open_images(truth), open_images(gallery), same_set), metric)
