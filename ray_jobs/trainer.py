"""Runs stages on Ray Train's workers, and relays the first worker's events to the driver."""

import pickle
import signal
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.torch import TorchConfig
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.queue import Queue

from arcray.core.compute import KEEP_HEAP_ENV, Cluster, Placement
from arcray.core.errors import ArcrayError
from arcray.core.fast_paths import switch_for_workers
from arcray.core.progress import say
from arcray.core.storage import scratch_folder
from arcray.models import collectives
from arcray.models.gpu import check_device
from arcray.ray_jobs.autoscaling import live_nodes
from arcray.ray_jobs.feed import explained, stream
from arcray.ray_jobs.local_train import FileConfig, without_idle_actors
from arcray.ray_jobs.resize import as_it_is_now, call_the_roll
from arcray.ray_jobs.restarts import Lookout, Restarts
from arcray.training.job import Event, Job, Worker
from arcray.training.loop import StageLoop
from arcray.training.monitor import Monitor
from arcray.training.saver import Regroup


class _LocalTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        return without_idle_actors(super()._create_default_callbacks())


def _work(config: dict[str, Any]) -> None:
    (job, lookout), events, placement = ray.get(config["work"]), config["events"], config["placement"]
    torch.set_num_threads(placement.threads)
    device = ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def report(event: Event) -> None:
        if collectives.rank() == 0:
            events.put_nowait(pickle.dumps(event))
        if job.steer is not None:
            job.steer(event)

    feed = partial(stream, consumers=config["feeds"])
    try:
        check_device(device)
        for name in config["stages"]:
            StageLoop(job, Worker(device, feed, report, lookout), name).run()
    except Exception as error:
        if isinstance(ours := explained(error), ArcrayError):
            events.put(pickle.dumps(ours))
        raise


def queue_here() -> Queue:
    """A queue on this node, so that losing another does not lose it."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return Queue(actor_options={"num_cpus": 0, "label_selector": here})


@contextmanager
def _relaying(monitor: Monitor, failures: list[Exception]) -> Iterator[Queue]:
    """Events travel as bytes, or the queue's own process would import torch to read them."""
    events = queue_here()

    def relay() -> None:
        with closing(monitor):
            while (message := events.get()) is not None:
                if isinstance(event := pickle.loads(message), ArcrayError):
                    failures.append(event)
                else:
                    monitor.show(event)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield events
    finally:
        events.put(None)
        thread.join()
        events.shutdown(force=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting, from a handler that it never removes."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _scaling(placement: Placement) -> ScalingConfig:
    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {})
    return ScalingConfig(
        num_workers=placement.count,
        use_gpu=placement.gpus > 0,
        resources_per_worker=resources,
        placement_strategy="PACK" if placement.gpus else "SPREAD",  # a CPU worker computes on all its node's cores
    )


def _attempt(job: Job, stages: Sequence[str], cluster: Cluster, lookout: Lookout, monitor: Monitor) -> Exception | None:
    """One start of the workers, and what it failed with: an error of ours if a worker raised one."""
    placement, failures = cluster.place(), list[Exception]()
    backend = "nccl" if cluster.on_gpu else "gloo"
    with scratch_folder() as scratch, _relaying(monitor, failures) as events:
        # Ray Train's controller unpickles this, so what would make it import torch goes by reference.
        config = {"work": ray.put((job, lookout)), "stages": stages, "events": events, "placement": placement}
        meet: Any = FileConfig(backend, f"file://{scratch}/store") if cluster.loopback else TorchConfig(backend)
        trainer = (_LocalTrainer if cluster.private else TorchTrainer)(
            _work,
            train_loop_config=config | {"feeds": placement.count * max(cluster.trials, 1)},
            torch_config=meet,
            scaling_config=_scaling(placement),
            run_config=RunConfig(
                name=f"train-{uuid.uuid4().hex[:8]}",
                storage_path=str(scratch),  # only its controller looks there, on this node
                # Ray Train would start again whatever the cause, and without looking at what is left of the cluster.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env={"env_vars": KEEP_HEAP_ENV | switch_for_workers()},
            ),
        )
        try:
            with _interruptible():
                trainer.fit()
            return None
        except ray.train.TrainingFailedError as error:
            failure: Exception = error
        except ray.exceptions.RayActorError as error:
            failure = ray.train.ControllerError(error)
    return failures[0] if failures else failure


def _node_ids() -> set[str]:
    return {node["NodeID"] for node in live_nodes()}


def fit(job: Job, stages: Sequence[str], cluster: Cluster) -> None:
    """Train `stages` in order, each from its newest checkpoint, and start again after a fault."""
    least, count = job.recipe.runtime.min_workers, cluster.place().count
    restarts, lookout, monitor = Restarts(job, stages, cluster.wait), Lookout(cluster, least), Monitor(job)
    while True:
        turn, now = job.folder.new_turn(), as_it_is_now(cluster, least)
        if count != (count := now.place().count):
            say(f"Training goes on with {count} worker(s).")
        if not (stages := [name for name in stages if not job.folder.stage(name).exists()]):
            return
        nodes, monitor.activity = _node_ids(), None
        if (failure := _attempt(replace(restarts.job, turn=turn), stages, now, lookout, monitor)) is None:
            return
        if isinstance(failure, ArcrayError) and not isinstance(failure, Regroup):
            raise failure
        call_the_roll(cluster)
        suspect = monitor.activity if nodes <= _node_ids() else None  # a lost node is no fault of the workers
        restarts.allow(None if isinstance(failure, Regroup) else failure, suspect)
