"""The `data` commands."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from arcray import options as o
from arcray.core.compute import DEFAULT_WAIT
from arcray.core.progress import visible
from arcray.tables import show

if TYPE_CHECKING:
    from arcray.datasets.findings import Report

app = Typer(help="Check, audit and pack data sets.", no_args_is_help=True, rich_markup_mode=None)

_Data = Annotated[str, Argument(metavar="DATA", help="Whatever --data or `arcray embed` takes.")]
_EXAMPLES, _BAR = 10, 40


@app.command()
def check(
    data: _Data,
    out: Annotated[str | None, Option(metavar="FILE", help="A .csv file for every finding.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
    seed: Annotated[int, Option(help="The recipe's seed, which draws the queries if the data has none.")] = 0,
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Read every image, and report what would spoil a run. Exits 1 if there are problems."""
    import arcray.data

    report = arcray.data.check(data, out=out, seed=seed, wait=wait)
    if as_json:
        findings = [finding._asdict() for finding in report.findings]
        print(json.dumps({"ok": report.ok, **dataclasses.asdict(report), "findings": findings}, indent=2))
    else:
        _show_report(report)
    raise Exit(0 if report.ok else 1)


@app.command()
def audit(
    model: o.Model,
    data: Annotated[str, Option("--data", metavar="[NAME=]PATH", help="The labelled photos, as for training.")],
    out: o.OutFolder,
    threshold: Annotated[float, Option(help="The least doubt that is listed. Lower finds more, less surely.")] = 4.0,
    relabel: Annotated[bool, Option("--relabel", help="Move suspects that clearly fit another class.")] = False,
    merge: Annotated[bool, Option("--merge", help="Join the listed classes in the manifest.")] = False,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """List probably mislabelled photos and classes that are probably one, and write a cleaned manifest."""
    import arcray.data

    done = arcray.data.audit(
        model,
        data,
        out=out,
        threshold=threshold,
        relabel=relabel,
        merge=merge,
        workers=workers,
        device=device,
        wait=wait,
    )
    lists = {
        f"Probably mislabelled: {len(done.suspects):,} of {done.photos:,} photos": (
            "suspects.csv",
            done.suspects.drop_columns("path"),
        ),
        f"Probably one class: {len(done.merges):,} pair(s)": ("merges.csv", done.merges),
    }
    for title, (file, table) in lists.items():
        print(f"\n{title}, in {done.out / file}")
        if len(table):
            rows = ([str(cell) for cell in row.values()] for row in table.slice(0, _EXAMPLES).to_pylist())
            show(table.column_names, rows, figures=False)
    print(f"\nThe cleaned data: --data {done.manifest}")


@app.command()
def pack(
    data: _Data,
    out: o.OutFolder,
    short_side: Annotated[int | None, Option(help="Shrink larger images to this shorter side, as JPEG.")] = None,
    shard_images: Annotated[int, Option(help="The most images in a shard.")] = 2000,
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Turn many small files into shuffled tar shards, or continue an unfinished pack."""
    import arcray.data

    done = arcray.data.pack(data, out=out, short_side=short_side, shard_images=shard_images, wait=wait)
    print(f"{done.images:,} images in {done.shards:,} shard(s): {done.path}")


def _show_report(report: "Report") -> None:
    from arcray.datasets.findings import DOUBTS, PROBLEMS

    for note in report.notes:
        print(visible(note))
    rows = ([split, *(f"{count:,}" for count in counts.values())] for split, counts in report.counts.items())
    show(["", "images", "classes", "unlabelled"], rows)
    if most := max(report.class_sizes.values(), default=0):
        print()
        bars = ([size, f"{n:,}", "#" * -(-_BAR * n // most)] for size, n in report.class_sizes.items())
        show(["images in a class", "classes", ""], bars, figures=False)
    print()
    for kind, title in (PROBLEMS | DOUBTS).items():
        found = report.of(kind)
        if found or kind in PROBLEMS:
            print(f"{title}: {len(found):,}")
        for finding in found[:_EXAMPLES]:
            print(visible(f"  {finding.id}: {finding.detail}"))
        if len(found) > _EXAMPLES:
            print(f"  and {len(found) - _EXAMPLES:,} more: --out FILE.csv lists them all")
