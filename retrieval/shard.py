"""One shard of a gallery, and the choice of what searches it.

Every index scores its results by a float32 sum whose rounding depends on nothing but the two vectors, and proves that
no other row can reach the k-th place. So equal vectors tie exactly, ties go to the lower row, and the result is the
same however the gallery is split among processors of one kind.
"""

import gc
import os
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Concatenate, Protocol

from arcray.core.errors import ArcrayError
from arcray.core.fast_paths import describe_failure, fast_paths_on, step_down_notice
from arcray.core.progress import say
from arcray.core.toolchain import builds_for_gpu
from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.cpu_index import CpuIndex
from arcray.retrieval.engine import FaissEngine
from arcray.retrieval.ranking import Ranking, merge_slices
from arcray.retrieval.rerank import Votes
from arcray.retrieval.vectors import VectorSource

Search = Callable[[Floats, int], Ranking]
Approximate = Callable[[VectorSource], Search | None]
"""Opens a faster way to search a shard's part of a set, if the set has one."""

_BYTES_PER_VALUE = 6  # a float32 and its half-precision copy
_BYTES_PER_THREAD = 3 * 2**29


class Index(Protocol):
    """Some rows of a set, ready to be searched. Results are numbered within the whole set."""

    def set_offsets(self, offsets: Floats) -> None: ...
    def set_votes(self, votes: Votes) -> None: ...
    def search(self, queries: Floats, k: int, *, offsets: bool = False) -> Ranking: ...
    def search_soft(self, queries: Floats, labels: Ints, k: int) -> Ranking: ...


def _has_tensor_cores() -> bool:
    import torch

    usable = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    return usable and builds_for_gpu()


def default_memory(engine: FaissEngine | None) -> int:
    """Half of the GPU's free memory; or so much for each thread, up to the threads' share of a third of the node's."""
    if engine is None:
        import torch

        return int(torch.cuda.mem_get_info()[0]) // 2
    node = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return engine.threads * min(_BYTES_PER_THREAD, node // 3 // max(engine.threads, os.cpu_count() or 1))


class Shard:
    """Part `index` of `count` equal parts of whichever set was loaded last.

    It holds `memory` bytes of vectors at most. A larger part is read again for each search, a slice at a time. If
    a half-precision search fails, or disagrees with float32, the shard goes on with faiss in float32, and tells why.
    """

    def __init__(
        self,
        index: int,
        count: int,
        engine: FaissEngine | None,
        memory: int,
        approximate: Approximate | None = None,
        tell: Callable[[str], None] = say,
    ) -> None:
        """Without an `engine`, it searches on the GPU's tensor cores."""
        self._number, self._count, self._engine, self._memory = index, count, engine, memory
        self._approximate, self._tell, self._fast = approximate, tell, fast_paths_on()

    def on_gpu(self) -> bool:
        return self._engine is None or self._engine.on_gpu

    def load(self, source: VectorSource) -> None:
        start, stop = (source.count * edge // self._count for edge in (self._number, self._number + 1))
        pieces = -((start - stop) // max(1, self._memory // (source.dim * _BYTES_PER_VALUE)))
        edges = [start + (stop - start) * edge // max(pieces, 1) for edge in range(pieces + 1)]
        self._source, self._slices = source, [slice(*pair) for pair in pairwise(edges)]
        self._held: tuple[slice, Index] | None = None
        self._rough: Search | None = None  # freed before the next takes memory
        self._set(lambda index, rows: None)
        if self._approximate:
            self._rough = self._approximate(source)
        if self._slices and not self._rough:  # beside an approximation, the rows are read only if it cannot answer
            self._or_plainly(lambda: self._index(self._slices[0]))

    def set_offsets(self, offsets: Floats) -> None:
        """One value for each row of the whole set, which `search` adds to the cosine on request."""
        self._set(lambda index, rows: index.set_offsets(offsets[rows]))

    def set_votes(self, votes: Votes) -> None:
        """The labels of the whole set, for `search_soft`. They replace the offsets."""
        self._set(lambda index, rows: index.set_votes(votes[rows]))

    def search(self, queries: Floats, k: int, *, offsets: bool = False) -> Ranking:
        """The best k rows by cosine, numbered within the whole set."""
        if self._rough and not offsets:
            return self._rough(queries, k)
        return self._over_slices(lambda index: index.search(queries, k, offsets=offsets), len(queries), k)

    def search_soft(self, queries: Floats, labels: Ints, k: int) -> Ranking:
        """The best k rows by the soft re-rank's score, for queries with the given labels."""
        return self._over_slices(lambda index: index.search_soft(queries, labels, k), len(queries), k)

    def _set(self, prepare: Callable[[Index, slice], None]) -> None:
        self._prepare = prepare
        if self._held:
            prepare(self._held[1], self._held[0])

    def _over_slices(self, search: Callable[[Index], Ranking], queries: int, k: int) -> Ranking:
        best: list[Ranking] = []
        for rows in self._slices if queries else ():
            found = self._or_plainly(lambda: search(self._index(rows)))  # noqa: B023 (it is called at once)
            best = [merge_slices([*best, found], k)]
        self._slices.reverse()  # the next search starts with the slice that is held
        return best[0] if best else Ranking.empty(queries)

    def _or_plainly[T](self, work: Callable[[], T]) -> T:
        """Do `work`, and if a fast path fails in it, do it again without any."""
        try:
            return work()
        except (ArcrayError, OSError, MemoryError):  # of the vectors' files or the machine
            raise
        except Exception as error:
            if not self._fast:
                raise
            failed = "bf16" if self._engine else "the GPU's tensor cores"
            self._tell(step_down_notice("Search", failed, "faiss in fp32", describe_failure(error)))
        self._fast, self._held, self._engine = False, None, self._engine or FaissEngine()
        return work()

    def _index(self, rows: slice) -> Index:
        if not self._held or self._held[0] != rows:
            self._held = None  # freed before the next takes memory
            if self._engine:
                index: Index = CpuIndex(self._source, rows.start, rows.stop, self._engine, fast=self._fast)
            else:
                from arcray.retrieval.gpu_index import GpuIndex

                index = GpuIndex(self._source, rows.start, rows.stop)
            self._prepare(index, rows)
            self._held = rows, index
        return self._held[1]


class Shards(Protocol):
    """Shards that together hold one set, wherever they run."""

    count: int

    def each[**P, T](self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call a method of `Shard` on all of them."""


class LocalShards:
    """Shards in this process: all `count` of them, or `only` some. They share `memory` bytes."""

    def __init__(
        self,
        count: int = 1,
        *,
        gpu: bool = False,
        only: range | None = None,
        threads: int | None = None,
        memory: int | None = None,
        tell: Callable[[str], None] = say,
    ) -> None:
        self.count, here = count, only or range(count)
        engine = None if gpu and fast_paths_on() and _has_tensor_cores() else FaissEngine(gpu=gpu, threads=threads)
        share = (memory or default_memory(engine)) // len(here)
        self._shards = [Shard(index, count, engine, share, self._approximate(index), tell) for index in here]

    def _approximate(self, index: int) -> Approximate | None:
        return None

    def each[T](self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        return [method(shard, *args, **kwargs) for shard in self._shards]

    def close(self) -> None:
        """Free the vectors, and give their GPU memory back to other processes."""
        self._shards = []
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
