"""Reading result files: ranked lists from a search, and predictions from recognition."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, PathLike
from arcray.core.tables import source_of
from arcray.retrieval import columns
from arcray.retrieval.arrays import Column, Floats, Ints, check_ids, encode, examples, text
from arcray.retrieval.files import numbers
from arcray.retrieval.ranking import Ranking

RUN_RESULTS = {
    "untrained": "results-untrained.parquet",
    "before_rerank": "results-before-rerank.parquet",
    "final": "results.parquet",
}
"""What a run keeps for each data set. The earlier two have their scores under the same keys in `metrics.json`."""
RUN_TRUTH, RUN_EMBEDDINGS = "truth.parquet", "embeddings"
RUN_LEAKS = "leaked.csv"

_HEADERS = {
    "query_id": columns.QUERY_HEADERS,
    "rank": ["rank"],
    "id": columns.ANSWER_HEADERS,
    **columns.LIST_HEADERS,
    "label": ["label"],
    "confidence": ["confidence"],
}
# A comma before three digits could separate thousands, unless a lone 0 precedes it.
_DECIMAL_COMMA = r"^(?:(-?0),(\d+)|(-?\d+),(\d\d?|\d{4,}))$"


@dataclass(frozen=True, eq=False)
class Results:
    """One entry for each result: `query_ids[queries[n]]` has `item_ids[items[n]]` in `places[n]`, counted from 0."""

    query_ids: pa.Array
    item_ids: pa.Array
    queries: Ints
    places: Ints
    items: Ints

    @classmethod
    def from_ranking(cls, ranking: Ranking, query_ids: Column, gallery_ids: Column) -> "Results":
        if len(query_ids) != len(ranking.rows):
            raise ValueError(f"{len(query_ids)} query ids came with a ranking of {len(ranking.rows)} queries")
        queries, places = np.indices(ranking.rows.shape).reshape(2, -1)
        return cls(text(query_ids), text(gallery_ids), queries, places, ranking.rows.reshape(-1))


@dataclass(frozen=True, eq=False)
class Predictions:
    """A label and a confidence for each query. The label is null where the query has no answer."""

    query_ids: pa.Array
    labels: pa.Array
    confidence: Floats


def read_results(spec: PathLike) -> Results | Predictions:
    source = source_of(spec)
    path, kind = source.path, columns.own_metadata(source).get("format")
    misplaced = UserError(f"{path} is a truth file. Give the results first and the truth second.")
    if kind == "arcray.truth" or path.suffix.lower() == ".pkl":
        raise misplaced
    if kind == "arcray.results" and not source.options:
        return _ranks(path, _filled(path, columns.read_own(path, ["query_id", "rank", "id"])))
    file = columns.open_table(source, _HEADERS)
    if "usage" in file.names:
        raise misplaced
    forms = {
        ("query_id", "rank", "id"): _ranks,
        ("id", "images"): _lists,
        ("id", "landmarks"): _landmarks,
        ("id", "label", "confidence"): _labels,
    }
    for roles, read in forms.items():
        if file.has(*roles):
            return read(path, _filled(path, file.read(*roles)))
    raise UserError(
        f"{path} is not a result file: it has the columns {file.listed}. Search results have id,images or "
        "query_id,rank,id; recognition has id,landmarks or id,label,confidence. To use other headers, name them: "
        f"'{path}#id=HEADER,images=HEADER'."
    )


def _filled(path: Location, table: pa.Table) -> pa.Table:
    if not len(table):
        raise UserError(f"{path} holds no results.")
    return table


def _lists(path: Location, table: pa.Table) -> Results | Predictions:
    queries, places, words = columns.listed_ids(table["images"])
    items, item_ids = encode(words)
    return Results(_query_ids(path, table), item_ids, queries, places, items)


def _landmarks(path: Location, table: pa.Table) -> Predictions:
    # The label is all that precedes the last word.
    parts = pc.extract_regex(text(table["landmarks"]), r"(?s)^(?P<label>.*?)\s*(?P<confidence>\S*)$")
    return _predictions(path, table, pc.struct_field(parts, "label"), pc.struct_field(parts, "confidence"))


def _labels(path: Location, table: pa.Table) -> Predictions:
    return _predictions(path, table, text(table["label"]), text(table["confidence"]))


def _query_ids(path: Location, table: pa.Table) -> pa.Array:
    ids = text(table["id"])
    check_ids(ids, path)
    return ids


def _ranks(path: Location, table: pa.Table) -> Results:
    (queries, query_ids), (items, item_ids) = encode(table["query_id"]), encode(table["id"])
    no_query, no_item = (pc.index(ids, "").as_py() for ids in (query_ids, item_ids))
    if (blank := np.flatnonzero((queries == no_query) | (items == no_item))).size:
        raise UserError(f"{path}: row {blank[0] + 1:,} lacks its query_id or id. Fill it in or remove the row.")
    ranks = numbers(table["rank"].combine_chunks(), pa.int64(), table["query_id"], f"{path}: the rank")
    places = np.asarray(ranks) - 1
    counts = np.bincount(queries)
    wrong = (places < 0) | (places >= counts[queries])
    if not wrong.any():
        slots = (np.cumsum(counts) - counts)[queries] + places
        wrong = np.bincount(slots)[slots] > 1
    if wrong.any():
        named = examples(query_ids.take(np.unique(queries[wrong])))
        raise UserError(f"{path}: the ranks of query {named} must run 1, 2, 3, ... with no gap or repeat.")
    return Results(query_ids, item_ids, queries, places, items)


def _predictions(path: Location, table: pa.Table, labels: pa.Array, confidence: pa.Array) -> Predictions:
    ids = _query_ids(path, table)
    answered, rated = (np.asarray(pc.not_equal(cells, "").fill_null(False)) for cells in (labels, confidence))
    several = np.asarray(pc.match_substring_regex(labels, r"^\d+\s+[-+.\deE]+\s+\d+(\s|$)").fill_null(False))
    if (wrong := (answered != rated) | several).any():
        raise UserError(
            f"{path}: the prediction for {examples(ids.filter(wrong))} must be one label and its confidence, "
            "such as '8815 0.93', or empty."
        )
    confidence = pc.replace_substring_regex(confidence, _DECIMAL_COMMA, r"\1\3.\2\4")
    values = numbers(pc.if_else(answered, confidence, "0"), pa.float64(), ids, f"{path}: the confidence")
    return Predictions(ids, pc.if_else(answered, labels, None), np.asarray(values))
