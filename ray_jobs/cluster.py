"""Gets a job its Ray: the caller's own, the cluster in RAY_ADDRESS, or a private one on this machine."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.autoscaler.sdk import request_resources

from arcray.core.compute import Cluster, Compute
from arcray.core.errors import ArcrayError, UserError
from arcray.core.progress import say
from arcray.ray_jobs.chatter import driver_logs_to, log_worker_output
from arcray.ray_jobs.private import private_ray

_private = False


@contextmanager
def session(compute: Compute, log_file: Path | None) -> Iterator[Cluster]:
    """Ray is up inside the block. Sessions nest; only the one that started Ray ends it."""
    global _private
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(driver_logs_to(log_file))
            _private = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
            stack.callback(_forget)
            if _private:
                _check_gpus(compute, _local_gpus())
                _check_torch(compute, _local_gpus())
                stack.enter_context(private_ray())
            else:
                ray.init()
                stack.callback(ray.shutdown)
            log_worker_output()
        yield _survey(compute) if _private else _await(compute, stack)


def _forget() -> None:
    global _private
    _private = False


def _local_gpus() -> int:
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    present = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    return present if visible is None else min(present, len(visible))


def _gpus_needed(compute: Compute, gpus: int) -> int:
    return (compute.workers or 1) if compute.device == "gpu" or (compute.device == "auto" and gpus) else 0


def _check_gpus(compute: Compute, gpus: int) -> None:
    if (needed := _gpus_needed(compute, gpus)) > gpus:
        raise UserError(
            f"The job needs {needed} GPU(s), but this machine has {gpus}. Use --device cpu or fewer workers."
        )


def _check_torch(compute: Compute, gpus: int) -> None:
    torch = sys.modules.get("torch")  # a job that has not imported it by now does not need it
    if torch and _gpus_needed(compute, gpus) and not torch.cuda.is_available():
        raise UserError(
            "This machine has a GPU that PyTorch cannot use. Check its build and driver, or use --device cpu."
        )


def _survey(compute: Compute) -> Cluster:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if _private:
        _check_gpus(compute, gpus)
    node_cpus = tuple(int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1)
    return Cluster(node_cpus, gpus, _gpus_needed(compute, gpus) > 0, compute.workers, _private, compute.wait)


def _await(compute: Compute, stack: ExitStack) -> Cluster:
    """Survey a cluster that is not ours, asking its autoscaler for what is missing."""
    cluster = _survey(compute)
    if not cluster.node_cpus and compute.device == "auto":
        raise UserError("The cluster has no worker nodes yet, so --device auto cannot tell. Use --device gpu or cpu.")
    gpus = _gpus_needed(compute, cluster.gpus)
    deadline, asked = time.monotonic() + compute.wait, False
    # One node must have a CPU to spare for Ray Data beside its workers.
    while cluster.gpus < gpus or max(cluster.node_cpus, default=0) < 2:
        wanted = f"{gpus} GPU(s) and a node with 2 CPUs"
        if time.monotonic() > deadline:
            raise ArcrayError(
                f"The job needs {wanted}, but after {compute.wait:g} s the cluster has {cluster.gpus} GPU(s) and "
                f"{cluster.cpus} CPU(s). Add nodes, lower --workers or raise --wait."
            )
        if not asked:
            say(f"Waiting for the cluster to provide {wanted}.")
            request_resources(bundles=[{"CPU": 2}] + [{"GPU": 1}] * gpus)
            stack.callback(request_resources, bundles=[])
            asked = True
        time.sleep(1)
        cluster = _survey(compute)
    return cluster
