"""Scoring results against the truth. A query without results counts as a miss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import PathLike
from arcray.retrieval.arrays import Bools, Column, Floats, Ints, encode, examples, positions
from arcray.retrieval.groups import Groups
from arcray.retrieval.metrics import PROTOCOLS, SETUP_METRICS, WHOLE, evaluate, global_average_precision, parse_metric
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.results import Predictions, Results, read_results
from arcray.retrieval.spelling import mention_spelling, reconciled
from arcray.retrieval.truth import SPLITS, Truth, read_truth

Metrics = Sequence[str] | str | None
DOMAIN_PREFIX = "domain:"
LEAKED = "leaked"
"""The key for how many scored queries have a copy among the training photos or their right answers."""
WITHOUT_LEAKED = "without_leaked"
"""The key for the scores of the other queries."""
_HITS_AT_ONCE = 2**26


def score(results: PathLike | Results | Predictions, truth: PathLike | Truth, metric: Metrics = None) -> dict[str, Any]:
    """The mean of each metric over all scored queries, and under the keys of whichever parts the truth has.

    Those are `public` and `private`; `easy`, `medium` and `hard`; and `domain:NAME`.
    `queries` counts the scored queries, `unanswered` those of them without results, `ignored` those that the truth
    says to ignore, and `no_match` those left out because nothing in the gallery matches them.
    """
    names = _names(metric)
    found, truth = _read(results, truth, names)
    if isinstance(found, Predictions):
        return _recognition(found, truth)
    scores = _retrieval(found, truth, names)
    _mention_short_lists(found, truth, names)
    return scores


def metric_names(scores: Mapping[str, Any]) -> list[str]:
    """The keys of the metrics, as opposed to those of counts and parts."""
    return [key for key, value in scores.items() if isinstance(value, float)]


def search_depth(truth: Truth, k: int, *, same_set: bool) -> int:
    """`k`, raised so that a benchmark's own metrics are exact, and so that `k` results remain once junk is out."""
    if truth.protocol != "plain":
        k = max(k, *(_depth(truth, name) for name in PROTOCOLS[truth.protocol]))
    return k + (0 if truth.junk is None else int(truth.junk.sizes.max()) - same_set)


def _depth(truth: Truth, name: str) -> int:
    return int(truth.relevant.max()) if name == "map@r" else parse_metric(name)[1]


def _mention_short_lists(found: Results, truth: Truth, names: Sequence[str]) -> None:
    """A name such as `map@100` says how many results it needs, and these two do not."""
    longest = int(found.places.max(initial=-1)) + 1
    for name in sorted({"map", "map@r"} & set(names or PROTOCOLS[truth.protocol])):
        queries, _ = _hits(found, _truth_rows(found.query_ids, truth), truth, WHOLE)
        listed = np.bincount(queries, minlength=len(truth.relevant))
        answered = positions(truth.query_ids, found.query_ids) >= 0
        short = truth.scored & answered & (listed < truth.relevant) & ((name == "map") | (longest < truth.relevant))
        if short.any():
            fix = "the gallery's size" if name == "map" else f"{_depth(truth, name)} or more"
            say(
                f"The lists hold {longest:,} results, too few for an exact {name} of {short.sum():,} queries: "
                f"matches beyond them count as misses. Search with --k set to {fix}."
            )


def score_ranking(
    ranking: Ranking, query_ids: Column, gallery_ids: Column, truth: Truth, metric: Metrics = None
) -> dict[str, Any]:
    """`score` for a ranking in memory."""
    names, found = _names(metric), Results.from_ranking(ranking, query_ids, gallery_ids)
    _check_task(found, truth, names)
    return _retrieval(found, truth, names)


def per_query(results: PathLike | Results, truth: PathLike | Truth, metric: str = "map@100") -> Floats:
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


def _read(
    results: PathLike | Results | Predictions, truth: PathLike | Truth, names: list[str]
) -> tuple[Results | Predictions, Truth]:
    found = results if isinstance(results, Results | Predictions) else read_results(results)
    truth = truth if isinstance(truth, Truth) else read_truth(truth)
    _check_task(found, truth, names)
    return reconciled(found, truth)


