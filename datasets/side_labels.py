"""Labels that are written down beside photos, and how they stand to the labels that the photos' folders give."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, read_many
from arcray.core.tables import TABLE_SUFFIXES, Source, header_key
from arcray.datasets.labels import last_part
from arcray.datasets.manifest import repeats
from arcray.datasets.remarks import Remarks
from arcray.datasets.sidecars import (
    LABEL_FIELDS,
    LABEL_SUFFIXES,
    SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    label_fields,
    label_in,
    sidecar_labels,
    stem_of,
    stems,
)
from arcray.datasets.tables import listed_labels

_METADATA = re.compile(r"(?is)(.*/)?metadata\.(csv|jsonl|parquet)")
_ABOUT_LABELS = re.compile(r"(?i)label|annot|class|meta|instances")
_ANNOTATIONS = (*TABLE_SUFFIXES, ".json", ".xml", ".mat")
_VAGUE = ("target", "category")  # as often a coarse group as a class
_MOST_TABLES = 20
_PROBES = 20
_FILES_AT_ONCE = 4096
_LEAST_AGREEMENT = 0.75


@dataclass(frozen=True)
class _Written:
    """One label for each photo, null where none is written."""

    origin: str
    labels: pa.Array
    certain: bool
    """By a convention that leaves no doubt that these are the photos' labels."""
    advice: str
    """How to use them."""


def side_tables(names: Sequence[str]) -> list[str]:
    """Of the files that are no images, those that may list labels: each `metadata.csv`, and a few near the top."""
    tables = sorted((name for name in names if name.lower().endswith(TABLE_SUFFIXES)), key=lambda name: name.count("/"))
    others = [name for name in tables if not _METADATA.fullmatch(name) and name.count("/") <= 1]
    return [*filter(_METADATA.fullmatch, tables), *others[:_MOST_TABLES]]


