"""The matrix product behind a shard's search. This is the only module that calls faiss."""

import functools
import importlib.metadata
from typing import Any

from arcray.core.errors import UserError
from arcray.retrieval.arrays import Floats
from arcray.retrieval.ranking import Ranking

_GPU_PACKAGES = ("faiss-gpu", "faiss-gpu-cuvs", "faiss-gpu-cu11", "faiss-gpu-cu12")
_GPU_MAX_K = 2048


def check_faiss() -> None:
    """Both builds install the module `faiss`, so together they leave a mixture of each other's files."""
    found = [name for name in ("faiss-cpu", *_GPU_PACKAGES) if any(importlib.metadata.distributions(name=name))]
    if len(found) > 1:
        raise UserError(
            f"{' and '.join(found)} are both installed and overwrite each other. "
            f"Run `pip uninstall {' '.join(found)}`, then install the one that you want."
        )


@functools.cache
def _faiss() -> Any:
    check_faiss()
    import faiss

    return faiss


class FaissEngine:
    """Proposes candidates by inner product. Their order among near ties is arbitrary; the shard settles it."""

    error = 1e-5
    """How far a score may be from the shard's own, for unit vectors summed in another order."""

    def __init__(self, *, gpu: bool = False, threads: int | None = None) -> None:
        faiss = _faiss()
        if threads:
            faiss.omp_set_num_threads(threads)
        self.on_gpu = bool(gpu and faiss.get_num_gpus())
        self._resources = faiss.StandardGpuResources() if self.on_gpu else None

    def candidates(self, queries: Floats, gallery: Floats, k: int) -> Ranking:
        """The k rows with the largest products. k is at most len(gallery), so faiss never pads with -1."""
        faiss = _faiss()
        if self.on_gpu and k <= _GPU_MAX_K:
            scores, rows = faiss.knn_gpu(self._resources, queries, gallery, k, metric=faiss.METRIC_INNER_PRODUCT)
        else:
            scores, rows = faiss.knn(queries, gallery, k, metric=faiss.METRIC_INNER_PRODUCT)
        return Ranking(rows, scores)
