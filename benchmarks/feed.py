"""The training feed on all of this machine's cores: JPEG files in, augmented batches in the trainer's hands out."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from arcray.core.compute import Compute
from arcray.datasets.blocks import TrainingBlocks, pixels_key
from arcray.datasets.corpus import StageData
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.datasets.plan import EpochPlan, Layout
from arcray.ray_jobs.cluster import session
from arcray.ray_jobs.feed import stream
from arcray.recipes.schema import Augment
from benchmarks import baseline

_FILES, _ROWS, _BATCH = 64, 200_000, 32
_WARM_SECONDS, _SECONDS = 6.0, 8.0  # the first pass over shared memory is slow, on both sides
_DELIVERIES = 3 * (os.cpu_count() or 1)  # a worker can take seconds over one


def write_photos(folder: Path) -> list[str]:
    """Mosaics of the demo's photos with GLDv2's usual shape and weight: 800 x 600, about 120 kB."""
    sources, paths = iter(sorted(DEMO_PHOTOS.glob("*/*/*.jpg"))), []
    for number in range(_FILES):
        mosaic = Image.new("RGB", (800, 600))
        for tile in range(12):
            mosaic.paste(Image.open(next(sources)).resize((200, 200)), (tile % 4 * 200, tile // 4 * 200))
        paths.append(str(folder / f"{number}.jpg"))
        mosaic.save(paths[-1], quality=75)
    return paths


def _steady_rate(counts: Iterable[int]) -> float:
    arrivals: list[tuple[float, int]] = []
    warm = None
    for count in counts:
        now = time.perf_counter()
        if now > (warm := warm or now + _WARM_SECONDS):
            arrivals.append((now, count))
        if now > warm + _SECONDS and len(arrivals) > _DELIVERIES:
            break
    times, sizes = np.array(arrivals).T
    # The slope of images against time, since parallel workers deliver in bursts.
    return float(np.polyfit(times - times[0], sizes.cumsum(), 1)[0])


def feed(size: int, *, ours: bool) -> float:
    """Images a second, from the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder)) * (_ROWS // _FILES)
        if not ours:
            batches = baseline.loader(
                baseline.Photos(paths, size), _BATCH, os.cpu_count() or 1, shuffle=True, pin=False
            )
            return _steady_rate(map(len, batches))
        rows = np.arange(len(paths))
        data = StageData(rows, rows % 2, pa.array(["a", "b"]), np.bincount(rows % 2), np.ones(len(rows)))
        plan = EpochPlan(data, Layout(_BATCH, 1, 1), 0, "feed")
        blocks = TrainingBlocks(pa.chunked_array([paths]), plan, range(plan.steps_per_epoch), 0, size, Augment())
        with session(Compute(device="cpu"), None):
            return _steady_rate(len(block[pixels_key(size)]) for block in stream(blocks))
