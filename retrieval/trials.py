"""The searches, made of held-out photos, on which a re-ranking is tried. Labels are codes from 0."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from arcray.retrieval.arrays import Bools, Floats, Ints
from arcray.retrieval.metrics import PROTOCOLS, evaluate
from arcray.retrieval.search import Labelled, Ranker, Searcher
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.vectors import ArrayVectors

REPORTED = tuple(dict.fromkeys(name for names in PROTOCOLS.values() for name in names))
"""Every metric that a run on any data reports."""
DEPTH = 100
_QUERIES = 400
_SPARSE_DRAWS = 4

Scores = dict[str, Floats]
"""Each metric's value for each query."""


@dataclass(frozen=True, eq=False)
class Photos:
    vectors: Floats
    """Of unit length."""
    labels: Ints

    def __getitem__(self, rows: Ints) -> "Photos":
        return Photos(self.vectors[rows], self.labels[rows])


def scores_of(rows: Ints, asked: Ints, gallery: Ints, *, own: bool, metrics: Sequence[str] = REPORTED) -> Scores:
    """A ranking's scores, from the labels of its queries and gallery. With `own`, the queries are in the gallery."""
    hits, relevant = gallery[rows] == asked[:, None], np.bincount(gallery)[asked] - own
    return {name: evaluate(name, hits, relevant) for name in metrics}


def with_company(labels: Ints) -> Ints:
    """The rows that are not alone in their class."""
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def sample(rows: Ints, count: int, rng: np.random.Generator) -> Ints:
    return np.sort(rng.permutation(rows)[:count])


@dataclass(frozen=True, eq=False)
class _Search:
    queries: Photos
    gallery: Photos
    own_rows: Ints | None = None

    def scores(self, chains: Collection[str], references: Photos) -> dict[str, Scores]:
        gallery = ArrayVectors(self.gallery.vectors)
        train = None
        if len(references.labels):
            known = self.gallery is references
            train = Labelled(gallery if known else ArrayVectors(references.vectors), references.labels)
        own = self.own_rows is not None
        ranker = Ranker(Searcher(LocalShards()), gallery, chains, train, gallery if own else None)
        return {
            chain: scores_of(found.rows, self.queries.labels, self.gallery.labels, own=own)
            for chain, found in ranker.rank(self.queries.vectors, DEPTH, self.own_rows).items()
        }


class Trial:
    """Some searches whose queries count together. Each chain is run once."""

    def __init__(self, searches: Sequence[_Search], references: Photos, unseen: Bools | None = None) -> None:
        self._searches, self._references = [each for each in searches if len(each.queries.labels)], references
        self._scores: dict[str, Scores] = {}
        self.labels = np.concatenate([each.queries.labels for each in searches])
        self.queries = len(self.labels)
        self.unseen = np.zeros(self.queries, bool) if unseen is None else unseen

    def run(self, chains: Collection[str]) -> None:
        if new := set(chains) - self._scores.keys():
            parts = [each.scores(new, self._references) for each in self._searches]
            for chain in new:
                self._scores[chain] = {
                    name: np.concatenate([np.empty(0), *(part[chain][name] for part in parts)]) for name in REPORTED
                }

    def scores(self, chain: str) -> Scores:
        self.run([chain])
        return self._scores[chain]

    def gains(self, chain: str, base: str = "none", metric: str = "map@100") -> Floats:
        """The change for each query."""
        self.run([chain, base])
        return self._scores[chain][metric] - self._scores[base][metric]


def among_themselves(held: Photos, unseen: Bools, references: Photos, rng: np.random.Generator) -> Trial:
    """A gallery that was not trained on, with classes both known and new. Its labels are voted."""
    rows = sample(with_company(held.labels), _QUERIES, rng)
    return Trial([_Search(held[rows], held, rows)], references, unseen[rows])


def in_training_photos(held: Photos, references: Photos, rng: np.random.Generator) -> Trial:
    """The training photos are the gallery, so its labels are known."""
    rows = sample(np.flatnonzero(np.isin(held.labels, references.labels)), _QUERIES, rng)
    return Trial([_Search(held[rows], references)], references)


def in_sparse_galleries(held: Photos, references: Photos, rng: np.random.Generator) -> Trial:
    """Galleries with one or two photos of each object, where most neighbours show something else."""
    searches = []
    for size in (1, 2) * _SPARSE_DRAWS:
        order = np.lexsort((rng.random(len(held.labels)), held.labels))
        labels = held.labels[order]
        places = np.arange(len(order)) - np.searchsorted(labels, labels)
        listed = places < np.clip(np.bincount(labels)[labels] - 1, 1, size)
        # Two queries at most from a class, or the few that are held out whole would supply them all.
        asking = sample(order[~listed & (places < size + 2)], _QUERIES // (2 * _SPARSE_DRAWS), rng)
        searches.append(_Search(held[asking], held[order[listed]]))
    return Trial(searches, references)
