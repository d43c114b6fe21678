"""Reading result files: ranked lists from a search, and predictions from recognition."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import PathLike, locate
from arcray.retrieval.arrays import Column, Floats, Ints, check_ids, encode, examples, text
from arcray.retrieval.files import has, numbers, read_columns, split_lists
from arcray.retrieval.ranking import Ranking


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


def read_results(path: PathLike) -> Results | Predictions:
    path = locate(path)
    table = read_columns(path)
    if "usage" in table.column_names or has(table, ["role", "group"]):
        raise UserError(f"{path} is a truth file. Give the results first and the truth second.")
    if not len(table):
        raise UserError(f"{path} holds no results.")
    if has(table, ["query_id", "rank", "id"]):
        return _ranks(path, table)
    if has(table, ["id", "images"]):
        queries, places, words = split_lists(text(table["images"]))
        items, item_ids = encode(words)
        return Results(_query_ids(path, table), item_ids, queries, places, items)
    if has(table, ["id", "landmarks"]):
        # The label is all that precedes the last word.
        cells = text(table["landmarks"]).fill_null("")
        parts = pc.extract_regex(cells, r"^\s*(?P<label>.*?)\s*(?P<confidence>\S*)\s*$")
        return _predictions(path, table, pc.struct_field(parts, "label"), pc.struct_field(parts, "confidence"))
    if has(table, ["id", "label", "confidence"]):
        return _predictions(path, table, text(table["label"]), text(table["confidence"]))
    raise UserError(
        f"{path} is not a result file: it has the columns {', '.join(table.column_names)}. "
        "Search results have id,images or query_id,rank,id; recognition has id,landmarks or id,label,confidence."
    )


def _query_ids(path: Path, table: pa.Table) -> pa.Array:
    ids = text(table["id"])
    check_ids(ids, path)
    return ids


def _ranks(path: Path, table: pa.Table) -> Results:
    (queries, query_ids), (items, item_ids) = encode(table["query_id"]), encode(table["id"])
    if (blank := np.flatnonzero((queries < 0) | (items < 0))).size:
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


def _predictions(path: Path, table: pa.Table, labels: pa.Array, confidence: pa.Array) -> Predictions:
    ids = _query_ids(path, table)
    answered, rated = (np.asarray(pc.not_equal(cells, "").fill_null(False)) for cells in (labels, confidence))
    several = np.asarray(pc.match_substring_regex(labels, r"^\d+\s+[-+.\deE]+\s+\d+(\s|$)").fill_null(False))
    if (wrong := (answered != rated) | several).any():
        raise UserError(
            f"{path}: the prediction for {examples(ids.filter(wrong))} must be one label and its confidence, "
            "such as '8815 0.93', or empty."
        )
    values = numbers(pc.if_else(answered, confidence, "0"), pa.float64(), ids, f"{path}: the confidence")
    return Predictions(ids, pc.if_else(answered, labels, None), np.asarray(values))
