"""Finding the user's own backbone, `python:MODULE:NAME`, without letting a recipe or a model run other code.

A name is text from a file that may be a stranger's. So the module's source is read first, and it is imported only if
that marks NAME with `@arcray.backbone`, and if it did not arrive with the model.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location

PREFIX = "python:"
_FORM = re.compile(rf"{PREFIX}(\w+(?:\.\w+)*):(\w+)")
_MARK = "arcray.backbone"


def backbone[F: Callable[..., Any]](factory: F) -> F:
    """Lets recipes and stored models name this top-level `nn.Module` class, or a function that returns a module."""
    return factory


@dataclass(frozen=True)
class OwnCode:
    """A marked factory that has been found, but not imported."""

    module: str
    factory: str
    roots: tuple[Path, ...]
    """The top-level module's file, or its package's folders."""
    fingerprint: str
    """Of the module's source, without comments and layout."""

    def load(self) -> Callable[..., Any]:
        try:
            factory: Callable[..., Any] = getattr(importlib.import_module(self.module), self.factory)
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"Cannot import {self.module}: {error!r}. Correct that module.") from error
        return factory

    def require_apart_from(self, model: Location) -> None:
        if not isinstance(model, Path):
            return
        arrived = model.parent if (model.parent / "run.json").exists() else model
        for root in self.roots:
            for full in (Path.absolute, Path.resolve):
                if full(root).is_relative_to(full(arrived)) or full(arrived).is_relative_to(full(root)):
                    raise UserError(
                        f"The model {model} names the Python code {root}, and one lies inside the other. arcray runs "
                        "no code that may have come with a model. If you trust it, move the two apart."
                    )


def find(name: str) -> OwnCode:
    """Runs none of the module, nor of the packages above it."""
    form = _FORM.fullmatch(name)
    if form is None:
        raise UserError(f"The backbone '{name}' is not of the form python:MODULE:NAME, such as python:my_nets:Small.")
    module, factory = form.groups()
    if module == "__main__":
        raise UserError(f"{name} could not be found again when the model is opened. Move {factory} to a module.")
    specs = _specs(module)
    if not specs:
        raise UserError(
            f"The backbone {name} needs the Python module {module}, which is not installed. "
            "If you trust it, install it or add its folder to PYTHONPATH."
        )
    tree = _source(specs[-1])
    if not any(_is_marked(statement, factory) for statement in tree.body):
        raise UserError(
            f"{module} defines no class or function {factory} under the line @{_MARK}, "
            "and arcray runs nothing else. Add that line above your backbone."
        )
    roots = tuple(map(Path, specs[0].submodule_search_locations or [str(specs[0].origin)]))
    return OwnCode(module, factory, roots, fingerprint(ast.unparse(tree)))


def _specs(module: str) -> list[ModuleSpec]:
    """Of each package down to the module, or none. `find_spec` would import the packages above a dotted name."""
    top, *rest = module.split(".")
    importlib.invalidate_caches()
    specs = [getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)]
    for part in rest:
        folders = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(part, list(folders)) if folders else None)
    return [] if None in specs else [spec for spec in specs if spec]


def _source(spec: ModuleSpec) -> ast.Module:
    read = getattr(spec.loader, "get_source", lambda _: None)
    try:
        return ast.parse(read(spec.name) or "")
    except (ImportError, SyntaxError, ValueError) as error:
        raise UserError(f"Cannot read {spec.origin}: {error}. Correct that module.") from error


def _is_marked(statement: ast.stmt, factory: str) -> bool:
    return (
        isinstance(statement, ast.ClassDef | ast.FunctionDef)
        and statement.name == factory
        and _MARK in map(ast.unparse, statement.decorator_list)
    )
