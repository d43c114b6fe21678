"""`arcray doctor`: what this machine has, and whether each fast path gives the plain one's results on it."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from arcray import self_checks
from arcray.core.errors import UserError
from arcray.core.fast_paths import SWITCH, fast_paths_on
from arcray.core.progress import say
from arcray.core.toolchain import builds_for_cpu, builds_for_gpu
from arcray.models.gpu import check_gpus_for_workers
from arcray.ray_jobs.cluster import local_gpus
from arcray.ray_jobs.private import environment, local_cpus

_LIBRARIES = ("arcray", "torch", "torchvision", "triton", "timm", "open_clip_torch", "ray", "faiss-cpu", "faiss-gpu")
_CHECK_SECONDS = 600
_CORES_FOR_A_CHECK, _MOST_AT_ONCE = 3, 4  # each takes about 2 GB of the GPU


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    """`passed`, `failed`, or `not used` if this machine has no such fast path."""
    detail: str
    seconds: float


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, str]
    checks: list[Check]
    ok: bool


def doctor() -> Diagnosis:
    """Describe this machine, and compare each fast path with the plain one on it. It needs no network and no Ray."""
    machine, gpu = _machine(), [_try_the_gpus()] if local_gpus() else []
    on_gpu = any(check.status == "passed" for check in gpu)
    say("Comparing each fast path with the plain one." + " Compiling them takes a few minutes." * on_gpu)
    at_once = max(1, min(_MOST_AT_ONCE, local_cpus() // _CORES_FOR_A_CHECK)) if on_gpu else 1
    with environment({SWITCH: "on"}), ThreadPoolExecutor(at_once) as pool:
        checks = [*gpu, *pool.map(partial(_run, on_gpu=on_gpu), self_checks.CHECKS)]
    return Diagnosis(machine, checks, all(check.status != "failed" for check in checks))


def _machine() -> dict[str, str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    bf16 = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    versions = {name: found.version for name in _LIBRARIES for found in importlib.metadata.distributions(name=name)}
    compiles = [name for name, able in (("CPUs", builds_for_cpu()), ("GPUs", builds_for_gpu())) if able]
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "CPUs": f"{local_cpus()} cores, {torch.backends.cpu.get_cpu_capability()} {bf16} bf16",
        "memory": f"{memory / 2**30:.0f} GiB",
        "GPUs": _gpus(),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "not set"),
        "libraries": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "torch's CUDA": torch.version.cuda or "none",
        "compiles for": " and ".join(compiles) or "nothing: gcc, g++ or Python's headers are missing",
        "fast paths": "on" if fast_paths_on() else f"off, by {SWITCH}",
    }


def _gpus() -> str:
    """As the driver lists them, whether or not PyTorch can use them."""
    if not shutil.which("nvidia-smi"):
        return f"{local_gpus() or 'none'}"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip()


def _try_the_gpus() -> Check:
    started, status, detail = time.monotonic(), "passed", "PyTorch has code for each, and computes on it"
    try:
        check_gpus_for_workers()
    except UserError as error:
        status, detail = "failed", str(error)
    return Check("GPUs", status, detail, round(time.monotonic() - started, 1))


def _run(name: str, *, on_gpu: bool) -> Check:
    started = time.monotonic()
    status, detail = _verdict_of_own_process(name) if on_gpu else self_checks.verdict(name, torch.device("cpu"))
    if on_gpu:
        say(f"{name}: {status}")
    return Check(name, status, detail, round(time.monotonic() - started, 1))


def _verdict_of_own_process(name: str) -> tuple[str, str]:
    """A kernel's fault can end its process, or leave CUDA unusable in it."""
    command = [sys.executable, "-m", self_checks.__name__, name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        return "failed", f"it did not end in {_CHECK_SECONDS} s"
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        return "failed", f"its process ended with status {done.returncode}: {last_words}"
    status, detail = json.loads(done.stdout.splitlines()[-1])
    return status, detail
