"""Ray Data as the CPU feed. It maps block numbers to pixels, so the order is the plan's and shuffling is free."""

import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data import ExecutionResources
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockMetadata

from arcray.core.errors import ArcrayError
from arcray.datasets.blocks import BLOCK_BYTES, Block, Blocks, load_from
from arcray.ray_jobs.autoscaling import live_nodes, restrain

# Of the object store, for all feeds together; the rest is headroom, so that nothing spills to disk.
_STORE_SHARE = 0.4
# Ray Data stores every item of a list before it runs a task, and a long job has a million blocks.
_LISTED_BLOCKS = 4096
_SPAN_BLOCKS, _CPUS_FOR_A_COUNTER = 256, 8  # a read task gives out a number or two in a turn of the scheduler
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


class _Counting(ray.data.Datasource):
    """Block numbers, a span to a read task. Ray Data cuts each span into the single blocks that it is asked for."""

    def __init__(self, numbers: range) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._spans = [numbers[first : first + _SPAN_BLOCKS] for first in range(0, len(numbers), _SPAN_BLOCKS)]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        def task(span: range) -> ray.data.ReadTask:
            metadata = BlockMetadata(num_rows=len(span), size_bytes=None, exec_stats=None, input_files=None)
            return ray.data.ReadTask(lambda: [pa.table({"item": list(span)})], metadata)

        return [task(span) for span in self._spans]


def _numbered(numbers: range) -> ray.data.Dataset:
    """Each number in a block of its own. A few are listed at once, and many are counted out while the job runs."""
    if len(numbers) <= _LISTED_BLOCKS:
        return ray.data.from_items(list(numbers), override_num_blocks=len(numbers))
    spans = math.ceil(len(numbers) / _SPAN_BLOCKS)
    counters = math.ceil(ray.cluster_resources().get("CPU", 1) / _CPUS_FOR_A_COUNTER)
    counted: ray.data.Dataset = ray.data.read_datasource(
        _Counting(numbers),
        override_num_blocks=spans * _SPAN_BLOCKS,
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=counters),
    )
    return counted


def decoded(sources: Sequence[Blocks], numbers: range, *, consumers: int = 1) -> ray.data.Dataset:
    """The sources' blocks of these numbers, in order, with a `source` column. `consumers` feeds share the cluster."""
    dataset, task_cpus = _numbered(numbers), _task_cpus()
    _configure(dataset.context, task_cpus, consumers)
    return mapped(
        dataset,
        _load,
        batch_size=None,
        fn_kwargs={"sources": ray.put(sources)},
        num_cpus=task_cpus,
        max_retries=_TASK_RETRIES,
    )


def mapped(dataset: ray.data.Dataset, work: Any, **options: Any) -> ray.data.Dataset:
    with warnings.catch_warnings():
        # Ray deprecates the only options that set retries, restarts and actors' names.
        warnings.filterwarnings("ignore", "`ray_remote_args")
        return dataset.map_batches(work, **options)


def _configure(context: ray.data.DataContext, task_cpus: float, consumers: int) -> None:
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None  # blocks are sized already, and splitting one would split a step
    context.execution_options.preserve_order = True
    context.raise_original_map_exception = True  # or only its text would reach the driver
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
    """A source's blocks, in order. With no actors to keep, each execution takes only as many as can be listed."""
    numbers = range(len(blocks))
    for first in numbers[::_LISTED_BLOCKS]:
        yield from blocks_of(decoded([blocks], numbers[first : first + _LISTED_BLOCKS], consumers=consumers))


def causes(error: BaseException) -> list[BaseException]:
    """`error`, and what Ray wrapped in it on its way from a worker, from the outside in."""
    inner = getattr(error, "cause", None) or error.__cause__
    return [error, *(causes(inner) if inner else ())]


def explained(error: BaseException) -> BaseException:
    """The error of ours that Ray wrapped, or `error` itself."""
    unwrapped = (each for each in causes(error) if not isinstance(each, ray.exceptions.RayError))
    return next((each for each in unwrapped if isinstance(each, ArcrayError)), error)
