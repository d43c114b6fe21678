"""Jobs on clusters of several nodes, which start on this machine: submitted, attached and autoscaling."""

import json
import shutil
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from arcray.core.storage import copy_files, open_read
from arcray.retrieval.embeddings import open_embeddings
from arcray.retrieval.search import rank
from tests.clusters import ARCRAY, OWN_DISK, local_cluster, until
from tests.retrieval.cases import embeddings_folder
from tests.tiny import claimed, tiny_recipe, train_stages

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
SEARCHING = "_Host", "ALIVE"
# A job's start without its work, and so without the seconds that torch takes to import.
START = """
import contextlib, json, pathlib, sys, time
import pyarrow as pa
from arcray.core.compute import Compute
from arcray.core.errors import ArcrayError
from arcray.core.storage import locate, output_folder
from arcray.ray_jobs.cluster import session

def start(out=None, image="s3://shop/a.jpg", stay=0, **compute):
    held = output_folder(locate(out), "run.json") if out else contextlib.nullcontext()
    try:
        with held, session(Compute(**compute), None, images=[pa.chunked_array([[image]])]) as cluster:
            print(f"> {cluster.place().count} worker(s), {cluster.gpus} GPU(s), on GPU: {cluster.on_gpu}", flush=True)
            time.sleep(stay)
    except ArcrayError as error:
        print(f"> {type(error).__name__}: {error}")

for settings in json.loads(sys.argv[1]):
    start(**settings)
"""
# A search that waits, once its shards have their rows, until the file named first exists.
PAUSED = """
import os, sys, time
from arcray.cli import main
from arcray.ray_jobs.shards import ActorShards, Shard

def each(shards, method, *args, go=sys.argv.pop(1), plain=ActorShards.each, **options):
    while method is Shard.search and not os.path.exists(go):
        print("> loaded", flush=True)
        time.sleep(0.1)
    return plain(shards, method, *args, **options)

ActorShards.each = each
main()
"""


def starting(*settings):
    return sys.executable, "-c", START, json.dumps(settings, default=str)


def outcomes(cluster, *settings):
    status, output = cluster.run(*starting(*settings))
    assert status == 0, output
    return [line[2:] for line in output.splitlines() if line.startswith("> ")]


def succeeded(result):
    assert result[0] == 0, result[1]
    return result[1]


def states(cluster):
    return sorted(("GPU" in node["resources_total"], node["state"]) for node in cluster.workers())


@pytest.fixture(scope="module")
def head(s3):
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def two_nodes(head):
    head.add_nodes(*[{"CPU": 2}] * (2 - len(head.nodes)))
    return head


@pytest.fixture(scope="module")
def shop(s3, photos):
    """A bucket with the photos."""
    bucket = s3.new_bucket()
    copy_files(photos, bucket / "photos")
    return bucket


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    file.write_text(tiny_recipe("stages.one.epochs=1", "search.score_untrained=false").as_yaml())
    return file


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    training = claimed(tiny_recipe("stages.one.epochs=1"), photos, tmp_path_factory.mktemp("run"))
    train_stages(training.job)
    return training.finish().model


def test_the_whole_chain_is_submitted_with_everything_on_s3(two_nodes, shop, recipe, photos):
    log = succeeded(two_nodes.submit("run", recipe, "--data", shop / "photos", "--out", shop / "run"))
    assert "on 2 CPU worker(s)" in log and "images/s" in log
    (job,) = [job for job in two_nodes.ask("/api/jobs/") if "arcray run " in job["entrypoint"]]
    lines = two_nodes.ask(f"/api/jobs/{job['submission_id']}/logs")["logs"].partition("Running entrypoint")[2]
    assert job["status"] == "SUCCEEDED" and not {"\x1b", "\r"} & set(lines) and " INFO " not in lines, lines
    with open_read(shop / "run/results.parquet") as file:
        assert len(set(pq.read_table(file)["query_id"].to_pylist())) == len(list(photos.glob("test/*/*")))
    assert 0 < json.loads((shop / "run/metrics.json").read_text())["map@100"] <= 1
    workers = [actor for actor in two_nodes.actors() if actor["class_name"] == "RayTrainWorker"]
    assert {actor["node_id"] for actor in workers} == {node.id for node in two_nodes.nodes}
    (upload,) = two_nodes.folder.glob("session_latest/runtime_resources/working_dir_files/*/")
    assert sum(file.stat().st_size for file in upload.rglob("*") if "__pycache__" not in file.parts) < 2**22


def test_a_job_that_would_write_to_its_temporary_folder_fails(two_nodes, shop):
    status, log = two_nodes.submit("data", "pack", shop / "photos/test", "--out", "runs/packed")
    assert status != 0 and "temporary copy of --working-dir" in log and "Traceback" not in log
    assert "FAILED" in [job["status"] for job in two_nodes.ask("/api/jobs/")]


def test_paths_that_another_node_lacks_are_refused(two_nodes, tmp_path):
    for node in two_nodes.nodes:
        (node.disk / "out").mkdir()  # the name alone proves nothing
    (two_nodes.head.disk / "a.jpg").write_bytes(b"pixels")
    shutil.copy(two_nodes.head.disk / "a.jpg", two_nodes.nodes[0].disk)
    output, image = outcomes(two_nodes, {"out": OWN_DISK / "out"}, {"out": tmp_path, "image": OWN_DISK / "a.jpg"})
    assert output.startswith(f"UserError: {OWN_DISK / 'out'} is not shared with node")
    assert "a.jpg is missing or different on node" in image and two_nodes.nodes[1].id[:8] in image
    assert [file.name for file in tmp_path.iterdir()] in ([], [".lock"])


