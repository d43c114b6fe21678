"""Reading a set of embeddings: a folder that `arcray embed` wrote, a stored index, or Parquet from any other tool."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from arcray.core.errors import UserError, suggest
from arcray.core.progress import say
from arcray.core.storage import Location, PathLike, concurrently, locate, read_record
from arcray.retrieval.arrays import Floats, Ints, check_ids, encode, examples, text
from arcray.retrieval.files import open_parquet
from arcray.retrieval.index_files import INDEX_FILE, TABLE, IndexVectors, read_index
from arcray.retrieval.part_errors import check_present
from arcray.retrieval.vectors import ParquetVectors, read_into

META_FILE = "_meta.json"
SKIPPED_FILE = "_skipped.csv"
SKIPPED_KEY = b"arcray.skipped"
"""A part's Parquet metadata holds [id, reason] for its skipped images, so that both appear in one atomic write."""
ARRIVING, LEAVING = "arriving", "leaving"
"""While an update is swapped in, the record lists under these keys the files that do not count."""


@dataclass(frozen=True)
class Meta:
    """What `_meta.json` says. Files from other tools have the defaults."""

    model: str | None = None
    inputs: str | None = None
    rerank: str = "none"
    members: tuple[int, ...] = ()
    """The width of each member of a concatenated ensemble."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Meta":
        return cls(
            record.get("model"), record.get("inputs"), record.get("rerank", "none"), (*record.get("members", ()),)
        )


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Ids and labels in memory; the vectors stay on disk."""

    path: Location
    meta: Meta
    vectors: ParquetVectors | IndexVectors
    ids: pa.Array
    labels: pa.Array | None
    skipped: pa.Table
    """`id` and `reason` of the images that have no vector."""
    columns: tuple[str, ...] = ("id",)
    """What `column` can read: `id`, and where there are any, `label`, `path` and the manifest's other columns."""
    _read: dict[str, pa.Array] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        return self.vectors.count

    @property
    def dim(self) -> int:
        return self.vectors.dim

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        """float32 unit vectors of the rows [start:stop]."""
        rows = range(self.count)[start:stop]
        return read_into(np.empty((len(rows), self.dim), np.float32), self.vectors, rows.start)

    def column(self, name: str) -> pa.Array:
        """A column as text, null where a row has no value."""
        if name not in self.columns:
            raise UserError(f"{self.path} has no column '{name}'. {suggest(name, self.columns)}")
        if name in ("id", "label"):
            return self.ids if name == "id" else self.labels
        if name not in self._read:
            self._read[name] = text(read_column(self.vectors, name))
        return self._read[name]

    @cached_property
    def label_groups(self) -> Ints:
        """A number below `count` for each row, which it shares with the others of its label, if it has one."""
        codes, names = encode(self.labels)
        return np.where(codes < 0, len(names) + np.cumsum(codes < 0) - 1, codes)

    def same_set(self, other: "Embeddings") -> bool:
        """Whether both are the same files, or were embedded from the same images."""
        if [file.resolve() for file in self.vectors.files] == [file.resolve() for file in other.vectors.files]:
            return True
        same_inputs = self.meta.inputs is not None and self.meta.inputs == other.meta.inputs
        if isinstance(self.vectors, IndexVectors) != isinstance(other.vectors, IndexVectors):
            return same_inputs and self.count == other.count  # an index that was kept in step has an order of its own
        return same_inputs and self.ids.equals(other.ids) and self.labels == other.labels

    def require_labels(self) -> pa.Array:
        if self.labels is None:
            raise UserError(f"{self.path} has no labels. Give --train the embeddings of labelled photos.")
        if self.labels.null_count:
            unlabelled = examples(self.ids.filter(self.labels.is_null()))
            raise UserError(f"{self.path} has no label for {unlabelled}. Every row of --train needs one.")
        return self.labels


def open_embeddings(path: PathLike) -> Embeddings:
    """Open and check a folder of Parquet files, or one such file, or an index."""
    path = locate(path)
    if (path / INDEX_FILE).exists():
        return open_index(path)
    record = _finished_record(path)
    while True:  # until no update was swapped in meanwhile
        try:
            opened = _open_parts(path, record)
        except UserError:
            if (latest := _finished_record(path)) == record:
                raise
        else:
            if (latest := _finished_record(path)) == record:
                return opened
        record = latest


def _open_parts(path: Location, record: Mapping[str, Any]) -> Embeddings:
    ignored = {*record.get(ARRIVING, ()), *record.get(LEAVING, ())}
    files = tuple(file for file in _parquet_files(path) if file.name not in ignored)
    parts = concurrently(_read_part, files)
    ids = text(pa.chunked_array([part.ids for part in parts]))
    if record and record.get("count") != len(ids):
        raise UserError(
            f"{path} holds {len(ids):,} embeddings, but {META_FILE} records {record.get('count')}: "
            "files were added or removed. Embed into a new folder."
        )
    if not len(ids):
        raise UserError(f"{path} holds no embeddings.")
    check_ids(ids, path)
    labels = text(pa.chunked_array([part.labels for part in parts]))
    dim = next(part.dim for part in parts if len(part.ids))
    vectors = ParquetVectors(files, tuple(len(part.ids) for part in parts), dim)
    if not record:
        # Reading checks each vector. Our own writer has done so already, which spares a pass over many gigabytes.
        deque(vectors.blocks(0, vectors.count), maxlen=0)
    skipped = [entry for part in parts for entry in part.skipped]
    return _assembled(path, record, vectors, ids, labels, skipped, [name for part in parts for name in part.columns])


def open_index(path: Location) -> Embeddings:
    record, vectors = read_index(path)
    ids, labels = (text(read_column(vectors, name)) for name in ("id", "label"))
    return _assembled(path, record, vectors, ids, labels, [], record.get("columns", ()))


