"""All training photos of a run in one table, and the part of it that each stage trains on."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.core.errors import UserError, suggest
from arcray.core.tables import release_memory
from arcray.datasets.classes import Indices, encode_labels
from arcray.datasets.holdout import Holdout, draw_holdout
from arcray.datasets.manifest import Data, constant
from arcray.datasets.references import row_groups
from arcray.recipes.schema import Recipe, Stage

UNNAMED = "data"
"""The domain of a data set that has no name."""
_BATCH_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class StageData:
    rows: Indices
    """Rows of `Corpus.table`, sorted."""
    targets: Indices
    """Each row's index into `labels`."""
    labels: pa.Array
    """The names of the classes present, sorted."""
    class_sizes: Indices
    """The photos of each class, each counted once."""
    passes: NDArray[np.float64]
    """How often each row comes in an epoch. A fraction is a share of such rows, drawn afresh each epoch."""
    groups: Indices | None = None
    """The Parquet row group that each row's image is in, or -1. None if no image is in one."""


@dataclass(frozen=True, eq=False)
class Selections:
    """The rows that the keys of `Stage.data` stand for."""

    masks: Mapping[str, NDArray[np.bool_]]
    """Over all rows, by `NAME` and `NAME/SUBSET`."""
    named: bool

    def resolve(self, key: str) -> str:
        if not self.named:
            subset = f"{UNNAMED}/{key.rpartition('/')[2]}"
            return subset if subset in self.masks else UNNAMED
        if key not in self.masks:
            raise UserError(
                f"The recipe trains on '{key}', which is not among the data sets and subsets given: "
                f"{', '.join(self.masks)}. Add it with --data NAME=PATH, or change the stage's data. "
                f"{suggest(key, self.masks)}"
            )
        return key

    def passes(self, stage: Stage) -> NDArray[np.float64]:
        weights = stage.data or {key: 1.0 for key in self.masks if "/" not in key}
        total = np.sum([weight * self.masks[self.resolve(key)] for key, weight in weights.items()], axis=0)
        # The weights balance several sets against each other, so they say nothing about a stand-in for them all.
        return np.asarray(total if self.named else total > 0, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Corpus:
    table: pa.Table
    """id, path, label and domain. In a named set, ids and labels start with `NAME/`."""
    holdout: Holdout
    classes: Indices
    """Each row's index into `labels`."""
    labels: pa.Array
    """The names of all classes, sorted."""
    selections: Selections
    notes: tuple[str, ...]
    groups: Indices | None = None
    """As in `StageData`, for all rows."""
    _stages: dict[object, StageData] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """A worker needs one stage, and works it out faster than it would receive them all.

        Paths mostly repeat their folders, so compressed they spare the driver a second copy in Ray's object store.
        """
        sink = io.BytesIO()
        with pa.ipc.new_stream(sink, self.table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(self.table, _BATCH_ROWS)
        return {**vars(self), "table": pa.py_buffer(sink.getvalue()), "_stages": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, table=pa.ipc.open_stream(state["table"]).read_all())

    def stage_data(self, stage: Stage) -> StageData:
        """Stages that train on the same photos share the result, so it must not be changed."""
        key = tuple(stage.data.items()), stage.holdout, stage.balance, stage.min_photos, epoch_limits(stage)
        if key not in self._stages:
            self._stages[key] = self._select(stage)
        return self._stages[key]

    def _select(self, stage: Stage) -> StageData:
        passes = self.selections.passes(stage)
        if stage.holdout:
            passes[self.holdout.withheld] = 0
        sizes = np.bincount(self.classes[passes > 0], minlength=len(self.labels))
        present = sizes >= stage.min_photos
        rows, labels = np.flatnonzero((passes > 0) & present[self.classes]), self.labels.filter(present)
        if len(labels) < 2:
            source = " and ".join(f"'{key}'" for key in stage.data) or "the data"
            advice = (
                f"Lower min_photos from {stage.min_photos}" if sizes[~present].any() else "Add photos with other labels"
            )
            raise UserError(
                f"Training needs 2 or more classes, but {source} leaves only {labels.to_pylist()}. {advice}."
            )
        passes = passes[rows]
        if stage.balance:
            for whole_set in (mask[rows] for key, mask in self.selections.masks.items() if "/" not in key):
                passes[whole_set] = _balanced(passes[whole_set], sizes[self.classes[rows[whole_set]]], stage.balance)
        passes *= np.clip(passes.sum(), *epoch_limits(stage)) / passes.sum()
        targets = (np.cumsum(present) - 1)[self.classes[rows]]
        groups = None if self.groups is None else self.groups[rows]
        return StageData(rows, targets, labels, sizes[present], passes, groups)


def epoch_limits(stage: Stage) -> tuple[float, float]:
    """The fewest and the most images in an epoch, in whole batches."""
    fewest = math.ceil((stage.min_steps or 0) / stage.epochs)
    return (
        fewest * stage.batch_size,
        stage.max_steps // stage.epochs * stage.batch_size if stage.max_steps else math.inf,
    )


def _balanced(passes: NDArray[np.float64], sizes: Indices, balance: float) -> NDArray[np.float64]:
    """The same total, moved from large classes to small ones. Repeats would only memorise a lone photo."""
    shared = sizes > 1
    if not shared.any():
        return passes
    weighted = passes * sizes**-balance
    # Rounded, since the run's identity hashes them and processors differ in a power's last bits.
    even = (weighted * passes[shared].sum() / weighted[shared].sum()).astype(np.float32)
    return np.where(shared, even, passes)


def build_corpus(data: Sequence[Data], recipe: Recipe) -> Corpus:
    """Join the sets in the order of their names. The holdout depends on them, the seed and `recipe.validation` only."""
    table = training_photos(data)
    data = _by_name(data)
    selections = Selections(_masks(data), named=data[0].name is not None)
    keys = {key: selections.resolve(key) for stage in recipe.stages.values() for key in stage.data}
    classes, labels = encode_labels(table["label"])
    domains = [np.flatnonzero(selections.masks[one.name or UNNAMED]) for one in data]
    holdout = draw_holdout(table["path"], classes, domains, recipe.validation, recipe.seed)

    notes = []
    if keys and not selections.named:
        meanings = (
            f"'{key}' means " + ("all of it" if found == UNNAMED else f"its subset '{found.partition('/')[2]}'")
            for key, found in keys.items()
        )
        notes.append(
            f"The one data set has no name, so each stage passes over it once an epoch: {', '.join(meanings)}."
        )
    if recipe.stages and all(stage.data for stage in recipe.stages.values()):
        used = {found.partition("/")[0] for found in keys.values()}
        notes += [f"No stage trains on '{one.name}'." for one in data if one.name and one.name not in used]
    if lone := int((np.bincount(classes) == 1).sum()):
        notes.append(f"{lone:,} of {len(labels):,} classes have only one photo, which is too few to validate them.")
    corpus = Corpus(table, holdout, classes, labels, selections, tuple(notes), row_groups(table["path"]))
    for stage in recipe.stages.values():
        corpus.stage_data(stage)  # so that a stage without enough classes fails now, not when its turn comes
    release_memory()
    return corpus


def training_photos(data: Sequence[Data]) -> pa.Table:
    """`Corpus.table` for these sets, without the cost of drawing a holdout."""
    _check_names(data)
    return pa.concat_tables(_prefixed(one) for one in _by_name(data))


def _by_name(data: Sequence[Data]) -> list[Data]:
    return sorted(data, key=lambda one: one.name or UNNAMED)


def _check_names(data: Sequence[Data]) -> None:
    names = [one.name for one in data]
    if not names:
        raise UserError("There is no data to train on. Give --data PATH.")
    if len(names) > 1 and None in names:
        raise UserError(f"With {len(names)} data sets, each needs a name. Give each as --data NAME=PATH.")
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two data sets are named '{name}'. Give each its own name.")


def _prefixed(data: Data) -> pa.Table:
    columns = {name: data.train[name] for name in data.train.column_names}
    if data.name:
        columns |= {name: pc.binary_join_element_wise(data.name, columns[name], "/") for name in ("id", "label")}
    return pa.table({**columns, "domain": constant(data.name or UNNAMED, data.train)})


def _masks(data: Sequence[Data]) -> dict[str, NDArray[np.bool_]]:
    total, start = sum(len(one.train) for one in data), 0
    masks = {}
    for one in data:
        name, stop = one.name or UNNAMED, start + len(one.train)
        parts = {f"{name}/{subset}": one.subset_mask(subset) for subset in one.subsets}
        for key, mask in {name: np.ones(len(one.train), dtype=bool), **parts}.items():
            masks[key] = np.pad(mask, (start, total - stop))
        start = stop
    return masks
