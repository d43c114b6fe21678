"""Ray Data as the CPU feed. It maps block numbers to pixels, so the order is the plan's and shuffling is free."""

from collections.abc import Iterator, Sequence

import numpy as np
import ray
import ray.data
from ray.data import ExecutionResources

from arcray.core.compute import KEEP_HEAP_ENV
from arcray.datasets.blocks import BLOCK_BYTES, Block, Blocks

# Of the object store, for all feeds together; the rest is headroom, so that nothing spills to disk.
_STORE_SHARE = 0.4


def _load(numbers: Block, sources: "ray.ObjectRef[Sequence[Blocks]]") -> Block:
    """Only a reference travels with the task; the manifest is read in place from the object store."""
    (index,) = numbers["id"].tolist()
    for number, source in enumerate(ray.get(sources)):
        if index < len(source):
            block = source.load(index)
            return block | {"source": np.full(len(block["row"]), number)}
        index -= len(source)
    raise IndexError(index)


def decoded(sources: Sequence[Blocks], *, consumers: int = 1) -> ray.data.Dataset:
    """The sources' blocks in order, with a `source` column. `consumers` such datasets share the cluster."""
    count = sum(map(len, sources))
    dataset = ray.data.range(count, override_num_blocks=count)
    context, resources = dataset.context, ray.cluster_resources()
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None  # blocks are sized already, and splitting one would split a step
    context.execution_options.preserve_order = True
    ahead = (2 * resources["CPU"] / consumers + 4) * BLOCK_BYTES
    store = min(ahead, _STORE_SHARE * resources["object_store_memory"] / consumers)
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=store)
    return dataset.map_batches(
        _load, batch_size=None, fn_kwargs={"sources": ray.put(sources)}, runtime_env={"env_vars": KEEP_HEAP_ENV}
    )


def stream(blocks: Blocks, *, consumers: int = 1) -> Iterator[Block]:
    """Whole blocks, as views of the object store."""
    if len(blocks):
        yield from decoded([blocks], consumers=consumers).iter_batches(batch_size=None, prefetch_batches=1)
