"""`arcray index`: build a stored index, and add and remove images. Each change happens wholly or not at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import Location, PathLike, is_inside, locate, output_folder, read_record, write_record
from arcray.retrieval.arrays import Bools, Ints, examples, positions, text
from arcray.retrieval.embeddings import Embeddings, Meta, check_comparable, open_embeddings, open_index, read_column
from arcray.retrieval.index_files import DIGEST, INDEX_FILE, IndexVectors, digests, read_index
from arcray.retrieval.index_tuning import MIN_QUERIES, MIN_ROWS, held_bytes, train, tune, with_graphs
from arcray.retrieval.index_writer import commit, extended, reduced, rows_of, started, tidied
from arcray.retrieval.mapped import Subset
from arcray.retrieval.narrowing import Where, matching
from arcray.retrieval.removals import check_removal
from arcray.retrieval.vectors import budget_bytes

_MAX_K = 1000
_DRIFT = 0.1
"""The recall is measured again when this share of the rows has changed."""


@dataclass(frozen=True)
class IndexInfo:
    path: Location
    count: int
    dim: int
    model: str | None
    columns: tuple[str, ...]
    segments: int
    method: str
    """`exact`, `ivf-pq` or `hnsw`."""
    recall: float
    """The measured share of the exact first `k` that a search finds; 1 for an exact index."""
    k: int | None
    memory: float
    """GiB that searching it holds, over all workers. An exact index makes do with less, by reading slices."""
    added: int = 0
    replaced: int = 0
    removed: int = 0


def index(
    embeddings: PathLike,
    *,
    out: PathLike,
    recall: float = 1.0,
    k: int = 100,
    memory: float | None = None,
    queries: PathLike | None = None,
    method: str = "auto",
) -> IndexInfo:
    """Build an index of `embeddings` in the folder `out`. It is exact, unless a `recall` below 1 allows a quicker one.

    That recall at `k` is measured on `queries`, or else on the gallery's own rows. `memory` is the GiB that searching
    it may hold. `method` is `ivf-pq`, `hnsw`, or `auto` for whichever of them reads less. An index can be built from
    itself, to change these.
    """
    if not 0 < recall <= 1:
        raise UserError(f"--recall is {recall}; it must be above 0 and at most 1, such as 0.95.")
    if not 1 <= k <= _MAX_K:
        raise UserError(f"--k is {k}; it must be from 1 to {_MAX_K:,}.")
    if method not in ("auto", "ivf-pq", "hnsw"):
        raise UserError(f"--method is {method!r}; it must be auto, ivf-pq or hnsw.")
    if method != "auto" and recall == 1:
        raise UserError(f"--method {method} is approximate, so it needs a --recall below 1, such as 0.95.")
    budget_bytes(memory)
    folder, source = locate(out), open_embeddings(embeddings)
    itself = isinstance(source.vectors, IndexVectors) and folder.resolve() == source.path.resolve()
    if is_inside(folder, source.path) and not itself:
        raise UserError(f"--out {folder} is in the embeddings' own folder, which holds nothing else. Choose another.")
    asked = None if queries is None else open_embeddings(queries)
    if asked:
        check_comparable([source, asked])
        if asked.count < MIN_QUERIES:
            raise UserError(f"{asked.path} has {asked.count} queries. To measure recall, give {MIN_QUERIES} or more.")

    with output_folder(folder, INDEX_FILE, None if itself else lambda: _replaceable(folder, source)):
        source = open_index(folder) if itself else source  # another job may have changed it meanwhile
        earlier = _vectors(source) if itself else _replaceable(folder, source)
        if earlier is None:
            write_record(folder / INDEX_FILE, "index", {})
        if recall < 1 and source.count < MIN_ROWS:
            say(f"With fewer than {MIN_ROWS:,} images an exact search is as quick, so the index is exact.")
        approximate = recall < 1 and source.count >= MIN_ROWS
        typical = asked.vectors if asked and not asked.same_set(source) else None
        quantiser = train(source.vectors, memory) if approximate and method != "hnsw" else None
        empty = started(folder, source.dim, memory, quantiser, k)
        built = extended(empty, source.vectors, rows_of(source, source.columns))
        if built.approximation:
            built = tune(built, recall, typical)
        if approximate and method != "ivf-pq":
            built = with_graphs(built, recall, k, typical)
        commit(built, source.meta, source.columns, recall, earlier)
        return replace(index_info(folder), added=built.count)


def index_add(
    index: PathLike, embeddings: PathLike, *, replace: bool = False, sync: bool = False, allow_removal: bool = False
) -> IndexInfo:
    """Add the images of `embeddings` that the index lacks.

    An id that it holds with another vector, label or column is an error, unless `replace`. `sync` replaces those, and
    removes the ids that `embeddings` does not list, though many only with `allow_removal`.
    """
    source = open_embeddings(embeddings)

    def plan(held: Embeddings) -> _Change:
        check_comparable([held, source])
        columns = tuple(dict.fromkeys([*held.columns, *source.columns]))
        rows, same = _compare(held, source, columns)
        if len(clashes := source.ids.filter((rows >= 0) & ~same)) and not (replace or sync):
            raise UserError(
                f"{held.path} already holds {examples(clashes)}, with another vector, label or column. If these are "
                "newer versions of the same images, add --replace; if not, give them ids of their own."
            )
        if sync and (rows < 0).all():
            raise UserError(f"{source.path} shares no id with {held.path}, so --sync would remove all that it holds.")
        unwanted = np.full(held.count, sync)
        unwanted[rows[rows >= 0]] = False
        unwanted &= positions(held.ids, text(source.skipped["id"])) < 0
        if not allow_removal:
            cause = f"Check that {source.path} is the whole gallery; without --sync its images are only added."
            check_removal(held.path, held.ids.filter(unwanted), held.count, cause)
        unwanted[rows[rows >= 0]] = ~same[rows >= 0]
        meta = source.meta if sync or not held.meta.model else held.meta
        meta = Meta(meta.model or held.meta.model, source.meta.inputs if sync else None, meta.rerank, meta.members)
        return _Change(unwanted, meta, columns, source, np.flatnonzero(~same), len(clashes))

    done = _apply(index, plan)
    if sync and done.removed:
        say(f"Removed {done.removed:,} image(s) that {source.path} does not list.")
    if sync and (unread := done.count - source.count):
        say(f"{unread:,} image(s) that {source.path} could not read keep their vectors in the index.")
    return done


def index_remove(index: PathLike, ids: Sequence[str] = (), *, where: Where | None = None) -> IndexInfo:
    """Remove these ids, or the images whose columns match `where`."""
    names = text([ids] if isinstance(ids, str) else list(ids))
    if bool(len(names)) == bool(where):
        raise UserError("Say which images to remove, either by their ids or with --where COLUMN=VALUE.")

    def plan(held: Embeddings) -> _Change:
        if len(unknown := names.filter(positions(names, held.ids) < 0)):
            raise UserError(f"{held.path} does not hold {examples(unknown)}, so nothing was removed. Check the ids.")
        unwanted = matching(held, where) if where else positions(held.ids, names) >= 0
        if unwanted.all():
            raise UserError(f"That would remove every image of {held.path}. To be rid of the index, delete its folder.")
        return _Change(unwanted, replace(held.meta, inputs=None), held.columns, held, np.zeros(0, np.int64), 0)

    return _apply(index, plan)


def index_info(index: PathLike) -> IndexInfo:
    """What an index holds, and how it searches."""
    record, vectors = read_index(_existing(index))
    how, size = vectors.approximation, held_bytes(vectors) / 2**30
    return IndexInfo(
        vectors.folder,
        vectors.count,
        vectors.dim,
        record["model"],
        tuple(record["columns"]),
        len(vectors.segments),
        method=vectors.method,
        recall=how.recall if how else 1.0,
        k=how.k if how else None,
        memory=size if how else min(size, vectors.memory or np.inf),
    )


@dataclass(frozen=True, eq=False)
class _Change:
    unwanted: Bools
    meta: Meta
    columns: tuple[str, ...]
    source: Embeddings
    new_rows: Ints
    """Of `source`."""
    replaced: int


def _apply(index: PathLike, plan: Callable[[Embeddings], _Change]) -> IndexInfo:
    folder = _existing(index)
    with output_folder(folder, INDEX_FILE, lambda: plan(open_index(folder))):
        held = open_index(folder)
        change, earlier = plan(held), _vectors(held)
        gone, new = int(change.unwanted.sum()), len(change.new_rows)
        if gone or new or change.meta not in (held.meta, replace(held.meta, inputs=None)):
            target, changed = read_record(folder / INDEX_FILE, "index")["target"], reduced(earlier, change.unwanted)
            if new:
                table = rows_of(change.source, change.columns).take(change.new_rows)
                changed = extended(changed, Subset(change.source.vectors, change.new_rows), table)
            changed = tidied(changed, change.columns)
            if changed.approximation and changed.approximation.changed > _DRIFT * changed.count:
                changed = tune(changed, target, None) if changed.count > 1 else replace(changed, approximation=None)
            commit(changed, change.meta, change.columns, target, earlier)
            _advise(changed, earlier, target)
        counts = new - change.replaced, change.replaced, gone - change.replaced
        return replace(index_info(folder), added=counts[0], replaced=counts[1], removed=counts[2])


def _advise(index: IndexVectors, earlier: IndexVectors, target: float) -> None:
    how, command = index.approximation, f"`arcray index {index.folder} --out {index.folder} --recall {target}`"
    if how and index.memory and held_bytes(index) > index.memory * 2**30:
        say(f"The index has outgrown its {index.memory} GiB. To make it smaller, run {command} with --memory.")
    elif 0 < how.lists**2 < index.count if how else target < 1 and earlier.count < MIN_ROWS <= index.count:
        say(f"The index has grown enough that {command} would make it quicker.")


def _compare(held: Embeddings, source: Embeddings, columns: Sequence[str]) -> tuple[Ints, Bools]:
    """For each row of `source`, the row of the index with its id or -1, and whether that holds just the same."""
    rows = positions(source.ids, held.ids)
    same, shared = np.zeros(source.count, bool), np.flatnonzero(rows >= 0)
    if len(shared):
        stored = read_column(held.vectors, DIGEST, pa.uint64()).to_numpy()[rows[shared]]
        equal = stored == digests(Subset(source.vectors, shared).blocks(0, len(shared)))
        before, after = rows_of(held, columns).take(rows[shared]), rows_of(source, columns).take(shared)
        for name in columns:
            equal &= np.asarray(pc.equal(before[name].fill_null(""), after[name].fill_null("")))
        same[shared] = equal
    return rows, same


def _replaceable(folder: Location, source: Embeddings) -> IndexVectors | None:
    """The index that is in `folder`, if there is one. Replacing it must lose no vector."""
    if not (folder / INDEX_FILE).exists() or not read_record(folder / INDEX_FILE, "index"):
        return None
    held = open_index(folder)
    if held.dim != source.dim or _compare(held, source, ["id"])[1].sum() < held.count:
        raise UserError(
            f"{folder} is an index that holds vectors which {source.path} does not. To bring it up to date, run "
            f"`arcray index add {folder} {source.path} --sync`. Otherwise choose another --out, or delete that folder."
        )
    return _vectors(held)


def _existing(index: PathLike) -> Location:
    folder = locate(index)
    if not (folder / INDEX_FILE).exists():
        raise UserError(f"{folder} is not an index. To build one, run `arcray index EMBEDDINGS --out DIR`.")
    return folder


def _vectors(index: Embeddings) -> IndexVectors:
    assert isinstance(index.vectors, IndexVectors)
    return index.vectors
