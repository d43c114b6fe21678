"""Retrieval and recognition metrics, as pure functions.

`hits` is bool [queries, depth]: whether the result at each rank is a relevant image not seen at an earlier rank. Ranks
beyond its depth are misses. `relevant` is [queries]: how many relevant images each query has, at least one.
"""

import re
from collections.abc import Callable

import numpy as np

from arcray.core.errors import UserError
from arcray.retrieval.arrays import Bools, Floats, Ints

DEFAULT_METRICS = ("map@100", "recall@1", "recall@5", "recall@10", "mp@5")


def average_precision(hits: Bools, relevant: Ints, k: int) -> Floats:
    """GLDv2's AP@k: the precision at each hit within the first k, summed and divided by min(relevant, k)."""
    query, position = np.nonzero(hits[:, :k])
    hits_so_far = np.arange(len(query)) - np.searchsorted(query, query) + 1
    return np.asarray(np.bincount(query, hits_so_far / (position + 1), len(hits)) / np.minimum(relevant, k))


def recall(hits: Bools, relevant: Ints, k: int) -> Floats:
    """Metric learning's recall@k: 1 if any of the first k results is relevant."""
    return np.asarray(hits[:, :k].any(axis=1), np.float64)


def modified_precision(hits: Bools, relevant: Ints, k: int) -> Floats:
    """The Universal Image Embedding challenge's P@k: the share of hits among the first min(relevant, k) results."""
    cut = np.minimum(relevant, k)
    return np.asarray((hits & (np.arange(hits.shape[1]) < cut[:, None])).sum(axis=1) / cut)


def global_average_precision(correct: Bools, confidence: Floats, tie_order: Ints, landmarks: int) -> float:
    """GAP over all predictions, by falling confidence and then rising `tie_order`.

    `landmarks` counts the images that show one, answered or not.
    """
    ranks = np.flatnonzero(correct[np.lexsort((tie_order, -confidence))]) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / landmarks)


_METRICS: dict[str, Callable[[Bools, Ints, int], Floats]] = {
    "map": average_precision,
    "recall": recall,
    "mp": modified_precision,
}


def parse_metric(name: str) -> tuple[str, int]:
    """The family and the cut-off of a name such as `map@100`."""
    match = re.fullmatch(r"([a-z]+)@([1-9]\d{0,8})", name)
    if not match or match[1] not in _METRICS:
        raise UserError(f"Unknown metric '{name}'. Use map@K, recall@K or mp@K, such as map@100, or gap.")
    return match[1], int(match[2])


def evaluate(name: str, hits: Bools, relevant: Ints) -> Floats:
    """The named metric for each query."""
    family, k = parse_metric(name)
    return _METRICS[family](hits, relevant, k)
