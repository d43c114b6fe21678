"""`metrics.json` as the tables of a report."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from arcray.retrieval.scoring import DOMAIN_PREFIX, WITHOUT_LEAKED, metric_names
from arcray.retrieval.truth import SPLITS

MAX_SETS, MAX_DOMAINS = 30, 50

_NAMED_PARTS = (*SPLITS, "easy", "medium", "hard")
_FAMILIES = {"map": "mAP", "recall": "Recall", "mp": "mP"}


class Part(NamedTuple):
    name: str
    scores: Mapping[str, Any]
    earlier: dict[str, float | None]
    """The table's first metric in each ranking before the final one."""


class PartTable(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    parts: list[Part]
    left_out: int


@dataclass(frozen=True)
class ScoreTable:
    title: str
    metrics: tuple[str, ...]
    rankings: dict[str, Mapping[str, Any]]
    """By their titles, the final one last."""
    final: Mapping[str, Any]
    parts: list[PartTable]


def metric_title(name: str) -> str:
    family, at, rest = re.split("(@|,|$)", name, maxsplit=1)
    return _FAMILIES.get(family, family) + at + ("R" if rest == "r" else rest)


def score_tables(metrics: Mapping[str, Any]) -> list[ScoreTable]:
    """The run's own table, and then one for each data set, whose protocols may differ."""
    sets = metrics.get("domains", {})
    named = [("All data sets" if sets else "", metrics), *list(sets.items())[:MAX_SETS]]
    return [_table(title, scores, str(metrics["rerank"])) for title, scores in named if "queries" in scores]


def _metrics(scores: Mapping[str, Any]) -> tuple[str, ...]:
    """The one that the protocol is known by comes first."""
    return tuple(sorted(metric_names(scores), key="map".__ne__))


def _table(title: str, scores: Mapping[str, Any], rerank: str) -> ScoreTable:
    titles = {"untrained": "Untrained", "before_rerank": "Trained"}
    earlier = {name: scores[key] for key, name in titles.items() if key in scores}
    # Of several sets, some may have had no labels to re-rank by.
    last = "Re-ranked" if "Trained" in earlier else "Trained" if rerank.startswith("none") else "Final"
    sets = scores.get("domains", {})
    domains = {key: key.removeprefix(DOMAIN_PREFIX) for key in scores if key.startswith(DOMAIN_PREFIX)}
    tables = []
    for heading, names in (("Split", {key: key.title() for key in _NAMED_PARTS if key in scores}), ("Domain", domains)):
        if names:
            columns = _metrics(scores[next(iter(names))])
            parts = [
                Part(name, scores[key], {t: each.get(key, {}).get(columns[0]) for t, each in earlier.items()})
                for key, name in names.items()
            ]
            tables.append(_parts(heading, columns, parts, worst_first=names is domains))
    if WITHOUT_LEAKED in scores:
        others = Part("Without the leaked queries", scores[WITHOUT_LEAKED], {})
        tables.insert(0, PartTable("Final ranking", _metrics(others.scores), [others], 0))
    if sets:
        columns = _metrics(scores)
        shown = {key: name for key, name in titles.items() if any(key in each for each in sets.values())}
        parts = [
            Part(name, each, {t: each.get(key, {}).get(columns[0]) for key, t in shown.items()})
            for name, each in sets.items()
        ]
        tables.append(_parts("Data set", columns, parts, worst_first=True))
    return ScoreTable(title, _metrics(scores), earlier | {last: scores}, scores, tables)


def _parts(title: str, metrics: tuple[str, ...], parts: list[Part], *, worst_first: bool) -> PartTable:
    if worst_first:
        parts = sorted(parts, key=lambda part: part.scores[metrics[0]])
    return PartTable(title, metrics, parts[:MAX_DOMAINS], max(0, len(parts) - MAX_DOMAINS))
