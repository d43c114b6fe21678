"""The float32 engine, which starts at once."""

import functools
import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from arcray.core.errors import UserError
from arcray.retrieval.arrays import Floats, Ints
from arcray.retrieval.ranking import Ranking

_GPU_PACKAGES = ("faiss-gpu", "faiss-gpu-cuvs", "faiss-gpu-cu11", "faiss-gpu-cu12")
GPU_MAX_K, _GPU_BYTES = 2048, 2**31
_ERROR = 1e-5
"""How far a score may be from the index's own, for unit vectors summed in another order."""
_FEW_QUERIES = 3
"""So many passes over the gallery cost as much as arranging it for a matrix product."""
_BY_PRODUCT = {
    "distance_compute_blas_threshold": 0,
    "distance_compute_blas_query_bs": 1024,
    "distance_compute_blas_database_bs": 4096,
}


def is_small(queries: int, gallery: int, dim: int) -> bool:
    """Whether faiss, on a few cores, is done in about the two seconds that another engine takes to start."""
    return queries * gallery * (dim + 32) < 2e11  # choosing the best costs as much as some more dimensions


def check_faiss() -> None:
    """Both builds install the module `faiss`, so together they leave a mixture of each other's files."""
    found = [name for name in ("faiss-cpu", *_GPU_PACKAGES) if any(importlib.metadata.distributions(name=name))]
    if len(found) > 1:
        raise UserError(
            f"{' and '.join(found)} are both installed and overwrite each other. "
            f"Run `pip uninstall {' '.join(found)}`, then install the one that you want."
        )


@functools.cache
def load_faiss() -> Any:
    check_faiss()
    import faiss

    return faiss


def products(queries: Floats, asking: Ints, gallery: Floats, rows: Ints) -> Floats:
    """queries[asking[n]] . gallery[rows[n]] for each n. NumPy would first copy the vectors, which takes far longer."""
    faiss, found = load_faiss(), np.empty(len(rows), np.float32)
    pointers = map(faiss.swig_ptr, (queries, asking, gallery, rows, found))
    faiss.pairwise_indexed_inner_product(gallery.shape[1], len(rows), *pointers)
    return found


@contextmanager
def _by_product() -> Iterator[None]:
    """Left alone, faiss goes through the gallery once for each query until they hold 128,000 values in all.

    The settings are the whole process's, so they are put back. Another thread's search may lose speed by that, no more.
    """
    usual = _usual_settings()
    try:
        _apply(_BY_PRODUCT)
        yield
    finally:
        _apply(usual)


@functools.cache
def _usual_settings() -> dict[str, int]:
    return {name: getattr(load_faiss().cvar, name) for name in _BY_PRODUCT}


def _apply(settings: dict[str, int]) -> None:
    for name, value in settings.items():
        setattr(load_faiss().cvar, name, value)


class FaissEngine:
    """Proposes candidates by inner product. Their order among near ties is arbitrary; the index settles it."""

    def __init__(self, *, gpu: bool = False, threads: int | None = None) -> None:
        faiss = load_faiss()
        if threads:
            faiss.omp_set_num_threads(threads)
        self.thread_limit = threads
        self.threads: int = faiss.omp_get_max_threads()
        self.on_gpu = bool(gpu and faiss.get_num_gpus())
        self._resources = faiss.StandardGpuResources() if self.on_gpu else None

    def candidates(self, queries: Floats, gallery: Floats, k: int) -> Ranking:
        """The k best rows, with bounds on their products. k is at most len(gallery), so faiss never pads with -1."""
        faiss = load_faiss()
        if self.on_gpu and k <= GPU_MAX_K:
            scores, rows = faiss.knn_gpu(
                self._resources, queries, gallery, k, metric=faiss.METRIC_INNER_PRODUCT, vectorsMemoryLimit=_GPU_BYTES
            )
        else:
            with _by_product() if len(queries) > max(_FEW_QUERIES, self.threads) else nullcontext():
                scores, rows = faiss.knn(queries, gallery, k, metric=faiss.METRIC_INNER_PRODUCT)
        return Ranking(rows, scores + _ERROR)
