"""Draws the queries of a data set that has no split, so that no query has a copy among the training photos."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arcray.datasets.classes import Indices, encode_labels, shuffled_ranks
from arcray.datasets.copies import MOST_COMPARED, SMALL_SET, originals, read_marks

Mask = NDArray[np.bool_]

_QUERY_SHARE = 0.2
_MOST_QUERIES = 5000
_FEW_LEAKED = 0.01


@dataclass(frozen=True, eq=False)
class Draw:
    is_query: Mask
    is_copy: Mask
    """The copies of a query. They go to its side, where they are not scored."""
    blind: Mask
    """The queries of a draw that is blind to copies."""
    leaked: int = 0
    """How many of those had a copy among the training photos."""


def draw_queries(photos: pa.Table, seed: int) -> Draw:
    """Choose queries among photos with a `path` and a `label`. Copies change the choice only if it would part them."""
    classes, _ = encode_labels(photos["label"])
    blind = _spread_over_classes(classes, seed)
    no_copies = np.zeros(len(classes), bool)
    if not blind.any():
        return Draw(blind, no_copies, blind)
    compared = _to_compare(classes, blind, seed)
    rows = np.flatnonzero(compared)
    original = np.arange(len(classes))
    original[rows] = rows[originals(read_marks(photos["path"].filter(compared)), classes[rows])]
    leaked = blind & _shares_original(original, ~blind)
    if leaked.sum() <= _FEW_LEAKED * (blind & compared).sum():
        return Draw(blind & ~leaked, no_copies, blind, int(leaked.sum()))

    # Draw again as if each photo were there once. A copy under another label could leave that class no training photo.
    distinct = rows[original[rows] == rows]
    drawn = np.zeros(len(classes), bool)
    drawn[distinct] = _spread_over_classes(classes[distinct], seed)
    is_query = drawn[original]
    trained = np.bincount(classes[~is_query], minlength=classes.max() + 1) > 0
    is_query &= ~_shares_original(original, ~trained[classes])
    return Draw(is_query, is_query & ~drawn, blind, int(leaked.sum()))


def _spread_over_classes(classes: Indices, seed: int) -> Mask:
    """Which photos are queries. They are spread over the classes, and each has a match in training."""
    rng = np.random.default_rng(seed)
    sizes = np.bincount(classes)
    offered = np.where(sizes > 1, np.ceil(sizes * _QUERY_SHARE), 0)
    candidates = np.flatnonzero(shuffled_ranks(classes, rng) < offered[classes])
    is_query = np.zeros(len(classes), dtype=bool)
    is_query[rng.permutation(candidates)[: min(round(len(classes) * _QUERY_SHARE), _MOST_QUERIES)]] = True
    return is_query


def _to_compare(classes: Indices, is_query: Mask, seed: int) -> Mask:
    """All photos of a small set. Of a large one, as many whole classes with a query as `MOST_COMPARED` allows."""
    if len(classes) <= SMALL_SET:
        return np.ones(len(classes), bool)
    sizes, room = np.bincount(classes), MOST_COMPARED
    chosen = np.zeros(len(sizes), bool)
    for number in np.random.default_rng([seed, 3]).permutation(np.unique(classes[is_query])):
        if sizes[number] <= room:
            chosen[number] = True
            room -= int(sizes[number])
    return chosen[classes]


def _shares_original(original: Indices, among: Mask) -> Mask:
    """Which photos are one of `among`, or a copy of one."""
    found = np.zeros(len(original), bool)
    found[original[among]] = True
    return found[original]
