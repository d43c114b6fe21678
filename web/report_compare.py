"""Runs side by side: each one's difference from the first, paired by query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location
from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.metrics import PROTOCOLS
from arcray.retrieval.scoring import LEAKED
from arcray.retrieval.truth import Truth
from arcray.web.report_charts import linear_axis
from arcray.web.report_page import write_page
from arcray.web.report_run import Run
from arcray.web.report_search import Estimate, Search, query_scores

_POOLED = "All data sets"
_OF_A_NETWORK = ("model", "loss", "augment", "validation")


@dataclass(frozen=True)
class Difference:
    """One run less the first, on one metric. `low` and `high` are the ends of the paired 95% bootstrap interval."""

    run: str
    data: str
    """The data set's name, if the first run has several; "All data sets" is their queries together."""
    metric: str
    queries: int
    baseline: float
    value: float
    difference: float
    low: float
    high: float
    better: int
    worse: int
    """How many queries score higher, and lower, than in the first run."""

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"


def compare(runs: Sequence[Run], out: Location) -> tuple[list[Difference], list[str]]:
    """Write the page. Returns the differences, and what the reader should know about them."""
    names, tests = _names(runs), [_tests(run) for run in runs]
    shared = list(tests[0])
    for run, own in zip(runs, tests, strict=True):
        if not (shared := [key for key in shared if key in own]):
            raise UserError(
                f"{run.folder} was scored on other queries or right answers than the runs before it, so they cannot be "
                "paired. Use the same data, and where arcray draws the split, the same seed."
            )
    notes = [
        f"The data set {search.name} of {name} is left out, since not every run has it."
        for name, own in zip(names, tests, strict=True)
        for key, search in own.items()
        if key not in shared
    ]
    notes += [
        f"The split of {name} leaks: {run.metrics[LEAKED]:,} queries have a copy or near-copy among its training "
        "photos or their right answers, so its scores read too high."
        for name, run in zip(names, runs, strict=True)
        if run.metrics.get(LEAKED)
    ]
    found: dict[str, list[dict[str, Floats]]] = {}
    for key in shared:
        searches = [own[key] for own in tests]
        if len({each.gallery.count for each in searches if each.gallery}) > 1:
            notes.append(f"The galleries{searches[0].name and ' of ' + searches[0].name} differ in size.")
        found[searches[0].name] = list(map(_values, searches))
    if len(found) > 1:
        found = {_POOLED: [_pooled(sets) for sets in zip(*found.values(), strict=True)]} | found
    panels = []
    for data, (first, *others) in found.items():
        rows = [
            _difference(name, data, metric, first[metric], values[metric])
            for metric in first
            for name, values in zip(names[1:], others, strict=True)
        ]
        panels.append((rows, *linear_axis(min(0, *(row.low for row in rows)), max(0, *(row.high for row in rows)))))
    write_page("comparison.jinja", out, stamp="", names=names, panels=panels, notes=notes, settings=_settings(runs))
    return [row for panel in panels for row in panel[0]], notes


def _names(runs: Sequence[Run]) -> list[str]:
    """As little of the end of their paths as tells them apart."""
    paths = [str(run.folder).split("/") for run in runs]
    depth = 1
    while len({tuple(path[-depth:]) for path in paths}) < len(set(map(tuple, paths))):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _tests(run: Run) -> dict[str, Search]:
    """The scored searches, by what they ask and accept, whatever the data set was called."""
    tests = {}
    for search in run.searches:
        if (truth := search.truth) is not None:
            answers, rows = truth.answers, _by_id(truth)
            ranks = np.asarray(pc.rank(answers.ids, tiebreaker="dense"), np.float64)
            sums = np.bincount(answers.of_ids, ranks)[answers.of_queries[rows]]
            asked, accepted = truth.query_ids.take(rows).to_pylist(), answers.ids.unique().sort().to_pylist()
            tests[fingerprint(truth.protocol, asked, accepted, sums.tolist(), truth.relevant[rows].tolist())] = search
    if not tests:
        raise UserError(f"{run.folder} has no scores to compare. Finish it with `arcray run` on data that has queries.")
    return tests


def _by_id(truth: Truth) -> Ints:
    """The scored queries' rows, in an order that two runs share."""
    rows = np.asarray(pc.sort_indices(truth.query_ids), np.int64)
    return np.asarray(rows[truth.scored[rows]])


def _values(search: Search) -> dict[str, Floats]:
    truth, ranking = search.truth, search.ranking("final")
    if truth is None or ranking is None:
        raise UserError(f"{search.folder} has lost its results.parquet. Give its `arcray run` command again.")
    asked = {f"map, {setup}": (each, "map") for setup, each in truth.setups.items() if each.scored.any()}
    asked |= {metric: (truth, metric) for metric in PROTOCOLS[truth.protocol] if metric != "map"}
    return {name: query_scores(ranking[0], each, metric)[_by_id(each)] for name, (each, metric) in asked.items()}


def _pooled(sets: Sequence[Mapping[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([each[name] for each in sets]) for name in sets[0] if all(name in s for s in sets)}


def _difference(run: str, data: str, metric: str, first: Floats, own: Floats) -> Difference:
    change = own - first
    means = float(first.mean()), float(own.mean())
    counts = int((change > 1e-9).sum()), int((change < -1e-9).sum())
    return Difference(run, data, metric, len(change), *means, *Estimate.of(change), *counts)


def _settings(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Those that differ, with each run's value; None where it has no such setting."""
    flat = [dict(_flattened(_in_use(run))) for run in runs]
    values = {key: [each.get(key) for each in flat] for own in flat for key in own}
    return {key: found for key, found in values.items() if any(value != found[0] for value in found)}


def _in_use(run: Run) -> dict[str, Any]:
    unused = _OF_A_NETWORK if run.recipe.get("members") else ("combine",)
    settings = {key: value for key, value in run.recipe.items() if key not in unused}
    return {"re-ranking used": run.metrics["rerank"], **settings}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
