"""`python -m benchmarks.universal OUT NAME=PATH... [--set KEY=VALUE]`: ways to reach 64-d, scored for each domain.

Trains the first two stages of `universal-small` under two seeds. Each network embeds the photos once; reductions,
alignments and means are then applied to those vectors by the functions behind `arcray reduce` and `arcray align`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import arcray
from arcray.core.compute import Compute
from arcray.datasets.corpus import training_photos
from arcray.datasets.sources import open_sets
from arcray.inference import alignment, reduction
from arcray.inference.embedder import Embedder, open_model, untrained
from arcray.ray_jobs.cluster import session
from arcray.ray_jobs.derive import sample_photos
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.evaluate import Domain, domains_of
from arcray.retrieval.arrays import Floats
from arcray.retrieval.scoring import score_ranking
from arcray.retrieval.search import rank
from arcray.retrieval.vectors import normalise
from arcray.training.aligning import train_alignment

_FIT_PHOTOS = 1000
Vectors = dict[str, Floats]
"""By `DOMAIN/queries`, `DOMAIN/gallery` and `fit`."""


def mapped(vectors: Vectors, mapping: reduction.LinearMap) -> Vectors:
    return {key: normalise(each @ mapping.matrix.T + mapping.bias)[0] for key, each in vectors.items()}


def mean(first: Vectors, second: Vectors) -> Vectors:
    return {key: first[key] + second[key] for key in first}


def show(title: str, vectors: Vectors, domains: Sequence[Domain]) -> None:
    cells = []
    for each in domains:
        assert each.truth is not None
        queries, gallery = (vectors[f"{each.data.name}/{role}"] for role in ("queries", "gallery"))
        ranking = rank(queries, gallery, 100, same_set=each.data.same_set)
        scores = score_ranking(ranking, each.queries["id"], each.gallery["id"], each.truth)
        cells += [f"{scores[metric]:.3f}" for metric in ("map@100", "mp@5")]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def compare(out: Path, data: Sequence[str], overrides: Sequence[str]) -> None:
    recipes = [arcray.load_recipe("universal-small", ["stages.overlap=null", f"seed={n}", *overrides]) for n in (0, 1)]
    runs = [arcray.train(recipe, data, out=out / f"seed-{recipe.seed}").out for recipe in recipes]
    sets = open_sets(data, 0)
    domains, photos = domains_of(recipes[0], sets, out), training_photos(sets)
    tables = {f"{each.data.name}/{role}": getattr(each, role) for each in domains for role in ("queries", "gallery")}
    tables["fit"] = sample_photos(photos, _FIT_PHOTOS, 0)

    def embed(name: str, model: Embedder) -> Vectors:
        done = embed_sets(model, {out / name / key: table for key, table in tables.items()}, Compute(), name)
        return {key: done[out / name / key].read() for key in tables}

    print(
        "| | " + " | ".join(f"{each.data.name} {metric}" for each in domains for metric in ("mAP@100", "mP@5")) + " |"
    )
    raw = embed("untrained", untrained(recipes[0].model, recipes[0].stages["head"].size))
    width = raw["fit"].shape[1]
    show(f"Untrained, {width}-d", raw, domains)
    for title, mapping in {
        "Group averaging": reduction.group_average(width, 64),
        "Averaging half of each group": reduction.group_average(width, 64, width // 128),
        "Random projection": reduction.random_projection(width, 64, 0),
        "PCA": reduction.pca(raw["fit"], 64),
    }.items():
        show(title, mapped(raw, mapping), domains)
    show("Head only", embed("head-only", open_model(runs[0] / "checkpoints/head")), domains)
    first, second = (embed(f"trained-{number}", open_model(run)) for number, run in enumerate(runs))
    show("Backbone under the frozen head", first, domains)
    show("The same with another seed", second, domains)
    show("Both, averaged as they are", mean(first, second), domains)
    labels = tables["fit"]["label"].combine_chunks()
    for title, mapping in {
        "Procrustes": alignment.procrustes(second["fit"], first["fit"]),
        "least squares": alignment.least_squares(second["fit"], first["fit"]),
        "training": train_alignment(second["fit"], labels, runs[0] / "head", recipes[0].loss, 64, seed=0),
    }.items():
        show(f"Both, aligned by {title}", mean(first, mapped(second, mapping)), domains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).resolve())
    parser.add_argument("data", nargs="+")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    given = parser.parse_args()
    with session(Compute(), given.out / "ray.log"):
        compare(given.out, given.data, given.overrides)


if __name__ == "__main__":
    main()
