"""The right answers: from labels, GLDv2's solution files, or revisited Oxford and Paris."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.progress import say, visible
from arcray.core.revisited import read_ground_truth
from arcray.core.storage import Location, PathLike, atomic_file, locate
from arcray.core.tables import Source, TableFile, source_of
from arcray.retrieval import columns
from arcray.retrieval.arrays import Bools, Ints, check_ids, encode, examples, positions, text
from arcray.retrieval.groups import Groups

SPLITS = ("public", "private")
_TASKS = {"images": "retrieval", "landmarks": "recognition"}
_HEADERS = {"query_id": columns.QUERY_HEADERS, "id": columns.ANSWER_HEADERS, **columns.LIST_HEADERS, "usage": ["usage"]}
# What pandas and spreadsheets make of a column of whole numbers with gaps: 8815.0, 8,815, 8.8E+03, NaN, #N/A.
_MANGLED_NUMBER = r"(?i)^(\d+[.,][\d.,e+]*|nan|n/a|#.*[!?a])$"
_USAGE_WORD = r"(?i)^(public|private|ignored?|junk)$"
_GRADE = (
    r"(?i)^([-+]?[\d.,]+|[^\pL\d]|true|false|yes|no|y|n|x|good|ok|bad|easy|hard|right|wrong|same|different|unsure|maybe"
    r"|(in)?correct|((not?|non)[ _-]?|ir|mis)?(relevant|match)|pos\w*|neg\w*|train|test|val\w*)$"
)
_GRADED_LISTS = ("junk", "ignore", "ignored", "easy", "hard", "negatives")
_GRADE_HEADER = re.compile(r"(is_)?(relevan(t|ce)|rel|match|correct|grade|judge?ment|verdict)")
_REMARKS = re.compile("remark|note|comment|(^|_)date($|_)")
_GROUPS = {"answers": "answer", "junk": "junk", "hard": "hard"}


@dataclass(frozen=True, eq=False)
class Truth:
    task: str
    """`retrieval`, where answers are gallery ids, or `recognition`, where they are labels."""
    query_ids: pa.Array
    answers: Groups
    """A group is a class, or one row of a solution file."""
    usage: pa.Array
    """For each query: public, private, ignored or null."""
    junk: Groups | None = None
    """Taken out of a query's ranking, as neither right nor wrong. One case is the query itself."""
    hard: Groups | None = None
    """Those of the answers that revisited Oxford and Paris grade as hard."""
    domains: pa.Array | None = None
    protocol: str = "plain"
    """A key of `metrics.PROTOCOLS`."""

    @cached_property
    def relevant(self) -> Ints:
        """How many right answers each query has."""
        return self.answers.sizes - (0 if self.junk is None else self.answers.shared_with(self.junk))

    def used_as(self, usage: str) -> Bools:
        return np.asarray(pc.equal(self.usage, usage).fill_null(False))

    @cached_property
    def scored(self) -> Bools:
        """The queries that count. In recognition that includes those with no right answer: the non-landmarks."""
        return np.asarray(~self.used_as("ignored") & ((self.relevant > 0) | (self.task == "recognition")))

    @property
    def setups(self) -> dict[str, "Truth"]:
        """Easy, Medium and Hard, where answers are graded. A grade that does not count is junk."""
        if self.hard is None or self.junk is None:
            return {}
        is_easy = ~self.hard.holds(self.answers.of_ids, self.hard.codes(self.answers.ids))
        easy = replace(self.answers, ids=self.answers.ids.filter(is_easy), of_ids=self.answers.of_ids[is_easy])
        return {
            "easy": replace(self, answers=easy, junk=_together(self.junk, self.hard), hard=None),
            "medium": replace(self, hard=None),
            "hard": replace(self, answers=self.hard, junk=_together(self.junk, easy), hard=None),
        }


def _together(first: Groups, second: Groups) -> Groups:
    ids, groups = pa.concat_arrays([first.ids, second.ids]), np.concatenate([first.of_ids, second.of_ids])
    return Groups(first.of_queries, ids, groups)