def test_a_search_goes_on_without_a_node(two_nodes, tmp_path):
    sets, go, out = np.random.default_rng(0).normal(size=(2, 20, 8)), tmp_path / "go", tmp_path / "found.parquet"
    folders = [embeddings_folder(tmp_path / name, vectors) for name, vectors in zip("qg", sets, strict=True)]
    job = two_nodes.start(sys.executable, "-c", PAUSED, go, "search", *folders, "--out", out, "--k", 5)
    assert "> loaded\n" in job.stdout
    host = until(lambda: [each for each in two_nodes.actors() if (each["class_name"], each["state"]) == SEARCHING])[0]
    two_nodes.remove(host["node_id"])
    go.touch()
    output = job.communicate(timeout=240)[0]
    assert job.returncode == 0 and "Starting another" in output, output
    assert pq.read_table(out)["id"].to_pylist() == [f"g{row}" for row in rank(*sets, 5).rows.flat]


def test_a_job_scales_from_zero_and_back(shop, model, photos):
    types = {"cpu": ({"CPU": 2}, 1), "gpu": ({"CPU": 2, "GPU": 1}, 1)}
    with local_cluster(node_types=types, idle_seconds=8, without=KEYS) as cluster:
        (never,) = outcomes(cluster, {"workers": 2})
        assert "needs 2 GPU(s), but this cluster can never have more than 1" in never and states(cluster) == []
        command = "embed", model, shop / "photos/test", "--out", shop / "scaled", "--device", "cpu"
        secret = {"AWS_SECRET_ACCESS_KEY": "not-for-the-logs"}
        assert "not-for-the-logs" not in succeeded(cluster.run(*ARCRAY, *command, env=secret))
        assert open_embeddings(shop / "scaled").count == len(list(photos.glob("test/*/*")))
        until(lambda: set(states(cluster)) == {(False, "DEAD")}, 60)
        logs = [file for file in cluster.folder.glob("session_latest/logs/**/*") if file.is_file()]
        assert [file.name for file in logs if b"not-for-the-logs" in file.read_bytes()] == []


@pytest.mark.slow
def test_auto_brings_gpus_and_cpu_nodes_for_them():
    types = {"cpu": ({"CPU": 4}, 2), "gpu": ({"CPU": 4, "GPU": 1}, 3)}
    with local_cluster(node_types=types, idle_seconds=30) as cluster:
        assert outcomes(cluster, {}) == ["1 worker(s), 1 GPU(s), on GPU: True"]
        until(lambda: states(cluster) == [(False, "ALIVE"), (True, "ALIVE")], 30)
        until(lambda: states(cluster) == [(False, "DEAD"), (True, "DEAD")], 90)


@pytest.mark.slow
def test_a_job_leaves_out_the_gpus_of_others_and_gives_up_on_those_that_do_not_come():
    holder = "import ray, time; ray.get(ray.util.placement_group([{'GPU': 1}]).ready()); print('>'); time.sleep(600)"
    with local_cluster({"CPU": 4, "GPU": 3}) as cluster:
        assert ">\n" in cluster.start(sys.executable, "-uc", holder).stdout
        granted, refused = outcomes(cluster, {}, {"workers": 3, "wait": 1})
        assert granted == "2 worker(s), 2 GPU(s), on GPU: True"
        assert "needs 3 GPU(s), but after 1 s the cluster has 2 of 3 GPU(s)" in refused

        def requests():
            groups = cluster.ask("/api/v0/placement_groups")["data"]["result"]["result"]
            return [group["state"] for group in groups].count("PENDING")

        waiting = cluster.start(*starting({"workers": 3}))
        assert any("It has no autoscaler" in line for line in waiting.stdout) and requests() == 1
        waiting.kill()
        until(lambda: requests() == 0, 60)


@pytest.mark.slow
def test_a_node_that_joins_without_the_output_folder_stops_the_job():
    with local_cluster({"CPU": 2}) as cluster:
        (cluster.head.disk / "out").mkdir()
        (cluster.nodes[0].disk / "out").symlink_to(cluster.head.disk / "out")
        job = cluster.start(*starting({"out": OWN_DISK / "out", "stay": 600}))
        assert "> 1 worker(s), 0 GPU(s), on GPU: False\n" in job.stdout
        (late,) = cluster.add_nodes({"CPU": 2})
        assert f"is not shared with node 127.0.0.1 ({late.id[:8]})" in job.communicate(timeout=120)[0]


@pytest.mark.slow
def test_each_step_is_submitted_by_itself(two_nodes, shop, recipe, tmp_path):
    succeeded(two_nodes.submit("train", recipe, "--data", shop / "photos", "--out", shop / "trained"))
    succeeded(two_nodes.submit("embed", shop / "trained", shop / "photos/test", "--out", tmp_path / "test"))
    sets = tmp_path / "test", tmp_path / "test"
    succeeded(two_nodes.submit("search", *sets, "--out", shop / "found.csv", "--k", "3", "--workers", "2"))
    assert len((shop / "found.csv").read_text().splitlines()) == 1 + open_embeddings(sets[0]).count


@pytest.mark.slow
def test_a_search_for_settings_is_submitted(two_nodes, shop, recipe, tmp_path):
    (space := tmp_path / "space.yaml").write_text("parameters: {stages.one.lr: [0.005]}")
    options = "--base", recipe, "--data", shop / "photos", "--out", shop / "tuned", "--trials", "2"
    succeeded(two_nodes.submit("tune", space, *options))
    assert (shop / "tuned/trials.csv").read_text().count("finished") == 2 and (shop / "tuned/best.yaml").exists()


@pytest.mark.slow
def test_the_demo_says_that_its_photos_were_left_out(two_nodes, shop):
    status, log = two_nodes.submit("demo", "--out", shop / "demo")
    assert status != 0 and ".rayignore" in log
