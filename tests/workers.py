"""Runs a function on several processes in one gloo group, without Ray."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["arcray.training.loop"])


def _joined(store, rank, world, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()


def on_workers(world, function, *args):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(world, _context) as pool:
        calls = [pool.submit(_joined, f"{folder}/store", rank, world, function, args) for rank in range(world)]
        return [call.result(timeout=120) for call in calls]
