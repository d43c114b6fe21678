"""Labels that are written down beside photos, and how they stand to the labels that the photos' folders give."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.storage import Location, read_many
from arcray.core.tables import TABLE_SUFFIXES, Source, header_key
from arcray.datasets.manifest import repeats
from arcray.datasets.remarks import Remarks
from arcray.datasets.sidecars import (
    LABEL_SUFFIXES,
    PLAIN_FIELDS,
    SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    VAGUE_FIELDS,
    label_fields,
    label_in,
    sidecar_labels,
    stem_of,
    stems,
)
from arcray.datasets.tables import listed_labels

_METADATA = re.compile(r"(?is)(.*/)?metadata\.(csv|jsonl|parquet)")
_ANNOTATIONS = (*TABLE_SUFFIXES, *LABEL_SUFFIXES, ".xml", ".mat", ".xls")
_NO_ANNOTATIONS = re.compile(r"(?i)(^|/)(readme|licen[cs]e|copying|notice|\d{5,}(_stats\.json|\.parquet)$)")
_MOST_TABLES = 20
_PROBES = 20
_FILES_AT_ONCE = 4096
_LEAST_AGREEMENT = 0.75
_GIVE_THE_TABLE = "give that table as the data"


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


def note_unread(where: str, names: Sequence[str], remarks: Remarks) -> None:
    """Say that nothing is read from those of the files `names` that may hold labels or boxes."""
    unread = [name for name in names if name.lower().endswith(_ANNOTATIONS) and not _NO_ANNOTATIONS.search(name)]
    if unread:
        example = min(unread, key=lambda name: (name.count("/"), name))
        remarks.notes.append(
            f"{where}: no label or box is read from {len(unread):,} file(s) beside the photos, such as '{example}'. "
            "To use what they say, give a table with path and label columns."
        )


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
        tables = {name: root / name for name in side_tables(loose)}
        return self._chosen(self._in_tables(tables) + self._in_sidecars(root, sidecars), others)

    def in_archive(
        self, tables: Mapping[str, Location], groups: Mapping[str, Mapping[str, str | None]], others: Sequence[str]
    ) -> pa.Array | None:
        """The same for an archive: its unpacked `tables`, and for each vague field, its value in each sidecar."""
        written = self._in_tables(tables)
        for field, values in groups.items():
            if any(values.values()):
                flat = self.by_folder.null_count == len(self.ids)  # so nothing else could be meant
                written.append(self._from_sidecars(values, field, certain=flat))
                break
        return self._chosen(written, others)

    def _in_sidecars(self, root: Location, sidecars: Sequence[str]) -> list[_Written]:
        names = [name for name in sidecars if name.lower().endswith(LABEL_SUFFIXES)]
        usual = [PLAIN_FIELDS, *((field,) for field in VAGUE_FIELDS)]
        for fields in usual if self.field is None else [label_fields(self.field)]:
            if any(_read_labels(root, names[:: max(1, len(names) // _PROBES)], fields).values()):
                values = _read_labels(root, names, fields)
                return [self._from_sidecars(values, fields[0], certain=fields[0] not in VAGUE_FIELDS)]
        return []

    def _from_sidecars(self, values: Mapping[str, str | None], field: str, *, certain: bool) -> _Written:
        labels = pa.array(sidecar_labels(self.ids.to_pylist(), values), pa.string())
        origin = f"files such as '{next(name for name, value in values.items() if value)}'"
        if field in VAGUE_FIELDS:
            origin = f"the field {field} of {origin}"
        return _Written(origin, labels, certain, f"give '{self.where}#label={field}'")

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
                vague |= header_key(header) in VAGUE_FIELDS
            else:
                written.append(_Written(f"'{name}'", self._matched(rows), False, _GIVE_THE_TABLE))
        if metadata:
            origin, rows = f"'{next(iter(metadata))}'", pa.concat_tables(metadata.values())
            distinct = rows.group_by(["path", "label"]).aggregate([])
            by_path = pc.any(pc.is_in(_composed(self.ids), rows["path"].combine_chunks())).as_py()
            certain = by_path and not vague and not len(repeats(distinct["path"]))
            written.insert(0, _Written(origin, self._matched(rows), certain, _GIVE_THE_TABLE))
        return [each for each in written if each.labels.null_count < len(self.ids)]

    def _below_root(self, paths: pa.ChunkedArray, folder: str) -> pa.ChunkedArray:
        """As ids, the paths that a table in `folder` lists."""
        paths = pc.replace_substring_regex(paths, r"^\./", "")
        inside = pc.starts_with(paths, f"{self.where}/")
        relative = pc.binary_join_element_wise(folder, paths, "/") if folder else paths
        paths = pc.if_else(inside, pc.utf8_slice_codeunits(paths, len(self.where) + 1), relative)
        if pc.any(pc.match_substring(paths, "../")).as_py():
            paths = pa.chunked_array([list(map(posixpath.normpath, paths.to_pylist()))], pa.string())
        return _composed(paths)

    def _matched(self, rows: pa.Table) -> pa.Array:
        """By path or, if the table leaves out upper folders or the extension, by how the photos' paths end."""
        own, listed = _composed(self.ids), rows["path"].combine_chunks()
        found = pc.index_in(own, listed)
        for parts in (1, 2):
            if found.null_count == len(found) and not len(repeats(_ending(own, parts))):
                found = pc.index_in(_ending(own, parts), _ending(listed, parts))
        labels = rows["label"].combine_chunks().take(found)
        return pc.if_else(pc.equal(labels, ""), None, labels)

    def _chosen(self, written: Sequence[_Written], others: Sequence[str]) -> pa.Array | None:
        if not written:
            note_unread(self.where, others, self.remarks)
        elif self.field:  # `train.csv` and `test.csv` each label some
            return self._taken(written)
        for each in written:
            pairs = pa.table({"folder": self.by_folder, "label": each.labels}).filter(each.labels.is_valid())
            counts = pairs.group_by(["folder", "label"]).aggregate([([], "count_all")])
            folders, labels = (pc.count_distinct(counts[name]).as_py() for name in ("folder", "label"))
            if pc.all(pc.equal(pairs["folder"], pairs["label"]), skip_nulls=False).as_py():
                if each.certain:
                    return None
                continue
            same_classes = 1 < folders == labels == len(counts)
            one_for_all = labels == 1 < folders  # such as `approved`
            covers = 2 * len(pairs) >= len(self.ids) - self.by_folder.null_count
            if each.certain and covers and not same_classes and not one_for_all:
                return self._taken([each])
            commonest = counts.group_by("folder").aggregate([("count_all", "max")])["count_all_max"]
            differs = f"{self.where}: the labels in {each.origin} are not the names of the photos' folders."
            if pc.sum(commonest).as_py() < _LEAST_AGREEMENT * len(pairs):
                self.remarks.questions.append(
                    f"{differs} To use them, {each.advice}. To label by folder, give '{self.where}#folders=merge'."
                )
            else:
                self.remarks.notes.append(f"{differs} They are not used: for that, {each.advice}.")
        return None

    def _taken(self, written: Sequence[_Written]) -> pa.Array:
        """Each photo's label in the first of `written` that has one."""
        origins = " and ".join(each.origin for each in written)
        self.remarks.notes.append(f"{self.where}: the labels, and nothing else, are read from {origins}.")
        return pc.coalesce(*(each.labels for each in written))


def _composed(names: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Paths in one Unicode form, as macOS stores an accent apart from its letter."""
    if pc.all(pc.string_is_ascii(names)).as_py():
        return names
    return pa.array([unicodedata.normalize("NFC", name) for name in names.to_pylist()], pa.string())


def _ending(names: pa.Array, parts: int) -> pa.Array:
    """The last `parts` of each path, without the extension."""
    ends = pc.replace_substring_regex(names, rf"(?s)^.*/((?:[^/]*/){{{parts - 1}}}[^/]*)$", r"\1")
    return pc.replace_substring_regex(ends, r"\.[A-Za-z]\w{1,3}$", "")


def _read_labels(root: Location, names: Sequence[str], fields: Sequence[str]) -> dict[str, str | None]:
    labels = {}
    for start in range(0, len(names), _FILES_AT_ONCE):
        some = names[start : start + _FILES_AT_ONCE]
        for name, content in zip(some, read_many([(root / name, 0, SIDECAR_BYTES) for name in some]), strict=True):
            if isinstance(content, OSError):
                raise UserError(f"Cannot read {root / name}: {content.strerror}.") from content
            labels[name] = label_in(name, content, fields)
    return labels
