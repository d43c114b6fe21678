"""The steps of `make test-gpu`. Each returns a line on what it found, or raises. As a program, it runs one."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

import arcray
from arcray.datasets.blocks import BLOCK_BYTES
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.recipes.schema import Model, Recipe, Runtime, Search, Stage
from arcray.retrieval.embeddings import open_embeddings
from benchmarks.rows import DOLG, GLDV2_CLASSES, LEAST_SUSTAINED

VERDICT_MARK = "Verdict: "


@dataclass(frozen=True)
class Sizes:
    device: str
    dolg: Model
    training: Stage
    embedding: Stage
    classes: int
    trained_photos: int
    embedded_photos: int
    steps_around_a_kill: int


_TINY_DOLG = Model(backbone="timm:test_efficientnet", pooling="dolg", dolg_width=16, dim=32)
_SMALL_VIT = Model(backbone="timm:test_vit", pretrained=False, pooling="token", neck="linear", dim=32)
SIZES = {
    "full": Sizes(
        "gpu", DOLG, Stage(size=448, batch_size=32), Stage(size=768, batch_size=32), GLDV2_CLASSES, 9600, 24_000, 3000
    ),
    "tiny": Sizes("cpu", _TINY_DOLG, Stage(size=32, batch_size=32), Stage(size=32, batch_size=32), 100, 320, 320, 200),
}


def _find(pattern: str, output: str, otherwise: str) -> re.Match[str]:
    found = re.search(pattern, output)
    assert found, otherwise
    return found


def _start(*words: object) -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _output(process: "subprocess.Popen[str]") -> str:
    """All that it prints, which also goes to this step's log as it comes. Raises if it fails."""
    lines, started = [], time.monotonic()
    for line in process.stdout or ():
        print(f"{time.monotonic() - started:4.0f} s  {line}", end="")
        lines.append(line)
    assert not process.wait(), "".join(lines[-1:]).strip()
    return "".join(lines)


def _start_recipe(command: str, recipe: Recipe, folder: Path, sizes: Sizes) -> "subprocess.Popen[str]":
    """With `--workers`, even a small job embeds on Ray's actors, and with `--device gpu` it searches there."""
    (folder / "recipe.yaml").write_text(recipe.as_yaml())
    where = "--out", folder / "run", "--workers", 1, "--device", sizes.device
    return _start("arcray", command, folder / "recipe.yaml", "--data", DEMO_PHOTOS, *where)


def _losses(run: Path) -> list[float]:
    return [epoch["loss"] for epoch in json.loads((run / "training.json").read_text())["stages"]["only"]["epochs"]]


def whole_run(sizes: Sizes, folder: Path) -> str:
    """`arcray run` on a compiled DOLG. Its loss must fall, and its vectors and ranking must be fp32's."""
    recipe = Recipe(
        model=sizes.dolg.model_copy(update={"pretrained": False}),
        stages={"only": sizes.training.model_copy(update={"epochs": 3, "lr": 1e-3})},
        search=Search(score_untrained=False),
        runtime=Runtime(compile="always", restarts=0),
    )
    output, run = _output(_start_recipe("run", recipe, folder, sizes)), folder / "run"
    form = _find(r"Training runs on (.*?), .* in ([\d.]+ s)", output, "the stage was not compiled")
    losses = _losses(run)
    assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
    queries, gallery = (open_embeddings(run / "embeddings" / name) for name in ("queries", "gallery"))
    photos = [DEMO_PHOTOS / name for name in queries.ids.to_pylist()[::16]]
    plain = arcray.load(run, precision="fp32").embed(photos)
    # So brief a training leaves all vectors close together, so the error is measured against their spread.
    error = np.linalg.norm(queries.read()[::16] - plain) / np.linalg.norm(plain - plain.mean(0))
    assert error < 0.5, f"the stored vectors are {error:.0%} of their spread from fp32's"
    results = next(filter(Path.exists, [run / "results-before-rerank.parquet", run / "results.parquet"]))
    scores = pq.read_table(results)["score"].to_numpy().reshape(queries.count, -1)
    wanted = -np.sort(-queries.read() @ gallery.read().T)[:, : scores.shape[1]]
    assert np.allclose(scores, wanted, atol=1e-4), "the ranking is not brute force's"
    searched = "CPUs" if sizes.device == "cpu" or "Searching on CPUs" in output else "GPU"
    return (
        f"trained on {form[1]} (checked in {form[2]}), loss {losses[0]:.2f} to {losses[-1]:.2f}; "
        f"vectors within {error:.1%} of their spread of fp32's; exact search on the {searched}"
    )


def doctor(sizes: Sizes, folder: Path) -> str:
    checks = arcray.doctor().checks
    print(*checks, sep="\n")
    failed = [f"{check.name}: {check.detail}" for check in checks if check.status == "failed"]
    assert not failed, "; ".join(failed)
    return f"{sum(check.status == 'passed' for check in checks)} of {len(checks)} checks apply here, and all agree"


def _training_worker(driver: int) -> psutil.Process | None:
    for process in psutil.Process(driver).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                return process
    return None


