"""`python -m benchmarks.width [GROUP ...]`: inputs far from the usual, in this process, beside the baseline.

The figures are CPU time, so set OMP_NUM_THREADS=1: a thread that waits for another counts as working.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import ExifTags, Image

from arcray.datasets.augment import load_augmented
from arcray.datasets.decode import load_resized
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.recipes.schema import Augment
from arcray.retrieval.search import Searcher
from arcray.retrieval.shard import LocalShards
from benchmarks import baseline
from benchmarks.search import RandomVectors

Work = Callable[[], object]
Rows = Iterator[tuple[str, Work, Work]]
"""A name, the baseline's work and ours."""

_SECONDS, _PHOTOS, _SIZE, _TILE = 1.0, 8, 224, 256
_GALLERIES = ((64, 1_000_000), (512, 200_000), (4096, 50_000))


def _mosaic(width: int, height: int) -> Image.Image:
    image, sources = Image.new("RGB", (width, height)), sorted(DEMO_PHOTOS.glob("*/*/*.jpg"))
    for corner, source in zip(product(range(0, width, _TILE), range(0, height, _TILE)), sources, strict=False):
        image.paste(Image.open(source).resize((_TILE, _TILE)), corner)
    return image


def _each(photos: baseline.Photos) -> None:
    photos.steps.set_random_seed(0)
    for index in range(len(photos)):
        photos[index]


def decode() -> Rows:
    phone, usual, small, turned = _mosaic(4032, 3024), _mosaic(800, 600), _mosaic(128, 96), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files: dict[str, tuple[Image.Image, str, dict[str, Any]]] = {
        "12 MP JPEG": (phone, "JPEG", {"quality": 92}),
        "12 MP JPEG, turned": (phone, "JPEG", {"quality": 92, "exif": turned}),
        "12 MP JPEG, progressive": (phone, "JPEG", {"quality": 92, "progressive": True}),
        "12 MP PNG": (phone, "PNG", {}),
        "800 x 600 PNG": (usual, "PNG", {}),
        "800 x 600 PNG with alpha": (usual.convert("RGBA"), "PNG", {}),
        "800 x 600 WebP": (usual, "WEBP", {}),
        "128 x 96 JPEG": (small, "JPEG", {}),
        "128 x 96 PNG": (small, "PNG", {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, "photo"))] * _PHOTOS
        for name, (image, kind, options) in files.items():
            image.save(paths[0], kind, **options)
            plain, augmented = (partial(_each, baseline.Photos(paths, _SIZE, augment=on)) for on in (False, True))
            yield f"embed {name}", plain, partial(load_resized, paths, [_SIZE])
            yield f"train {name}", augmented, partial(load_augmented, paths, range(_PHOTOS), _SIZE, Augment())


def search() -> Rows:
    for dim, rows in _GALLERIES:
        gallery, searcher = RandomVectors(rows, dim, 1), Searcher(LocalShards(memory=2**32))
        searcher.load(gallery)
        for k in (1, 100, 1000):
            flat = baseline.searcher(gallery.tensor, k, torch.device("cpu"))
            for count in (1, 32, 2048):
                queries = RandomVectors(count, dim, 0).tensor.cpu()
                name = f"{count:,} x {rows:,}, {dim}-d, top {k:,}"
                yield name, partial(flat, queries), partial(searcher.nearest, queries.numpy(), k)


def float32() -> Rows:
    with mock.patch("arcray.retrieval.cpu_index._has_bfloat16", return_value=False):
        yield from (row for row in search() if row[0].startswith("2,048"))


def _least_seconds(work: Work) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS:
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def main(names: list[str]) -> None:
    groups = {group.__name__: group for group in (decode, search, float32)}
    if not set(names) <= set(groups):
        sys.exit(f"Choose from {', '.join(groups)}.")
    print(
        f"{f'ms for {_PHOTOS} photos at {_SIZE} px, or for all queries':<52}{'baseline':>12}{'arcray':>12}{'ratio':>8}"
    )
    for group in names or groups:
        for name, *sides in groups[group]():
            theirs, ours = (1000 * _least_seconds(side) for side in sides)
            print(f"{f'{group}: {name}':<52}{theirs:>12,.1f}{ours:>12,.1f}{theirs / ours:>7.2f}x", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
