"""What a job asks for, and how its workers share a cluster. Pure arithmetic, checked before anything starts."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from arcray.core.errors import UserError, check_choice

Device = Literal["auto", "cpu", "gpu"]

DEFAULT_WAIT = 1200.0
MAX_WORKERS = 4096
FIT_PHOTOS = 50_000  # enough to fit a linear map, and minutes to embed
TRIAL_CPUS = 0.001  # what Ray Tune reserves for the process that launches a trial's workers
MAX_CONCURRENT = 256
_LIGHT_PER_GPU, _LIGHT_PER_NODE = 4, 8
_START_SECONDS = 120

# glibc hands every large activation back to the kernel and faults it in again on the next step. One arena,
# because Ray runs our code off the main thread, whose arenas ignore the two thresholds.
KEEP_HEAP_ENV = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
}


@dataclass(frozen=True)
class Compute:
    """`workers` None means one for each GPU, or one for each node on CPUs. `wait` is in seconds."""

    workers: int | None = None
    device: Device = "auto"
    wait: float = DEFAULT_WAIT

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise UserError(f"--workers is {self.workers}; it must be from 1 to {MAX_WORKERS}.")
        check_choice("device", self.device, get_args(Device))
        if not 0 <= self.wait < math.inf:
            raise UserError(f"--wait is {self.wait}; it must be a number of seconds, 0 or more.")


@dataclass(frozen=True)
class Placement:
    """`count` workers, each reserving `cpus` and `gpus` from Ray and computing on `threads` threads."""

    count: int
    cpus: float
    gpus: float
    threads: int


@dataclass(frozen=True)
class Cluster:
    """The resources that a job may use."""

    node_cpus: tuple[int, ...]
    gpus: int
    on_gpu: bool
    workers: int | None = None
    """The count that the user asked for."""
    private: bool = False
    """True if arcray started it, on this machine alone."""
    wait: float = DEFAULT_WAIT
    trials: int = 0
    """In a search, how many trials share these resources at once."""
    loopback: bool = False
    """True if its nodes listen on loopback only, as a private one does."""

    @property
    def patience(self) -> float:
        """Seconds until workers that have not started count as a failure."""
        return self.wait + _START_SECONDS

    @property
    def cpus(self) -> int:
        return sum(self.node_cpus)

    def place(self, count: int | None = None) -> Placement:
        """Fit `count` workers (by default, what the user asked for) and leave whole CPUs free for Ray Data.

        Ray Data gets no task scheduled unless one whole CPU is unreserved, so reservations are fractions where
        they must be. Decoding is a small part of a CPU job, so its workers compute on every core all the same.
        """
        count = count or self.workers or (self.gpus if self.on_gpu else len(self.node_cpus))
        everyone = count * max(self.trials, 1)
        per_node = math.ceil(everyone / len(self.node_cpus))
        smallest = min(self.node_cpus)
        room = ((smallest - max(1, smallest // 4)) or 0.5) - self.trials * TRIAL_CPUS
        cpus = _reservable(room / per_node)
        if self.on_gpu:
            return Placement(count, min(cpus, 1.0), _reservable(1 / math.ceil(everyone / self.gpus)), threads=1)
        return Placement(count, cpus, gpus=0.0, threads=max(1, smallest // per_node))

    def place_movable(self) -> Placement:
        """For workers that Ray may replace anywhere: all on the smallest node, they still leave Ray Data its CPUs."""
        spread = self.place()
        crowded = replace(self, node_cpus=(min(self.node_cpus),)).place(spread.count)
        return spread if self.on_gpu else replace(spread, cpus=crowded.cpus)

    def for_trials(self, most: int, concurrent: int | None, *, cached: bool) -> "Cluster":
        """As one of up to `most` trials sees it. Trials on `cached` features are light, and decode nothing."""
        workers = self.workers or 1
        if not self.on_gpu:
            places = sum(min(cpus, _LIGHT_PER_NODE) if cached else max(1, cpus // 4) for cpus in self.node_cpus)
        elif cached and workers == 1:
            places = min(self.gpus * _LIGHT_PER_GPU, self.cpus)
        else:
            places = min(self.gpus, self.cpus // 2)  # a core to drive each GPU, and at least one to decode for it
        trials = min(most, concurrent or places // workers, MAX_CONCURRENT)
        if self.on_gpu and workers > 1:
            trials = min(trials, self.gpus // workers)  # NCCL refuses two workers of one trial on one GPU
        return replace(self, workers=workers, trials=max(trials, 1))


def _reservable(amount: float) -> float:
    """Ray takes whole numbers, or fractions of one in steps of 0.0001."""
    return float(math.floor(amount)) if amount >= 1 else max(math.floor(amount * 1e4), 1) / 1e4
