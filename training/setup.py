"""The driver's side of training, apart from Ray: everything that can be checked first, and the finished model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.sheets import write_skipped
from arcray.core.storage import Location, atomic_folder, copy_files, read_record, remove_tree, write_record
from arcray.datasets.corpus import UNNAMED, build_corpus
from arcray.datasets.manifest import Data, Survey, survey_images
from arcray.datasets.references import file_of, shown
from arcray.datasets.splits import SPLIT_NAMES
from arcray.datasets.tally import MAX_UNREADABLE_SHARE
from arcray.models.store import RECORD, load_network, save_network
from arcray.recipes.schema import Recipe
from arcray.retrieval.arrays import positions
from arcray.training.answers import truth_of
from arcray.training.checkpoint import checkpoint_damage, read_state
from arcray.training.checks import check_classes, check_layouts, stage_shapes
from arcray.training.continuing import Origin
from arcray.training.identity import Identity, identity_of
from arcray.training.job import Benchmark, Job
from arcray.training.run_folder import RunFolder
from arcray.training.stages import write_start


@dataclass(frozen=True)
class TrainResult:
    out: Location
    model: Location
    rerank: str
    """What `arcray search` applies by default to this model's embeddings."""
    rerank_reason: str
    stages: dict[str, Any]
    """For each stage, its epochs' figures and its drift."""


def _benchmark(data: Sequence[Data]) -> Benchmark | None:
    for each in data:
        if each.queries is not None and each.gallery is not None and (truth := truth_of(each)) is not None:
            scored = positions(each.queries["id"], truth.query_ids.filter(truth.scored)) >= 0
            queries = each.queries if each.same_set else each.queries.filter(scored)
            return Benchmark(queries, each.gallery, each.same_set, truth)
    say("The data has no scored queries, so there is no benchmark score to log.")
    return None


