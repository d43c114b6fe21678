"""Asks a cluster that is not ours for a job's nodes.

It asks with placement groups, which end with the driver. `request_resources` would keep a killed job's GPUs running,
and is one slot for the whole cluster, which Ray Data overwrites.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import yaml
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private.state import available_resources_per_node, state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from arcray.core.compute import Cluster, Compute
from arcray.core.errors import ArcrayError
from arcray.core.progress import say
from arcray.core.supply import Autoscaler, Bundle, Nodes, Supply, totals

_AT_ONCE_SECONDS = 3  # what is free is granted within this
_LINE_SECONDS = 60
_NOTICE_SECONDS = 12  # two turns of the autoscaler
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def live_nodes() -> list[dict[str, Any]]:
    """The head first. Another that is being drained takes no new work, so it counts as gone."""
    nodes, draining = [node for node in ray.nodes() if node["Alive"]], state.get_draining_nodes()
    nodes.sort(key=lambda node: HEAD_NODE_RESOURCE_NAME not in node["Resources"])
    return nodes[:1] + [node for node in nodes[1:] if node["NodeID"] not in draining]


def on_node(node: str, function: Callable[..., Any], *args: object) -> Any:
    """A reference to the result. It runs however busy the node is."""
    there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*args)


def find_autoscaler() -> Autoscaler | None:
    """Ray does not publish the node types, so they are read where its autoscaler reads them."""
    head = live_nodes()[0]["NodeID"]
    if head == ray.get_runtime_context().get_node_id():
        return _autoscaler_here()
    found: Autoscaler | None = ray.get(on_node(head, _autoscaler_here))
    return found


def _autoscaler_here() -> Autoscaler | None:
    import psutil  # Ray provides it

    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return _kuberay_autoscaler()
    node: Any = ray._private.worker.global_worker.node
    ours = f"--logs-dir={node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or ()
        for word in words if ours in words else ():
            option, _, file = word.partition("=")
            if option == "--autoscaling-config":
                try:
                    return Autoscaler.of(yaml.safe_load(Path(process.cwd(), Path(file).expanduser()).read_bytes()))
                except (OSError, psutil.Error):
                    return Autoscaler()
    return None


def _kuberay_autoscaler() -> Autoscaler | None:
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    try:
        client = KubernetesHttpApiClient(_NAMESPACE.read_text(encoding="utf-8"))
        cluster = client.get(f"rayclusters/{os.environ['RAY_CLUSTER_NAME']}")
    except (OSError, KeyError):  # only a head that autoscales is sure to have the right
        return Autoscaler()
    if not cluster["spec"].get("enableInTreeAutoscaling"):
        return None
    return Autoscaler.of(_derive_autoscaling_config_from_ray_cr(cluster))


def supply_of(autoscaler: Autoscaler | None) -> Supply:
    return Supply(tuple(Nodes.of(node["Resources"]) for node in live_nodes()), autoscaler)


def provide(compute: Compute, autoscaler: Autoscaler | None, trials: int) -> Cluster:
    """Wait for the workers of `trials` such jobs. The result counts no GPU that another job holds."""
    before, gpus = supply_of(autoscaler), 0
    if bundles := before.for_workers(compute, trials):
        with _asking(bundles) as group:
            _await(group, compute.wait, autoscaler)
            taken = ray.available_resources()
        gpus = max(int(_given_back(bundles, taken).get("GPU", 0)), bundles.count({"GPU": 1}))
    nodes = live_nodes()
    return Cluster(
        tuple(int(node["Resources"]["CPU"]) for node in nodes if node["Resources"].get("CPU", 0) >= 1),
        gpus,
        before.on_gpu(compute),
        compute.workers,
        wait=compute.wait,
        loopback=all(node["NodeManagerAddress"] == "127.0.0.1" for node in nodes),
    )


def ask_for_feed(gpus: int, autoscaler: Autoscaler | None) -> None:
    """The job does not wait for these nodes: they boot while it compiles, and it can run without them."""
    free = [node.get("CPU", 0) for node in available_resources_per_node().values()]
    if bundles := supply_of(autoscaler).for_feed(gpus, free):
        say("Asking the cluster for CPU nodes to decode images.")
        with _asking(bundles) as group:
            group.wait(_NOTICE_SECONDS)


def restrain(scaler: Any, task: Bundle, feeds: int) -> None:
    """Let one of `feeds` executions of Ray Data ask only for more of `task`, and only for what CPU nodes can bring.

    Left alone, it asks for one GPU more than a fixed pool will ever use, and has GPU nodes launched for their CPUs.
    """
    if not hasattr(scaler, "_ops") or (autoscaler := find_autoscaler()) is None:
        return
    send = scaler._send_resource_request

    def trimmed(wanted: list[Bundle]) -> None:
        actors = [bundle for op in scaler._ops for bundle in op.get_resource_requests() if bundle and bundle != task]
        tasks = wanted.count(task)
        if autoscaler.types is not None:
            coming = supply_of(autoscaler).cpu_nodes_to_come
            cpus = scaler.get_total_resources().cpu + coming.cpus * coming.count / feeds
            tasks = min(tasks, int((cpus - sum(actor.get("CPU", 0) for actor in actors)) / task["CPU"]))
        send(actors + [task] * tasks)

    scaler._send_resource_request = trimmed


@contextmanager
def _asking(bundles: list[Bundle]) -> Iterator[PlacementGroup]:
    group = ray.util.placement_group(bundles)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _given_back(bundles: list[Bundle], taken: Bundle) -> Bundle:
    """What is free once the nodes have reported the end of `bundles`. `taken` is what was free beside them."""
    deadline, due = time.monotonic() + _AT_ONCE_SECONDS, totals(bundles)
    while True:
        free: Bundle = ray.available_resources()
        if time.monotonic() > deadline or all(free.get(name, 0) >= taken.get(name, 0) + due[name] for name in due):
            return free
        time.sleep(0.05)


def _await(group: PlacementGroup, seconds: float, autoscaler: Autoscaler | None) -> None:
    wanted = " and ".join(f"{amount:g} {name}(s)" for name, amount in totals(group.bundle_specs).items())
    started, due = time.monotonic(), float(_AT_ONCE_SECONDS)
    while not group.wait(1):
        if (waited := time.monotonic() - started) > max(seconds, _AT_ONCE_SECONDS):
            total, free = ray.cluster_resources(), ray.available_resources()
            has = " and ".join(f"{free.get(n, 0):g} of {total.get(n, 0):g} {n}(s)" for n in ("GPU", "CPU"))
            hint = "See `ray status` for why no node came" if autoscaler else "Add nodes"
            raise ArcrayError(
                f"The job needs {wanted}, but after {seconds:g} s the cluster has {has} free. "
                f"{hint}, lower --workers or raise --wait."
            )
        if waited > due:
            due += _LINE_SECONDS
            how = "" if autoscaler else " It has no autoscaler, so add nodes or end other jobs."
            say(f"Waiting up to {seconds - waited:.0f} s for the cluster to provide {wanted}.{how}")
