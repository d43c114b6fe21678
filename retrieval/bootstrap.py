"""How much a mean over queries owes to the choice of queries."""

import numpy as np

from arcray.retrieval.arrays import Floats, Ints


def interval(values: Floats, seed: int = 0, *, resamples: int = 2000) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean. To compare two rankings, pass their per-query differences."""
    return class_interval(values, np.arange(len(values)), seed, resamples=resamples)


def class_interval(values: Floats, labels: Ints, seed: int = 0, *, resamples: int = 2000) -> tuple[float, float]:
    """As `interval`, but drawing whole classes, since the queries of one class rise and fall together."""
    if not len(values):
        raise ValueError("an interval needs at least one value")
    codes, rng = np.unique(labels, return_inverse=True)[1], np.random.default_rng(seed)
    sums, sizes = np.bincount(codes, values), np.bincount(codes)
    draws = (rng.integers(len(sizes), size=len(sizes)) for _ in range(resamples))
    means = [sums[drawn].sum() / sizes[drawn].sum() for drawn in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
