"""`python -m benchmarks [GROUP ...] [--json FILE]`: arcray beside the baseline, on the rows that suit this machine."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from arcray.core.compute import KEEP_HEAP_ENV
from benchmarks.compute import DEVICE, Measured
from benchmarks.rows import LEAST_SUSTAINED, ON_CPU, ON_GPU, Row

_MOST_MEMORY = 0.65
_IN_WORKERS = ("step", "embed")
_BYTES_TO_COMPILE_A_ROW = 15 * 2**30
# Forking saves each process its imports, but the allocator's settings, which matter on CPUs, need a new program.
_FRESH = multiprocessing.get_context("forkserver" if DEVICE.type == "cuda" else "spawn")
_FRESH.set_forkserver_preload(["arcray.training.step", "ray.data"])


@cache
def measure(row: Row, *, ours: bool) -> Measured:
    """Each side gets a fresh process; ours with the allocator settings that arcray gives its workers."""
    settings = KEEP_HEAP_ENV if ours and row.group in _IN_WORKERS and DEVICE.type == "cpu" else {}
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, _FRESH) as pool:
        found: Any = pool.submit(row.measure, ours=ours).result()
    return found if isinstance(found, Measured) else Measured(found)


def compile_together(rows: list[Row]) -> None:
    """Fills torch's and Triton's caches, which takes one core a minute or two for each row."""
    room = min(torch.cuda.get_device_properties().total_memory // _BYTES_TO_COMPILE_A_ROW, (os.cpu_count() or 1) // 2)
    if min(room, len(rows)) > 1:
        with ProcessPoolExecutor(room, _FRESH, max_tasks_per_child=1) as pool:
            for row in rows:
                pool.submit(row.measure, ours=True)  # a failure shows when the row is timed


def lines(row: Row) -> Iterator[dict[str, Any]]:
    theirs, ours = measure(row, ours=False), measure(row, ours=True)
    lean = _MOST_MEMORY if row.work.startswith("DOLG") else None
    figures = [
        ("", theirs.rate, ours.rate, row.target),
        (", once under way", theirs.sustained, ours.sustained, None),
        (", GiB", theirs.gib, ours.gib if row.group == "step" else None, lean),
    ]
    if row.bare and DEVICE.type == "cuda":  # on CPUs, decoding takes its share of the same cores
        figures.append((", against our bare rate", measure(row.bare, ours=True).rate, ours.sustained, LEAST_SUSTAINED))
    for kind, baseline, arcray, target in figures:
        if baseline and arcray:
            name = f"{row.group}: {row.work}{kind}"
            yield {"name": name, "baseline": baseline, "arcray": arcray, "ratio": arcray / baseline, "target": target}


def main() -> None:
    rows = ON_GPU if DEVICE.type == "cuda" else ON_CPU
    groups = list(dict.fromkeys(row.group for row in rows))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(groups)}; all by default")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose name holds this")
    parser.add_argument("--json", type=Path, default=Path("runs/benchmarks.json"), metavar="FILE", help="%(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"unknown group {', '.join(unknown)}; choose from {', '.join(groups)}")
    machine = f"{os.cpu_count()} cores, {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'no GPU'}"
    machine += f", torch {torch.__version__}"
    print(f"{machine}. Images or queries a second.")
    print(f"{'':<72}{'baseline':>12}{'arcray':>12}{'ratio':>8}{'target':>8}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    chosen = [row for row in rows if row.group in (arguments.groups or groups) and arguments.only in row.work]
    if DEVICE.type == "cuda":
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import could start CUDA before the fork
        compile_together([row for row in chosen if row.group in _IN_WORKERS])
    found = []
    for line in (line for row in chosen for line in lines(row)):
        target = "" if line["target"] is None else f"{line['target']:g}x"
        print("{name:<72}{baseline:>12,.1f}{arcray:>12,.1f}{ratio:>7.2f}x".format(**line) + f"{target:>8}", flush=True)
        found.append(line)
        arguments.json.write_text(json.dumps({"machine": machine, "rows": found}, indent=2) + "\n")


if __name__ == "__main__":
    main()
