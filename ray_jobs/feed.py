"""Ray Data as the CPU feed. It maps block numbers to pixels, so the order is the plan's and shuffling is free."""

from collections.abc import Iterator, Sequence

import numpy as np
import ray
import ray.data
from ray.data import ExecutionResources

from arcray.datasets.blocks import BLOCK_BYTES, Block, Blocks

# Of the object store, for all feeds together; the rest is headroom, so that nothing spills to disk.
_STORE_SHARE = 0.4
# Ray Data plans every task before it runs one, and a long stage has a million blocks.
_BLOCKS_AT_ONCE = 2048


def _load(numbers: Block, sources: "ray.ObjectRef[Sequence[Blocks]]", first: int) -> Block:
    """Only a reference travels with the task; the manifest is read in place from the object store."""
    (index,) = (first + numbers["id"]).tolist()
    for number, source in enumerate(ray.get(sources)):
        if index < len(source):
            block = source.load(index)
            return block | {"source": np.full(len(block["row"]), number)}
        index -= len(source)
    raise IndexError(index)


def decoded(sources: Sequence[Blocks], numbers: range | None = None, *, consumers: int = 1) -> ray.data.Dataset:
    """The sources' blocks (or these `numbers`), with a `source` column. `consumers` such datasets share the cluster."""
    numbers = numbers or range(sum(map(len, sources)))
    dataset = ray.data.range(len(numbers), override_num_blocks=len(numbers))
    context, resources = dataset.context, ray.cluster_resources()
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None  # blocks are sized already, and splitting one would split a step
    context.execution_options.preserve_order = True
    ahead = (2 * resources["CPU"] / consumers + 4) * BLOCK_BYTES
    store = min(ahead, _STORE_SHARE * resources["object_store_memory"] / consumers)
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=store)
    return dataset.map_batches(_load, batch_size=None, fn_kwargs={"sources": ray.put(sources), "first": numbers.start})


def stream(blocks: Blocks, *, consumers: int = 1) -> Iterator[Block]:
    """Whole blocks, as views of the object store."""
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        dataset = decoded([blocks], range(len(blocks))[first : first + _BLOCKS_AT_ONCE], consumers=consumers)
        yield from dataset.iter_batches(batch_size=None, prefetch_batches=1)
