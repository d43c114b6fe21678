"""What one search's rankings show, query by query: classes, confusions and strips of results."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arcray.retrieval.arrays import Floats, Ints, positions
from arcray.retrieval.results import Results
from arcray.retrieval.truth import Truth
from arcray.web.report_search import EARLIER, Classes, Search, among, cells, query_scores

STRIP_RESULTS = 8
STRIPS = {"worst": 24, "typical": 8, "best": 4}
MAX_CLASSES, MAX_CONFUSIONS = 1000, 12


@dataclass
class Photo:
    id: str
    label: str | None = None
    path: str | None = None


class Match(NamedTuple):
    photo: Photo
    rank: int
    score: float | None
    """None for a photo that the search did not return. Its rank is then the length of the list."""
    hit: bool | None


class Strip(NamedTuple):
    source: Search
    query: Photo
    matches: list[Match]
    value: float | None = None
    relevant: int = 0
    missed: Match | None = None
    """The best-ranked right answer beyond `matches`, unless they hold all that they could."""


class ClassScore(NamedTuple):
    source: Search
    name: str
    queries: int
    value: float
    first: float
    """Recall@1."""
    untrained: float | None
    sample: Photo
    """One of its queries."""


class Confusion(NamedTuple):
    source: Search
    asked: str
    found: str | None
    times: int
    queries: int
    example: tuple[Photo, Photo]


@dataclass
class Findings:
    values: Floats = field(default_factory=lambda: np.empty(0))
    """The protocol's average precision of each scored query."""
    earlier: dict[str, Floats] = field(default_factory=dict)
    """The same in the rankings before the final one."""
    labelled: bool = True
    """Whether the classes are called by their labels."""
    class_values: Floats = field(default_factory=lambda: np.empty(0))
    classes: list[ClassScore] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)
    strips: dict[str, list[Strip]] = field(default_factory=dict)


def examine(search: Search) -> Findings:
    return _Examination(search, *ranking).findings() if (ranking := search.ranking("final")) else Findings()


