"""Connects to the cluster in RAY_ADDRESS, which `ray job submit` also sets."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from arcray.core.buckets import buckets_in_use, storage_environment
from arcray.core.compute import KEEP_HEAP_ENV
from arcray.core.errors import UserError
from arcray.core.fast_paths import switch_for_workers

_SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_CONNECT_SECONDS = 10


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def worker_variables() -> dict[str, str]:
    """Secrets travel only if workers need them and could not have them otherwise."""
    common = KEEP_HEAP_ENV | switch_for_workers()
    if _SUBMITTED in os.environ:
        # This driver's settings came from the job or from the nodes, so workers have them. Ray refuses one set twice.
        own = (json.loads(os.environ[_SUBMITTED]).get("runtime_env") or {}).get("env_vars", {})
        return {name: value for name, value in common.items() if name not in own}
    storage = storage_environment() if buckets_in_use() else {}
    if "AWS_ACCESS_KEY_ID" in storage:
        storage.setdefault("AWS_SESSION_TOKEN", "")  # a node's own belongs to another key
    return common | storage


@contextmanager
def attached(address: str) -> Iterator[None]:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, but a job's driver must run on one of the cluster's nodes. "
            "Use `ray job submit`, or unset RAY_ADDRESS to run on this machine."
        )
    try:
        if address != "auto":  # Ray itself would try for many minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        ray.init(runtime_env={"env_vars": worker_variables()})
    except AuthenticationError as error:
        raise UserError(f"The cluster at {address} needs its token, in RAY_AUTH_TOKEN or ~/.ray/auth_token.") from error
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot join the cluster at RAY_ADDRESS={address}. Give the head's HOST:PORT, or unset it to run on this "
            f"machine. ({error})"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
