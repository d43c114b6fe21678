"""`arcray train` and `arcray embed` as whole commands, from JPEG files to stored results, beside the baseline's."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arcray.models.network import build_network
from arcray.models.store import save_network
from arcray.recipes.schema import Model, Recipe, Runtime, Stage, Validation
from benchmarks.compute import DEVICE, Measured
from benchmarks.feed import write_photos

_PHOTOS_IN_A_CLASS = 2


def command(
    job: str, config: Model, stage: Stage, photos: int, classes: int = 0, *, ours: bool, options: str = ""
) -> Measured:
    """Images a second over the whole command, and once it is under way. Training draws its photos from `classes`."""
    recipe = Recipe(
        model=config.model_copy(update={"pretrained": False}),
        stages={"only": stage.model_copy(update={"epochs": 1, "max_steps": photos // stage.batch_size})},
        validation=Validation(photos=0.0, classes=0.0),
        runtime=Runtime(compile="always" if DEVICE.type == "cuda" else "auto"),  # as `auto` would in a real, long job
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table, recipe_file, model, out = (folder / part for part in ("photos.csv", "recipe.yaml", "model", "out"))
        files = write_photos(folder)
        listed = range(_PHOTOS_IN_A_CLASS * classes if classes else photos)
        rows = (f"{n},{files[n % len(files)]},{n // _PHOTOS_IN_A_CLASS},train\n" for n in listed)
        table.write_text("id,path,label,split\n" + "".join(rows))
        recipe_file.write_text(recipe.as_yaml())
        words: list[object] = ["benchmarks.baseline_script", job, recipe_file, table, out]
        if ours and job == "train":
            words = ["arcray", job, recipe_file, "--data", table, "--out", out]
        elif ours:
            save_network(build_network(recipe.model, stage.geometry, pretrained=False), model)
            words = ["arcray", job, model, table, "--out", out, *options.split()]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{words[0]} {job} failed:\n{done.stderr}")
    print(*re.findall(r".*steps down.*\n", done.stderr), sep="", end="")  # it is then not the fast path's rate
    sustained = re.findall(r"([\d,.]+) images/s", done.stdout + done.stderr)[-1]
    checking = sum(map(float, re.findall(r"checked in ([\d.]+) s", done.stderr)))
    return Measured(photos / seconds, sustained=float(sustained.replace(",", "")), check_seconds=checking)
