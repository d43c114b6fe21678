"""From the splits that a folder or table names to who queries whom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.core.errors import UserError, suggest
from arcray.datasets.manifest import Data, join_splits
from arcray.datasets.query_draw import Draw, draw_queries

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "index": "gallery",
    "gallery": "gallery",
    "query": "query",
    "queries": "query",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}

NO_DRAW = -1
"""In place of a seed: data without a split of its own stays without queries."""


@dataclass(frozen=True, eq=False)
class RedrawnData(Data):
    """A data set whose drawn split had to change, to keep copies on one side."""

    draw: Draw = field(kw_only=True)
    draw_notes: tuple[str, ...] = field(kw_only=True)
    """Those of `notes` that describe the draw."""

    def drawn_blindly(self) -> Data:
        """The same photos, split as if none were a copy of another."""
        added = ["split", "usage"] if self.draw.is_copy.any() else ["split"]
        origins = np.argsort(self.draw.is_query, kind="stable")  # the manifest has the training photos first
        photos = self.manifest.drop_columns(added).take(np.argsort(origins))
        train, queries = _parted(photos.to_batches(), self.draw.blind)
        notes = [note for note in self.notes if note not in self.draw_notes]
        notes.append(
            f"This folder keeps the split that it began with, in which {self.draw.leaked:,} of {len(queries):,} "
            "queries have a copy among the training photos. For a split that does not leak, give a new --out."
        )
        manifest = join_splits({"train": train, "query": queries})
        return Data(self.name, manifest, gallery_is_train=True, notes=tuple(notes))


def as_begun(sets: Sequence[Data], began_on: Callable[[Sequence[Data]], bool]) -> Sequence[Data]:
    """`sets`, or their blind draws if a folder's work `began_on` those, as all did up to arcray 0.4.0."""
    if not any(isinstance(each, RedrawnData) for each in sets):
        return sets
    blind = [each.drawn_blindly() if isinstance(each, RedrawnData) else each for each in sets]
    return blind if began_on(blind) else sets


def by_split(images: pa.Table, written: pa.ChunkedArray, source: str) -> dict[str, pa.Table]:
    """The rows of each split, given each row's as the user spells it."""
    written = pc.utf8_lower(written).fill_null("")
    spellings: dict[str, list[str]] = {}
    for value in pc.unique(written).to_pylist():
        if value not in SPLIT_NAMES:
            photo = images["id"].filter(pc.equal(written, value))[0].as_py()
            raise UserError(f"{source}: {photo!r} has the unknown split {value!r}. {suggest(value, SPLIT_NAMES)}")
        spellings.setdefault(SPLIT_NAMES[value], []).append(value)
    if len(spellings) == 1:
        return dict.fromkeys(spellings, images)
    return {split: images.filter(pc.is_in(written, pa.array(values))) for split, values in spellings.items()}


def arrange(splits: dict[str, pa.Table], source: str, seed: int, notes: Sequence[str] = ()) -> Data:
    """The data set made of non-empty image tables, keyed by the values of `SPLIT_NAMES`. It may empty `splits`."""
    said = list(notes)
    train = _labelled(splits["train"], source, said) if "train" in splits else next(iter(splits.values())).slice(0, 0)
    asking = [split for split in ("query", "test", "val") if split in splits]
    said += [f"{source}: the {split} split is not used, as {asking[0]} gives the queries." for split in asking[1:]]
    queries, gallery = splits[asking[0]] if asking else None, splits.get("gallery")

    same_set = False
    if queries is None and gallery is None and seed == NO_DRAW:
        return Data(None, join_splits({"train": train}), notes=tuple(said))
    if queries is None and gallery is None:
        splits["train"] = train
        del train  # so that no row is held twice
        return _drawn(splits, source, seed, said)
    if queries is None:
        queries, gallery, same_set = gallery, None, True
        said.append(f"{source} has no queries, so each gallery photo queries the others.")
    else:
        labels = queries["label"].drop_null()
        absent = len(labels) - (pc.sum(pc.is_in(labels, (gallery or train)["label"])).as_py() or 0)
        same_set = bool(gallery is None and (absent > len(labels) / 2 or not train))
        if same_set:
            said.append(f"{source}: {asking[0]} labels are mostly absent from train, so each photo queries the others.")
        elif absent:
            said.append(f"{source}: {absent:,} of {len(queries):,} queries have a label that the gallery lacks.")
        if unlabelled := queries["label"].null_count:
            said.append(f"{source}: {unlabelled:,} of {len(queries):,} queries have no label and cannot be scored.")

    parts = {"train": train, "query": queries, "gallery": gallery}
    manifest = join_splits({split: table for split, table in parts.items() if table})
    return Data(None, manifest, same_set, bool(queries) and gallery is None and not same_set, notes=tuple(said))


def _labelled(train: pa.Table, source: str, notes: list[str]) -> pa.Table:
    unlabelled = train.filter(train["label"].is_null())
    if not unlabelled:
        return train
    example = unlabelled["id"][0].as_py()
    if len(unlabelled) == len(train):
        raise UserError(
            f"{source}: the training photos, such as '{example}', have no labels. "
            "Put each in a folder named for its label, or pass a table with path and label columns."
        )
    notes.append(f"{source}: {len(unlabelled):,} training photos have no label and are left out, such as '{example}'.")
    return train.filter(train["label"].is_valid())


def _drawn(splits: dict[str, pa.Table], source: str, seed: int, notes: list[str]) -> Data:
    """Part the train split into queries and the gallery that also trains. It empties `splits`."""
    draw = draw_queries(splits["train"], seed)
    train, queries = _parted(splits.pop("train").to_batches(), draw.is_query)
    copies = int(draw.is_copy.sum())
    earlier_notes = len(notes)
    if queries:
        notes.append(
            f"{source} has no test split, so seed {seed} drew one: {len(queries) - copies:,} photos are queries "
            f"against the {len(train):,} that remain for training."
        )
    else:
        distinct = " that are not copies of each other" if draw.leaked else ""
        notes.append(f"{source} has no test split and too few photos of each label{distinct} to draw one.")
    if queries and draw.leaked:
        rest = f" {copies:,} copies of queries are neither trained on nor scored." if copies else ""
        notes.append(f"{source} holds copies or near-copies of photos, which the draw keeps on one side.{rest}")
    if copies:
        queries = queries.append_column("usage", pc.if_else(draw.is_copy[draw.is_query], "ignored", None))
    manifest = join_splits({"train": train, "query": queries} if queries else {"train": train})
    said = tuple(notes)
    if not draw.leaked:
        return Data(None, manifest, gallery_is_train=bool(queries), notes=said)
    return RedrawnData(
        None, manifest, gallery_is_train=bool(queries), notes=said, draw=draw, draw_notes=said[earlier_notes:]
    )


def _parted(batches: list[pa.RecordBatch], chosen: NDArray[np.bool_]) -> tuple[pa.Table, pa.Table]:
    """The rows that are not `chosen`, and those that are. It empties `batches`, so that no row is held twice."""
    others, taken = [], []
    for part in np.split(chosen, np.cumsum([len(batch) for batch in batches[:-1]], dtype=np.int64)):
        batch = batches.pop(0)
        others.append(batch.filter(~part))
        taken.append(batch.filter(part))
    return pa.Table.from_batches(others), pa.Table.from_batches(taken)
