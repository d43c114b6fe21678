"""`python -m benchmarks [GROUP ...] [--json FILE]`: arcray beside the baseline, on the rows that suit this machine."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from arcray.core.compute import KEEP_HEAP_ENV
from arcray.recipes.schema import Model
from benchmarks.compute import DEVICE, embed, search, step
from benchmarks.feed import feed

B0 = Model(backbone="timm:tf_efficientnet_b0", pooling="mean")
DINO = Model(backbone="timm:vit_small_patch14_dinov2", pooling="token")
DOLG = Model(backbone="timm:tf_efficientnet_b5", pooling="dolg", dilations=[6, 12, 18])
SWIN = Model(backbone="timm:swin_base_patch4_window7_224", pooling="mean")
VIT_H = Model(backbone="timm:vit_huge_patch14_clip_224", pooling="token", dim=64)
GLDV2_CLASSES = 81_313


@dataclass(frozen=True)
class Row:
    group: str
    work: str
    target: float
    measure: Callable[..., float]


FEED = [Row("feed", f"{size} px", target, partial(feed, size)) for size, target in ((224, 6), (448, 3.5), (768, 5))]
ON_CPU = [
    Row("step", "EfficientNet-B0, 224 px, batch 32", 2.5, partial(step, B0, 224, 32, 1000)),
    Row("step", "DINOv2-S, 224 px, batch 16", 1.8, partial(step, DINO, 224, 16, 1000)),
    Row("embed", "EfficientNet-B0, 224 px", 3, partial(embed, B0, 224, 32)),
    Row("embed", "DINOv2-S, 224 px", 1.5, partial(embed, DINO, 224, 32)),
    Row("search", "2,048 x 0.5 M, 512-d", 2, partial(search, 2048, 500_000, 512)),
]
ON_GPU = [
    Row("step", "DOLG-B5, 768 px, batch 10", 2.5, partial(step, DOLG, 768, 10, GLDV2_CLASSES)),
    Row("step", "DOLG-B5, 448 px, batch 32", 2.5, partial(step, DOLG, 448, 32, GLDV2_CLASSES)),
    Row("step", "DOLG-B5, 256 px, batch 64", 2.5, partial(step, DOLG, 256, 64, GLDV2_CLASSES)),
    Row("step", "Swin-B, 224 px, batch 64", 2.5, partial(step, SWIN, 224, 64, GLDV2_CLASSES)),
    Row("step", "ViT-H/14, 224 px, batch 32", 1.6, partial(step, VIT_H, 224, 32, GLDV2_CLASSES)),
    Row("embed", "DOLG-B5, 768 px", 4, partial(embed, DOLG, 768, 32)),
    Row("search", "16,384 x 1 M, 512-d", 10, partial(search, 16_384, 1_000_000, 512)),
]


def rate(row: Row, *, ours: bool) -> float:
    """Each side gets a fresh process; ours with the allocator settings that arcray gives its workers."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, KEEP_HEAP_ENV if ours else {}), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(row.measure, ours=ours).result()


def main() -> None:
    rows = FEED + (ON_GPU if DEVICE.type == "cuda" else ON_CPU)
    groups = list(dict.fromkeys(row.group for row in rows))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(groups)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"unknown group {', '.join(unknown)}; choose from {', '.join(groups)}")
    machine = f"{os.cpu_count()} cores, {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'no GPU'}"
    print(f"{machine}, torch {torch.__version__}. Images or queries a second.")
    print(f"{'':<44}{'baseline':>10}{'arcray':>10}{'ratio':>8}{'target':>8}")
    found = []
    for row in rows:
        if row.group in (arguments.groups or groups):
            theirs, ours = rate(row, ours=False), rate(row, ours=True)
            name = f"{row.group}: {row.work}"
            print(f"{name:<44}{theirs:>10,.1f}{ours:>10,.1f}{ours / theirs:>7.1f}x{row.target:>7.1f}x", flush=True)
            found.append(
                {"name": name, "baseline": theirs, "arcray": ours, "ratio": ours / theirs, "target": row.target}
            )
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": found}, indent=2) + "\n")


if __name__ == "__main__":
    main()
