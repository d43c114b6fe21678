"""What is timed on each kind of machine, and the ratio to the baseline that it should reach."""

from dataclasses import dataclass
from functools import partial

from arcray.recipes.schema import Model, Stage
from benchmarks.commands import command
from benchmarks.compute import Measured, embed, step
from benchmarks.feed import feed
from benchmarks.search import search, search_command

B0 = Model(backbone="timm:tf_efficientnet_b0", pooling="mean")
DINO = Model(backbone="timm:vit_small_patch14_dinov2", pooling="token")
DOLG = Model(backbone="timm:tf_efficientnet_b5", pooling="dolg", dilations=[6, 12, 18])
SWIN = Model(backbone="timm:swin_base_patch4_window7_224", pooling="mean")
HYBRID = SWIN.model_copy(update={"cnn": DOLG.backbone})
VIT_H = Model(backbone="timm:vit_huge_patch14_clip_224", pooling="token", dim=64)
GLDV2_CLASSES = 81_313
LEAST_SUSTAINED = 0.9
"""The share of the bare rate that a whole command should keep."""


@dataclass(frozen=True)
class Row:
    group: str
    work: str
    target: float | None
    measure: partial[Measured] | partial[float]
    bare: "Row | None" = None
    """A command's work without its files, feed and Ray."""


def _step(name: str, config: Model, size: int, batch: int, classes: int, target: float) -> Row:
    stage = Stage(size=size, batch_size=batch, cnn_level=2 if config.cnn else None)
    return Row("step", f"{name}, {size} px, batch {batch}", target, partial(step, config, stage, classes))


def _embed(name: str, config: Model, size: int, target: float) -> Row:
    return Row("embed", f"{name}, {size} px", target, partial(embed, config, Stage(size=size, batch_size=32)))


def _search(queries: int, gallery: int, dim: int, target: float) -> Row:
    return Row("search", f"{queries:,} x {gallery / 1e6:g} M, {dim}-d", target, partial(search, queries, gallery, dim))


def _command(bare: Row, photos: int, options: str = "") -> Row:
    config, stage, *classes = bare.measure.args
    job = "train" if classes else "embed"
    work = partial(command, job, config, stage, photos, *classes, options=options)
    name = f"{job} {bare.work.split(', batch')[0]}, {photos:,} photos {options}"
    return Row("command", name.strip(), None, work, bare)


_FEED = [Row("feed", f"{size} px", target, partial(feed, size)) for size, target in ((224, 6), (448, 3.5), (768, 5))]
_B0_STEP, _B0_EMBED = _step("EfficientNet-B0", B0, 224, 32, 1000, 2.5), _embed("EfficientNet-B0", B0, 224, 3)
_DOLG_STEP, _DOLG_EMBED = _step("DOLG-B5", DOLG, 448, 32, GLDV2_CLASSES, 2.5), _embed("DOLG-B5", DOLG, 768, 4)
ON_CPU = [
    *_FEED,
    _B0_STEP,
    _step("DINOv2-S", DINO, 224, 16, 1000, 1.8),
    _B0_EMBED,
    _embed("DINOv2-S", DINO, 224, 1.5),
    _search(2048, 500_000, 512, 2),
    _command(_B0_STEP, 512),
    _command(_B0_EMBED, 2048),
    _command(_B0_EMBED, 2048, "--workers 1"),  # which insists on Ray
    Row("command", "search 16,384 x 0.5 M, 512-d", 1.5, partial(search_command, 16_384, 500_000, 512)),
]
ON_GPU = [
    *_FEED,
    _step("DOLG-B5", DOLG, 768, 10, GLDV2_CLASSES, 2.5),
    _DOLG_STEP,
    _step("DOLG-B5", DOLG, 256, 64, GLDV2_CLASSES, 2.5),
    _step("Swin-B", SWIN, 224, 64, GLDV2_CLASSES, 2.5),
    _step("Swin-B on B5", HYBRID, 448, 20, GLDV2_CLASSES, 2.5),
    _step("ViT-H/14", VIT_H, 224, 32, GLDV2_CLASSES, 1.6),
    _DOLG_EMBED,
    _search(16_384, 1_000_000, 512, 10),
    _search(16_384, 1_000_000, 64, 8),
    _search(16_384, 1_000_000, 4096, 10),
    _command(_DOLG_STEP, 6400),
    _command(_DOLG_EMBED, 20_000),
]
