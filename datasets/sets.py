"""The `--data` arguments of one job."""

import os
from collections.abc import Sequence

from arcray.core.storage import PathLike
from arcray.datasets.manifest import Data
from arcray.datasets.sources import open_data


def open_sets(specs: PathLike | Sequence[PathLike], seed: int) -> list[Data]:
    """One `[NAME=]PATH`, or several."""
    return [open_data(spec, seed) for spec in ([specs] if isinstance(specs, str | os.PathLike) else specs)]
