"""What a run folder holds for a report. Any part may be absent: a run may only train, or be unfinished or tidied."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import yaml

from arcray.core.errors import UserError
from arcray.core.sheets import read_skipped
from arcray.core.storage import Location, PathLike, locate, read_record
from arcray.retrieval.embeddings import SKIPPED_FILE
from arcray.retrieval.results import RUN_EMBEDDINGS, RUN_RESULTS
from arcray.web.report_search import Search

_ROLES = {"queries": "query", "gallery": "gallery", "train": "re-ranking"}


class Skipped(NamedTuple):
    role: str
    file: str
    """Where in the run folder all of them are listed."""
    entries: list[tuple[str, str]]
    """Id and reason."""
    search: Search | None = None
    """None for training."""


@dataclass(frozen=True, eq=False)
class Run:
    folder: Location

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        folder = locate(path)
        if not ((folder / "run.json").is_file() and (folder / "recipe.yaml").is_file()):
            raise UserError(f"{folder} is not a run folder. Give the --out of `arcray run`, `train` or `demo`.")
        return cls(folder)

    @cached_property
    def recipe_text(self) -> str:
        return (self.folder / "recipe.yaml").read_text(encoding="utf-8")

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """Not through the schema, since a report needs neither the recipe's files nor today's settings."""
        try:
            found = yaml.safe_load(self.recipe_text)
        except (yaml.YAMLError, UnicodeError):
            found = None
        if not isinstance(found, dict):
            raise UserError(f"{self.folder / 'recipe.yaml'} is damaged. Run the command that made it again.")
        return found

    @cached_property
    def training(self) -> dict[str, Any]:
        return self._record("training")

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Empty until the search is complete; only then do the result files belong together."""
        return self._record("metrics")

    def _record(self, kind: str) -> dict[str, Any]:
        file = self.folder / f"{kind}.json"
        return read_record(file, kind) if file.exists() else {}

    @cached_property
    def networks(self) -> dict[str, "Run"]:
        """What was trained here: the run itself under no name, or an ensemble's members."""
        if not (members := self.recipe.get("members")):
            return {"": self}
        runs = {name: Run(self.folder / "members" / name) for name, each in members.items() if not each.get("model")}
        return {name: run for name, run in runs.items() if (run.folder / "recipe.yaml").exists()}

    @cached_property
    def searches(self) -> list[Search]:
        if "domains" not in self.metrics:
            return [Search("", self.folder, self.metrics)] if self.metrics else []
        root, scored = self.folder / "domains", self.metrics["domains"]
        held = (
            sorted(each.name for each in root.iterdir() if (each / RUN_RESULTS["final"]).exists())
            if root.is_dir()
            else []
        )
        return [Search(name, root / name, scored.get(name, {})) for name in dict.fromkeys([*scored, *held])]

    def skipped(self) -> Iterator[Skipped]:
        for name, run in self.networks.items():
            if (file := run.folder / "skipped.csv").exists():
                yield Skipped(f"{name} training".lstrip(), self._inside(file), read_skipped(file))
        for search in self.searches:
            for role, title in _ROLES.items():
                file = search.folder / RUN_EMBEDDINGS / role / SKIPPED_FILE
                if file.exists() and (images := search.embedded(role)):
                    entries = list(zip(*images.skipped.to_pydict().values(), strict=True))
                    yield Skipped(f"{search.name} {title}".lstrip(), self._inside(file), entries, search)

    def unreadable(self, role: Literal["queries", "gallery"]) -> list[str]:
        """The ids of the photos in that role that scored searches could not read."""
        scored = [search for search in self.searches if "queries" in search.scores]
        embedded = [search.queries if role == "queries" else search.gallery for search in scored]
        return [name for images in embedded if images for name in images.skipped["id"].to_pylist()]

    def _inside(self, file: Location) -> str:
        return str(file)[len(str(self.folder)) + 1 :]
