"""The right answers: from GLDv2's solution files, or from labels."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.storage import PathLike, atomic_file, locate
from arcray.retrieval.arrays import Bools, Ints, check_ids, encode, examples, positions, text
from arcray.retrieval.files import has, read_columns, split_lists, stamp

SPLITS = ("public", "private")
_LIST_COLUMNS = {"images": "retrieval", "landmarks": "recognition"}
# What pandas and spreadsheets make of a column of whole numbers with gaps: 8815.0, 8,815, 8.8E+03, NaN, #N/A.
_MANGLED_NUMBER = r"(?i)^(\d+[.,][\d.,e+]*|nan|n/a|#.*[!?a])$"


@dataclass(frozen=True, eq=False)
class Truth:
    """An answer is right for a query if both are in one group.

    A group is a class, or one row of a solution file. So the size is queries plus answers, however large a class is.
    """

    task: str
    """`retrieval`, where answers are gallery ids, or `recognition`, where they are labels."""
    query_ids: pa.Array
    query_groups: Ints
    """-1 for a query in no group."""
    usage: pa.Array
    """For each query: public, private, ignored or null."""
    answer_ids: pa.Array
    answer_groups: Ints
    same_set: bool = False
    """Each query is also in the gallery, and is no answer to itself."""

    @cached_property
    def _encoded(self) -> tuple[Ints, pa.Array]:
        """The sorted, distinct (group, answer) pairs as single numbers, and the distinct answers."""
        codes, names = encode(self.answer_ids)
        return np.unique(self.answer_groups * len(names) + codes), names

    def codes(self, answers: pa.Array) -> Ints:
        """A number for each answer; -1 for one that is right for no query."""
        return positions(answers, self._encoded[1])

    @cached_property
    def _own_codes(self) -> Ints:
        return self.codes(self.query_ids) if self.same_set else np.full(len(self.query_ids), -1)

    def _in_group(self, queries: Ints, codes: Ints) -> Bools:
        pairs, names = self._encoded
        return np.asarray((codes >= 0) & np.isin(self.query_groups[queries] * len(names) + codes, pairs))

    def is_right(self, queries: Ints, codes: Ints) -> Bools:
        """For each pair of a query's row and an answer's code."""
        return np.asarray(self._in_group(queries, codes) & (codes != self._own_codes[queries]))

    @cached_property
    def relevant(self) -> Ints:
        """How many right answers each query has."""
        pairs, names = self._encoded
        first = self.query_groups * len(names)
        sizes = np.searchsorted(pairs, first + len(names)) - np.searchsorted(pairs, first)
        return np.asarray(sizes - self._in_group(np.arange(len(first)), self._own_codes))

    def used_as(self, usage: str) -> Bools:
        return np.asarray(pc.equal(self.usage, usage).fill_null(False))

    @cached_property
    def scored(self) -> Bools:
        """The queries that count. In recognition that includes those with no right answer: the non-landmarks."""
        return np.asarray(~self.used_as("ignored") & ((self.relevant > 0) | (self.task == "recognition")))


def truth_by_label(queries: pa.Table, gallery: pa.Table, same_set: bool = False) -> Truth:
    """Images match if their labels are equal. Both tables have `id` and `label`; a null label matches nothing."""
    groups, labels = encode(gallery["label"])
    query_ids, gallery_ids = text(queries["id"]), text(gallery["id"])
    check_ids(query_ids, "The list of queries")
    return Truth(
        "retrieval",
        query_ids,
        positions(text(queries["label"]), labels),
        pa.nulls(len(queries), pa.string()),
        gallery_ids.filter(groups >= 0),
        groups[groups >= 0],
        same_set,
    )


def write_truth(truth: Truth, path: PathLike) -> None:
    """Store `truth` as Parquet, with one row for each query and each answer."""
    path = locate(path)
    if path.suffix.lower() != ".parquet":
        raise UserError(f"{path}: a truth file is written as Parquet. End its name in .parquet.")
    queries, answers = len(truth.query_ids), len(truth.answer_ids)
    columns = {
        "role": pa.array(["query", "answer"]).take(np.repeat([0, 1], [queries, answers])),
        "id": pa.chunked_array([truth.query_ids, truth.answer_ids]),
        "group": np.concatenate([truth.query_groups, truth.answer_groups]),
        "usage": pa.chunked_array([truth.usage, pa.nulls(answers, pa.string())]),
    }
    metadata = {**stamp("truth"), "task": truth.task, "same_set": str(int(truth.same_set))}
    with atomic_file(path) as draft:
        pq.write_table(pa.table(columns, metadata=metadata), draft)


def read_truth(path: PathLike) -> Truth:
    """Read a GLDv2 retrieval or recognition solution, or a file from `write_truth`."""
    path = locate(path)
    table = read_columns(path)
    metadata = table.schema.metadata or {}
    if metadata.get(b"format") == b"arcray.truth":
        queries, answers = (table.filter(pc.equal(table["role"], role)) for role in ("query", "answer"))
        return Truth(
            metadata[b"task"].decode(),
            text(queries["id"]),
            queries["group"].to_numpy(),
            text(queries["usage"]),
            text(answers["id"]),
            answers["group"].to_numpy(),
            metadata[b"same_set"] == b"1",
        )
    columns = [name for name in _LIST_COLUMNS if has(table, ["id", name])]
    if len(columns) != 1:
        raise UserError(
            f"{path} is not a truth file: it has the columns {', '.join(table.column_names)}. Give a run's "
            "truth.parquet, or a solution with id,images,Usage (retrieval) or id,landmarks,Usage (recognition)."
        )
    return _solution(path, table, columns[0])


def _solution(path: Path, table: pa.Table, column: str) -> Truth:
    ids, cells = text(table["id"]), text(table[column])
    check_ids(ids, path)
    rows, _, answers = split_lists(pc.if_else(pc.equal(pc.utf8_lower(cells), "none"), None, cells))
    if column == "landmarks" and len(mangled := answers.filter(pc.match_substring_regex(answers, _MANGLED_NUMBER))):
        raise UserError(f"{path} has the landmark {examples(mangled)}. Write ids as plain digits, and none as empty.")
    truth = Truth(_LIST_COLUMNS[column], ids, np.arange(len(ids)), _usage(path, table), answers, rows)
    hopeless = ~truth.scored & (truth.used_as("public") | truth.used_as("private"))
    if hopeless.any():
        raise UserError(
            f"{path} lists no image for {examples(ids.filter(hopeless))}, so there is nothing to score. "
            "List the matching images, or set Usage to Ignored."
        )
    return truth


def _usage(path: Path, table: pa.Table) -> pa.Array:
    if "usage" not in table.column_names:
        if len(table.column_names) > 2:
            # A misnamed Usage column would otherwise bring the ignored queries into the score.
            raise UserError(f"{path} has the columns {', '.join(table.column_names)}. Name the third one Usage.")
        return pa.nulls(len(table), pa.string())
    usage = pc.utf8_lower(text(table["usage"]))
    unknown = positions(usage, pa.array([*SPLITS, "ignored"])) < 0
    if unknown.any():
        first = table.filter(unknown).slice(0, 1).to_pylist()[0]
        raise UserError(
            f"{path}: the Usage of '{first['id']}' is '{first['usage'] or ''}'. Use Public, Private or Ignored."
        )
    return usage
