"""One data set's search in a run folder: its truth, its rankings, and the photos and classes behind their ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.storage import Location
from arcray.core.tables import reading
from arcray.retrieval.arrays import Bools, Floats, Ints, encode, positions, text
from arcray.retrieval.bootstrap import interval
from arcray.retrieval.embeddings import META_FILE, Embeddings, open_embeddings
from arcray.retrieval.files import open_parquet
from arcray.retrieval.groups import Groups
from arcray.retrieval.results import RUN_EMBEDDINGS, RUN_RESULTS, RUN_TRUTH, Results
from arcray.retrieval.scoring import per_query
from arcray.retrieval.truth import Truth, read_truth

EARLIER = ("untrained", "before_rerank")

_BATCH_ROWS = 2**21
_MOST_DRAWS = 50_000_000


class Estimate(NamedTuple):
    """A mean over queries, with its 95% bootstrap interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats) -> "Estimate":
        # With so many queries that resampling is slow, the interval is narrow and its ends need no more digits.
        resamples = int(np.clip(_MOST_DRAWS // len(values), 400, 2000))
        return cls(float(values.mean()), *interval(values, resamples=resamples))

    @property
    def sign(self) -> int:
        """0 if the interval holds zero."""
        return (self.low > 0) - (self.high < 0)


class Classes(NamedTuple):
    """Places in `names`, or -1, for each of the truth's queries and each id in the results."""

    of_queries: Ints
    of_items: Ints
    names: pa.Array


@dataclass(frozen=True, eq=False)
class Search:
    name: str
    """Empty if the run has only one data set."""
    folder: Location
    scores: dict[str, Any]
    """This set's part of `metrics.json`."""

    @cached_property
    def truth(self) -> Truth | None:
        file = self.folder / RUN_TRUTH
        return read_truth(file) if "queries" in self.scores and file.exists() else None

    @property
    def metric(self) -> str:
        return "map" if "map" in self.scores else "map@100"

    @cached_property
    def queries(self) -> Embeddings | None:
        return self.embedded("queries")

    @cached_property
    def gallery(self) -> Embeddings | None:
        return self.embedded("gallery")

    def embedded(self, role: str) -> Embeddings | None:
        """None if the run did not need that folder, or it was deleted."""
        folder = self.folder / RUN_EMBEDDINGS / role
        return open_embeddings(folder) if (folder / META_FILE).exists() else None

    def ranking(self, name: str) -> tuple[Results, Floats] | None:
        """The results of the scored queries, in the truth's rows, and their scores. Without truth, the first ones."""
        file, truth = self.folder / RUN_RESULTS[name], self.truth
        if (name != "final" and name not in self.scores) or not file.exists():
            return None
        parts = []
        with reading(file), open_parquet(file) as parquet:
            for batch in parquet.iter_batches(_BATCH_ROWS):
                codes, distinct = encode(batch["query_id"])
                query_ids = distinct if truth is None else truth.query_ids
                rows = positions(distinct, query_ids)[codes]
                part = pa.table({"row": rows, **{column: batch[column] for column in ("rank", "id", "score")}})
                parts.append(part if truth is None else part.filter((rows >= 0) & truth.scored[rows]))
                if truth is None:
                    break
        table = pa.concat_tables(parts)
        items, item_ids = encode(table["id"])
        results = Results(query_ids, item_ids, table["row"].to_numpy(), table["rank"].to_numpy() - 1, items)
        return results, table["score"].to_numpy()

    def classes(self, gallery: Embeddings | None, item_ids: pa.Array) -> Classes:
        """A query's class is that of its first right answer: its label, or if a solution file gives none, its id."""
        assert self.truth is not None
        answers = self.truth.answers
        labels = cells(gallery, "label", answers.ids)
        order = np.lexsort((np.asarray(pc.rank(answers.ids)), np.asarray(labels.is_null())))
        groups, first = np.unique(answers.of_ids[order], return_index=True)
        titles = pc.coalesce(labels, answers.ids).take(order[first])
        codes, names = encode(pa.concat_arrays([titles, cells(gallery, "label", item_ids)]))
        # The last entry of each table is for the index -1.
        of_groups = np.full(int(max(groups.max(), answers.of_queries.max())) + 2, -1)
        of_groups[groups], own = codes[: len(groups)], codes[len(groups) :]
        listed = of_groups[np.append(answers.of_ids, -1)[positions(item_ids, answers.ids)]]
        return Classes(of_groups[answers.of_queries], np.where(own >= 0, own, listed), names)

    def gallery_of(self, item_ids: pa.Array) -> Embeddings | None:
        """Queries that are searched among themselves have one folder."""
        if self.gallery is None and self.queries and (positions(item_ids, self.queries.ids) >= 0).all():
            return self.queries
        return self.gallery


def query_scores(results: Results, truth: Truth, metric: str) -> Floats:
    """For each of the truth's queries; NaN where it is not scored."""
    values = np.full(len(truth.scored), np.nan)
    values[truth.scored] = per_query(results, truth, metric)
    return values


def among(groups: Groups | None, results: Results, entries: Ints) -> Bools:
    """Whether each of these results is in its query's group."""
    if groups is None:
        return np.zeros(len(entries), bool)
    return groups.holds(results.queries[entries], groups.codes(results.item_ids)[results.items[entries]])


def cells(images: Embeddings | None, column: str, ids: pa.Array) -> pa.Array:
    """The label or path of each id; null where it is not known."""
    if images is None or column not in images.columns:
        return pa.nulls(len(ids), pa.string())
    rows = positions(text(ids), images.ids)
    return images.column(column).take(pa.array(rows, mask=rows < 0))