def _chosen(rising: Ints, classes: Classes) -> dict[str, Ints]:
    """Which of the queries, given from worst to best, get a strip."""
    worst, rest = np.split(rising, [min(STRIPS["worst"], (len(rising) + 1) // 2)])
    # The best are often all of one class, so each class has one place.
    best = rest[::-1][np.sort(np.unique(classes.of_queries[rest[::-1]], return_index=True)[1])][: STRIPS["best"]]
    rest = rest[~np.isin(rest, best)]
    typical = rest[np.linspace(0, len(rest), min(STRIPS["typical"], len(rest)), endpoint=False, dtype=int)]
    return {"worst": worst, "typical": typical, "best": best}


class _Examination:
    def __init__(self, search: Search, results: Results, scores: Floats) -> None:
        self._search, self._results, self._scores = search, results, scores
        self._gallery = search.gallery_of(results.item_ids)
        self._asked: list[Photo] = []
        self._found: list[Photo] = []

    def findings(self) -> Findings:
        truth, results = self._search.truth, self._results
        if truth is None:
            rows = np.arange(min(len(results.query_ids), STRIPS["worst"]))
            found = Findings(strips={"unscored": self._strips(rows, None)})
        else:
            found = self._scored(truth)
        # Each look-up passes over all ids, so the photos are described together.
        for photos, images in ((self._asked, self._search.queries), (self._found, self._gallery)):
            ids = pa.array([photo.id for photo in photos], pa.string())
            labels, paths = (cells(images, column, ids).to_pylist() for column in ("label", "path"))
            for photo, label, path in zip(photos, labels, paths, strict=True):
                photo.label, photo.path = label, path
        return found

    def _scored(self, truth: Truth) -> Findings:
        search, results = self._search, self._results
        values = query_scores(results, truth, search.metric)
        earlier = {
            name: query_scores(ranking[0], truth, search.metric)
            for name in EARLIER
            if (ranking := search.ranking(name))
        }
        found = Findings(values[truth.scored], {name: each[truth.scored] for name, each in earlier.items()})
        near = np.flatnonzero(results.places <= (0 if truth.junk is None else truth.junk.sizes.max()))
        near = near[~among(truth.junk, results, near)]
        answered, first = np.unique(results.queries[near], return_index=True)
        right = among(truth.answers, results, near[first])

        classes = search.classes(self._gallery, results.item_ids)
        found.labelled = self._gallery is not None and self._gallery.labels is not None
        sizes = np.bincount(classes.of_queries[truth.scored])

        def means(each: Floats) -> Floats:
            return np.bincount(classes.of_queries[truth.scored], each[truth.scored]) / np.maximum(sizes, 1)

        mean, recall = means(values), means(np.bincount(answered, right, len(values)).astype(float))
        before = means(earlier["untrained"]).tolist() if "untrained" in earlier else [None] * len(sizes)
        present, samples = np.unique(classes.of_queries[truth.scored], return_index=True)
        found.class_values = mean[present]
        worst = np.lexsort((-sizes[present], mean[present]))[:MAX_CLASSES]
        found.classes = [
            ClassScore(search, classes.names[n].as_py(), int(sizes[n]), mean[n], recall[n], before[n], self._query(row))
            for n, row in zip(
                present[worst].tolist(), np.flatnonzero(truth.scored)[samples[worst]].tolist(), strict=True
            )
        ]
        found.confusions = list(self._confusions(near[first][~right], classes, sizes))
        chosen = _chosen(answered[np.argsort(values[answered], kind="stable")], classes)
        found.strips = {name: self._strips(rows, values) for name, rows in chosen.items()}
        return found

    def _confusions(self, wrong: Ints, classes: Classes, sizes: Ints) -> Iterator[Confusion]:
        """`wrong` are the entries of the first results that are not right."""
        results = self._results
        pairs = np.stack([classes.of_queries[results.queries[wrong]], classes.of_items[results.items[wrong]]], axis=1)
        apart = pairs[:, 0] != pairs[:, 1]
        pairs, examples, counts = np.unique(pairs[apart], axis=0, return_index=True, return_counts=True)
        for pair in np.lexsort((sizes[pairs[:, 0]], -counts))[:MAX_CONFUSIONS]:
            asked, found = (classes.names[code].as_py() if code >= 0 else None for code in pairs[pair].tolist())
            entry = wrong[apart][examples[pair]]
            example = self._query(results.queries[entry]), self._match(entry, 0, False).photo
            yield Confusion(self._search, str(asked), found, counts[pair], sizes[pairs[pair, 0]], example)

    def _strips(self, rows: Ints, values: Floats | None) -> list[Strip]:
        results, truth = self._results, self._search.truth
        entries = np.flatnonzero(np.isin(results.queries, rows))
        entries = entries[~among(truth.junk if truth else None, results, entries)]
        hits, strips = among(truth.answers if truth else None, results, entries), []
        for row in rows.tolist():
            own = results.queries[entries] == row
            listed, marks = entries[own], hits[own]
            shown = range(min(STRIP_RESULTS, len(listed)))
            matches = [self._match(listed[place], place, bool(marks[place]) if truth else None) for place in shown]
            strip = Strip(self._search, self._query(row), matches)
            if truth is not None and values is not None:
                strip = strip._replace(value=float(values[row]), relevant=int(truth.relevant[row]))
                if marks[: len(shown)].sum() < min(strip.relevant, STRIP_RESULTS):
                    later = np.flatnonzero(marks[len(shown) :]) + len(shown)
                    ranked = self._match(listed[later[0]], int(later[0]), True) if len(later) else None
                    strip = strip._replace(missed=ranked or self._unlisted(truth, row, listed))
            strips.append(strip)
        return strips

    def _unlisted(self, truth: Truth, row: int, listed: Ints) -> Match | None:
        """A right answer that the search did not return."""
        ids = truth.answers.ids.filter(truth.answers.of_ids == truth.answers.of_queries[row])
        ids = ids.filter(positions(ids, self._results.item_ids.take(self._results.items[listed])) < 0)
        if truth.junk is not None:
            ids = ids.filter(positions(ids, truth.junk.ids.filter(truth.junk.of_ids == truth.junk.of_queries[row])) < 0)
        return Match(self._item(ids[0].as_py()), len(listed), None, True) if len(ids) else None

    def _match(self, entry: int, place: int, hit: bool | None) -> Match:
        photo = self._item(self._results.item_ids[self._results.items[entry]].as_py())
        return Match(photo, place + 1, float(self._scores[entry]), hit)

    def _query(self, row: int) -> Photo:
        self._asked.append(Photo(self._results.query_ids[row].as_py()))
        return self._asked[-1]

    def _item(self, name: str) -> Photo:
        self._found.append(Photo(name))
        return self._found[-1]
