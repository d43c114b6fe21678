"""Scoring results against the truth. A query without results counts as a miss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import PathLike
from arcray.retrieval.arrays import Bools, Column, Floats, Ints, examples, positions
from arcray.retrieval.metrics import DEFAULT_METRICS, evaluate, global_average_precision, parse_metric
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.results import Predictions, Results, read_results
from arcray.retrieval.truth import SPLITS, Truth, read_truth

Metrics = Sequence[str] | str | None


def score(results: PathLike, truth: PathLike | Truth, metric: Metrics = None) -> dict[str, Any]:
    """The mean of each metric over all scored queries, and under `public` and `private` where the truth has them.

    `queries` counts the scored queries, `unanswered` those of them without results, `ignored` those that the truth
    says to ignore, and `no_match` those left out because nothing in the gallery matches them.
    """
    names = _names(metric)
    found, truth = _read(results, truth, names)
    return _recognition(found, truth) if isinstance(found, Predictions) else _retrieval(found, truth, names)


def score_ranking(
    ranking: Ranking, query_ids: Column, gallery_ids: Column, truth: Truth, metric: Metrics = None
) -> dict[str, Any]:
    """`score` for a ranking in memory."""
    names, found = _names(metric), Results.from_ranking(ranking, query_ids, gallery_ids)
    _check_task(found, truth, names)
    return _retrieval(found, truth, names)


def per_query(results: PathLike, truth: PathLike | Truth, metric: str = "map@100") -> Floats:
    """One value for each scored query, in the truth's order, so that two result files pair up."""
    names = _names(metric)
    found, truth = _read(results, truth, names)
    if isinstance(found, Predictions):
        raise UserError("GAP ranks all predictions together, so it has no value for a single query.")
    return _values(found, _truth_rows(found.query_ids, truth), truth, names)[names[0]]


def _names(metric: Metrics) -> list[str]:
    given = [metric] if isinstance(metric, str) else metric or []
    names = [name.strip().lower() for entry in given for name in entry.split(",")]
    for name in names:
        if name != "gap":
            parse_metric(name)
    return names


def _read(results: PathLike, truth: PathLike | Truth, names: list[str]) -> tuple[Results | Predictions, Truth]:
    found = read_results(results)
    truth = truth if isinstance(truth, Truth) else read_truth(truth)
    _check_task(found, truth, names)
    return found, truth


def _check_task(found: Results | Predictions, truth: Truth, names: list[str]) -> None:
    task = "recognition" if isinstance(found, Predictions) else "retrieval"
    if task != truth.task:
        raise UserError(f"These are {task} results, but the truth is for {truth.task}. Give the {task} solution.")
    for name in names:
        if (name == "gap") != (task == "recognition"):
            raise UserError(f"The metric {name} does not apply to {task} results. Leave --metric out.")
    if not truth.relevant[truth.scored].any():
        raise UserError("No query in the truth has a right answer, so there is nothing to score.")


def _truth_rows(query_ids: pa.Array, truth: Truth) -> Ints:
    rows = positions(query_ids, truth.query_ids)
    if (rows < 0).any():
        raise UserError(
            f"The results answer {examples(query_ids.filter(rows < 0))}, which the truth does not list; its queries "
            f"are {examples(truth.query_ids)}. Check that both files are for the same queries."
        )
    return rows


def _codes(answers: pa.Array, truth: Truth) -> Ints:
    codes, given = truth.codes(answers), answers.drop_null()
    if len(given) and (codes < 0).all():
        say(
            f"No answer in the results ({examples(given)}) appears anywhere in the truth "
            f"({examples(truth.answer_ids)}). Check that both spell them alike and separate them with spaces."
        )
    return codes


def _values(found: Results, rows: Ints, truth: Truth, names: Sequence[str]) -> dict[str, Floats]:
    """Each metric for each scored query. `rows` places the results' queries in the truth."""
    depth = max(parse_metric(name)[1] for name in names)
    codes = _codes(found.item_ids, truth)
    keep = np.flatnonzero(truth.scored[rows][found.queries] & (found.places < depth) & (codes >= 0)[found.items])
    keep = keep[truth.is_right(rows[found.queries[keep]], codes[found.items[keep]])]
    # A repeated id keeps its rank, but only its first one is a hit.
    keep = keep[np.argsort(found.places[keep], kind="stable")]
    keep = keep[np.unique(found.queries[keep] * len(codes) + found.items[keep], return_index=True)[1]]

    places = found.places[keep]
    hits = np.zeros((int(truth.scored.sum()), int(places.max(initial=0)) + 1), bool)
    hits[(np.cumsum(truth.scored) - 1)[rows[found.queries[keep]]], places] = True
    return {name: evaluate(name, hits, truth.relevant[truth.scored]) for name in names}


def _retrieval(found: Results, truth: Truth, names: Sequence[str]) -> dict[str, Any]:
    rows = _truth_rows(found.query_ids, truth)
    values = _values(found, rows, truth, names or DEFAULT_METRICS)
    answered = rows[np.bincount(found.queries, minlength=len(rows)) > 0]
    return _summary(truth, answered, lambda part: {n: float(v[part[truth.scored]].mean()) for n, v in values.items()})


def _recognition(found: Predictions, truth: Truth) -> dict[str, Any]:
    rows = _truth_rows(found.query_ids, truth)
    answered = np.asarray(found.labels.is_valid())
    correct = truth.is_right(rows, _codes(found.labels, truth))
    id_order = np.asarray(pc.rank(found.query_ids), np.int64)

    def gap(part: Bools) -> dict[str, float]:
        made, landmarks = answered & part[rows], int(np.count_nonzero(truth.relevant[part]))
        return {"gap": global_average_precision(correct[made], found.confidence[made], id_order[made], landmarks)}

    return _summary(truth, rows[answered], gap)


def _summary(truth: Truth, answered: Ints, measure: Callable[[Bools], dict[str, float]]) -> dict[str, Any]:
    ignored = truth.used_as("ignored")
    summary: dict[str, Any] = {
        **measure(truth.scored),
        "queries": int(truth.scored.sum()),
        "unanswered": int(truth.scored.sum() - truth.scored[answered].sum()),
        "ignored": int(ignored.sum()),
        "no_match": int((~truth.scored & ~ignored).sum()),
    }
    for split in SPLITS:
        part = truth.scored & truth.used_as(split)
        if truth.relevant[part].any():
            summary[split] = {**measure(part), "queries": int(part.sum())}
    return summary
