"""The `index` commands."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperGroup

import arcray
from arcray import options as o

if TYPE_CHECKING:
    from arcray.ray_jobs.index import IndexInfo


class _BuildByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        implied = args and args[0] not in (*self.commands, "--help")
        return super().parse_args(ctx, ["build", *args] if implied else args)


app = Typer()
_commands = Typer(
    cls=_BuildByDefault,
    help="Build a stored index with `arcray index EMBEDDINGS --out DIR`, and keep it up to date.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(_commands, name="index")

_Index = Annotated[str, Argument(metavar="INDEX", help="The folder that `arcray index` wrote.")]
_Embeddings = Annotated[str, Argument(metavar="EMBEDDINGS", help="What `arcray embed` wrote, Parquet, or an index.")]


@_commands.command()
def build(
    embeddings: _Embeddings,
    out: o.OutFolder,
    recall: Annotated[float, Option(help="The share of the exact results to find. Below 1 can be much quicker.")] = 1.0,
    k: Annotated[int, Option(help="The number of results at which that recall holds.")] = 100,
    memory: Annotated[float | None, Option(metavar="GIB", help="The most that searching it may hold.")] = None,
    queries: Annotated[str | None, Option(metavar="DIR", help="Typical queries, to measure the recall on.")] = None,
    method: Annotated[str, Option(help="ivf-pq, hnsw, or auto for whichever of them reads less.")] = "auto",
) -> None:
    """Build an index. The word `build` can be left out."""
    _show(arcray.index(embeddings, out=out, recall=recall, k=k, memory=memory, queries=queries, method=method))


@_commands.command()
def add(
    index: _Index,
    embeddings: _Embeddings,
    replace: Annotated[bool, Option("--replace", help="Replace the ids whose vector or columns differ.")] = False,
    sync: Annotated[bool, Option("--sync", help="Replace them, and remove the ids that EMBEDDINGS lacks.")] = False,
    allow_removal: o.AllowRemoval = False,
) -> None:
    """Add images, without a rebuild."""
    done = arcray.index_add(index, embeddings, replace=replace, sync=sync, allow_removal=allow_removal)
    print(f"Added {done.added:,}, replaced {done.replaced:,} and removed {done.removed:,}.")
    _show(done)


@_commands.command()
def remove(
    index: _Index,
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="The images' ids.")] = None,
    listed: Annotated[str | None, Option("--ids", metavar="TABLE", help="A table with more in its id column.")] = None,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="In place of ids. Repeats.")] = None,
) -> None:
    """Remove images, without a rebuild."""
    from arcray.core.tables import TableFile, source_of
    from arcray.retrieval.narrowing import parse_where

    names = ids or []
    if listed is not None:
        source = source_of(listed)
        source.allow(["id", "sheet"])
        table = TableFile(source, {"id": ("id", "image_id")})
        table.require("id")
        names += table.read("id")["id"].to_pylist()
    done = arcray.index_remove(index, names, where=parse_where(where or []))
    print(f"Removed {done.removed:,}.")
    _show(done)


@_commands.command()
def info(index: _Index, as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False) -> None:
    """Say what an index holds, and how it searches."""
    found = arcray.index_info(index)
    if as_json:
        print(json.dumps(vars(found), default=str))
    else:
        _show(found)
        print(f"Columns: {', '.join(map(repr, found.columns))}")


def _show(index: "IndexInfo") -> None:
    measured = f"{index.method.upper()}, with a measured recall@{index.k} of {index.recall:.3f}"
    method = "Exact" if index.method == "exact" else measured
    print(f"{index.count:,} images of {index.dim} values in {index.segments:,} segment(s): {index.path}")
    print(f"{method}. Searching holds {index.memory * 1024:,.1f} MiB.")