def read_column(vectors: ParquetVectors | IndexVectors, name: str, kind: pa.DataType | None = None) -> pa.ChunkedArray:
    """A column of the rows that `vectors` holds, as text or as `kind`. It is null in files that lack it."""
    kind = kind or pa.string()

    def read(file: Location) -> pa.Array:
        try:
            with open_parquet(file) as parquet:
                if name not in parquet.schema_arrow.names:
                    return pa.nulls(parquet.metadata.num_rows, kind)
                return parquet.read([name])[name].cast(kind).combine_chunks()
        except (OSError, pa.ArrowException) as error:
            check_present(file)
            raise UserError(f"Cannot read the column {name} of {file}: {error}") from error

    if isinstance(vectors, ParquetVectors):
        return pa.chunked_array(concurrently(read, vectors.files), kind)
    return pa.chunked_array(concurrently(read, vectors.paths(TABLE)), kind).filter(vectors.live)


def _assembled(
    path: Location,
    record: Mapping[str, Any],
    vectors: ParquetVectors | IndexVectors,
    ids: pa.Array,
    labels: pa.Array,
    skipped: list[list[str]],
    columns: Sequence[str],
) -> Embeddings:
    known = labels if labels.null_count < len(labels) else None
    names = tuple(name for name in dict.fromkeys(["id", *columns]) if name != "label" or known is not None)
    skipped_table = pa.table({"id": text([s[0] for s in skipped]), "reason": text([s[1] for s in skipped])})
    return Embeddings(path, Meta.of(record), vectors, ids, known, skipped_table, names)


def open_together(paths: Sequence[PathLike]) -> list[Embeddings]:
    """Open sets that will be compared with each other. A set that is given twice comes back as one object."""
    opened: dict[Location, Embeddings] = {}
    for path in map(locate, paths):
        if path not in opened:
            new = open_embeddings(path)
            check_comparable([*opened.values(), new])
            same = [place for place, old in opened.items() if old.same_set(new)]
            # Of an index and the folder that it was built from, the index is the one to search.
            chosen = opened[same[0]] if same else new
            if same and isinstance(new.vectors, IndexVectors):
                chosen = replace(new, skipped=chosen.skipped)
            opened |= dict.fromkeys([*same, path], chosen)
            if len(new.skipped):
                say(f"{path} has no embedding for {examples(new.skipped['id'])}; {SKIPPED_FILE} there says why.")
    return [opened[locate(path)] for path in paths]


def check_comparable(sets: Sequence[Embeddings]) -> None:
    for other in sets[1:]:
        if other.dim != sets[0].dim:
            raise UserError(
                f"{sets[0].path} has {sets[0].dim} values in each embedding and {other.path} has {other.dim}. "
                "Embed both with one model."
            )
    known = [each for each in sets if each.meta.model]
    for other in known[1:]:
        if other.meta.model != known[0].meta.model:
            raise UserError(
                f"{known[0].path} and {other.path} come from different models or settings "
                f"({known[0].meta.model} and {other.meta.model}). Embed both in the same way."
            )


def _finished_record(path: Location) -> dict[str, Any]:
    if not (path / META_FILE).exists():
        return {}
    record = read_record(path / META_FILE, "embeddings")
    if not record.get("complete"):
        raise UserError(f"{path} is unfinished. Run the same `arcray embed` command again to complete it.")
    return record


def _parquet_files(path: Location) -> tuple[Location, ...]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder that `arcray embed` wrote, or a Parquet file.")
    if not path.is_dir():
        return (path,)
    names = sorted(p.name for p in path.iterdir() if p.suffix.lower() in (".parquet", ".pq") and p.name[0] not in "._")
    if not names:
        raise UserError(f"{path} holds no .parquet files. To turn images into embeddings, run `arcray embed`.")
    return tuple(path / name for name in names)


@dataclass(frozen=True)
class _Part:
    ids: pa.Array
    labels: pa.Array
    dim: int
    skipped: list[list[str]]
    columns: list[str]


def _read_part(file: Location) -> _Part:
    try:
        with open_parquet(file) as parquet:
            schema = parquet.schema_arrow
            _check_schema(file, schema)
            table = parquet.read([name for name in ("id", "label") if name in schema.names])
            labels = text(table["label"]) if "label" in schema.names else pa.nulls(len(table), pa.string())
            dim = getattr(schema.field("embedding").type, "list_size", 0)
            if len(table) and not dim:
                dim = len(next(parquet.iter_batches(1, columns=["embedding"]))[0][0].as_py() or ())
                if not dim:
                    raise UserError(f"{file}: the embedding of {examples(table['id'][:1])} is empty. Remove that row.")
            skipped = json.loads((schema.metadata or {}).get(SKIPPED_KEY, "[]"))
            return _Part(text(table["id"]), labels, dim, skipped, [each.name for each in schema if _is_plain(each)])
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {file} as Parquet embeddings: {error}") from error


def _is_plain(column: pa.Field) -> bool:
    """Whether a column has a text form, and is not a tool's own, such as pandas' `__index_level_0__`."""
    binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return not (binary or pa.types.is_nested(column.type) or column.name.startswith("_"))


def _check_schema(file: Location, schema: pa.Schema) -> None:
    if schema.names.count("id") != 1 or schema.names.count("embedding") != 1:
        raise UserError(f"{file} needs the columns id and embedding, but has: {', '.join(schema.names)}.")
    if pa.types.is_floating(schema.field("id").type):
        raise UserError(f"{file}: the ids are floating-point numbers, which may have lost digits. Store them as text.")
    kind = schema.field("embedding").type
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or not (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)):
        raise UserError(f"{file}: the embedding column has the type {kind}. Store each one as a list of floats.")
