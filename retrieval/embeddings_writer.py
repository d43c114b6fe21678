"""Writing an embeddings folder in atomic parts, so that an interrupted job continues where it stopped.

Each part covers one unbroken range of input rows and is named after it. The names therefore record what is done, and
sorting them restores the input order however the batches arrived.
"""

import json
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.errors import ArcrayError, UserError
from arcray.core.progress import say
from arcray.core.sheets import write_skipped
from arcray.core.storage import PathLike, atomic_file, locate, output_folder, read_record, write_record
from arcray.retrieval.arrays import Floats, Ints, check_ids, examples, positions, text
from arcray.retrieval.embeddings import META_FILE, SKIPPED_FILE, SKIPPED_KEY, Embeddings, open_embeddings
from arcray.retrieval.vectors import BLOCK_VALUES, normalise

_PART_NAME = re.compile(r"part-(\d{10})-(\d{10})\.parquet")
_FLUSH_BYTES = 256 * 2**20
_FLUSH_SECONDS = 60


class EmbeddingsWriter:
    """Use as a context manager: `add` the rows in `pending`, then `finish`.

    `images` has `id`, and optionally `path` and `label`. `model` and `inputs` are fingerprints of all that decides
    the vectors and those columns; parts written under other ones are refused, or with `replace`, deleted.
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
    ) -> None:
        if members and sum(members) != dim:
            raise ValueError(f"members {members} do not add up to the width {dim}")
        self.folder = locate(folder)
        extras = [n for n in ("label", "path") if n in images.column_names and images[n].null_count < len(images)]
        self._images = pa.table({name: text(images[name]) for name in ("id", *extras)})
        check_ids(text(images["id"]), "The list of images")
        self._dim, self._replace = dim, replace
        self._identity = {"model": model, "inputs": inputs, "dim": dim, "images": len(images)}
        self._notes = {"rerank": rerank, "members": list(members)}
        self._done = np.zeros(len(images), bool)
        self._buffer: list[tuple[Ints, Floats]] = []
        self._reasons: dict[int, str] = {}
        self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(output_folder(self.folder, META_FILE))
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
        """Take `vectors` [len(rows), dim]. A row with a reason is listed as skipped and its vector is ignored."""
        rows = np.array(rows, np.int64)
        if vectors.shape != (len(rows), self._dim) or len(reasons) != len(rows):
            raise ValueError(f"{len(rows)} rows of width {self._dim} came with {vectors.shape}, {len(reasons)} reasons")
        if self._done[rows].any() or len(np.unique(rows)) < len(rows):
            raise ArcrayError(f"Some of the images {examples(self._images['id'].take(rows))} were embedded twice.")
        unit, usable = normalise(vectors)
        for row, reason, ok in zip(rows.tolist(), reasons, usable.tolist(), strict=True):
            if reason or not ok:
                self._reasons[row] = reason or "the model gave a zero or non-finite vector"
        self._buffer.append((rows, unit))
        self._done[rows] = True
        full = sum(held.nbytes for _, held in self._buffer) >= _FLUSH_BYTES
        if full or time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self._flush()

    def finish(self) -> Embeddings:
        """Check the parts on disk against the input, list the skipped images and record completion."""
        self._flush()
        ids, written, skipped = text(self._images["id"]), [], []
        for file, _, _ in self._parts():
            with pq.ParquetFile(file) as parquet:
                written.append(text(parquet.read(["id"])["id"]))
                skipped += json.loads(parquet.schema_arrow.metadata[SKIPPED_KEY])
        found = positions(pa.chunked_array([*written, text([entry[0] for entry in skipped])]), ids)
        wrong = np.bincount(found[found >= 0], minlength=len(ids)) != 1
        if wrong.any():
            raise ArcrayError(f"{self.folder} does not hold exactly one result for {examples(ids.filter(wrong))}.")
        if len(skipped) == len(ids):
            # The cause is likely to be a passing one, such as a missing mount, so the next attempt starts afresh.
            self._clear()
            first = "".join(f" The first, {name}: {reason}" for name, reason in skipped[:1])
            raise UserError(f"None of the {len(ids):,} images could be embedded.{first}")
        record = {**self._identity, **self._notes, "count": len(ids) - len(skipped), "complete": True}
        if read_record(self.folder / META_FILE, "embeddings") != record:
            self._list_skipped(skipped)
            write_record(self.folder / META_FILE, "embeddings", record)
        return open_embeddings(self.folder)

    def _parts(self) -> list[tuple[Path, int, int]]:
        matches = ((file, _PART_NAME.fullmatch(file.name)) for file in sorted(self.folder.iterdir()))
        return [(file, int(match[1]), int(match[2])) for file, match in matches if match]

    def _resume(self) -> None:
        meta = self.folder / META_FILE
        record = read_record(meta, "embeddings") if meta.exists() else {}
        if any(record.get(key) != value for key, value in self._identity.items()):
            if self._parts():
                changed = "model" if record.get("model") != self._identity["model"] else "set of images"
                found = f"{self.folder} holds embeddings from another {changed}"
                if record.get("model") and not self._replace:
                    raise UserError(f"{found}. Choose another --out, or delete that folder.")
                say(f"{found}; replacing them.")
            self._clear()
        for draft in self.folder.glob(".part-*.tmp"):
            draft.unlink()
        for _, start, stop in self._parts():
            self._done[start:stop] = True
        if not self._done.all():
            write_record(meta, "embeddings", {**self._identity, "complete": False})

    def _clear(self) -> None:
        # The record goes first: after a crash halfway, the parts that are left match no job.
        write_record(self.folder / META_FILE, "embeddings", {"complete": False})
        for file, _, _ in self._parts():
            file.unlink()
        (self.folder / SKIPPED_FILE).unlink(missing_ok=True)

    def _flush(self) -> None:
        buffer, self._buffer, self._flushed = self._buffer, [], time.monotonic()
        if not any(len(rows) for rows, _ in buffer):
            return
        rows, vectors = np.concatenate([rows for rows, _ in buffer]), np.concatenate([unit for _, unit in buffer])
        order = np.argsort(rows)
        skipped = np.isin(rows, list(self._reasons))
        for run in np.split(order, np.flatnonzero(np.diff(rows[order]) > 1) + 1):
            kept = run[~skipped[run]]
            embedding = pa.FixedSizeListArray.from_arrays(vectors[kept].reshape(-1), self._dim)
            table = self._images.take(rows[kept]).add_column(1, "embedding", embedding)
            notes = [[self._images["id"][r].as_py(), self._reasons.pop(r)] for r in rows[run[skipped[run]]].tolist()]
            with atomic_file(self.folder / f"part-{rows[run[0]]:010d}-{rows[run[-1]] + 1:010d}.parquet") as draft:
                # Floats neither repeat nor compress, and small row groups let a shard read little beyond its rows.
                pq.write_table(
                    table.replace_schema_metadata({SKIPPED_KEY: json.dumps(notes)}),
                    draft,
                    row_group_size=max(1, BLOCK_VALUES // self._dim),
                    use_dictionary=False,
                    compression="none",
                    write_statistics=False,
                )

    def _list_skipped(self, skipped: list[list[str]]) -> None:
        if not skipped:
            (self.folder / SKIPPED_FILE).unlink(missing_ok=True)
            return
        write_skipped(self.folder / SKIPPED_FILE, skipped)
