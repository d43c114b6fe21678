"""Where things are in a run folder, and which of them are finished."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import atomic_file, read_record, write_record
from arcray.recipes.schema import Recipe

RUN_RECORD = "run.json"
_KEPT_CHECKPOINTS = 2


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def head(self) -> Path:
        return self.path / "head"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "training.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def skipped(self) -> Path:
        return self.path / "skipped.csv"

    @property
    def ray_log(self) -> Path:
        return self.path / "logs" / "ray.log"

    @property
    def tensorboard(self) -> Path:
        return self.path / "logs" / "tensorboard"

    @property
    def start(self) -> Path:
        """The untrained network, fetched once by the driver for every worker."""
        return self.path / "checkpoints" / "_start"

    def stage(self, name: str) -> Path:
        """Exists once the stage has finished."""
        return self.path / "checkpoints" / name

    def checkpoint(self, name: str, step: int) -> Path:
        return self.stage(f"{name}.step-{step:09d}")

    def checkpoints(self, name: str) -> list[Path]:
        """An unfinished stage's checkpoints, oldest first."""
        return sorted(self.stage(name).parent.glob(f"{name}.step-*"))

    def prune(self, name: str) -> None:
        keep = 0 if self.stage(name).exists() else _KEPT_CHECKPOINTS
        for folder in self.checkpoints(name)[::-1][keep:]:
            shutil.rmtree(folder)

    def claim(self, recipe: Recipe, images: str) -> None:
        """Mark the folder as this recipe's on these images, or refuse it if it holds another's training."""
        # Without defaults, so that a setting which a later release adds does not disown older runs.
        trained_by = recipe.model_dump(exclude={"description", "search", "runtime"}, exclude_defaults=True)
        self._claim(recipe, {"recipe": fingerprint(trained_by, list(recipe.stages)), "images": images})

    def claim_for_ensemble(self, recipe: Recipe) -> None:
        self._claim(recipe, {"recipe": "ensemble"})

    def _claim(self, recipe: Recipe, identity: dict[str, str]) -> None:
        record = self.path / RUN_RECORD
        if record.exists() and (stored := read_record(record, "run")) != identity:
            if self.model.exists() or any(self.path.glob("checkpoints/[!_.]*")) or any(self.path.glob("members/*")):
                changed = "training photos" if stored["recipe"] == identity["recipe"] else "settings (see recipe.yaml)"
                raise UserError(f"{self.path} holds a run with other {changed}. Choose another --out, or delete it.")
            shutil.rmtree(self.start, ignore_errors=True)
        write_record(record, "run", identity)
        with atomic_file(self.recipe) as draft:
            draft.write_text(recipe.as_yaml(), encoding="utf-8")
