"""Writing an embeddings folder in atomic parts, so that an interrupted job continues where it stopped.

Each part covers one unbroken range of input rows and is named after it. The names therefore record what is done, and
sorting them restores the input order however the batches arrived. A part is rewritten when an image that it lists as
skipped can be read after all.

A finished folder stays as it is while its update is built beside it. The stored parts are then "earlier" ones:
unchanged and unreadable images take their vectors from them, and they go only when all the new parts are there.
"""

import json
import secrets
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.errors import ArcrayError, UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.sheets import write_skipped
from arcray.core.storage import Location, PathLike, atomic_file, concurrently, locate, output_folder
from arcray.retrieval.arrays import Bools, Floats, Ints, check_ids, examples, positions, text
from arcray.retrieval.earlier_parts import EarlierParts, Stamps, images_in, stamps_name, write_stamps
from arcray.retrieval.embeddings import META_FILE, SKIPPED_FILE, SKIPPED_KEY, Embeddings, open_embeddings
from arcray.retrieval.files import open_parquet
from arcray.retrieval.part_errors import reading
from arcray.retrieval.part_files import (
    SOURCE_KEY,
    STALE_KEY,
    UPDATE_FOLDER,
    Part,
    inspect_part,
    part_files,
    part_name,
    read_meta,
    remove_files,
    settle,
    swap_in,
    write_meta,
)
from arcray.retrieval.removals import check_removal, removed_images
from arcray.retrieval.retries import can_be_read, rows_to_retry
from arcray.retrieval.vectors import BLOCK_VALUES, normalise

_IDENTITY = ("model", "inputs", "dim", "images", "columns", "version")
_FLUSH_BYTES = 256 * 2**20
_FLUSH_SECONDS = 60


def _identity_of(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in _IDENTITY if key in record}


def _job_of(record: dict[str, Any]) -> list[str]:
    """The key of a job's stamps, and the fingerprint that its parts carry."""
    source = fingerprint(_identity_of(record))
    return [source if "version" in record else record["inputs"], source]


def _read(file: Location, column: str) -> pa.ChunkedArray:
    with reading(file), open_parquet(file) as parquet:
        return parquet.read([column])[column]


