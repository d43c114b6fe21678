"""The commands that show a run or serve a gallery."""

from typing import Annotated

from typer import Argument, Option, Typer

import arcray
from arcray import options as o

app = Typer()


@app.command()
def serve(
    model: o.Model,
    gallery: Annotated[str, Argument(metavar="GALLERY", help="Embeddings or an index, made with MODEL.")],
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    token: Annotated[str | None, Option(help="What callers must send. Better set it as ARCRAY_TOKEN.")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column that callers may see and filter on. It repeats.")
    ] = None,
    rerank: Annotated[str, Option(help="As for search; auto is the model's choice.")] = "auto",
    train: Annotated[str | None, Option(metavar="DIR", help="Labelled embeddings, to re-rank by labels.")] = None,
    no_match_below: Annotated[float | None, Option(metavar="COSINE", help="Replaces the model's threshold.")] = None,
    upload_mb: Annotated[float, Option(help="The largest file to accept.")] = 20,
    size: o.Size = None,
    scale: o.Scales = None,
    precision: o.Precision = "auto",
    device: o.On = "auto",
) -> None:
    """Search a gallery from a web page or a JSON API."""
    arcray.serve(
        model,
        gallery,
        host=host,
        port=port,
        token=token,
        columns=column or (),
        rerank=rerank,
        train=train,
        no_match_below=no_match_below,
        upload_mb=upload_mb,
        size=size,
        scales=scale or [1.0],
        precision=precision,
        device=device,
    )
