"""Labels as class numbers, and seeded draws within classes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def encode_labels(labels: pa.ChunkedArray) -> tuple[Indices, pa.Array]:
    """Each row's class number, and the class names in sorted order."""
    names = pc.unique(labels).sort()
    return np.asarray(pc.index_in(labels, names), dtype=np.int64), names


def shuffled_ranks(classes: Indices, rng: np.random.Generator) -> Indices:
    """Each row's place, from 0, in a random order of the rows of its class."""
    order = rng.permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks
