"""The `tune` command."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import arcray
from arcray import options as o
from arcray.core.compute import DEFAULT_WAIT
from arcray.tables import show

app = Typer()

_MOST_ROWS, _MOST_COLUMNS = 15, 8
_MOST_SIDE_BY_SIDE = 3


@app.command()
def tune(
    space: Annotated[str, Argument(metavar="SPACE", help="arcface, dropout, schedule, full, demo, or a YAML file.")],
    data: o.Data,
    out: o.OutFolder,
    base: Annotated[str | None, Option(metavar="RECIPE", help="The recipe to start from, for the space's own.")] = None,
    overrides: o.Overrides = None,
    trials: Annotated[int | None, Option(help="The most trials, the base recipe included.")] = None,
    minutes: Annotated[float | None, Option(help="The most time, over all attempts.")] = None,
    classes: Annotated[int | None, Option(help="Search on this many classes of each data set.")] = None,
    metric: Annotated[str | None, Option(help="map@100, map@100/unseen, recall@1 or mp@5, on validation.")] = None,
    concurrent: Annotated[int | None, Option(help="Trials at a time; by default from the CPUs and GPUs.")] = None,
    workers: Annotated[int | None, Option(help="For each trial; by default one.")] = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Search for the best recipe, or continue an unfinished search."""
    o.check_found(data)
    done = arcray.tune(
        space,
        data,
        out=out,
        base=base,
        overrides=overrides or (),
        trials=trials,
        minutes=minutes,
        classes=classes,
        metric=metric,
        concurrent=concurrent,
        workers=workers,
        device=device,
        wait=wait,
    )
    _show_trials(done.table, done.metric)
    print(f"\nAll {len(done.table)} trial(s): {done.out / 'trials.csv'}\nPlots: {done.out / 'plots'}")
    print(f"Best recipe ({f'trial {done.best.number}' if done.best.number else 'the base'}): {done.recipe}")


def _show_trials(table: list[dict[str, Any]], metric: str) -> None:
    """The best trials and the base: a row for each, or a column where the parameters are too many for a terminal."""
    keys = [key for key in table[0] if key not in ("seconds", "error")]
    upright = len(keys) <= _MOST_COLUMNS
    rows = []
    for place, row in enumerate(table):
        if place < (_MOST_ROWS if upright else _MOST_SIDE_BY_SIDE) or not row["trial"]:
            shown = row | {"trial": row["trial"] or "base", metric: "" if row[metric] is None else f"{row[metric]:.4f}"}
            rows.append([str(shown[key]) for key in keys])
    if upright:
        show([key.replace(" (", "\n(").replace(".", ".\n", 1) for key in keys], rows)
    else:
        header, *lines = zip(keys, *rows, strict=True)
        show(header, lines)
