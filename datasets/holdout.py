"""Validation photos, drawn from the training split: whole classes, and a few photos of other classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arcray.datasets.classes import Indices, shuffled_ranks
from arcray.datasets.copies import SAME_LAYOUT, SMALL_SET, is_readable, originals, read_marks
from arcray.recipes.schema import Validation

_REFERENCES_PER_IMAGE = 5
_REFERENCES_PER_SEEN_CLASS = 5
# With fewer classes, giving up two would cost training more than a quarter of them.
_CLASSES_TO_AFFORD_TWO = 8
# Where the cap binds, it is spread over at least this many classes.
_SPREAD = 20
_MOST_HASHED = 50_000


@dataclass(frozen=True, eq=False)
class Holdout:
    """Validation is leave-one-out retrieval among `rows`. All row numbers are of `Corpus.table`, and sorted."""

    rows: Indices
    unseen: NDArray[np.bool_]
    """For each of `rows`, whether its whole class is held out."""
    references: Indices
    """A sample of the photos that stay in training, with some of each seen class, to test label re-ranking."""
    withheld: Indices
    """What a stage with a holdout does not train on: `rows`, and the held-out photos that are copies."""


def draw_holdout(
    paths: pa.ChunkedArray, classes: Indices, domains: Sequence[Indices], validation: Validation, seed: int
) -> Holdout:
    """`domains` gives the rows of each data set. They share the cap evenly, and small ones pass on what they leave."""
    rng = np.random.default_rng([seed, 1])  # a stream apart from the one that draws queries
    held, unseen = np.zeros(len(classes), dtype=bool), np.zeros(len(classes), dtype=bool)
    for done, domain in enumerate(sorted(domains, key=len)):
        cap = (validation.max_images - int(held.sum())) // (len(domains) - done)
        members = _Members(domain, classes[domain])
        whole = _whole_classes(members.sizes, validation.classes, cap // 2 if validation.photos else cap, rng)
        parts = [members.of(number) for number in whole]
        others = rng.permutation(np.setdiff1d(np.flatnonzero(members.sizes >= 4), whole))
        room = cap - int(members.sizes[whole].sum())
        parts += _seen_photos(members, others, paths, validation.photos, room, rng)
        if len(parts) > 1:  # within one class every result is right
            for index, part in enumerate(parts):
                held[part], unseen[part] = True, index < len(whole)
    rows = _without_copies(paths, classes, held)
    references = _references(classes, held, _REFERENCES_PER_IMAGE * validation.max_images, rng)
    return Holdout(rows, unseen[rows], references, np.flatnonzero(held))


def _without_copies(paths: pa.ChunkedArray, classes: Indices, held: NDArray[np.bool_]) -> Indices:
    """The held rows to score: one of each group of copies, and none that has a copy in training.

    Copies would find each other under any model. In a large set, only the classes of the held rows are compared.
    """
    if not held.any():
        return np.empty(0, np.int64)
    compared = np.isin(classes, classes[held]) | (len(held) <= SMALL_SET)
    rows = np.flatnonzero(compared)
    original = rows[originals(read_marks(paths.filter(compared)), classes[rows])]
    trained = original[~held[rows]]
    return np.setdiff1d(rows[held[rows] & (original == rows)], trained)


class _Members:
    """The rows of each class of one domain."""

    def __init__(self, rows: Indices, classes: Indices) -> None:
        self._rows = rows[np.argsort(classes, kind="stable")]
        self.sizes = np.bincount(classes)
        self._ends = np.cumsum(self.sizes)

    def of(self, number: int) -> Indices:
        return self._rows[self._ends[number] - self.sizes[number] : self._ends[number]]


def _whole_classes(sizes: Indices, share: float, cap: int, rng: np.random.Generator) -> Indices:
    """Two or more classes with `cap` photos at most, or none."""
    count = np.count_nonzero(sizes)
    wanted = min(max(round(share * count), 2 if share and count >= _CLASSES_TO_AFFORD_TWO else 0), count // 2)
    cap = min(cap, int(sizes.sum()) // 2)
    usable = np.sort(sizes[sizes >= 2])
    if wanted < 2 or len(usable) < 2:
        return np.empty(0, np.int64)
    largest = max(cap // min(wanted, _SPREAD), usable[1])
    chosen = rng.permutation(np.flatnonzero((sizes >= 2) & (sizes <= largest)))[:wanted]
    chosen = chosen[np.cumsum(sizes[chosen]) <= cap]
    return chosen if len(chosen) >= 2 else chosen[:0]


def _seen_photos(
    members: _Members, order: Indices, paths: pa.ChunkedArray, share: float, cap: int, rng: np.random.Generator
) -> Iterator[Indices]:
    """Two or more photos from each class in `order` that can spare them, until the share is met."""
    left = min(round(share * int(members.sizes.sum())), cap)
    hashed = 0
    for tried, number in enumerate(order):
        if left < 2 or (hashed > _MOST_HASHED and tried > 1):
            return
        rows = rng.permutation(members.of(number))
        hashed += len(rows)
        wanted = max(2, min(round(share * len(rows)), cap // _SPREAD))
        room = min(len(rows) - 2, left)
        taken: list[Indices] = []
        count = 0
        for group in _similar_shots(paths, rows):
            if count + len(group) <= room:
                taken.append(group)
                count += len(group)
            if count == room or (count >= wanted and len(taken) > 1):
                break
        if len(taken) > 1:  # copies of one photo would find each other under any model
            left -= count
            yield np.concatenate(taken)


def _similar_shots(paths: pa.ChunkedArray, rows: Indices) -> Iterator[Indices]:
    """The readable `rows` of one class, in groups that must stay on one side, in the order of their first members."""
    # Row by row, because `take` would first join the chunks of the whole column.
    marks = read_marks(pa.chunked_array([[paths[row].as_py() for row in rows]]))
    original = originals(marks, np.zeros(len(rows), np.int64), SAME_LAYOUT)
    for first in np.unique(original[is_readable(marks)]):
        yield rows[original == first]


def _references(classes: Indices, held: NDArray[np.bool_], cap: int, rng: np.random.Generator) -> Indices:
    if not held.any():
        return np.empty(0, np.int64)
    kept = rng.permutation(np.flatnonzero(~held))
    needed = np.isin(classes[kept], classes[held])
    needed[needed] = shuffled_ranks(classes[kept[needed]], rng) < _REFERENCES_PER_SEEN_CLASS
    return np.sort(np.concatenate([kept[needed], kept[~needed]])[:cap])