class Training:
    """One recipe on its data, checked. Nothing is written until `claim`."""

    def __init__(
        self, recipe: Recipe, data: Sequence[Data], folder: RunFolder, workers: int | None, survey: Survey | None = None
    ) -> None:
        """`survey` is that of another `Training` on the same data, since it looks at every file."""
        self._data = data
        self.shapes = stage_shapes(recipe)
        corpus = build_corpus(data, recipe)
        self.job = Job(recipe, folder, corpus, benchmark=_benchmark(data) if recipe.validation.log_benchmark else None)
        self.check_workers(workers or 1)
        self.folder, self.survey, self.notes = folder, survey or survey_images(corpus.table), list(corpus.notes)
        if origin := Origin.of(recipe):
            self.notes.append(origin.note(corpus))
        if missing := self.survey.missing:
            example = shown(missing[0])
            count = f"{len(missing):,} of {len(corpus.table):,} training photos are missing, such as {example}."
            # Photos that no stage uses may well be absent, as when only GLDv2's cleaned list was downloaded.
            used = corpus.table["path"].filter(np.any([corpus.selections.passes(s) for s in recipe.stages.values()], 0))
            if (positions(used, pa.array(missing)) >= 0).mean() > MAX_UNREADABLE_SHARE:
                raise UserError(f"{count} Add them, or take them off the list.")
            self.notes.append(f"{count} They are left out.")

    @property
    def networks(self) -> list["Training"]:
        return [self]

    @property
    def overview(self) -> str:
        table, holdout = self.job.corpus.table, self.job.corpus.holdout
        unseen = table["label"].take(holdout.rows[holdout.unseen]).unique()
        held = f"validation holds out {len(holdout.withheld):,} photos, with {len(unseen):,} whole classes"
        held = held if len(holdout.withheld) else "none are held out for validation"
        return f"{len(table):,} photos of {len(self.job.corpus.labels):,} classes; {held}."

    def check_workers(self, workers: int) -> None:
        check_layouts(self.shapes, workers)
        check_classes(self.job.recipe, self.job.corpus, workers)

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self.job.recipe, self.job.corpus, self.survey)

    def check_folder(self) -> None:
        self.folder.check(self.job.recipe, self.identity)

    def claim(self) -> None:
        self.folder.claim(self.job.recipe, self.identity)
        if not self.folder.model.exists():
            self._drop_damaged_stages()
        if self.unfinished:
            write_start(self.job.recipe, self.job.folder)

    def _drop_damaged_stages(self) -> None:
        """All that follows is built on the last finished stage."""
        for name in reversed([name for name in self.job.recipe.stages if self.folder.stage(name).exists()]):
            if (damage := checkpoint_damage(self.folder.stage(name), final=True)) is None:
                return
            say(f"The end of stage {name} is damaged, so that stage is trained again: {damage}")
            remove_tree(self.folder.stage(name))

    @property
    def unfinished(self) -> list[str]:
        """The stages still to run. A finished model needs no checkpoints, so they may have been deleted."""
        folder = self.job.folder
        return [] if folder.model.exists() else [n for n in self.job.recipe.stages if not folder.stage(n).exists()]

    def finish(self) -> TrainResult:
        """Publish the last stage as the run's model, with the choice of re-ranking."""
        recipe, folder = self.job.recipe, self.job.folder
        last = folder.stage(list(recipe.stages)[-1])
        if not folder.model.exists():
            self._summarise()
            with atomic_folder(folder.head) as draft:
                copy_files(last / "head", draft)
        summary = read_record(folder.summary, "training")
        choice = summary["rerank"] or {"rerank": "none", "reason": "Training did not test it on held-out classes."}
        if recipe.search.rerank != "auto":
            choice = {"rerank": recipe.search.rerank, "reason": "The recipe sets it."}
        if not folder.model.exists():
            save_network(load_network(last / "model"), folder.model, rerank=choice["rerank"])
        elif (record := read_record(folder.model / RECORD, "model"))["rerank"] != choice["rerank"]:
            write_record(folder.model / RECORD, "model", record | {"rerank": choice["rerank"]})
        return TrainResult(folder.path, folder.model, choice["rerank"], choice["reason"], summary["stages"])

    def _summarise(self) -> None:
        folder = self.job.folder
        states = {name: read_state(folder.stage(name)) for name in self.job.recipe.stages}
        stages = {
            n: {"epochs": s.epochs, "drift": s.drift, "skipped_steps": s.skipped_steps} for n, s in states.items()
        }
        choice = next((state.rerank for state in reversed(states.values()) if state.rerank), None)
        unreadable = {name: reason for state in states.values() for name, reason in state.unreadable.items()}
        data = self._data_used(list(unreadable))
        write_record(folder.summary, "training", {"stages": stages, "rerank": choice, "data": data})
        if unreadable:
            write_skipped(folder.skipped, sorted(unreadable.items()))
            say(f"{len(unreadable):,} training photo(s) could not be read and were left out: see {folder.skipped}")

    def _data_used(self, unreadable: list[str]) -> list[dict[str, Any]]:
        """For the report: each set's name or folder, and how many of its photos and classes some stage trained on."""
        corpus = self.job.corpus
        trained = np.zeros(len(corpus.table), bool)
        for stage in self.job.recipe.stages.values():
            trained[corpus.stage_data(stage).rows] = True
        trained &= positions(corpus.table["id"], pa.array(unreadable, pa.string())) < 0
        described = []
        for each in self._data:
            classes = corpus.classes[trained & corpus.selections.masks[each.name or UNNAMED]]
            if len(classes):
                name = each.name or _common_folder(each.train["path"])
                described.append({"name": name, "photos": len(classes), "classes": len(np.unique(classes))})
        return described


def _common_folder(paths: pa.ChunkedArray) -> str:
    """The name of the innermost folder that holds all these photos, passing over one that only names their split."""
    ends = [file_of(path.as_py()).split("/")[:-1] for path in pc.min_max(paths).values()]
    shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))]
    return next((name for name in reversed(shared) if name.lower() not in SPLIT_NAMES), "")
