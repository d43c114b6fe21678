"""The commands that train, or look at a recipe."""

from typing import Annotated

from typer import Argument, Typer

import arcray
from arcray import options as o
from arcray.core.compute import DEFAULT_WAIT
from arcray.tables import show, show_plan, show_run

app = Typer()


@app.command()
def demo(
    out: o.OutFolder = "runs/demo", workers: o.Workers = None, device: o.On = "auto", wait: o.Wait = DEFAULT_WAIT
) -> None:
    """Run the whole job on the shipped grocery photos."""
    show_run(arcray.demo(out=out, workers=workers, device=device, wait=wait).metrics)


@app.command()
def run(
    recipe: o.Recipe,
    data: o.Data,
    out: o.OutFolder,
    overrides: o.Overrides = None,
    allow_removal: o.AllowRemoval = False,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Train, embed, search, re-rank and score."""
    o.check_found(data)
    done = arcray.run(
        recipe,
        data,
        out=out,
        overrides=overrides or (),
        allow_removal=allow_removal,
        workers=workers,
        device=device,
        wait=wait,
    )
    show_run(done.metrics)


@app.command()
def train(
    recipe: o.Recipe,
    data: o.Data,
    out: o.OutFolder,
    overrides: o.Overrides = None,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Train a model, or continue an unfinished run."""
    o.check_found(data)
    arcray.train(recipe, data, out=out, overrides=overrides or (), workers=workers, device=device, wait=wait)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="A name or a YAML file.")] = None, overrides: o.Overrides = None
) -> None:
    """List the shipped recipes, or print one with every setting."""
    if name is None:
        rows = [(each, arcray.load_recipe(each).description) for each in arcray.shipped_recipes()]
        show(["recipe", "what it is"], rows, figures=False)
    else:
        print(arcray.load_recipe(name, overrides or ()).as_yaml(), end="")


@app.command()
def plan(
    recipe: o.Recipe,
    data: o.OptionalData = None,
    overrides: o.Overrides = None,
    workers: o.Workers = None,
    device: o.On = "auto",
) -> None:
    """Check a recipe and size up its stages; with data, time them here."""
    show_plan(arcray.plan(recipe, data or (), overrides=overrides or (), workers=workers, device=device))
    print("\nbatch: workers x accumulation x images. GiB: an estimate for one worker.")
    if data:
        print("hours: from a few uncompiled steps on this machine, without validation or a slow feed.")
    else:
        print(
            "Classes and steps are for data the size of GLDv2's cleaned list. Add --data for your own, and for hours."
        )