def truth_by_label(queries: pa.Table, gallery: pa.Table, same_set: bool = False, protocol: str = "plain") -> Truth:
    """Images match if their labels are equal. Both tables have `id` and `label`; a null label matches nothing.

    Images of the query's `sequence`, if there is such a column, are junk. Queries may have a `domain` and a `usage`.
    """
    ids = text(queries["id"])
    check_ids(ids, "The list of queries")
    junk = Groups.by_key(ids, ids, ids) if same_set else None
    if "sequence" in queries.column_names and "sequence" in gallery.column_names:
        junk = Groups.by_key(queries["sequence"], gallery["id"], gallery["sequence"])
    usage, domains = (text(queries[name]) if name in queries.column_names else None for name in ("usage", "domain"))
    usage = pa.nulls(len(ids), pa.string()) if usage is None else usage
    answers = Groups.by_key(queries["label"], gallery["id"], gallery["label"])
    return Truth("retrieval", ids, answers, usage, junk, domains=domains, protocol=protocol)


def write_truth(truth: Truth, path: PathLike) -> None:
    """Store `truth` as Parquet, with one row for each query, each answer, and each junk or hard image."""
    path = locate(path)
    if path.suffix.lower() != ".parquet":
        raise UserError(f"{path}: a truth file is written as Parquet. End its name in .parquet.")
    rows = {"query": {"id": truth.query_ids, "group": truth.answers.of_queries, "usage": truth.usage}}
    if truth.domains is not None:
        rows["query"]["domain"] = truth.domains
    for field, role in _GROUPS.items():
        if groups := getattr(truth, field):
            rows[role] = {"id": groups.ids, "group": groups.of_ids}
            rows["query"][_group_column(role)] = groups.of_queries
    parts = [pa.table({"role": pa.repeat(role, len(cells["id"])), **cells}) for role, cells in rows.items()]
    stamp = {"format": "arcray.truth", "format_version": str(columns.TRUTH_VERSION)}
    table = pa.concat_tables(parts, promote_options="default")
    with atomic_file(path) as draft, draft.open("wb") as file:
        pq.write_table(table.replace_schema_metadata(stamp | {"task": truth.task, "protocol": truth.protocol}), file)


def _group_column(role: str) -> str:
    return "group" if role == "answer" else f"{role}_group"


def read_truth(spec: PathLike | Source) -> Truth:
    """Read a table of right answers, a gnd_*.pkl, or a file from `write_truth`."""
    source = source_of(spec)
    metadata, path = columns.own_metadata(source), source.path
    if metadata.get("format") == "arcray.truth":
        source.allow(())
        return _stored(columns.read_own(path), dict(metadata))
    if path.suffix.lower() == ".pkl":
        source.allow(())
        return _revisited(path)
    file = columns.open_table(source, _HEADERS)
    if "rank" in file.names:
        raise UserError(f"{path} is a result file. Give the results first and the truth second.")
    lists = [name for name in _TASKS if file.has("id", name)]
    if len(lists) != 1 and not file.has("query_id", "id"):
        raise UserError(
            f"{path} is not a truth file: it has the columns {file.listed}. Give a data set, a run's truth.parquet, "
            "or a solution with id,images,Usage (retrieval), id,landmarks,Usage (recognition) or query_id,id (a row "
            f"for each match). To use other headers, name them: '{path}#id=HEADER,images=HEADER'."
        )
    if not file.has("usage") and "usage" not in source.options:
        _check_other_columns(file)
    return _solution(file, lists[0]) if lists else _pairs(file)


def _check_other_columns(file: TableFile) -> None:
    """Pass over remarks, but not a misnamed Usage or a grade, which would bring the wrong rows into the score."""
    others = []
    for name, column in file.unused_columns():
        others.append(name)
        cells = pc.unique(column.filter(pc.not_equal(column, "")))  # a tick's opposite is an empty cell
        has_usage = pc.any(pc.match_substring_regex(cells, _USAGE_WORD)).as_py()
        is_grade = not _REMARKS.search(name) and pc.all(pc.match_substring_regex(cells, _GRADE)).as_py()
        if has_usage or is_grade or name in _GRADED_LISTS or _GRADE_HEADER.fullmatch(name):
            raise UserError(
                f"{file.path} has the column {name}, with values such as {examples(cells)}, which may say what counts. "
                f"If it is the Usage, give '{file.path}#usage={name}'. If every row counts, end with #usage=."
            )
    if others:
        say(visible(f"{file.path}: every row counts, and these columns are not used: {', '.join(others):.500}."))


