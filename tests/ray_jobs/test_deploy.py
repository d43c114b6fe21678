"""The shipped cluster files, and what a driver decides before it joins a cluster. Nothing here starts Ray."""

import json
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from typer.main import get_command

from arcray.cli import app
from arcray.core.compute import KEEP_HEAP_ENV, Compute
from arcray.core.errors import UserError
from arcray.core.storage import atomic_file, check_writable, output_folder
from arcray.core.supply import Autoscaler, Nodes, Supply
from arcray.ray_jobs import attach, autoscaling
from deploy import spot_notice
from tests.clusters import ROOT
from tests.spot import SCRIPT, spot_service


def shipped(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_the_aws_cluster_fits_rays_schema_and_scales_from_zero():
    validate_config(config := prepare_config(shipped("cluster.yaml")))
    types = config["available_node_types"]
    assert Autoscaler.of(config) == Autoscaler((Nodes(16, 0, 16), Nodes(8, 1, 8)), most=24)
    assert [each["min_workers"] for each in types.values()] == [0, 0, 0]
    assert {name for name, each in types.items() if "InstanceMarketOptions" in each["node_config"]} == {"cpu", "gpu"}
    *common, swap = types["gpu"]["worker_setup_commands"]
    assert common == config["worker_setup_commands"] and swap.endswith("faiss-gpu")
    assert all((ROOT / source).is_file() for source in config["file_mounts"].values())


def test_the_aws_cluster_is_closed_and_its_roles_are_shipped():
    config, roles = shipped("cluster.yaml"), shipped("deploy/aws-roles.yaml")["Resources"].values()
    assert config["auth_mode"] == "token" and "security_group" not in config["provider"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    named = {each["node_config"]["IamInstanceProfile"]["Name"] for each in config["available_node_types"].values()}
    assert named == {each["Properties"].get("InstanceProfileName") for each in roles} - {None}


def test_a_spot_node_drains_itself_on_its_notice_and_not_before(monkeypatch, capsys):
    def drain(words, check):
        drains.append((len(pauses), dict(word.split("=") for word in words if "=" in word)))
        if len(drains) == 1:
            raise subprocess.CalledProcessError(1, "ray")

    drains, pauses, config = [], [], shipped("cluster.yaml")
    monkeypatch.setattr(spot_notice, "run", drain)
    monkeypatch.setattr(spot_notice, "sleep", pauses.append)
    with spot_service(404, 503, 404) as url:
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, url])
        spot_notice.main()
    assert [polls for polls, _ in drains] == [3, 4] and "404" not in capsys.readouterr().err
    assert 100 < int(drains[-1][1]["--deadline-remaining-seconds"]) <= 120
    (copy,) = (there for there, here in config["file_mounts"].items() if ROOT / here == SCRIPT)
    assert copy in config["worker_start_ray_commands"][-1]


def test_the_kuberay_job_fits_rays_schema_and_its_node_types_are_read(monkeypatch, tmp_path):
    job = shipped("deploy/rayjob.yaml")["spec"]
    cluster = {"metadata": {"name": "arcray", "namespace": "shop"}, "spec": job["rayClusterSpec"]}
    (tmp_path / "namespace").write_text("shop")
    monkeypatch.setattr(autoscaling, "_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(node_provider.KubernetesHttpApiClient, "get", lambda _, path: {"rayclusters/x": cluster}[path])
    monkeypatch.setenv("RAY_CLUSTER_NAME", "x")
    autoscaler = autoscaling._kuberay_autoscaler()  # Ray validates what it derives
    assert autoscaler == Autoscaler((Nodes(14, 0, 16), Nodes(7, 1, 8)), most=24)
    assert cluster["spec"]["rayVersion"] == version("ray") and cluster["spec"]["authOptions"] == {"mode": "token"}
    name, *arguments = shlex.split(job["entrypoint"])[3:]
    asked = get_command(app).commands[name].make_context(name, arguments).params
    assert Supply((Nodes(0, 0),), autoscaler).for_workers(Compute(asked["workers"])).count({"GPU": 1}) == 2


def test_the_runtime_environments_differ_only_in_installing():
    plain, installing = (RuntimeEnv(**shipped(f"deploy/runtime-env{kind}.yaml")) for kind in ("", "-install"))
    assert plain.env_vars() == installing.env_vars() and installing.has_pip() and not plain.has_pip()


def test_nothing_is_written_to_a_jobs_temporary_folder(tmp_path):
    (upload := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(upload)
    with pytest.raises(UserError, match="temporary copy"):
        check_writable(upload / "found.csv")
    for writing in (output_folder(link / "run", "run.json"), atomic_file(upload / "model.onnx")):
        with pytest.raises(UserError, match="temporary copy"), writing:
            pass
    assert not list(upload.iterdir())


def test_keys_go_to_workers_only_when_they_need_them(monkeypatch):
    monkeypatch.setattr(attach, "buckets_in_use", lambda: False)
    assert attach.worker_variables() == KEEP_HEAP_ENV
    monkeypatch.setattr(attach, "buckets_in_use", lambda: True)
    assert attach.worker_variables().items() >= {"AWS_SECRET_ACCESS_KEY": "testing", "AWS_SESSION_TOKEN": ""}.items()
    job = {"runtime_env": {"env_vars": {"AWS_REGION": "eu-west-1", "MALLOC_ARENA_MAX": "4"}}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
    assert set(attach.worker_variables()) == set(KEEP_HEAP_ENV) - {"MALLOC_ARENA_MAX"}


@pytest.mark.parametrize(
    ("form", "fix"), [("{}", "HOST:PORT"), ("http://{}", "job submit"), ("ray://{}", "job submit")]
)
def test_an_address_that_cannot_work_is_refused(form, fix):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=fix), attach.attached(form.format("{}:{}".format(*closed.getsockname()))):
            pass
