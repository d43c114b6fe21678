"""`python -m benchmarks.estimate JSON`: the GPU-hours of `landmark-2021`, from the `step` rows that JSON holds.

Each stage takes the rate of the row that is most like it, scaled by their arithmetic for one image.
"""

import argparse
import json
import math
from collections import Counter
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from arcray.models.network import build_network
from arcray.recipes.loader import load_members, load_recipe
from arcray.recipes.schema import Model, Stage
from benchmarks.rows import ON_GPU

_PHOTOS = {"gldv2": 4_132_914, "gldv2/clean": 1_580_470, "gldv2/extended": 3_200_000}


def _arithmetic(config: Model, stage: Stage) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = build_network(config, stage.geometry, pretrained=False).eval()
        network(torch.empty(1, 3, stage.size, stage.size, dtype=torch.uint8))
    return int(counter.get_total_flops())


def _unlikeness(config: Model, stage: Stage, other_config: Model, other_stage: Stage) -> tuple[bool, bool, float]:
    swins, grafts = (
        ("swin" in config.backbone, "swin" in other_config.backbone),
        (stage.cnn_level, other_stage.cnn_level),
    )
    return swins[0] != swins[1], grafts.count(None) == 1, abs(math.log(stage.size / other_stage.size))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate")
    parser.add_argument("json", type=Path, help="what `python -m benchmarks step` wrote on a GPU")
    lines = {line["name"]: line for line in json.loads(parser.parse_args().json.read_text())["rows"]}
    timed = [(*row.measure.args[:2], lines[name]) for row in ON_GPU if (name := f"step: {row.work}") in lines]
    if not (timed := [each for each in timed if "vit" not in each[0].backbone]):
        parser.error("that file holds no step of DOLG or Swin")
    totals: Counter[str] = Counter()
    for member in load_members(load_recipe("landmark-2021")).values():
        for stage in member.stages.values():
            *like, line = min(timed, key=lambda each: _unlikeness(member.model, stage, *each[:2]))
            passes = stage.epochs_run * round(sum(_PHOTOS[name] * repeats for name, repeats in stage.data.items()))
            work = passes * _arithmetic(member.model, stage) / _arithmetic(*like) / 3600
            totals.update(passes=passes, **{side: round(work / line[side]) for side in ("baseline", "arcray")})
    print("{passes:,} image passes: {baseline:,} GPU-hours for the baseline, {arcray:,} for arcray.".format(**totals))


if __name__ == "__main__":
    main()