def _stored(table: pa.Table, metadata: dict[str, str]) -> Truth:
    def rows(role: str) -> pa.Table:
        return table.filter(pc.equal(table["role"], role))

    queries, names = rows("query"), table.column_names
    ids, domains = text(queries["id"]), text(queries["domain"]) if "domain" in names else None
    groups = {
        field: Groups(queries[_group_column(role)].to_numpy(), text(rows(role)["id"]), rows(role)["group"].to_numpy())
        for field, role in _GROUPS.items()
        if _group_column(role) in names
    }
    if metadata.get("same_set") == "1":  # how version 1 says that each query is its own junk
        groups["junk"] = Groups.by_key(ids, ids, ids)
    answers, usage, protocol = groups["answers"], text(queries["usage"]), metadata.get("protocol", "plain")
    return Truth(metadata["task"], ids, answers, usage, groups.get("junk"), groups.get("hard"), domains, protocol)


def _revisited(path: Location) -> Truth:
    found = read_ground_truth(path)
    images, count = pa.array(found.images), len(found.queries)

    def graded(grade: str) -> Groups:
        lists = pa.array(found.grades[grade], pa.list_(pa.int64()))
        return Groups(np.arange(count), images.take(lists.flatten()), pc.list_parent_indices(lists).to_numpy())

    answers, usage = _together(graded("easy"), graded("hard")), pa.nulls(count, pa.string())
    return Truth(
        "retrieval", pa.array(found.queries), answers, usage, graded("junk"), graded("hard"), None, "revisited"
    )


def _solution(file: TableFile, column: str) -> Truth:
    path, table = file.path, file.read()
    ids, cells = text(table["id"]), text(table[column])
    check_ids(ids, path)
    rows, _, answers = columns.listed_ids(pc.if_else(pc.equal(pc.utf8_lower(cells), "none"), None, cells))
    if column == "landmarks" and len(mangled := answers.filter(pc.match_substring_regex(answers, _MANGLED_NUMBER))):
        raise UserError(f"{path} has the landmark {examples(mangled)}. Write ids as plain digits, and none as empty.")
    truth = Truth(_TASKS[column], ids, Groups(np.arange(len(ids)), answers, rows), _usage(path, table, ids))
    hopeless = ~truth.scored & (truth.used_as("public") | truth.used_as("private"))
    if hopeless.any():
        raise UserError(
            f"{path} lists no image for {examples(ids.filter(hopeless))}, so there is nothing to score. "
            "List the matching images, or set Usage to Ignored."
        )
    return truth


def _pairs(file: TableFile) -> Truth:
    table = file.read()
    rows, ids = encode(table["query_id"])
    check_ids(ids, file.path)
    usage, first = _usage(file.path, table, text(table["query_id"])), np.unique(rows, return_index=True)[1]
    if (mixed := np.asarray(pc.not_equal(usage, usage.take(first[rows])).fill_null(False))).any():
        raise UserError(f"{file.path}: the rows of {examples(ids.take(np.unique(rows[mixed])))} differ in Usage.")
    listed = np.asarray(pc.not_equal(table["id"], ""))
    answers = Groups(np.arange(len(ids)), text(table["id"]).filter(listed), rows[listed])
    return Truth("retrieval", ids, answers, usage.take(first))


def _usage(path: Location, table: pa.Table, ids: pa.Array) -> pa.Array:
    if "usage" not in table.column_names:
        return pa.nulls(len(table), pa.string())
    usage = pc.utf8_lower(text(table["usage"]))
    if (unknown := np.flatnonzero(positions(usage, pa.array([*SPLITS, "ignored"])) < 0)).size:
        query, written = ids[unknown[0]].as_py(), table["usage"][unknown[0]].as_py()
        raise UserError(f"{path}: the Usage of {query!r} is {written!r}. Use Public, Private or Ignored.")
    return usage
