"""A Ray instance on this machine that listens on loopback only and contacts nothing."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.utils import get_num_cpus

from arcray.core.compute import KEEP_HEAP_ENV
from arcray.ray_jobs.session_folders import own_session

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Ray keeps the token of a process's first instance, so later ones use the same.
_TOKEN = secrets.token_hex(32)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def local_cpus() -> int:
    """Within a container's limit."""
    return max(1, int(get_num_cpus(override_docker_cpu_warning=True)))


@contextmanager
def private_ray(gpus: int) -> Iterator[None]:
    """Start Ray with `gpus` CUDA GPUs. Left to count them, Ray would also take Apple's Metal GPU for one."""
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray's services on 127.0.0.1
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process fewer to start; nothing preempts this machine
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # Ray Train sees that its workers are done only this often
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
    }
    # Ray read these when it was imported, which may have been long before this call.
    flags = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    real_home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="arcray-home-") as home, environment(settings), ExitStack() as cleanup:
        ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        reset_auth_token_state()
        # Without this file in its home, every Ray head queries the clouds' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with environment({"HOME": home}):
                context: Any = ray.init(
                    address="local",
                    num_cpus=max(2, local_cpus()),  # one for the workers and one for Ray Data
                    num_gpus=gpus,
                    include_dashboard=False,
                    runtime_env={"env_vars": {"HOME": real_home} | KEEP_HEAP_ENV},
                )
            cleanup.enter_context(own_session(Path(context.address_info["session_dir"])))
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = flags
