"""Train and run instance-level image retrieval on Ray. The commands are these functions."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "ray_jobs").is_dir():
    # In a checkout the subpackages sit beside this folder, not inside it.
    __path__.append(str(_checkout))

# Imported on first use, so that `arcray --help` and the feed's workers never wait for torch or Ray.
_HOMES = {
    "ArcrayError": "core.errors",
    "UserError": "core.errors",
    "align": "ray_jobs.derive",
    "backbone": "models.own_code",
    "demo": "ray_jobs.run",
    "doctor": "diagnosis",
    "embed": "ray_jobs.embed",
    "ensemble": "inference.commands",
    "export": "inference.commands",
    "index": "ray_jobs.index",
    "index_add": "ray_jobs.index",
    "index_info": "ray_jobs.index",
    "index_remove": "ray_jobs.index",
    "load": "inference.loaded",
    "load_recipe": "recipes.loader",
    "open_gallery": "retrieval.gallery",
    "plan": "training.forecast",
    "recognize": "ray_jobs.recognize",
    "reduce": "ray_jobs.derive",
    "report": "reports",
    "run": "ray_jobs.run",
    "score": "scores",
    "search": "ray_jobs.search",
    "serve": "web.serve",
    "shipped_recipes": "recipes.loader",
    "train": "ray_jobs.train",
    "tune": "ray_jobs.tune",
}

if TYPE_CHECKING:
    from arcray.core.errors import ArcrayError as ArcrayError
    from arcray.core.errors import UserError as UserError
    from arcray.diagnosis import doctor as doctor
    from arcray.inference.commands import ensemble as ensemble
    from arcray.inference.commands import export as export
    from arcray.inference.loaded import load as load
    from arcray.models.own_code import backbone as backbone
    from arcray.ray_jobs.derive import align as align
    from arcray.ray_jobs.derive import reduce as reduce
    from arcray.ray_jobs.embed import embed as embed
    from arcray.ray_jobs.index import index as index
    from arcray.ray_jobs.index import index_add as index_add
    from arcray.ray_jobs.index import index_info as index_info
    from arcray.ray_jobs.index import index_remove as index_remove
    from arcray.ray_jobs.recognize import recognize as recognize
    from arcray.ray_jobs.run import demo as demo
    from arcray.ray_jobs.run import run as run
    from arcray.ray_jobs.search import search as search
    from arcray.ray_jobs.train import train as train
    from arcray.ray_jobs.tune import tune as tune
    from arcray.recipes.loader import load_recipe as load_recipe
    from arcray.recipes.loader import shipped_recipes as shipped_recipes
    from arcray.reports import report as report
    from arcray.retrieval.gallery import open_gallery as open_gallery
    from arcray.scores import score as score
    from arcray.training.forecast import plan as plan
    from arcray.web.serve import serve as serve
else:

    def __getattr__(name: str) -> Any:
        if name != "data" and name not in _HOMES:
            raise AttributeError(f"module 'arcray' has no attribute '{name}'")
        if not name.endswith("Error"):
            importlib.import_module("arcray.core.system").check_system()
        if name == "data":
            return importlib.import_module("arcray.data")
        return getattr(importlib.import_module(f"arcray.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
