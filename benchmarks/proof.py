"""`make test-gpu`, or `python -m benchmarks.proof [STEP ...]`: whole commands and every fast path, on a GPU.

It needs no network. The steps start most valuable first, each in its own process and under its own time limit. Each
verdict is printed and saved as its step ends, so a run that is cut off still tells. `--tiny` rehearses it on CPUs.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.proof_steps import STEPS, VERDICT_MARK

_CORES_FOR_A_STEP = 2
_GIB_FOR_THE_FIRST_STEP, _GIB_FOR_ANOTHER = 20, 8
_GOAL_SECONDS = 480
_SETTINGS = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "ARCRAY_FAST_PATHS": "on", "RAY_ADDRESS": ""}
_SHARING = {"TORCHINDUCTOR_COMPILE_THREADS": "3", "OMP_NUM_THREADS": "2"}  # or each step would take every core
_REHEARSAL = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}  # on CPUs, compiling would take minutes
_CPU_SLOWNESS = 3  # of the time limits, for a rehearsal


class Proof:
    """Runs steps, and keeps their logs and `verdicts.json` in `folder`."""

    def __init__(self, folder: Path, machine: str, *, tiny: bool) -> None:
        self._folder, self._machine, self._tiny = folder, machine, tiny
        self._started, self._lock = time.monotonic(), threading.Lock()
        self.verdicts: list[dict[str, object]] = []

    @property
    def seconds(self) -> int:
        return round(time.monotonic() - self._started)

    def run(self, name: str) -> None:
        started = time.monotonic()
        status, detail = self._outcome(name)
        now = time.monotonic()
        with self._lock:
            self.verdicts.append({"step": name, "status": status, "seconds": round(now - started), "detail": detail})
            record = {"machine": self._machine, "seconds": self.seconds, "steps": self.verdicts}
            (self._folder / "verdicts.json").write_text(json.dumps(record, indent=2) + "\n")
            print(f"{status:<10}{name:<18}{now - started:>4.0f} s  {detail}", flush=True)

    def _outcome(self, name: str) -> tuple[str, str]:
        step, log = STEPS[name], self._folder / f"{name}.log"
        limit = step.seconds * (_CPU_SLOWNESS if self._tiny else 1)
        command = [sys.executable, "-m", "benchmarks.proof_steps", name, "tiny" if self._tiny else "full"]
        settings = os.environ | _SETTINGS | ({} if step.timed else _SHARING)
        if self._tiny:
            settings |= _REHEARSAL
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=settings, process_group=0)
            try:
                process.wait(limit)
            except subprocess.TimeoutExpired:
                return "TIMED OUT", f"after {limit} s; see {log}"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the step, and whatever it left running
                process.wait()
        lines = log.read_text(errors="replace").splitlines() or [""]
        if process.returncode:
            return "FAILED", f"{lines[-1][:400]}; see {log}"
        if step.stays_fast and (notices := [line for line in lines if "steps down" in line]):
            return "FAILED", notices[0]
        return "passed", next(line for line in reversed(lines) if VERDICT_MARK in line).partition(VERDICT_MARK)[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proof")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("runs/test-gpu"), metavar="DIR", help="%(default)s")
    parser.add_argument("--tiny", action="store_true", help="rehearse on CPUs, with tiny networks")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"unknown step {', '.join(unknown)}; choose from {', '.join(STEPS)}")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here. --tiny rehearses the same steps on CPUs")
    cores, card = os.cpu_count() or 1, None if arguments.tiny else torch.cuda.get_device_properties()
    fitting = 1 + (card.total_memory // 2**30 - _GIB_FOR_THE_FIRST_STEP) // _GIB_FOR_ANOTHER if card else cores
    if card and (card.major < 8 or fitting < 1):
        parser.error(f"it needs 20 GiB and Ampere or later, which the {card.name} lacks. `arcray doctor` tests any GPU")
    at_once = max(1, min(cores // _CORES_FOR_A_STEP, fitting))
    machine = f"{card.name if card else 'no GPU'}, {cores} cores, torch {torch.__version__}"
    print(f"{machine}; {at_once} step(s) at a time. Logs and verdicts: {arguments.out}", flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    proof = Proof(arguments.out, machine, tiny=arguments.tiny)
    chosen = [name for name in STEPS if name in (arguments.steps or STEPS)]
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(proof.run, [name for name in chosen if not STEPS[name].timed]))
    for name in chosen:
        if STEPS[name].timed:  # with the machine to itself
            proof.run(name)
    passed = sum(verdict["status"] == "passed" for verdict in proof.verdicts)
    print(f"{passed} of {len(chosen)} steps passed, in {proof.seconds} s (the goal for all is {_GOAL_SECONDS} s).")
    sys.exit(passed < len(chosen))


if __name__ == "__main__":
    main()
