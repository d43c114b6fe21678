"""How much a mean over queries owes to the choice of queries."""

import numpy as np

from arcray.retrieval.arrays import Floats


def interval(values: Floats, seed: int = 0, *, resamples: int = 2000) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean. To compare two rankings, pass their per-query differences."""
    if not len(values):
        raise ValueError("an interval needs at least one value")
    rng = np.random.default_rng(seed)
    means = [values[rng.integers(len(values), size=len(values))].mean() for _ in range(resamples)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
