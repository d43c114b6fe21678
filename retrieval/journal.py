"""The finished parts of a search, kept beside its result file until that is complete."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.storage import Location, atomic_file, list_files, output_folder, remove_tree, stat_many
from arcray.retrieval.embeddings import Embeddings
from arcray.retrieval.ranking import Ranking

_VERSION = 1
_MARK = "arcray-search"


class Journal:
    """A search asks the same questions in the same order each time, so a stored answer is found by its number."""

    def __init__(self, folder: Location, sets: Sequence[Embeddings], settings: object) -> None:
        self._folder, self._sets, self._asked = folder, sets, 0
        self._versions = _versions(sets)
        notes = [(each.meta.model, each.meta.inputs, each.vectors.counts, sets.index(each)) for each in sets]
        self._job = fingerprint(_VERSION, list(self._versions.items()), notes, settings)
        self._stored = set()
        for name in list_files(folder):
            if name.startswith(self._job):
                self._stored.add(name)
            elif name.endswith(".npz"):
                (folder / name).unlink()
        if self._stored:
            say(f"Continuing an interrupted search, with {len(self._stored):,} finished part(s).")

    def answer(self, question: object, search: Callable[[], Ranking]) -> Ranking:
        """What `search` gave at this point of an earlier run, or else what it gives now."""
        self._asked += 1
        part = self._folder / f"{self._job}-{self._asked:08d}-{fingerprint(question)[:8]}.npz"
        if part.name in self._stored:
            # A damaged part fails its checksum, and is searched again.
            with suppress(zipfile.BadZipFile, EOFError, ValueError), np.load(io.BytesIO(part.read_bytes())) as stored:
                return Ranking(stored["rows"].astype(np.int64), stored["scores"])
        found = search()
        with atomic_file(part) as draft, draft.open("wb") as file:
            np.savez(file, rows=found.rows.astype(np.int32), scores=found.scores)
        return found

    def answers(self, names: Sequence[str], search: Callable[[], Mapping[str, Ranking]]) -> dict[str, Ranking]:
        """`answer`, for a search that gives a ranking under each of several names."""
        once = cache(search)
        return {name: self.answer(name, partial(lambda name: once()[name], name)) for name in names}

    def check_inputs(self) -> None:
        """Shards may read their rows more than once, so a result is sound only if no file has changed.

        A file that an update has removed does no harm: all reads of it came before that, or one would have failed.
        """
        if not _versions(self._sets).items() <= self._versions.items():
            raise UserError("The embeddings changed while they were being searched. Run the command again.")


def _versions(sets: Sequence[Embeddings]) -> dict[str, tuple[int, ...]]:
    """The size and times of each file that is there."""
    files = [file for each in sets for file in each.vectors.files]
    versions: dict[str, tuple[int, ...]] = {}
    for file, stat in zip(files, stat_many(files), strict=True):
        with suppress(FileNotFoundError):
            if stat:  # a copy can bring its time of modification with it, but not its time of change
                versions[str(file)] = (*stat, file.stat().st_ctime_ns if isinstance(file, Path) else 0)
    return versions


@contextmanager
def journal(out: Location, sets: Sequence[Embeddings], settings: object) -> Iterator[Journal]:
    """Hold the parts of the result file `out`, and remove them if the block succeeds."""
    folder, finished = out.with_name(f".{out.name[-200:]}.parts"), False
    try:
        with output_folder(folder, _MARK):
            (folder / _MARK).write_bytes(b"")
            try:
                yield Journal(folder, sets, settings)
            except UserError:
                finished = not any(folder.glob("*.npz"))
                raise
            finished = True
    finally:
        if finished:
            remove_tree(folder)
