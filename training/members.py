"""An ensemble recipe: each member is an ordinary run under `members/`, or a finished model."""

from collections.abc import Sequence

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import (
    Location,
    atomic_folder,
    copy_files,
    is_inside,
    read_record,
    scratch_folder,
    write_record,
)
from arcray.datasets.manifest import Data
from arcray.inference.catalogue import model_folder
from arcray.inference.embedder import open_model
from arcray.inference.ensemble import agreed_rerank, write_ensemble
from arcray.models.store import RECORD, architecture, load_network
from arcray.recipes.loader import load_members
from arcray.recipes.schema import Recipe
from arcray.training.identity import ENSEMBLE
from arcray.training.run_folder import RunFolder
from arcray.training.setup import Training, TrainResult


class EnsembleTraining:
    """The counterpart of `Training`. Every member is checked before the first is trained."""

    def __init__(self, recipe: Recipe, data: Sequence[Data], folder: RunFolder, workers: int | None) -> None:
        self._recipe, self.folder = recipe, folder
        self._given = {name: model_folder(each.model) for name, each in recipe.members.items() if each.model}
        self._trained: dict[str, Training] = {}
        survey = None
        for name, member in load_members(recipe).items():
            self._trained[name] = Training(member, data, RunFolder(folder.path / "members" / name), workers, survey)
            survey = self._trained[name].survey
        self.networks = list(self._trained.values())
        self.notes = [note for each in self.networks for note in each.notes]
        self._check_combination()

    def _check_combination(self) -> None:
        for model in self._given.values():
            if is_inside(model, self.folder.model):
                raise UserError(f"The member {model} would be overwritten by the ensemble. Choose another --out.")
            open_model(model)
        if self._recipe.combine == "mean" and self._trained:
            raise UserError(
                f"combine: mean needs members that share one projection, but '{next(iter(self._trained))}' would train "
                "its own. Give each member a finished `model`, or use concat."
            )
        if self._recipe.combine == "soup":
            networks = [*(each.shapes[-1].network for each in self.networks), *map(load_network, self._given.values())]
            if any(architecture(network) != architecture(networks[0]) for network in networks):
                raise UserError(
                    "combine: soup needs members with one architecture and size. Make them so, or use concat."
                )

    def check_folder(self) -> None:
        self.folder.check(self._recipe, ENSEMBLE)
        for each in self.networks:
            each.check_folder()

    def claim(self) -> None:
        self.folder.claim(self._recipe, ENSEMBLE)
        for each in self.networks:
            each.claim()

    def finish(self) -> TrainResult:
        recipe, folder = self._recipe, self.folder
        results = {name: each.finish() for name, each in self._trained.items()}
        models: list[Location] = [self._given.get(name) or results[name].model for name in recipe.members]
        records = [read_record(model / RECORD, "model") for model in models]
        rerank, reason = str(recipe.search.rerank), "The recipe sets it."
        if rerank == "auto":
            rerank = agreed_rerank(models)
            reason = "An ensemble re-ranks only in a way that all its members do."
        weights = [member.weight for member in recipe.members.values()]
        made_of = {"members": fingerprint(records, weights, recipe.combine, rerank)}
        if not (
            folder.model.exists() and folder.summary.exists() and read_record(folder.summary, "training") == made_of
        ):
            folder.summary.unlink(missing_ok=True)
            with scratch_folder() as scratch, atomic_folder(folder.model) as draft:
                write_ensemble(models, scratch / "model", weights=weights, combine=recipe.combine, rerank=rerank)
                copy_files(scratch / "model", draft)
            write_record(folder.summary, "training", made_of)
        stages = {f"{name}/{stage}": found for name, each in results.items() for stage, found in each.stages.items()}
        return TrainResult(folder.path, folder.model, rerank, reason, stages)
