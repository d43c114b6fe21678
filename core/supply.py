"""What a cluster has or may launch, and what a job should ask of it. Pure arithmetic."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from arcray.core.compute import Compute
from arcray.core.errors import UserError

Bundle = dict[str, float]

# A first guess, which Ray Data raises while the GPUs wait: at 768 px, so many cores feed 1,400 embeddings a second.
FEED_CPUS_PER_GPU = 6
_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")
_LEAST_CPUS = 2  # on one node: one for its workers, and a whole one for Ray Data


@dataclass(frozen=True)
class Nodes:
    """`count` nodes of one size."""

    cpus: int
    gpus: int
    count: int = 1

    @classmethod
    def of(cls, resources: Mapping[str, float], count: int = 1) -> "Nodes":
        """From Ray's resources, which count an Apple chip's Metal GPU too. arcray cannot use that one."""
        is_apple = any(_APPLE_CHIP.fullmatch(name) for name in resources)
        return cls(int(resources.get("CPU", 0)), 0 if is_apple else int(resources.get("GPU", 0)), count)


@dataclass(frozen=True)
class Autoscaler:
    """The most worker nodes that it launches, of each type and in all. `types` is None if they cannot be read."""

    types: tuple[Nodes, ...] | None = None
    most: int = 0

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Autoscaler":
        """From Ray's cluster configuration."""
        most, types = config.get("max_workers", 2), []
        for name, each in config["available_node_types"].items():
            if count := min(most, each.get("max_workers", 0 if name == config["head_node_type"] else most)):
                if "CPU" not in each.get("resources", {}):  # Ray learns its size from the first such node
                    return cls()
                types.append(Nodes.of(each["resources"], count))
        return cls(tuple(types), most)


@dataclass(frozen=True)
class Supply:
    """A cluster's live nodes, its head first."""

    alive: tuple[Nodes, ...]
    autoscaler: Autoscaler | None = None

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.alive)

    @property
    def _types(self) -> tuple[Nodes, ...] | None:
        return self.autoscaler.types if self.autoscaler else None

    @property
    def most_gpus(self) -> int:
        sizes = sorted((each.gpus for each in self._types or () for _ in range(each.count)), reverse=True)
        return max(self.gpus, self.alive[0].gpus + sum(sizes[: self.autoscaler.most if self.autoscaler else 0]))

    def on_gpu(self, compute: Compute) -> bool:
        if compute.device != "auto" or self.most_gpus:
            return compute.device != "cpu"
        if self._types is None and self.autoscaler:
            raise UserError(
                "The cluster has no GPUs now, and its autoscaler's node types cannot be read, so --device auto cannot "
                "tell. Use --device gpu or cpu."
            )
        if self._types is None and not any(node.cpus for node in self.alive):
            raise UserError(
                "The cluster has no worker nodes yet, so --device auto cannot tell. Use --device gpu or cpu."
            )
        return False

    def for_workers(self, compute: Compute, trials: int = 1) -> list[Bundle]:
        """What must be free before a job starts. GPUs are not shared with other jobs, so it always asks for those."""
        workers, on_gpu, bundles = compute.workers or 1, self.on_gpu(compute), list[Bundle]()
        if on_gpu:
            if self._types is not None and workers > self.most_gpus:
                raise UserError(
                    f"The job needs {workers} GPU(s), but this cluster can never have more than {self.most_gpus}. "
                    "Use --device cpu or fewer workers, or raise max_workers of a GPU node type."
                )
            bundles += [{"GPU": 1}] * max(workers, min(workers * trials, self.most_gpus))
        elif (wanted := min(workers * trials, self._cpu_nodes.count)) > sum(node.cpus > 0 for node in self.alive):
            return [{"CPU": self._cpu_nodes.cpus}] * wanted
        if all(node.cpus < _LEAST_CPUS for node in self.alive):
            if self._types is not None and all(each.cpus < _LEAST_CPUS for each in self._types):
                raise UserError(f"The job needs a node with {_LEAST_CPUS} CPUs, but no node type has so many.")
            bundles.append({"CPU": _LEAST_CPUS})
        return bundles

    def for_feed(self, gpus: int, free_cpus: Sequence[float]) -> list[Bundle]:
        """Whole CPU nodes, and no more than there can be: Ray would launch GPU nodes for the rest."""
        kind, lacking = self.cpu_nodes_to_come, gpus * (1 + FEED_CPUS_PER_GPU) - sum(free_cpus)
        if lacking <= 0 or not kind.count:
            return []
        absorbed = sum(int(free // kind.cpus) for free in free_cpus)  # live nodes take the first bundles
        return [{"CPU": kind.cpus}] * (absorbed + min(math.ceil(lacking / kind.cpus), kind.count))

    @property
    def cpu_nodes_to_come(self) -> Nodes:
        kind, workers = self._cpu_nodes, self.alive[1:]
        places = self.autoscaler.most - len(workers) if self.autoscaler else 0
        return Nodes(kind.cpus, 0, max(0, min(kind.count - sum(not node.gpus for node in workers), places)))

    @property
    def _cpu_nodes(self) -> Nodes:
        """How many nodes without GPUs there can be, and the size of the smallest."""
        kinds = [each for each in self._types or () if not each.gpus and each.cpus >= _LEAST_CPUS]
        count = min(sum(each.count for each in kinds), self.autoscaler.most) if self.autoscaler else 0
        return Nodes(min((each.cpus for each in kinds), default=0), 0, count)


def totals(bundles: Sequence[Bundle]) -> Bundle:
    return {name: total for name in ("GPU", "CPU") if (total := sum(bundle.get(name, 0) for bundle in bundles))}
