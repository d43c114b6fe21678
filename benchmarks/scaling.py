"""`python -m benchmarks.scaling`: the commands at one and ten times the input, and a very long manifest. Linux only.

The network is tiny, so that the time is that of reading, feeding and storing.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arcray.datasets.demo import DEMO_PHOTOS
from arcray.models.network import build_network
from arcray.models.store import save_network
from arcray.recipes.schema import Model, Recipe, Stage
from benchmarks.search import RandomVectors

_STAGE = Stage(size=32, epochs=1, batch_size=128)
_MODEL = Model(backbone="timm:test_vit", pretrained=False, pooling="token", neck="linear", dim=64)
_TRAINED, _EMBEDDED, _LONG_MANIFEST = 3_000, 4_000, 4_000_000
# Just past the size at which a search may import torch, whose 550 MiB would otherwise look like growth.
_QUERIES, _GALLERY = 10_000, 250_000
_CLASSES, _PHOTOS_IN_A_CLASS = 100, 20  # the first for the tenfold runs, the second as in GLDv2
_SHARD_GIB = 0.05
_MOST_TIME, _FIRST_BATCH_SECONDS, _DRIVER_MIB = 12, 60, 2048
_SAMPLE_SECONDS = 1.0

_UNTIL_THE_FIRST_STEP = """
import os, re, signal, time
from arcray.cli import main
from arcray.training import job, monitor

def show(self, event, seen=[]):
    if isinstance(event, job.StepsDone) and not seen:
        seen.append(event)
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        print(time.time(), (1 - event.feed_wait) / event.images_per_second, peak, flush=True)
        os.kill(os.getpid(), signal.SIGINT)

monitor.Monitor.show = show
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""

Words = Sequence[object]


def _manifest(folder: Path, rows: int, classes: int) -> Path:
    """The demo's photos over and over, each time under a new id."""
    files, numbers = pa.array(map(str, sorted(DEMO_PHOTOS.glob("*/*/*.jpg")))), np.arange(rows)
    columns = {"id": numbers, "path": files.take(numbers % len(files)), "label": numbers % classes}
    table = pa.table({name: pa.array(values).cast(pa.string()) for name, values in columns.items()})
    pq.write_table(table.append_column("split", pa.repeat("train", rows)), folder / "photos.parquet")
    return folder / "photos.parquet"


def _train(folder: Path, rows: int, classes: int = _CLASSES) -> Words:
    (folder / "recipe.yaml").write_text(Recipe(model=_MODEL, stages={"only": _STAGE}).as_yaml())
    return ["train", folder / "recipe.yaml", "--data", _manifest(folder, rows, classes), "--out", folder / "run"]


def _embed(folder: Path, rows: int) -> Words:
    save_network(build_network(_MODEL, _STAGE.geometry, pretrained=False), folder / "model")
    return [
        "embed",
        folder / "model",
        _manifest(folder, rows, _CLASSES),
        "--out",
        folder / "embeddings",
        "--workers",
        1,
    ]


def _search(folder: Path, queries: int, gallery: int) -> Words:
    RandomVectors(queries, 64, 0).save(folder / "queries")
    RandomVectors(gallery, 64, 1).save(folder / "gallery")
    sets = folder / "queries", folder / "gallery"
    return ["search", *sets, "--out", folder / "results.parquet", "--k", 10, "--memory", _SHARD_GIB]


def _pss_mib(root: int) -> float:
    """Of a process and all that descend from it."""
    children, family, total = defaultdict[int, list[int]](list), [root], 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children[int(stat.read_text().rpartition(")")[2].split()[1])].append(int(stat.parent.name))
    for pid in family:
        family += children[pid]
        with suppress(OSError, IndexError):  # it has ended
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return total / 2**10


def measure(prepare: Callable[[Path, int], Words], size: int) -> tuple[float, float]:
    """A command's seconds, and the peak of its processes' summed PSS in MiB."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        words, peak, started = prepare(Path(folder), size), 0.0, time.perf_counter()
        driver = subprocess.Popen([sys.executable, "-m", "arcray", *map(str, words)], stdout=log, stderr=log)
        while driver.returncode is None:
            peak = max(peak, _pss_mib(driver.pid))
            with suppress(subprocess.TimeoutExpired):
                driver.wait(_SAMPLE_SECONDS)
        if driver.returncode:
            raise RuntimeError(f"{words[0]} failed:\n{Path(log.name).read_text()}")
        return time.perf_counter() - started, peak


def first_batch(rows: int) -> tuple[float, float, float]:
    """Seconds from the command to its first batch and to the end of that step, and the driver's peak resident MiB."""
    with tempfile.TemporaryDirectory() as folder:
        words, started = _train(Path(folder), rows, rows // _PHOTOS_IN_A_CLASS), time.time()
        command = [sys.executable, "-c", _UNTIL_THE_FIRST_STEP, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout.strip():
        raise RuntimeError(f"train failed:\n{done.stderr}")
    stepped, for_each_image, kib = map(float, done.stdout.split()[:3])
    return stepped - started - for_each_image * _STAGE.batch_size, stepped - started, kib / 2**10


def main() -> None:
    jobs: dict[str, tuple[Callable[[Path, int], Words], int]] = {
        "train": (_train, _TRAINED),
        "embed": (_embed, _EMBEDDED),
        "queries": (lambda folder, size: _search(folder, size, _GALLERY), _QUERIES),
        "gallery": (lambda folder, size: _search(folder, _QUERIES, size), _GALLERY),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling")
    parser.add_argument("--only", action="append", choices=[*jobs, "manifest"], help="queries and gallery are searches")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every size")
    arguments = parser.parse_args()
    wanted = arguments.only or [*jobs, "manifest"]
    print(f"{'':<10}{'size':>10}{'seconds':>10}{'at 10x':>10}{'ratio':>8}{'peak MiB':>10}{'at 10x':>10}{'ratio':>8}")
    for name in filter(wanted.__contains__, jobs):
        prepare, size = jobs[name][0], round(jobs[name][1] * arguments.scale)
        (seconds, mib), (more_seconds, more_mib) = measure(prepare, size), measure(prepare, 10 * size)
        times = f"{seconds:>10.1f}{more_seconds:>10.1f}{more_seconds / seconds:>7.1f}x"
        print(f"{name:<10}{size:>10,}{times}{mib:>10,.0f}{more_mib:>10,.0f}{more_mib / mib:>7.2f}x", flush=True)
    print(f"Time may grow {_MOST_TIME}-fold, and memory should stay flat.")
    if "manifest" in wanted:
        seconds, stepped, mib = first_batch(rows := round(_LONG_MANIFEST * arguments.scale))
        print(
            f"{rows:,} rows: the first batch after {seconds:.1f} s (limit {_FIRST_BATCH_SECONDS}) and its step after "
            f"{stepped:.1f} s, with the driver at {mib:,.0f} MiB at most (limit {_DRIVER_MIB:,})."
        )


if __name__ == "__main__":
    main()
