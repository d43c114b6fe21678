"""Where things are in a run folder, and which of them are finished."""

import secrets
from dataclasses import asdict, dataclass

from arcray.core.errors import UserError
from arcray.core.storage import (
    Location,
    TakenOverError,
    atomic_file,
    read_record,
    remove_leftovers,
    remove_tree,
    write_record,
)
from arcray.recipes.schema import Recipe
from arcray.training.identity import Identity, conflict

RUN_RECORD = "run.json"
_KEPT_CHECKPOINTS = 2
_TURN = ".turn"


@dataclass(frozen=True)
class RunFolder:
    path: Location

    @property
    def model(self) -> Location:
        return self.path / "model"

    @property
    def head(self) -> Location:
        return self.path / "head"

    @property
    def recipe(self) -> Location:
        return self.path / "recipe.yaml"

    @property
    def summary(self) -> Location:
        return self.path / "training.json"

    @property
    def metrics(self) -> Location:
        return self.path / "metrics.json"

    @property
    def outdated_mark(self) -> Location:
        """Exists while the embeddings may be newer than the results."""
        return self.path / ".outdated"

    @property
    def skipped(self) -> Location:
        return self.path / "skipped.csv"

    @property
    def ray_log(self) -> Location:
        return self.path / "logs" / "ray.log"

    @property
    def tensorboard(self) -> Location:
        return self.path / "logs" / "tensorboard"

    @property
    def features(self) -> Location:
        """The feature cache on a cluster: this folder is the one place that every node is known to reach."""
        return self.path / "features"

    @property
    def own_features(self) -> Location:
        return self.path / "checkpoints" / "_features"

    @property
    def start(self) -> Location:
        """The untrained network, fetched once by the driver for every worker."""
        return self.path / "checkpoints" / "_start"

    def stage(self, name: str) -> Location:
        """Exists once the stage has finished."""
        return self.path / "checkpoints" / name

    def checkpoint(self, name: str, step: int) -> Location:
        return self.stage(f"{name}.step-{step:09d}")

    def checkpoints(self, name: str) -> list[Location]:
        """An unfinished stage's checkpoints, oldest first. A copy that a user put beside them is not one."""
        return sorted(self.stage(name).parent.glob(f"{name}.step-{'[0-9]' * 9}"))

    def prune(self, name: str) -> None:
        keep = 0 if self.stage(name).exists() else _KEPT_CHECKPOINTS
        for folder in self.checkpoints(name)[::-1][keep:]:
            remove_tree(folder)

    def new_turn(self) -> str:
        """Bar all earlier workers from the checkpoints. A killed driver frees its lock seconds before they end."""
        turn = secrets.token_hex(16)
        with atomic_file(self.path / _TURN) as draft:
            draft.write_text(turn, encoding="utf-8")
        return turn

    def check_turn(self, turn: str) -> None:
        if not (self.path / _TURN).is_file() or (self.path / _TURN).read_text("utf-8") != turn:
            raise TakenOverError(f"Another job has taken over {self.path}, or this node sees other storage there.")

    def identity(self) -> Identity | None:
        """Of the run that claimed the folder, if one has."""
        record = self.path / RUN_RECORD
        return Identity(**read_record(record, "run")) if record.exists() else None

    def has_trained_on(self, photos: str) -> bool:
        """Whether it holds a model or a checkpoint, learnt from the photos with this fingerprint."""
        stored = self.identity()
        return bool(stored and stored.photos == photos and (self.model.exists() or self._begun(stored)))

    def _begun(self, stored: Identity) -> list[str]:
        return [name for name in stored.stages if self.stage(name).exists() or self.checkpoints(name)]

    def check(self, recipe: Recipe, identity: Identity) -> bool:
        """Refuse the folder if it holds training that this run would not have done. False if its start is stale."""
        if (stored := self.identity()) is None:
            return True
        begun = self._begun(stored)
        finished = self.model.exists() or (self.path / "members").exists()
        if not (begun or finished):
            return stored == identity
        if reason := conflict(stored, identity, begun, finished=finished, moved=recipe.runtime.photos_moved):
            raise UserError(f"{self.path} holds {reason}")
        return True

    def claim(self, recipe: Recipe, identity: Identity) -> None:
        """Mark the folder as this run's, if it passes `check`."""
        if (self.path / _TURN).is_file():
            self.new_turn()
            remove_leftovers(self.start.parent)  # with a draft that was about to be published
        if not self.check(recipe, identity):
            remove_tree(self.start)
        write_record(self.path / RUN_RECORD, "run", asdict(identity))
        with atomic_file(self.recipe) as draft:
            draft.write_text(recipe.as_yaml(), encoding="utf-8")