def killed_worker(sizes: Sizes, folder: Path) -> str:
    """`arcray train`, whose worker is killed after its first checkpoint, must go on from there to its end."""
    stage = Stage(size=32, batch_size=16, epochs=5, min_steps=sizes.steps_around_a_kill, lr=3e-4)
    runtime = Runtime(compile="always" if sizes.device == "gpu" else "never")
    job = _start_recipe("train", Recipe(model=_SMALL_VIT, stages={"only": stage}, runtime=runtime), folder, sizes)
    while job.poll() is None and not list(folder.glob("run/checkpoints/only.step-*")):
        time.sleep(0.05)
    if job.poll() is None and (worker := _training_worker(job.pid)):
        worker.kill()
    resumed = _find(r"continues from (step [\d,]+ of [\d,]+)\.", _output(job), "it did not go on from a checkpoint")
    losses = _losses(folder / "run")
    assert len(losses) == stage.epochs and losses[-1] < losses[0], f"the epochs' losses are {losses}"
    return f"went on from {resumed[1]}, loss {losses[0]:.2f} to {losses[-1]:.2f}"


def tests(words: list[str], sizes: Sizes, folder: Path) -> str:
    # The test suite runs these on CPUs, so a rehearsal only looks for them.
    options = ["--collect-only", "-q"] if sizes.device == "cpu" else ["-v", "--tb=short", "--durations=5"]
    output = _output(_start("pytest", "-p", "no:cacheprovider", *options, *words))
    return _find(r"\d.* (passed|collected)[^=\n]*", output, "no test ran")[0].strip()


def full_size_embedding(sizes: Sizes, folder: Path) -> str:
    """It also compiles what `embed_rate` times."""
    from arcray.self_checks import NotHere, check_embedding
    from benchmarks.compute import DEVICE

    size = sizes.embedding.size
    try:
        return check_embedding(sizes.dolg, size, DEVICE, images=min(BLOCK_BYTES // (3 * size**2), 128))
    except NotHere as reason:  # in a rehearsal, on CPUs without bf16
        return str(reason)


def _share_of(bare: float, sustained: float | None) -> str:
    assert sustained is not None
    share = sustained / bare
    goal = f"{'meets' if share >= LEAST_SUSTAINED else 'misses'} the goal of {LEAST_SUSTAINED:.0%}"
    return f"{sustained:,.0f} of the bare {bare:,.0f} images/s, or {share:.0%}, which {goal}"


def train_rate(sizes: Sizes, folder: Path) -> str:
    from arcray.models.gpu import release_gpu_memory
    from arcray.training.loop import STEPS_THAT_REPAY_COMPILING
    from benchmarks import commands, compute

    bare = compute.step(sizes.dolg, sizes.training, sizes.classes, ours=True).rate
    release_gpu_memory()
    whole = commands.command("train", sizes.dolg, sizes.training, sizes.trained_photos, sizes.classes, ours=True)
    shortest_compiled_stage = STEPS_THAT_REPAY_COMPILING * sizes.training.batch_size / bare
    return (
        f"{_share_of(bare, whole.sustained)}; the checks and the capture took {whole.check_seconds:.1f} s, "
        f"or {whole.check_seconds / shortest_compiled_stage:.1%} of the shortest stage that is compiled (goal 2%)"
    )


def embed_rate(sizes: Sizes, folder: Path) -> str:
    from arcray.models.gpu import release_gpu_memory
    from benchmarks import commands, compute

    bare = compute.embed(sizes.dolg, sizes.embedding, ours=True).rate
    release_gpu_memory()
    photos = sizes.embedded_photos
    whole = commands.command("embed", sizes.dolg, sizes.embedding, photos, ours=True, options="--workers 1")
    return _share_of(bare, whole.sustained)


@dataclass(frozen=True)
class Step:
    work: Callable[[Sizes, Path], str]
    seconds: int
    timed: bool = False
    """It measures a rate, so nothing else may run meanwhile."""
    stays_fast: bool = True
    """It fails if a fast path steps down."""


_STEP_TESTS = "tests/training/test_on_gpu.py"
_KERNEL_TESTS = [
    "tests/inference/test_device_jpeg.py",
    "tests/retrieval/test_gpu_index.py",
    "tests/models/test_kernels.py",
]
STEPS = {
    "run": Step(whole_run, 300),
    "doctor": Step(doctor, 280),
    "kernel-tests": Step(partial(tests, _KERNEL_TESTS), 280, stays_fast=False),
    "cnn-step-tests": Step(partial(tests, [_STEP_TESTS, "-k", "dolg"]), 280, stays_fast=False),
    "other-step-tests": Step(partial(tests, [_STEP_TESTS, "-k", "not dolg"]), 280, stays_fast=False),
    "killed-worker": Step(killed_worker, 240),
    "large-embedding": Step(full_size_embedding, 240),
    "train-rate": Step(train_rate, 180, timed=True),
    "embed-rate": Step(embed_rate, 150, timed=True),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(VERDICT_MARK + STEPS[sys.argv[1]].work(SIZES[sys.argv[2]], Path(scratch)))
