"""What `arcray data check` reports, worked out from a manifest and a mark for each image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arcray.datasets.classes import Indices
from arcray.datasets.copies import alike, identical

PROBLEMS = {
    "refused": "Faults in the splits or the list",
    "unreadable": "Unreadable images",
    "duplicate_id": "Duplicate ids",
    "two_labels": "The same image under two labels",
    "leak": "Queries that are also training images",
    "no_match": "Queries with no possible match",
}
DOUBTS = {
    "two_labels_alike": "Look-alikes under two labels",
    "leak_alike": "Queries that look like training images",
}
"""For a person to judge, as two products may well look the same."""

_SIZE_BINS = (1, 2, 3, 5, 10, 20, 50, 100, 1000)


class Finding(NamedTuple):
    kind: str
    """A key of `PROBLEMS` or `DOUBTS`."""
    split: str
    id: str
    detail: str


@dataclass(frozen=True)
class Report:
    counts: dict[str, dict[str, int]]
    """For each split, its `images`, `classes` and `unlabelled` images."""
    class_sizes: dict[str, int]
    """How many training classes have each number of images, such as `5-9`."""
    findings: list[Finding]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(finding.kind in PROBLEMS for finding in self.findings)

    def of(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]


def split_tables(manifest: pa.Table) -> dict[str, pa.Table]:
    return {
        split: manifest.filter(pc.equal(manifest["split"], split)) for split in pc.unique(manifest["split"]).to_pylist()
    }


def counts(images: pa.Table) -> dict[str, int]:
    labels = images["label"]
    return {"images": len(images), "classes": pc.count_distinct(labels).as_py(), "unlabelled": labels.null_count}


def class_sizes(labels: pa.ChunkedArray) -> dict[str, int]:
    sizes = np.asarray(pc.value_counts(labels.drop_null()).field("counts"))
    found = np.bincount(np.searchsorted(_SIZE_BINS, sizes, side="right") - 1)
    ends = [*(f"-{high - 1}" * (high > low + 1) for low, high in pairwise(_SIZE_BINS)), "+"]
    return {f"{low}{end}": count for low, end, count in zip(_SIZE_BINS, ends, found.tolist(), strict=False)}


def duplicate_ids(manifest: pa.Table, repeated: Mapping[str, int]) -> Iterator[Finding]:
    splits = manifest["split"].take(pc.index_in(pa.array(list(repeated), pa.string()), manifest["id"])).fill_null("")
    for (name, count), split in zip(repeated.items(), splits.to_pylist(), strict=True):
        yield Finding("duplicate_id", split, name, f"listed {count} times")


def image_findings(manifest: pa.Table, reasons: Mapping[int, str], marks: NDArray[Any]) -> Iterator[Finding]:
    """Unreadable images, and copies in the wrong places. `reasons` is by row."""

    def cell(column: str, row: int) -> str:
        return str(manifest[column][row].as_py())

    for row, reason in reasons.items():
        yield Finding("unreadable", cell("split", row), cell("id", row), reason)
    labels = np.asarray(pc.index_in(manifest["label"], pc.unique(manifest["label"]).drop_null()).fill_null(-1))
    train, query = (np.asarray(pc.equal(manifest["split"], split)) for split in ("train", "query"))
    readable = np.ones(len(manifest), bool)
    readable[list(reasons)] = False
    same = identical(marks)
    told: set[tuple[str, int]] = set()
    for suffix, groups in (("", same), ("_alike", alike(marks, same, labels))):
        pairs = {
            "two_labels": _other_label(groups, labels, np.flatnonzero(readable & (labels >= 0))),
            "leak": _partners(groups, np.flatnonzero(readable & query), np.flatnonzero(readable & train)),
        }
        for kind, (rows, others) in pairs.items():
            for row, other in zip(rows.tolist(), others.tolist(), strict=True):
                if (kind, row) not in told:
                    told.add((kind, row))
                    detail = f"{'like' if suffix else 'same as'} {cell('id', other)}"
                    if kind == "two_labels":
                        detail = f"labelled {cell('label', row)}, but {detail}, labelled {cell('label', other)}"
                    yield Finding(kind + suffix, cell("split", row), cell("id", row), detail)


def _partners(groups: Indices, rows: Indices, among: Indices) -> tuple[Indices, Indices]:
    """Those of `rows` that share a group with one of `among`, and the first such."""
    first = np.full(len(groups), -1)
    numbers, places = np.unique(groups[among], return_index=True)
    first[numbers] = among[places]
    partners = first[groups[rows]]
    return rows[partners >= 0], partners[partners >= 0]


def _other_label(groups: Indices, labels: Indices, rows: Indices) -> tuple[Indices, Indices]:
    rows, firsts = _partners(groups, rows, rows)
    differ = labels[rows] != labels[firsts]
    return rows[differ], firsts[differ]
