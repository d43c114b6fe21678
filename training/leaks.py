"""Finds the queries that have a copy among the training photos or their own right answers, and scores the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.progress import say
from arcray.datasets.copies import MOST_COMPARED, SMALL_SET, originals, read_marks
from arcray.datasets.manifest import IMAGE_COLUMNS
from arcray.retrieval.arrays import Bools, Ints, encode, positions, text
from arcray.retrieval.results import Results
from arcray.retrieval.scoring import LEAKED, WITHOUT_LEAKED, score
from arcray.retrieval.truth import Truth

_QUERY, _GALLERY, _TRAIN = range(3)
_FIRST_RESULTS = 2
_MOST_PARTNERS = 32


def find_leaks(
    results: Results, truth: Truth, queries: pa.Table, gallery: pa.Table, trained: Sequence[pa.Table]
) -> dict[str, str]:
    """Return the id of each scored query that has a copy, and say where that is. The tables have id, path and label."""
    queries = queries.filter(positions(queries["id"], truth.query_ids.filter(truth.scored)) >= 0)
    tables = [queries, gallery, *trained]
    total = sum(map(len, tables))
    if total > SMALL_SET:
        tables = _likeliest(results, queries, gallery, trained)
    photos = pa.concat_tables(table.select(IMAGE_COLUMNS) for table in tables).combine_chunks()
    roles = np.repeat(np.arange(len(tables)).clip(max=_TRAIN), list(map(len, tables)))
    if len(photos) < total:
        say("The data is large, so copies of queries are looked for among their first results and their own labels.")
    files, paths = encode(photos["path"])  # the gallery may be the queries, or the training photos
    original = originals(read_marks(pa.chunked_array([paths]))[files], encode(photos["label"])[0].astype(np.int64))

    ids = text(photos["id"])
    asked = np.flatnonzero(roles == _QUERY)
    leaks = {}
    rows, copies = _copies(original, asked, np.flatnonzero(roles == _GALLERY))
    right = _are_answers(truth, ids.take(rows), ids.take(copies))
    for query, copy in zip(ids.take(rows[right]).to_pylist(), ids.take(copies[right]).to_pylist(), strict=True):
        leaks[query] = f"a copy of the gallery photo {copy}"
    rows, copies = _copies(original, asked, np.flatnonzero(roles == _TRAIN))
    for query, copy in zip(ids.take(rows).to_pylist(), ids.take(copies).to_pylist(), strict=True):
        leaks[query] = f"a copy of the training photo {copy}"
    return dict(sorted(leaks.items()))


def _likeliest(results: Results, queries: pa.Table, gallery: pa.Table, trained: Sequence[pa.Table]) -> list[pa.Table]:
    """`MOST_COMPARED` photos: queries with their first results, where a copy would rank, then those of their labels."""
    same_set = queries["path"].equals(gallery["path"])
    queries = queries.slice(0, MOST_COMPARED // (1 if same_set else 1 + _FIRST_RESULTS))
    kept = positions(results.query_ids, text(queries["id"])) >= 0
    first = results.item_ids.take(results.items[kept[results.queries] & (results.places < _FIRST_RESULTS)])
    tables = [queries, gallery.filter(positions(gallery["id"], pc.unique(first)) >= 0)]
    room = MOST_COMPARED - len(queries) - (0 if same_set else len(tables[1]))
    for table in trained:
        ranked = pc.is_in(table["path"], pc.unique(tables[1]["path"]))  # these are decoded anyway
        own_label = pc.is_in(table["label"], pc.unique(queries["label"]).drop_null())
        others = table.filter(pc.and_not(own_label, ranked)).slice(0, room)
        tables += [table.filter(ranked), others]
        room -= len(others)
    return tables


def _copies(original: Ints, rows: Ints, among: Ints) -> tuple[Ints, Ints]:
    """Pairs of one of `rows` and a copy of it in `among`. A blank photo may have thousands, so each gets a few."""
    among = among[np.argsort(original[among], kind="stable")]
    starts = np.searchsorted(original[among], original[rows])
    counts = np.searchsorted(original[among], original[rows], "right") - starts
    which, offsets = np.nonzero(np.arange(_MOST_PARTNERS) < counts[:, None])
    return rows[which], among[starts[which] + offsets]


def _are_answers(truth: Truth, query_ids: pa.Array, gallery_ids: pa.Array) -> Bools:
    """Whether finding each gallery photo earns its query something. Junk, such as the query itself, does not."""
    rows = positions(query_ids, truth.query_ids)
    right = truth.answers.holds(rows, truth.answers.codes(gallery_ids))
    return right if truth.junk is None else right & ~truth.junk.holds(rows, truth.junk.codes(gallery_ids))


def leak_scores(results: Results, truth: Truth, leaks: Mapping[str, str], metrics: Sequence[str]) -> dict[str, Any]:
    """How many queries leaked and, if some did and some did not, the `metrics` of the others."""
    leaked = positions(truth.query_ids, pa.array(list(leaks), pa.string())) >= 0
    others = replace(truth, usage=pc.if_else(leaked, "ignored", truth.usage))
    if not leaks or not others.scored.any():
        return {LEAKED: len(leaks)}
    scores = score(results, others, metrics)
    return {LEAKED: len(leaks), WITHOUT_LEAKED: {key: scores[key] for key in (*metrics, "queries")}}


def leak_warning(scores: Mapping[str, Any]) -> str:
    """What to tell the user about scores with leaked queries."""
    return (
        f"The split leaks: {scores[LEAKED]:,} of {scores['queries']:,} queries have a copy or near-copy among the "
        "training photos or their right answers, so the scores read too high."
    )
