"""From a name or a file to a checked recipe: its bases, then `stage_defaults`, then `--set` overrides."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from arcray.core.errors import UserError, suggest
from arcray.core.fast_paths import fast_paths_on
from arcray.core.storage import Location, PathLike, locate
from arcray.recipes.schema import Recipe
from arcray.recipes.yaml_text import MAX_BYTES, parse_yaml

Tree = dict[str, Any]

_SHIPPED = Path(__file__).parent
_NAMED = ("stages", "members")
_FILE_KEYS = ("base", "stage_defaults")
_SECTIONS = ("model", "loss", "augment", "validation", "search", "runtime")
_SUFFIXES = (".yaml", ".yml")
_NO_FAST_PATHS = ("runtime.precision=fp32", "runtime.compile=never")


def shipped_recipes() -> list[str]:
    """The recipes that come with arcray. Files that start with `_` are only bases for these."""
    return sorted(path.stem for path in _SHIPPED.glob("[!_]*.yaml"))


def load_recipe(recipe: PathLike | Recipe, overrides: Sequence[str] = ()) -> Recipe:
    if isinstance(recipe, Recipe):
        return _resolve(recipe.model_dump(), overrides, "The recipe")
    return _resolve(_read(_find(str(recipe), Path.cwd()), ()), overrides, f"Recipe {recipe}")


def load_inline_recipe(tree: Tree, folder: Location, overrides: Sequence[str], source: str) -> Recipe:
    """A recipe written within another file, which lies in `folder`."""
    return _resolve(_on_its_base(copy.deepcopy(tree), folder, ()), overrides, source)


def _resolve(tree: Tree, overrides: Sequence[str], source: str) -> Recipe:
    defaults = tree.pop("stage_defaults", None) or {}
    if isinstance(stages := tree.get("stages"), dict):
        tree["stages"] = {name: _merge(defaults, stage) for name, stage in stages.items() if stage is not None}
    for override in [*overrides, *(() if fast_paths_on() else _NO_FAST_PATHS)]:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"--set {override} has no value. Write KEY=VALUE, such as loss.scale=30.")
        if key.split(".")[0] in _FILE_KEYS:
            raise UserError(f"--set {key}: that belongs in a recipe file. To change every stage, set stages.*.KEY.")
        _assign(tree, key.strip().split("."), parse_yaml(text, f"--set {key}"), ())
    _anchor_paths(tree, Path.cwd())
    for group in _NAMED:
        if isinstance(tree.get(group), dict):
            tree[group] = {name: item for name, item in tree[group].items() if item is not None}
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise refusal(error, Recipe, source) from None


def refusal(error: ValidationError, root: type[BaseModel], source: str) -> UserError:
    """What is wrong with the settings that `source` gave for `root`."""
    return UserError(f"{source}: " + "\n  ".join(dict.fromkeys(_explain(each, root) for each in error.errors())))


def load_members(recipe: Recipe) -> dict[str, Recipe]:
    """The recipes of the ensemble's members that have yet to be trained."""
    inherited = recipe.model_dump(include={"seed", "runtime"}, exclude_defaults=True)
    shared = [f"{key}={json.dumps(value)}" for key, value in inherited.items()]
    members = {
        name: load_recipe(member.recipe or name, [*shared, *member.overrides])
        for name, member in recipe.members.items()
        if member.model is None
    }
    if nested := [name for name, member in members.items() if member.members]:
        raise UserError(f"Member '{nested[0]}' is itself an ensemble. List its members here instead.")
    return members


def _from(folder: Location, path: str) -> Location:
    """A path as a file in `folder` means it. One that starts at the root or the home folder is always on a disk."""
    return locate(path if "://" in path or path.startswith(("/", "~")) else folder / path)


def _find(name: str, folder: Location) -> Location:
    shipped = _SHIPPED / f"{name}.yaml"
    if Path(name).name == name and shipped.is_file():
        return shipped
    path = _from(folder, name)
    if path.is_file():
        return path.resolve()
    if name.endswith(_SUFFIXES) or Path(name).name != name:
        raise UserError(f"There is no recipe file {path}.")
    raise UserError(f"There is no recipe '{name}'. {suggest(name, shipped_recipes())}")


def _read(path: Location, children: tuple[Location, ...]) -> Tree:
    if path in children:
        raise UserError(f"{path} is its own base. Break the circle of `base:` lines.")
    with path.open("rb") as file:
        tree = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, such as `base: default`.")
    return _on_its_base(tree, path.parent, (*children, path))


def _on_its_base(tree: Tree, folder: Location, children: tuple[Location, ...]) -> Tree:
    # A section whose settings are all commented out changes nothing.
    tree = {key: value for key, value in tree.items() if value is not None or key not in _SECTIONS}
    _anchor_paths(tree, folder)
    base = tree.pop("base", None)
    if base is None:
        return tree
    merged: Tree = _merge(_read(_find(str(base), folder), children), tree)
    return merged


def _anchor_paths(tree: Tree, folder: Location) -> None:
    """Make the paths in `tree` absolute, so that they mean the same from any working directory."""
    members = tree["members"].values() if isinstance(tree.get("members"), dict) else ()
    places = [(tree, "init"), (tree.get("model"), "weights"), (tree.get("runtime"), "cache_dir")]
    for section, key in places + [(member, key) for member in members for key in ("model", "recipe")]:
        value = section.get(key) if isinstance(section, dict) else None
        if section and isinstance(value, str) and (key != "recipe" or value.endswith(_SUFFIXES)):
            section[key] = str(_from(folder, value))


def _merge(base: Any, change: Any) -> Any:
    """Maps merge key by key, except a stage's `data`, which is one choice; anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return copy.deepcopy(change)
    merged = {key: _merge(None if key == "data" else base.get(key), value) for key, value in change.items()}
    return copy.deepcopy(base) | merged


def _assign(node: Any, keys: list[str], value: Any, above: tuple[str, ...]) -> None:
    if not isinstance(node, dict):
        raise UserError(f"--set {'.'.join([*above, *keys])}: {'.'.join(above)} is one value. Set it whole.")
    key, rest = keys[0], keys[1:]
    chosen = [key]
    if len(above) == 1 and above[0] in _NAMED and key not in node:
        present = [name for name, item in node.items() if item is not None]
        if key == "*" and present:
            chosen = present
        elif key.isdecimal() and int(key) < len(present):
            chosen = [present[int(key)]]
        elif rest or value is None:
            raise UserError(f"--set: the recipe has no {above[0]}.{key}. {suggest(key, map(str, node))}")
    for name in chosen:
        if rest:
            _assign(node.setdefault(name, {}), rest, value, (*above, name))
        else:
            node[name] = _merge(None if name == "data" else node.get(name), value)


def _sections(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections(argument)]


def _keys_at(location: Sequence[int | str], root: type[BaseModel]) -> list[str]:
    section = root
    for step in location:
        if isinstance(step, str) and step in section.model_fields:
            section = (_sections(section.model_fields[step].annotation) or [section])[0]
    return [*section.model_fields, *(_FILE_KEYS if root is Recipe and not location else ())]


def _explain(problem: Mapping[str, Any], root: type[BaseModel]) -> str:
    location = problem["loc"]
    key = ".".join(map(str, location))
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {suggest(str(location[-1]), _keys_at(location[:-1], root))}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "missing":
        return f"{key} is missing."
    return f"{key} is {problem['input']!r:.80}. {problem['msg']}."
