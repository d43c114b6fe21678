"""The commands from images to scored results."""

import json
from typing import Annotated

from typer import Argument, Option, Typer

import arcray
from arcray import options as o
from arcray.core.compute import DEFAULT_WAIT
from arcray.tables import show_scores

app = Typer()


@app.command()
def embed(
    model: o.Model,
    images: Annotated[str, Argument(metavar="IMAGES", help="A folder, a table or one image.")],
    out: o.OutFolder,
    size: o.Size = None,
    scale: o.Scales = None,
    precision: o.Precision = "auto",
    allow_removal: o.AllowRemoval = False,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Write an embedding for each image."""
    o.check_found([images])
    done = arcray.embed(
        model,
        images,
        out=out,
        size=size,
        scales=scale or [1.0],
        precision=precision,
        allow_removal=allow_removal,
        workers=workers,
        device=device,
        wait=wait,
    )
    print(f"{done.count:,} embeddings of {done.dim} values: {done.path}")


@app.command()
def search(
    queries: o.Queries,
    gallery: Annotated[str, Argument(metavar="GALLERY", help="The embeddings or index to search among.")],
    out: Annotated[str, Option(metavar="FILE", help="A .parquet file, or .csv for Kaggle's form.")],
    k: Annotated[int, Option(help="Results for each query.")] = 100,
    shards: Annotated[int | None, Option(help="Actors that share the gallery; by default from its size.")] = None,
    rerank: Annotated[
        str, Option(help="auto (the model's choice), none, soft, hard, or a chain: dba+qe:k=3.")
    ] = "auto",
    train: Annotated[str | None, Option(metavar="DIR", help="Labelled embeddings, to re-rank by labels.")] = None,
    one_per_label: Annotated[bool, Option("--one-per-label", help="Give only the best image of each label.")] = False,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Search only such images. Repeats.")] = None,
    no_match: Annotated[bool, Option("--no-match", help="Give nothing below the model's own threshold.")] = False,
    no_match_below: Annotated[float | None, Option(metavar="COSINE", help="The same, at this threshold.")] = None,
    min_score: Annotated[float | None, Option(help="Leave out the results that score less.")] = None,
    memory: Annotated[float | None, Option(metavar="GIB", help="The most vectors that a worker holds.")] = None,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Find each query's nearest gallery images."""
    from arcray.retrieval.narrowing import parse_where

    done = arcray.search(
        queries,
        gallery,
        out=out,
        k=k,
        shards=shards,
        rerank=rerank,
        train=train,
        one_per_label=one_per_label,
        where=parse_where(where or []),
        no_match=no_match if no_match_below is None else no_match_below,
        min_score=min_score,
        memory=memory,
        workers=workers,
        device=device,
        wait=wait,
    )
    if done.unmatched:
        print(f"{done.unmatched:,} of {done.queries:,} queries have no match.")
    print(f"Results (re-ranking: {done.rerank}): {done.path}")


@app.command()
def recognize(
    queries: o.Queries,
    train: Annotated[str, Argument(metavar="TRAIN", help="Labelled embeddings.")],
    out: Annotated[str, Option(metavar="FILE", help="Kaggle's recognition .csv.")],
    non_landmarks: Annotated[str | None, Option(metavar="DIR", help="Embeddings of photos of no known class.")] = None,
    quantile: Annotated[bool, Option("--quantile", help="Map each dimension to a Gaussian fitted on QUERIES.")] = False,
    shards: Annotated[int | None, Option(help="Actors that share TRAIN; by default from its size.")] = None,
    workers: o.Workers = None,
    device: o.On = "auto",
    wait: o.Wait = DEFAULT_WAIT,
) -> None:
    """Predict a label and a confidence for each photo."""
    done = arcray.recognize(
        queries,
        train,
        out=out,
        non_landmarks=non_landmarks,
        quantile_transform=quantile,
        shards=shards,
        workers=workers,
        device=device,
        wait=wait,
    )
    print(f"Predictions: {done.path}")


@app.command()
def score(
    results: Annotated[str, Argument(metavar="RESULTS", help="What `search` or `recognize` wrote.")],
    truth: Annotated[
        str, Argument(metavar="TRUTH", help="A solution, truth.parquet, gnd_*.pkl or data set; or labelled queries.")
    ],
    gallery: Annotated[str | None, Option(metavar="IMAGES", help="The labelled gallery, to score by label.")] = None,
    metric: Annotated[list[str] | None, Option(help="map@K, map@r, recall@K, mp@K or gap. Repeats.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score results against the truth."""
    scores = arcray.score(results, truth, metric, gallery=gallery)
    if as_json:
        print(json.dumps(scores))
    else:
        show_scores({"all": scores})
