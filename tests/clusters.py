"""Clusters of several nodes on this machine, as private as arcray's own Ray. They run apart from the tests' process.

    with local_cluster({"CPU": 2}, {"CPU": 2}) as cluster:
        job = cluster.start(*ARCRAY, "train", ...)   # attached through RAY_ADDRESS
        cluster.nodes[0].kill()

Nodes inherit the environment, and with it the tests' S3 server.
"""

import ctypes
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ARCRAY = (sys.executable, "-m", "arcray")
# A path under this is another folder on each node, as one on a node's own disk is. Not so in a submitted job.
OWN_DISK = Path("/proc/self/cwd")

_HEAD_ID = "f" * 51 + "00000"  # as Ray's provider of local nodes expects
_STORE_BYTES = 400 * 2**20
_BECOME_SUBREAPER = 36
_SECONDS = 240


def until(condition, seconds=_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)
    return result


def _free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


class Node:
    """A process that starts a node, and kills all that descends from it once its input closes."""

    def __init__(self, settings, env, disk):
        disk.mkdir()
        self.disk, command = disk, [sys.executable, "-P", __file__, json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, cwd=disk, text=True, start_new_session=True, **pipes)

    def wait(self):
        started = next((line for line in self.process.stdout if line.startswith("node ")), None)
        assert started, "the node did not start"
        self.id = started.split()[1]

    def kill(self):
        """Without warning, as when a machine loses power."""
        if self.process.returncode is None:
            self.process.communicate()


class LocalCluster:
    def __init__(self, folder):
        self.folder, self.nodes, self.head, self._drivers = folder, [], None, []
        self._ports = _free_port(), _free_port()
        self.address, self.dashboard = f"127.0.0.1:{self._ports[0]}", f"http://127.0.0.1:{self._ports[1]}"
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would query the clouds' metadata
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray's services on 127.0.0.1
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
            "RAY_health_check_period_ms": "500",  # a node counts as dead after five of these
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "AUTOSCALER_METRIC_PORT": "0",
            "DASHBOARD_METRIC_PORT": "0",
        }
        self.node_env = dict(self.env)

    def start_head(self, node_types, idle_seconds):
        settings = {"temp_dir": str(self.folder), "gcs_server_port": self._ports[0], "dashboard_port": self._ports[1]}
        settings, env = settings | {"num_cpus": 0, "num_gpus": 0, "dashboard_host": "127.0.0.1"}, self.node_env
        if node_types:
            config = self.folder / "autoscaling.json"
            config.write_text(json.dumps(_autoscaling(self.address, node_types, idle_seconds)))
            settings["autoscaling_config"] = str(config)
            env = env | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            env |= {"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
        self.head = Node(settings, env, self.folder / "head")
        self.head.wait()

    def add_nodes(self, *resources):
        """One node for each dict, such as {"CPU": 2}. GPUs are only counted: they need not exist."""
        known = len(self.nodes)
        for each in resources:
            settings = {"gcs_address": self.address, "num_cpus": each["CPU"], "num_gpus": each.get("GPU", 0)}
            self.nodes.append(Node(settings, self.node_env, self.folder / f"node-{secrets.token_hex(4)}"))
            self.nodes[-1].wait()  # two that start together take the same names for their sockets
        return self.nodes[known:]

    def remove(self, node_id):
        self.nodes.pop([node.id for node in self.nodes].index(node_id)).kill()

    def start(self, *command, env=None):
        """A driver on the head, attached through RAY_ADDRESS. Its `stdout` has both of its streams."""
        env = self.env | {"RAY_ADDRESS": self.address} | (env or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._drivers.append(subprocess.Popen(list(map(str, command)), env=env, cwd=self.head.disk, text=True, **pipes))
        return self._drivers[-1]

    def run(self, *command, env=None):
        """The exit status and output of `start`."""
        driver = self.start(*command, env=env)
        output = driver.communicate(timeout=_SECONDS)[0]
        return driver.returncode, output

    def submit(self, *arguments):
        """The exit status and output of `ray job submit` for an arcray command, from this checkout."""
        submit = ["job", "submit", "--address", self.dashboard, "--working-dir", ROOT]
        shipped = ["--runtime-env", ROOT / "deploy" / "runtime-env.yaml"]
        command = sys.executable, "-m", "ray.scripts.scripts", *submit, *shipped, "--", *ARCRAY, *arguments
        return self.run(*command, env={"RAY_ADDRESS": self.dashboard})

    def ask(self, route):
        """The dashboard's answer."""
        request = urllib.request.Request(self.dashboard + route)
        request.add_header("Authorization", f"Bearer {self.env['RAY_AUTH_TOKEN']}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def workers(self):
        """The nodes other than the head, dead ones too, with their `state` and `resources_total`."""
        return [node for node in self.ask("/api/v0/nodes")["data"]["result"]["result"] if not node["is_head_node"]]

    def actors(self):
        """Dead ones too, with their `class_name`, `state`, `node_id` and `pid`."""
        return self.ask("/api/v0/actors?limit=10000")["data"]["result"]["result"]

    def close(self):
        for driver in self._drivers:
            driver.kill()
            driver.wait()
            driver.stdout.close()
        for node in filter(None, [*self.nodes, self.head]):
            node.kill()


@contextmanager
def local_cluster(*nodes, node_types=None, idle_seconds=5, without=()):
    """A head with no CPUs, and `nodes`. With `node_types`, as {name: (resources, most)}, an autoscaler adds others.

    The nodes lack the environment variables in `without`.
    """
    if sys.platform != "linux":
        pytest.skip("only Linux lets a node keep track of all its processes")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, since it holds sockets
        cluster = LocalCluster(Path(folder))
        for name in without:
            del cluster.node_env[name]
        try:
            cluster.start_head(node_types, idle_seconds)
            cluster.add_nodes(*nodes)
            yield cluster
        finally:
            cluster.close()


def _autoscaling(address, node_types, idle_seconds):
    types = {
        name: {"resources": has | {"object_store_memory": _STORE_BYTES}, "node_config": {}, "max_workers": most}
        for name, (has, most) in node_types.items()
    }
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "local",
        "max_workers": sum(most for _, most in node_types.values()),
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {"type": "external", "module": module, "gcs_address": address} | dict.fromkeys(switches, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {"ray.head.default": head} | types,
        "file_mounts_sync_continuously": False,
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{f"{name}_commands": [] for name in commands},
    }


def _serve(settings):
    """`ray start` will not join a head on loopback, and ends only the processes that it knows of."""
    ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, 1)  # orphans stay this process's descendants
    import ray._private.node  # noqa: I001 (Ray provides psutil)
    import psutil
    from ray._private.parameter import RayParams
    from ray._private.utils import write_ray_address

    head = "temp_dir" in settings
    ports = dict.fromkeys(("min_worker_port", "max_worker_port", "node_manager_port", "dashboard_agent_listen_port"), 0)
    try:
        params = RayParams(object_store_memory=_STORE_BYTES, include_log_monitor=head, **ports, **settings)
        node = ray._private.node.Node(params, head=head, shutdown_at_exit=False, spawn_reaper=False)
        if head:
            write_ray_address(node.gcs_address, settings["temp_dir"])
        print("node", node.node_id, flush=True)
        sys.stdin.read()
    finally:
        while family := psutil.Process().children(recursive=True):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=0.2)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
