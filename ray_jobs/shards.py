"""Where a search's shards live: in this process if one worker is enough, and otherwise in Ray actors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from arcray.core.compute import MAX_WORKERS, Cluster, Compute
from arcray.core.errors import ArcrayError, UserError
from arcray.core.fast_paths import fast_paths_on, switch_for_workers
from arcray.core.progress import say
from arcray.ray_jobs.cluster import session, unstarted
from arcray.retrieval.embeddings import Embeddings
from arcray.retrieval.engine import check_faiss
from arcray.retrieval.hosted import HostedShards
from arcray.retrieval.shard import Shard, Shards
from arcray.retrieval.vectors import budget_bytes

_MIN_ACTOR_BYTES = 2**28  # below this, another actor costs more to start than it saves
_RESTARTS = 3


def plan_shards(cluster: Cluster, size: int, shards: int | None) -> tuple[int, int]:
    """The numbers of shards and actors for `size` bytes of vectors. An actor holds several shards if it must."""
    if shards:
        return shards, min(shards, cluster.workers or (cluster.gpus if cluster.on_gpu else cluster.cpus))
    actors = cluster.workers or min(cluster.place().count, math.ceil(size / _MIN_ACTOR_BYTES))
    return actors, actors


class _Host:
    def start(self, shards: int, options: dict[str, Any]) -> None:
        self._notices: list[str] = []
        self._shards = HostedShards(shards, tell=self._notices.append, **options)

    def each[T](self, call: tuple[Callable[..., T], tuple[Any, ...], dict[str, Any]]) -> tuple[list[T], list[str]]:
        """The shards' answers, and all that they have had to tell the user."""
        return self._shards.each(call[0], *call[1], **call[2]), self._notices


class ActorShards:
    """Shards in `hosts` actors. One that dies is replaced, and loads its rows again."""

    def __init__(self, cluster: Cluster, shards: int, hosts: int, memory: int | None, whole: float = 0) -> None:
        self.count, self._patience = shards, cluster.patience
        place = cluster.place(hosts)
        self._host: Any = ray.remote(num_cpus=place.cpus, num_gpus=place.gpus, scheduling_strategy="SPREAD")(_Host)
        if switch := switch_for_workers():
            self._host = self._host.options(runtime_env={"env_vars": switch})
        # An actor with a GPU that it cannot use searches on the CPU.
        options = {"gpu": cluster.on_gpu, "threads": replace(cluster, on_gpu=False).place(hosts).threads}
        budget = {"memory": memory, "share": whole / hosts}
        edges = [shards * edge // hosts for edge in range(hosts + 1)]
        self._options = [options | {"only": range(*pair), **budget} for pair in pairwise(edges)]
        self._state: list[Any] = []
        """The calls that bring a new actor up to date."""
        self.actors: list[Any] = [None] * hosts
        self._told: set[str] = set()

    def start(self) -> None:
        for host, started in enumerate([self._launch(host) for host in range(len(self.actors))]):
            self._answer(host, started, None)

    def close(self) -> None:
        for actor in self.actors:
            if actor is not None:
                ray.kill(actor)

    def each[T](self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        call = ray.put((method, args, kwargs))  # one copy in the object store serves every actor
        if method is Shard.load:
            self._state = []
        pending = [actor.each.remote(call) for actor in self.actors]
        answers = []
        for host, each in enumerate(pending):
            found, notices = self._answer(host, each, call)
            answers += found
            for notice in sorted(set(notices) - self._told):
                self._told.add(notice)
                say(notice)
        if method in (Shard.load, Shard.set_offsets, Shard.set_votes):
            self._state = [*self._state[:1], call]
        return answers

    def _launch(self, host: int) -> Any:
        self.actors[host] = self._host.remote()
        return self.actors[host].start.remote(self.count, self._options[host])

    def _await_start(self, started: Any) -> None:
        if ray.wait([started], timeout=self._patience)[1]:
            raise ArcrayError(
                f"The cluster had no room for {len(self.actors)} search workers. Free it, or raise --wait."
            )
        ray.get(started)

    def _answer(self, host: int, pending: Any, call: Any) -> Any:
        """The result of `pending`, which is `call` on that host, or its start if there is no call."""
        for restarts in count():
            try:
                if restarts:
                    ray.kill(self.actors[host])
                    pending = self._launch(host)
                if restarts or not call:
                    self._await_start(pending)
                if restarts and call:
                    for earlier in self._state:
                        ray.get(self.actors[host].each.remote(earlier))
                    pending = self.actors[host].each.remote(call)
                return ray.get(pending)
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if isinstance(cause, ArcrayError):
                    raise cause from None
                if not isinstance(cause, RayError | MemoryError):
                    raise
                if restarts == _RESTARTS:
                    raise ArcrayError(
                        f"A search worker stopped {restarts + 1} times in a row. If it ran out of memory, "
                        f"lower --memory. {cause}"
                    ) from error
                say("A search worker stopped. Starting another in its place.")


def _alone(compute: Compute, size: int) -> Cluster | None:
    """This machine, if no cluster is attached and one worker is all that the job would get from a private Ray."""
    machine = unstarted(compute)
    usable = machine and (machine.gpus or not machine.on_gpu) and plan_shards(machine, size, None)[1] == 1
    return machine if usable else None


@contextmanager
def actor_shards(
    sets: Sequence[Embeddings], shards: int | None, compute: Compute, memory: float | None = None, *, once: bool = False
) -> Iterator[Shards]:
    """Shards that can hold each of `sets` in turn, within `memory` GiB a worker. Ray starts only if it is needed.

    `once` says that they will be searched just once, so that holding much at a time would gain nothing.
    """
    if shards is not None and not 1 <= shards <= MAX_WORKERS:
        raise UserError(f"--shards is {shards}; it must be from 1 to {MAX_WORKERS}.")
    check_faiss()
    size, budget = max(each.count * each.dim * 4 for each in sets), budget_bytes(memory)
    whole = math.inf if once else size * 1.5  # with the half-precision copy
    with ExitStack() as stack:
        if cluster := _alone(compute, size):
            here = HostedShards(shards or 1, gpu=cluster.on_gpu, memory=budget, share=whole)
            started: Shards = stack.enter_context(closing(here))
        else:
            files = [file for each in sets for file in each.vectors.files]
            cluster = stack.enter_context(session(compute, None, files=files))
            started = actors = ActorShards(cluster, *plan_shards(cluster, size, shards), budget, whole)
            stack.callback(actors.close)
            actors.start()
        if cluster.on_gpu and fast_paths_on() and not all(started.each(Shard.on_gpu)):
            say("Searching on CPUs. This GPU needs faiss-gpu in place of faiss-cpu, or a PyTorch that supports it.")
        yield started
