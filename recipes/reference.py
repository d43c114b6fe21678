"""The reference page of recipe settings. `python -m arcray.recipes.reference > docs/settings.md` rewrites it."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from arcray.recipes import schema

_SECTIONS: dict[str, type[schema.Section]] = {
    "Top level": schema.Recipe,
    "`model`": schema.Model,
    "`loss`": schema.Loss,
    "`augment`": schema.Augment,
    "Each of `augment.transforms`": schema.Transform,
    "Each of `stages`": schema.Stage,
    "Each of `members`": schema.Member,
    "`validation`": schema.Validation,
    "`search`": schema.Search,
    "`runtime`": schema.Runtime,
}


def _row(name: str, field: FieldInfo) -> str:
    default = "" if field.is_required() else "`" + json.dumps(field.default).replace('"', "") + "`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    return f"| `{name}` | {default} | {field.description}{listed} |"


def reference() -> str:
    lines = [
        "# Recipe settings",
        "",
        "Generated from `recipes/schema.py`. [Recipes](recipes.md) shows how to use them.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [_row(name, field) for name, field in section.model_fields.items() if field.description]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
