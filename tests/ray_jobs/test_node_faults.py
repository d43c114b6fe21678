"""Jobs on a cluster that loses and gains nodes."""

import sys

import pytest
import torch

from arcray.datasets.sources import open_images
from arcray.retrieval.embeddings import open_embeddings
from tests.clusters import local_cluster, until
from tests.spot import SCRIPT, spot_service
from tests.tiny import claimed, learnt, tiny_recipe, train_stages

pytestmark = pytest.mark.slow

LONG = "stages.one.epochs=12"
QUICK_TO_NOTICE = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "40", "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5"}
# The command line, but work is slow until the file named first exists, so that the test can act meanwhile.
PACED = """
import dataclasses, os, sys, time
from arcray.cli import main
from arcray.ray_jobs import infer_actors, restarts, train
from arcray.retrieval import embeddings_writer

def pace(event, hurry=sys.argv.pop(1)):
    time.sleep(0 if os.path.exists(hurry) else 1)

class Model(infer_actors._Model):
    def __call__(self, block):
        for _ in range(600 if block["row"][0] > 64 else 0):
            pace(block)
        return super().__call__(block)

fit, infer_actors._Model, restarts._GROWTH_SECONDS, embeddings_writer._FLUSH_SECONDS = train.fit, Model, 1, 0
train.fit = lambda job, *rest: fit(dataclasses.replace(job, steer=pace), *rest)
main()
"""


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    training = claimed(tiny_recipe(LONG), photos, tmp_path_factory.mktemp("whole"))
    train_stages(training.job)
    return training.finish().out


@pytest.fixture
def nodes():
    with local_cluster({"CPU": 2}, {"CPU": 2}) as cluster:
        yield cluster


class Job:
    def __init__(self, cluster, folder, *words):
        self._hurry, self.output = folder / "hurry", ""
        self._driver = cluster.start(sys.executable, "-c", PACED, self._hurry, *words, env=QUICK_TO_NOTICE)

    def says(self, words):
        for line in self._driver.stdout:
            self.output += line
            if words in line:
                return
        pytest.fail(f"It never said {words!r}:\n{self.output}")

    def finish(self):
        self._hurry.touch()
        self.output += self._driver.stdout.read()
        assert self._driver.wait() == 0, self.output


def training(cluster, photos, folder, *overrides):
    (recipe := folder / "recipe.yaml").write_text(tiny_recipe(LONG, *overrides).as_yaml())
    return Job(cluster, folder, "train", recipe, "--data", photos, "--out", folder / "run")


def test_a_preempted_node_brings_a_checkpoint_and_training_goes_on_without_it(nodes, photos, tmp_path, whole):
    job = training(nodes, photos, tmp_path)
    job.says("epoch 1:")
    with spot_service(404, seconds=300) as url:
        assert nodes.run(sys.executable, SCRIPT, url, f"--node-id={nodes.nodes[0].id}")[0] == 0
    job.says("about to be taken away")
    step = int(job.output.rpartition("so step ")[2].split()[0])
    until((tmp_path / f"run/checkpoints/one.step-{step:09d}").exists)
    nodes.nodes[0].kill()
    job.says("continues from step")
    assert int(job.output.rpartition("from step ")[2].split()[0]) >= step
    job.finish()
    assert len(list(tmp_path.glob("run/head/*.safetensors"))) == 2
    torch.testing.assert_close(learnt(tmp_path / "run"), learnt(whole), atol=1e-5, rtol=0)


def test_an_elastic_job_shrinks_when_a_node_dies_and_grows_when_one_comes(nodes, photos, tmp_path, whole):
    job = training(nodes, photos, tmp_path, "runtime.min_workers=1")
    job.says("epoch 2:")
    nodes.nodes[1].kill()
    job.says("goes on with 1 worker(s)")
    job.says("continues from step")
    nodes.add_nodes({"CPU": 2})
    job.says("goes on with 2 worker(s)")
    job.finish()
    torch.testing.assert_close(learnt(tmp_path / "run"), learnt(whole), atol=1e-5, rtol=0)


def test_embedding_goes_on_without_a_node(nodes, photos, tmp_path, whole):
    job = Job(nodes, tmp_path, "embed", whole, photos, "--out", tmp_path / "out")
    until(lambda: list(tmp_path.glob("out/part-*")))
    nodes.nodes[0].kill()
    job.finish()
    assert open_embeddings(tmp_path / "out").ids.to_pylist() == open_images(photos)["id"].to_pylist()
