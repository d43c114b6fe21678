"""Gets a job its Ray: the caller's own, the cluster in RAY_ADDRESS, or a private one on this machine."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
import ray
from ray._private.accelerators import AMDGPUAcceleratorManager, NvidiaGPUAcceleratorManager

from arcray.core.compute import Cluster, Compute
from arcray.core.errors import UserError
from arcray.core.storage import Location
from arcray.ray_jobs.attach import attached, cluster_address
from arcray.ray_jobs.autoscaling import ask_for_feed, find_autoscaler, provide
from arcray.ray_jobs.chatter import driver_logs_to, log_worker_output
from arcray.ray_jobs.node_watch import NodeWatch, some_files
from arcray.ray_jobs.private import local_cpus, private_ray

_private = False
_visit: "_Visit | None" = None


@contextmanager
def session(
    compute: Compute,
    log_file: Path | None,
    *,
    images: Sequence[pa.ChunkedArray] = (),
    files: Sequence[Location] = (),
    trials: int = 1,
) -> Iterator[Cluster]:
    """Ray is up inside the block, with room for `trials` such jobs. Sessions nest; only the first ends Ray.

    Every node must see the output folders that are held, `images` (manifests' `path` columns) and `files`.
    """
    global _private, _visit
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(driver_logs_to(log_file))
            if address := cluster_address():
                stack.enter_context(attached(address))
            else:
                if check_machine(compute) and "torch" in sys.modules:  # a job that lacks it by now does not need it
                    from arcray.models.gpu import check_gpus_for_workers

                    check_gpus_for_workers()
                stack.enter_context(private_ray(local_gpus()))
                _private = True
                stack.callback(_forget)
            log_worker_output()
        if _private:
            yield _this_machine(compute)
            return
        if first := _visit is None:
            _visit = _Visit()
            stack.callback(_forget)
        assert _visit is not None
        watch, local = _visit.watch, [file for file in files if isinstance(file, Path)]
        watch.require(
            [*local, *(file for paths in images for file in some_files(paths))]
        )  # before any node is paid for
        cluster = _visit.cluster(compute, trials, decodes=bool(images))
        if first:
            stack.enter_context(watch.following())
        yield cluster


class _Visit:
    """What nested sessions share on a cluster that is not ours."""

    def __init__(self) -> None:
        self.watch, self._autoscaler, self._fed = NodeWatch(), find_autoscaler(), False
        self._granted: dict[tuple[Compute, int], Cluster] = {}

    def cluster(self, compute: Compute, trials: int, *, decodes: bool) -> Cluster:
        # Asking again could launch nodes, since the last step's workers may still be giving theirs back.
        if self._granted and compute.device == "cpu":
            return replace(next(iter(self._granted.values())), on_gpu=False, workers=compute.workers)
        if (compute, trials) not in self._granted:
            self._granted[compute, trials] = provide(compute, self._autoscaler, trials)
            self.watch.check_new_nodes()
        cluster = self._granted[compute, trials]
        if decodes and cluster.on_gpu and not self._fed:
            self._fed = True
            ask_for_feed(min(cluster.gpus, cluster.place().count * trials), self._autoscaler)
        return cluster


def _forget() -> None:
    global _private, _visit
    _private, _visit = False, None


def local_gpus() -> int:
    """The GPUs that PyTorch's `cuda` device can mean in this process: NVIDIA's or AMD's, and never Apple's."""
    for vendor in (NvidiaGPUAcceleratorManager, AMDGPUAcceleratorManager):
        if present := vendor.get_current_node_num_accelerators():
            return _visible(vendor.get_current_process_visible_accelerator_ids(), present)
    return 0


def _visible(listed: Sequence[str] | None, present: int) -> int:
    """The driver reads CUDA_VISIBLE_DEVICES only up to the first entry that names no GPU, such as -1."""

    def names_a_gpu(entry: str) -> bool:
        return int(entry) < present if entry.strip().isdecimal() else entry.strip().startswith(("GPU-", "MIG-"))

    return present if listed is None else min(present, len(list(takewhile(names_a_gpu, listed))))


def unstarted(compute: Compute) -> Cluster | None:
    """This machine, if a session would start a private Ray on it."""
    if ray.is_initialized() or cluster_address():
        return None
    gpus = 0 if compute.device == "cpu" else local_gpus()
    return Cluster((local_cpus(),), gpus, _gpus_needed(compute, gpus) > 0, compute.workers, private=True)


def _gpus_needed(compute: Compute, gpus: int) -> int:
    return (compute.workers or 1) if compute.device == "gpu" or (compute.device == "auto" and gpus) else 0


def _check_gpus(compute: Compute, gpus: int) -> None:
    if (needed := _gpus_needed(compute, gpus)) > gpus:
        raise UserError(
            f"The job needs {needed} GPU(s), but this machine has {gpus}. Use --device cpu or fewer workers."
        )


def check_machine(compute: Compute) -> bool:
    """Refuse a job that needs more GPUs than this machine has. Returns whether it will use any."""
    _check_gpus(compute, gpus := local_gpus())
    return _gpus_needed(compute, gpus) > 0


def _this_machine(compute: Compute) -> Cluster:
    resources = ray.cluster_resources()
    _check_gpus(compute, gpus := int(resources.get("GPU", 0)))
    on_gpu = _gpus_needed(compute, gpus) > 0
    return Cluster((int(resources["CPU"]),), gpus, on_gpu, compute.workers, True, compute.wait, loopback=True)
