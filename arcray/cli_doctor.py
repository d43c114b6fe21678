"""The command that tests this machine."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option, Typer

import arcray
from arcray.tables import show

app = Typer()


@app.command()
def doctor(as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False) -> None:
    """Describe this machine, and test the fast paths on it."""
    found = arcray.doctor()
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        show(["machine", ""], found.machine.items(), figures=False)
        print()
        rows = ((check.name, check.status, check.detail) for check in found.checks)
        show(["check", "verdict", "detail"], rows, figures=False)
    raise Exit(0 if found.ok else 1)