@dataclass(frozen=True, eq=False)
class SideLabels:
    """Finds the labels of the photos `ids`, which are paths below `where`, in the other files there."""

    where: str
    ids: pa.Array
    by_folder: pa.Array
    """The labels that their folders give."""
    field: str | None
    """The column or `.json` field that the user named."""
    remarks: Remarks

    def in_folder(self, root: Location, others: Sequence[str]) -> pa.Array | None:
        """The labels in sidecars or tables among the files `others`. None if the folders' labels stand."""
        known = {stem for image in self.ids.to_pylist() for stem in stems(image)} if others else set()
        sidecars = [name for name in others if name.lower().endswith(SIDECAR_SUFFIXES) and stem_of(name) in known]
        loose = sorted(set(others) - set(sidecars))
        written = self._in_tables({name: root / name for name in side_tables(loose)}) + self._in_sidecars(
            root, sidecars
        )
        unread = [name for name in loose if _ABOUT_LABELS.search(name) and name.lower().endswith(_ANNOTATIONS)]
        if not written and (unread := unread + sidecars):
            self.remarks.notes.append(
                f"{self.where}: no label or box is read from the {len(unread):,} file(s) beside the photos, such as "
                f"'{unread[0]}'. To use what they say, give a table with path and label columns."
            )
        return self._chosen(written)

    def in_tables(self, tables: Mapping[str, Location]) -> pa.Array | None:
        """The same for some tables, by their paths below `where`."""
        return self._chosen(self._in_tables(tables))

    def _in_sidecars(self, root: Location, sidecars: Sequence[str]) -> list[_Written]:
        names = [name for name in sidecars if name.lower().endswith(LABEL_SUFFIXES)]
        plain = [field for field in LABEL_FIELDS if field not in _VAGUE]
        for fields in (plain, _VAGUE[:1], _VAGUE[1:]) if self.field is None else (label_fields(self.field),):
            if any(_read_labels(root, names[:: max(1, len(names) // _PROBES)], fields).values()):
                labels = sidecar_labels(self.ids.to_pylist(), _read_labels(root, names, fields))
                origin, advice = f"files such as '{names[0]}'", f"give '{self.where}#label={fields[0]}'"
                return [_Written(origin, pa.array(labels, pa.string()), fields[0] not in _VAGUE, advice)]
        return []

    def _in_tables(self, tables: Mapping[str, Location]) -> list[_Written]:
        metadata: dict[str, pa.Table] = {}
        written, vague = [], False
        for name, path in tables.items():
            try:
                listed = listed_labels(Source(path, {"label": self.field} if self.field else {}))
            except UserError as error:
                if _METADATA.fullmatch(name):
                    self.remarks.questions.append(f"{error} To pass it over, give '{self.where}#folders=merge'.")
                continue
            if listed is None:
                continue
            rows, header = listed
            rows = rows.set_column(0, "path", self._below_root(rows["path"], posixpath.dirname(name)))
            if _METADATA.fullmatch(name):
                metadata[name] = rows
                vague |= header_key(header) in _VAGUE
            else:
                written.append(_Written(f"'{name}'", self._matched(rows), False, "give that table as the data"))
        if metadata:
            origin, rows = f"'{next(iter(metadata))}'", pa.concat_tables(metadata.values())
            distinct = rows.group_by(["path", "label"]).aggregate([])
            certain = not vague and not len(repeats(distinct["path"]))
            written.insert(0, _Written(origin, self._matched(rows), certain, "give that table as the data"))
        return [each for each in written if each.labels.null_count < len(self.ids)]

    def _below_root(self, paths: pa.ChunkedArray, folder: str) -> pa.ChunkedArray:
        """As ids, the paths that a table in `folder` lists."""
        paths = pc.replace_substring_regex(paths, r"^\./", "")
        inside = pc.starts_with(paths, f"{self.where}/")
        relative = pc.binary_join_element_wise(folder, paths, "/") if folder else paths
        return pc.if_else(inside, pc.utf8_slice_codeunits(paths, len(self.where) + 1), relative)

    def _matched(self, rows: pa.Table) -> pa.Array:
        """By path or, if the table leaves out their folder or extension, by the photos' bare names."""
        found = pc.index_in(self.ids, rows["path"].combine_chunks())
        if found.null_count == len(found):
            own, listed = (_bare(names) for names in (self.ids, rows["path"].combine_chunks()))
            if not len(repeats(own)):
                found = pc.index_in(own, listed)
        labels = rows["label"].combine_chunks().take(found)
        return pc.if_else(pc.equal(labels, ""), None, labels)

    def _chosen(self, written: Sequence[_Written]) -> pa.Array | None:
        for each in written:
            pairs = pa.table({"folder": self.by_folder, "label": each.labels}).filter(each.labels.is_valid())
            counts = pairs.group_by(["folder", "label"]).aggregate([([], "count_all")])
            folders, labels = (pc.count_distinct(counts[name]).as_py() for name in ("folder", "label"))
            if self.field is None and pc.all(pc.equal(pairs["folder"], pairs["label"]), skip_nulls=False).as_py():
                return None
            same_classes = 1 < folders == labels == len(counts)
            covers = 2 * len(pairs) >= len(self.ids) - self.by_folder.null_count
            if self.field or (each.certain and covers and not same_classes):
                self.remarks.notes.append(f"{self.where}: the labels, and nothing else, are read from {each.origin}.")
                return each.labels
            commonest = counts.group_by("folder").aggregate([("count_all", "max")])["count_all_max"]
            differs = f"{self.where}: the labels in {each.origin} are not the names of the photos' folders."
            if pc.sum(commonest).as_py() < _LEAST_AGREEMENT * len(pairs):
                self.remarks.questions.append(
                    f"{differs} To use them, {each.advice}. To label by folder, give '{self.where}#folders=merge'."
                )
            else:
                self.remarks.notes.append(f"{differs} They are not used: for that, {each.advice}.")
        return None


def _bare(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(last_part(names), r"\.[A-Za-z]\w{1,3}$", "")


def _read_labels(root: Location, names: Sequence[str], fields: Sequence[str]) -> dict[str, str | None]:
    labels = {}
    for start in range(0, len(names), _FILES_AT_ONCE):
        some = names[start : start + _FILES_AT_ONCE]
        for name, content in zip(some, read_many([(root / name, 0, SIDECAR_BYTES) for name in some]), strict=True):
            if isinstance(content, OSError):
                raise UserError(f"Cannot read {root / name}: {content.strerror}.") from content
            labels[name] = label_in(name, content, fields)
    return labels
