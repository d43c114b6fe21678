"""Short timings, for plans and benchmarks."""

import time
from collections.abc import Callable


def seconds_per_call(work: Callable[[], object], finish: Callable[[], object], seconds: float) -> float:
    """The mean time of `work` over about `seconds`, after one call to warm up. `finish` waits for the device."""
    work()
    finish()
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < seconds:
        work()
        calls += 1
    finish()
    return (time.perf_counter() - started) / calls