class EmbeddingsWriter:
    """Use as a context manager: `add` the rows in `pending`, then `finish`.

    `images` has `id`, and optionally `path`, `label` and other columns. `model` and `inputs` are fingerprints of all
    that decides the vectors, paths and labels; parts written under other ones are refused, unless `replace`.

    With `stamps`, a folder follows its images as they come, go and change. It loses many only with `allow_removal`, or
    if `replace` and their files are still there. `origin` is where they were listed.
    """

    def __init__(
        self,
        folder: PathLike,
        images: pa.Table,
        *,
        model: str,
        inputs: str,
        dim: int,
        rerank: str = "none",
        members: Sequence[int] = (),
        replace: bool = False,
        stamps: Stamps | None = None,
        origin: str | None = None,
        allow_removal: bool = False,
    ) -> None:
        if members and sum(members) != dim:
            raise ValueError(f"members {members} do not add up to the width {dim}")
        self.folder = locate(folder)
        extras = [n for n in images.column_names if n != "id" and images[n].null_count < len(images)]
        extras.sort(key=lambda name: (name != "label", name != "path"))
        self._images = pa.table({name: text(images[name]) for name in ("id", *extras)})
        check_ids(text(images["id"]), "The list of images")
        self._dim, self._stamps = dim, stamps
        self._replace, self._allow_removal = replace, allow_removal
        self._identity: dict[str, Any] = {"model": model, "inputs": inputs, "dim": dim, "images": len(images)}
        if others := [name for name in extras if name not in ("label", "path")]:
            self._identity["columns"] = fingerprint([(n, fingerprint(self._images[n].to_pylist())) for n in others])
        if stamps is not None:
            self._identity["version"] = fingerprint(stamps.changed.tobytes())
        self._origin = {"origin": origin} if origin else {}
        self._notes = {"rerank": rerank, "members": list(members), **self._origin}
        self._key, self._source = _job_of(self._identity)
        self._work = self.folder
        """Where new parts go."""
        self._parts: dict[int, Part] = {}
        self._done = np.zeros(len(images), bool)
        self._kept = np.zeros(len(images), bool)
        """The rows whose vectors are still to be copied from earlier parts."""
        self._earlier: EarlierParts | None = None
        self._before: pa.Table | None = None
        """The id and path of the images that the folder held, if they were other ones."""
        self._retried: dict[int, int] = {}
        """For each row that gets another try, the start of the part that lists it."""
        self._buffer: list[tuple[Ints, Floats]] = []
        self._reasons: dict[int, str] = {}
        self._stale: set[int] = set()
        """The rows that have a vector in spite of their reason."""
        self._flushed = time.monotonic()
        self._sealed = False
        self._removed = text([])

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(output_folder(self.folder, META_FILE, self._outdated))
            self._resume()
            stack.callback(self._flush)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def pending(self) -> Ints:
        """The rows of `images` that are still to do."""
        return np.flatnonzero(~self._done).astype(np.int64)

    def add(self, rows: Ints, vectors: Floats, reasons: Sequence[str | None]) -> None:
        """Take `vectors` [len(rows), dim]. A row with a reason keeps its earlier vector, or is listed as skipped."""
        rows = np.array(rows, np.int64)
        if vectors.shape != (len(rows), self._dim) or len(reasons) != len(rows):
            raise ValueError(f"{len(rows)} rows of width {self._dim} came with {vectors.shape}, {len(reasons)} reasons")
        if self._done[rows].any() or len(np.unique(rows)) < len(rows):
            raise ArcrayError(f"Some of the images {examples(self._images['id'].take(rows))} were embedded twice.")
        unit, usable = normalise(vectors)
        for row, reason, ok in zip(rows.tolist(), reasons, usable.tolist(), strict=True):
            if reason or not ok:
                self._reasons[row] = reason or "the model gave a zero or non-finite vector"
        if self._earlier:
            stale = np.array([row in self._reasons for row in rows.tolist()], bool) & self._earlier.held[rows]
            unit[stale] = self._earlier.take(rows[stale], self._dim)
            self._stale.update(rows[stale].tolist())
        self._buffer.append((rows, unit))
        self._done[rows] = True
        full = sum(held.nbytes for _, held in self._buffer) >= _FLUSH_BYTES
        if full or time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self._flush()

    def seal(self) -> None:
        """Write what is left and check it against the input. Readers still find the folder as it was."""
        if self._sealed:
            return
        self._flush(everything=True)
        ids, parts = text(self._images["id"]), list(self._parts.values())
        written = concurrently(lambda part: text(_read(part.file, "id")), parts)
        skipped = text([name for part in parts for name, _ in part.skipped])
        found = positions(pa.chunked_array([*written, skipped]), ids)
        wrong = np.bincount(found[found >= 0], minlength=len(ids)) != 1
        if wrong.any():
            raise ArcrayError(f"{self.folder} does not hold exactly one result for {examples(ids.filter(wrong))}.")
        failures = [entry for part in parts for entry in part.skipped + part.stale]
        if len(failures) == len(ids):
            # The cause is likely to be a passing one, such as a missing mount, so the next attempt starts afresh.
            remove_files(part.file for part in parts)
            first = "".join(f" The first, {name}: {reason}" for name, reason in failures[:1])
            raise UserError(f"None of the {len(ids):,} images could be embedded.{first}")
        self._removed = self._check_removal(positions(ids, skipped) < 0)
        self._sealed = True

    def finish(self) -> Embeddings:
        """Publish the parts, list the skipped images, and say what was removed or kept without being read."""
        self.seal()
        parts = [self._parts[start] for start in sorted(self._parts)]
        skipped = [entry for part in parts for entry in part.skipped]
        record = {**self._identity, **self._notes, "count": len(self._images) - len(skipped), "complete": True}
        files = [part.file for part in parts]
        if read_meta(self.folder) != record or any(file.parent != self.folder for file in files):
            self._list_skipped(skipped)
        swap_in(self.folder, files + self._stamp_files()[:1], record)

        if len(self._removed):
            say(f"Removed {len(self._removed):,} image(s) from {self.folder}: {examples(self._removed)}.")
        unread = [name for part in parts for name, _ in part.stale]
        if self._stamps is not None:
            missing = text(self._images["id"].filter(self._stamps.missing))
            unread += missing.filter(positions(missing, text([name for name, _ in skipped])) < 0).to_pylist()
        if unread:
            say(f"{len(unread):,} image(s) could not be read, and keep their embeddings: {examples(text(unread))}.")
        return open_embeddings(self.folder)

    def _stamp_files(self) -> list[Location]:
        files = [folder / stamps_name(self._key) for folder in (self._work, self.folder)]
        return [file for file in files if file.exists()] if self._stamps is not None else []

    def _outdated(self) -> str | None:
        """Why the stored parts have to go, if they do."""
        record = read_meta(self.folder)
        if _identity_of(record) == self._identity or not part_files(self.folder):
            return None
        changed = "model" if record.get("model") != self._identity["model"] else "set of images"
        if changed != "model" and self._stamps is not None and (self._replace or self._continues(record)):
            return None
        found = f"{self.folder} holds embeddings from another {changed}"
        if record.get("model") and not self._replace:
            raise UserError(f"{found}. Choose another --out, or delete that folder.")
        return found

    def _continues(self, record: dict[str, Any]) -> bool:
        """Whether the images are the stored ones, changed. Ids cannot tell, as unrelated sets often share those."""
        held = pa.concat_tables(images_in(part_files(self.folder)))["path"].drop_null().unique()
        kept = np.count_nonzero(positions(held, text(self._images["path"])) >= 0)
        same_origin = self._origin and self._origin.items() <= record.items()
        return bool(2 * kept >= len(held) or (kept and same_origin))

    def _check_removal(self, embedded: Bools) -> pa.Array:
        """The ids that the folder loses, if only the `embedded` images get a vector. Refuses to lose many."""
        if self._before is None:
            return text([])
        removed = removed_images(self._before, self._images.filter(embedded))
        if not self._allow_removal:
            lost = removed.filter(~can_be_read(removed["path"].fill_null(""))) if self._replace else removed
            cause = "Check that every disk and share with their photos is there, and that the list is whole."
            check_removal(self.folder, text(lost["id"]), len(self._before["id"].unique()), cause)
        return text(removed["id"])

    def _resume(self) -> None:
        settle(self.folder)
        outdated, record = self._outdated(), read_meta(self.folder)
        same = _identity_of(record) == self._identity
        self._work = self.folder / UPDATE_FOLDER if record.get("complete") else self.folder
        published = part_files(self.folder) if record.get("complete") else []
        # Each earlier part with its job, oldest first.
        unfinished = {} if same and published else self._unfinished_parts()
        earlier = {} if same or outdated or not published else dict.fromkeys(published, _job_of(record))
        self._take_stock(earlier | unfinished, [] if same and published else published or list(unfinished))
        if outdated:
            say(f"{outdated}; replacing them.")

        stored = [file for file in part_files(self._work) if file not in unfinished]
        if _identity_of(read_meta(self._work)) != self._identity:
            remove_files(stored)
            stored = []
        for part in concurrently(inspect_part, stored + (published if same else [])):
            if part and part.source in ("", self._source) and not self._done[part.start : part.stop].any():
                self._parts[part.start] = part
                self._done[part.start : part.stop] = True
        starts = sorted(self._parts)
        again = rows_to_retry(self._images, [entry for p in self._parts.values() for entry in p.skipped + p.stale])
        self._retried = {row: starts[bisect_right(starts, row) - 1] for row in again.tolist()}
        if len(again) or not self._done.all():
            jobs = {file.name: job for file, job in unfinished.items()}
            write_meta(self._work, {**self._identity, **self._origin, "earlier": jobs, "complete": False})
        if self._stamps is not None and not self._stamp_files():
            stamps = self._earlier.stamps if self._earlier else self._stamps
            write_stamps(self._work / stamps_name(self._key), text(self._images["id"]), stamps)
        if self._earlier:
            self._kept = self._earlier.usable & ~self._done
            self._done |= self._kept
            say(f"{self._done.sum():,} image(s) keep their embeddings, and {len(self.pending):,} need new ones.")
        self._done[again] = False
        remove_files(set(stored) - {part.file for part in self._parts.values()})

    def _unfinished_parts(self) -> dict[Location, list[str]]:
        """The parts that interrupted jobs of this model left for other images, each with its job."""
        record, files = read_meta(self._work), part_files(self._work)
        if self._stamps is None or record.get("model") != self._identity["model"]:
            return {}
        jobs = {self._work / name: job for name, job in record.get("earlier", {}).items() if self._work / name in files}
        if _identity_of(record) != self._identity:
            jobs |= {file: _job_of(record) for file in files if file not in jobs}
        return jobs

    def _take_stock(self, earlier: dict[Location, list[str]], held: list[Location]) -> None:
        """Find the vectors that `earlier` parts can give, and check now what would become of those `held`."""
        if self._stamps is None:
            return
        found = zip(concurrently(inspect_part, earlier), earlier.values(), strict=True)
        if parts := [(part, key) for part, (key, source) in found if part and part.source in ("", source)]:
            self._earlier = EarlierParts(parts, self._images, self._stamps, self._identity["inputs"])
        if held:
            self._before = pa.concat_tables(images_in(held))
            self._check_removal(~self._stamps.missing | (self._earlier.held if self._earlier else False))

    def _flush(self, *, everything: bool = False) -> None:
        buffer, self._buffer, self._flushed = self._buffer, [], time.monotonic()
        buffer.append((np.zeros(0, np.int64), np.zeros((0, self._dim), np.float32)))
        rows, vectors = np.concatenate([rows for rows, _ in buffer]), np.concatenate([unit for _, unit in buffer])
        owners = np.array([self._retried.pop(row, -1) for row in rows.tolist()], np.int64)
        for start in np.unique(owners[owners >= 0]).tolist():
            self._amend(self._parts[start], rows[owners == start], vectors[owners == start])
        places = np.full(len(self._done) + 1, -1)
        places[rows[owners < 0]] = np.flatnonzero(owners < 0)
        kept = np.flatnonzero(self._kept)
        if not everything:
            # Kept rows go with the next other row, so that scattered new images do not leave as many small parts.
            others = np.flatnonzero(np.append(~self._kept, True))
            kept = kept[places[others[np.searchsorted(others, kept)]] >= 0]
        due = np.union1d(rows[owners < 0], kept)
        for run in np.split(due, np.flatnonzero(np.diff(due) > 1) + 1) if len(due) else ():
            for some in np.array_split(run, max(1, len(run) * self._dim * 4 // _FLUSH_BYTES)):
                self._write(some, self._gathered(some, places[some], vectors))
                self._kept[some] = False

    def _gathered(self, rows: Ints, places: Ints, vectors: Floats) -> Floats:
        """The vectors of `rows`: at their `places` in `vectors`, or where that is -1, in the earlier parts."""
        if self._earlier is None:
            return vectors[places]
        gathered = np.empty((len(rows), self._dim), np.float32)
        gathered[places >= 0] = vectors[places[places >= 0]]
        gathered[places < 0] = self._earlier.take(rows[places < 0], self._dim)
        return gathered

    def _amend(self, part: Part, rows: Ints, vectors: Floats) -> None:
        """Write `part` again, with the results of another try at some of its rows."""
        ids = text(self._images["id"][part.start : part.stop])
        failures = part.skipped + part.stale
        places = positions(text([name for name, _ in failures]), ids)
        gaps, stale = np.split(places, [len(part.skipped)])
        merged = np.zeros((len(ids), self._dim), np.float32)
        stored = _read(part.file, "embedding").combine_chunks().flatten().to_numpy()
        merged[np.delete(np.arange(len(ids)), gaps)] = stored.reshape(-1, self._dim)
        filled = ~np.isin(rows, list(self._reasons.keys() - self._stale))
        merged[rows[filled] - part.start] = vectors[filled]
        reasons = {part.start + place: reason for place, (_, reason) in zip(places.tolist(), failures, strict=True)}
        self._reasons |= {row: reasons[row] for row in reasons.keys() - set(rows.tolist())}
        self._stale.update((part.start + stale).tolist())
        self._write(np.arange(part.start, part.stop), merged, part.file if part.file.parent == self._work else None)

    def _write(self, rows: Ints, vectors: Floats, file: Location | None = None) -> None:
        start, stop = int(rows[0]), int(rows[-1]) + 1
        # A tag keeps its name apart from those of earlier parts.
        tag = f"-{secrets.token_hex(4)}" if self._earlier or self._work != self.folder else ""
        part = Part(start, stop, file or self._work / part_name(start, stop, tag), self._source, [], [])
        skipped = np.zeros(len(rows), bool)
        for row in rows[np.isin(rows, list(self._reasons))].tolist():
            skipped[row - start] = row not in self._stale
            listed = part.stale if row in self._stale else part.skipped
            listed.append([self._images["id"][row].as_py(), self._reasons.pop(row)])
        notes = {SKIPPED_KEY: json.dumps(part.skipped), STALE_KEY: json.dumps(part.stale), SOURCE_KEY: self._source}
        kept = vectors[~skipped] if part.skipped else vectors
        embedding = pa.FixedSizeListArray.from_arrays(kept.reshape(-1), self._dim)
        table = self._images.take(rows[~skipped]).add_column(1, "embedding", embedding)
        with atomic_file(part.file) as draft:
            # Floats neither repeat nor compress, and small row groups let a shard read little beyond its rows.
            pq.write_table(
                table.replace_schema_metadata(notes),
                draft,
                row_group_size=max(1, BLOCK_VALUES // self._dim),
                use_dictionary=False,
                compression="none",
                write_statistics=False,
                write_page_checksum=True,
            )
        self._parts[part.start] = part

    def _list_skipped(self, skipped: list[list[str]]) -> None:
        if not skipped:
            (self.folder / SKIPPED_FILE).unlink(missing_ok=True)
            return
        write_skipped(self.folder / SKIPPED_FILE, skipped)
