import os
import subprocess
import sys

import pytest

# Its own process: Ray is imported first and nothing is set, as in a user's notebook.
PROBE = """
import ray  # which also provides psutil
import ipaddress, os, pathlib, psutil
from arcray.core.compute import Compute
from arcray.ray_jobs.cluster import session

before = dict(os.environ)
with session(Compute(device="cpu"), None):
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == before["HOME"]
    family = psutil.Process().children(recursive=True)
    hosts = {
        ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
        for each in psutil.net_connections("tcp")
        if each.status == "LISTEN" and each.pid in [os.getpid(), *(process.pid for process in family)]
    }
    assert hosts and all(host.is_loopback for host in hosts), hosts
    folder = pathlib.Path(ray._private.worker.global_worker.node.get_session_dir_path())
    (gcs,) = [process for process in family if process.is_running() and process.name() == "gcs_server"]
    assert pathlib.Path(gcs.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
assert not folder.exists()
assert not {"RAY_AUTH_TOKEN", "GLOO_SOCKET_IFNAME"} & set(os.environ) and os.environ["HOME"] == before["HOME"]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads other processes' sockets")
def test_a_local_ray_listens_on_loopback_and_leaves_the_home_folder_alone(tmp_path):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    done = subprocess.run([sys.executable, "-c", PROBE], env=clean | {"HOME": str(tmp_path)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert not list(tmp_path.iterdir())
