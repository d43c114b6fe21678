"""Ray Data as the CPU feed. It maps block numbers to pixels, so the order is the plan's and shuffling is free."""

import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import ray
import ray.data
from ray.data import ExecutionResources
from ray.data._internal.execution.execution_callback import ExecutionCallback

from arcray.core.errors import ArcrayError
from arcray.datasets.blocks import BLOCK_BYTES, Block, Blocks, load_from
from arcray.ray_jobs.autoscaling import live_nodes, restrain

# Of the object store, for all feeds together; the rest is headroom, so that nothing spills to disk.
_STORE_SHARE = 0.4
# Ray Data plans every task before it runs one, and a long stage has a million blocks.
_BLOCKS_AT_ONCE = 4096
_SCHEDULING_SECONDS, _QUICK_TURNS = 0.04, 8
_WIND_DOWN_SECONDS = 3.0
_SHARING = "arcray.sharing"
# Ray Data's own default is without end, even for a block that kills every process that loads it.
_TASK_RETRIES = 5


class _Pace(ExecutionCallback):
    """While the feed is ahead, Ray Data's scheduler loops without waiting: it takes a core, and the trainer's GIL."""

    _due = 0.0

    def on_execution_step(self, executor: object) -> None:
        # Slow turns earn a few quick ones, so that a finished task is still replaced at once.
        now = time.monotonic()
        self._due = max(self._due + _SCHEDULING_SECONDS, now - _QUICK_TURNS * _SCHEDULING_SECONDS)
        time.sleep(max(0.0, self._due - now))


class _Thrift(ExecutionCallback):
    def before_execution_starts(self, executor: Any) -> None:
        restrain(executor._cluster_autoscaler, *executor._data_context.get_config(_SHARING))


def _load(numbers: Block, sources: "ray.ObjectRef[Sequence[Blocks]]") -> Block:
    """Only a reference travels with the task; the manifest is read in place from the object store."""
    (index,) = numbers["item"].tolist()
    return load_from(ray.get(sources), index)


def _task_cpus() -> float:
    """More tasks than cores, since Ray Data is slow to replace one. But each is a process to start and to hold."""
    smallest = min(filter(None, (node["Resources"].get("CPU") for node in live_nodes())), default=0)
    return 0.5 if smallest < 8 else 0.8


def decoded(sources: Sequence[Blocks], *, consumers: int = 1) -> Iterator[ray.data.Dataset]:
    """The sources' blocks in order, with a `source` column. `consumers` such feeds share the cluster."""
    total, shared = sum(map(len, sources)), ray.put(sources)
    for first in range(0, total, _BLOCKS_AT_ONCE):
        numbers = range(total)[first : first + _BLOCKS_AT_ONCE]
        dataset = ray.data.from_items(list(numbers), override_num_blocks=len(numbers))
        _configure(dataset.context, task_cpus := _task_cpus(), consumers)
        yield mapped(
            dataset,
            _load,
            batch_size=None,
            fn_kwargs={"sources": shared},
            num_cpus=task_cpus,
            max_retries=_TASK_RETRIES,
        )


def mapped(dataset: ray.data.Dataset, work: Any, **options: Any) -> ray.data.Dataset:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args`")  # retries and restarts have no named parameter yet
        return dataset.map_batches(work, **options)


def _configure(context: ray.data.DataContext, task_cpus: float, consumers: int) -> None:
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None  # blocks are sized already, and splitting one would split a step
    context.execution_options.preserve_order = True
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _Pace, _Thrift]
    context.set_config(_SHARING, ({"CPU": task_cpus}, consumers))
    resources = ray.cluster_resources()
    cpus = resources.get("CPU", 1)  # a head may have none, and be alone while lost workers are replaced
    ahead = (2 * cpus / task_cpus / consumers + 2) * BLOCK_BYTES
    store = min(ahead, _STORE_SHARE * resources["object_store_memory"] / consumers)
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=store)


def blocks_of(dataset: ray.data.Dataset) -> Iterator[Block]:
    """Whole blocks, as views of the object store."""
    before = set(threading.enumerate())
    try:
        yield from dataset.iter_batches(batch_size=None, prefetch_batches=1)
    except BaseException:
        # Left early. A prefetching thread that outlives Ray would take this process down with it.
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        for thread in set(threading.enumerate()) - before - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))
        raise


def stream(blocks: Blocks, *, consumers: int = 1) -> Iterator[Block]:
    for dataset in decoded([blocks], consumers=consumers):
        yield from blocks_of(dataset)


def explained(error: BaseException) -> BaseException:
    """The error of ours that Ray wrapped on its way from a worker, or `error` itself."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ArcrayError) and not isinstance(inner, ray.exceptions.RayError):
            return inner
        inner = getattr(inner, "cause", None) or inner.__cause__
    return error