def _check_task(found: Results | Predictions, truth: Truth, names: list[str]) -> None:
    task = "recognition" if isinstance(found, Predictions) else "retrieval"
    if task != truth.task:
        raise UserError(f"These are {task} results, but the truth is for {truth.task}. Give the {task} solution.")
    for name in names:
        if (name == "gap") != (task == "recognition"):
            raise UserError(f"The metric {name} does not apply to {task} results. Leave --metric out.")
        if name == "map" and truth.protocol != "revisited":
            raise UserError("The metric map is that of revisited Oxford and Paris. Here use map@100, map@K or map@r.")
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


def _hits(found: Results, rows: Ints, truth: Truth, depth: int) -> tuple[Ints, Ints]:
    """Each hit's row in the truth, rising, and its place from 0 once the junk is out of the ranking."""

    def among(groups: Groups, entries: Ints) -> Bools:
        return groups.holds(rows[found.queries[entries]], groups.codes(found.item_ids)[found.items[entries]])

    def slots(entries: Ints) -> Ints:
        return np.asarray(rows[found.queries[entries]] * span + found.places[entries])

    span, scored = int(found.places.max(initial=0)) + 1, truth.scored[rows][found.queries]
    keep = np.flatnonzero(scored & (truth.answers.codes(found.item_ids) >= 0)[found.items])
    keep, junk = keep[among(truth.answers, keep)], np.empty(0, np.int64)
    if truth.junk is not None:
        keep, entries = keep[~among(truth.junk, keep)], np.flatnonzero(scored)
        junk = np.sort(slots(entries[among(truth.junk, entries)]))
    # A repeated id keeps its rank, but only its first one is a hit.
    keep = keep[np.argsort(found.places[keep], kind="stable")]
    keep = keep[np.unique(found.queries[keep] * len(found.item_ids) + found.items[keep], return_index=True)[1]]
    hits = np.sort(slots(keep))
    queries, places = np.divmod(hits, span)
    places -= np.searchsorted(junk, hits) - np.searchsorted(junk, queries * span)
    return queries[places < depth], places[places < depth]


def _values(found: Results, rows: Ints, truth: Truth, names: Sequence[str]) -> dict[str, Floats]:
    """Each metric for each scored query. `rows` places the results' queries in the truth."""
    queries, places = _hits(found, rows, truth, max(parse_metric(name)[1] for name in names))
    queries, relevant = (np.cumsum(truth.scored) - 1)[queries], truth.relevant[truth.scored]
    width = int(places.max(initial=0)) + 1
    step, parts = max(1, _HITS_AT_ONCE // width), []
    for start in range(0, len(relevant), step):
        some, span = relevant[start : start + step], slice(*np.searchsorted(queries, [start, start + step]))
        hits = np.zeros((len(some), width), bool)
        hits[queries[span] - start, places[span]] = True
        parts.append([evaluate(name, hits, some, truth.protocol) for name in names])
    return dict(zip(names, np.concatenate(parts, axis=1), strict=True))


def _retrieval(found: Results, truth: Truth, names: Sequence[str]) -> dict[str, Any]:
    rows = _truth_rows(found.query_ids, truth)
    mention_spelling(found.item_ids, truth)
    values = _values(found, rows, truth, names or PROTOCOLS[truth.protocol])
    answered = rows[np.bincount(found.queries, minlength=len(rows)) > 0]
    scores = _summary(truth, answered, lambda part: {n: float(v[part[truth.scored]].mean()) for n, v in values.items()})
    for setup, graded in truth.setups.items():
        if graded.scored.any():
            means = {name: float(v.mean()) for name, v in _values(found, rows, graded, names or SETUP_METRICS).items()}
            scores[setup] = {**means, "queries": int(graded.scored.sum())}
    return scores


def _recognition(found: Predictions, truth: Truth) -> dict[str, Any]:
    rows = _truth_rows(found.query_ids, truth)
    answered = np.asarray(found.labels.is_valid())
    mention_spelling(found.labels, truth)
    correct = truth.answers.holds(rows, truth.answers.codes(found.labels))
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
    parts = {split: truth.used_as(split) for split in SPLITS}
    if truth.domains is not None:
        codes, domains = encode(truth.domains)
        parts |= dict(sorted((DOMAIN_PREFIX + name, codes == code) for code, name in enumerate(domains.to_pylist())))
    for name, members in parts.items():
        part = truth.scored & members
        if truth.relevant[part].any():
            summary[name] = {**measure(part), "queries": int(part.sum())}
    return summary
