"""`python -m benchmarks.reranking run RUN DATA` scores a finished run with and without its re-ranking.

`python -m benchmarks.reranking soft` times soft re-ranking against the three searches that it needs.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from arcray.core.compute import Compute
from arcray.datasets.sources import open_sets
from arcray.inference.embedder import open_model
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.evaluate import Domain, domains_of
from arcray.ray_jobs.search import search_many
from arcray.recipes.chain import parse_chain
from arcray.recipes.loader import load_recipe
from arcray.retrieval.arrays import Bools, positions, text
from arcray.retrieval.bootstrap import interval
from arcray.retrieval.metrics import PROTOCOLS
from arcray.retrieval.rerank import VOTERS
from arcray.retrieval.scoring import per_query
from arcray.retrieval.search import Labelled, Searcher, search_chunks
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.truth import Truth, read_truth
from arcray.retrieval.vectors import ArrayVectors, VectorSource

_GLDV2 = {"queries": 117_577, "gallery": 761_757, "train": 1_580_470, "classes": 81_313}
_K = 100


def absent_from_training(domain: Domain, truth: Truth) -> Bools:
    """For each scored query, whether no training photo has its label."""
    if domain.data.is_gldv2 and domain.data.truth:
        solution = read_truth(domain.data.truth.with_name(domain.data.truth.name.replace("retrieval", "recognition")))
        answers = solution.answers
        trained = answers.of_ids[positions(answers.ids, text(domain.data.train["label"])) >= 0]
        ids, absent = solution.query_ids, ~np.isin(answers.of_queries, trained)
    else:
        ids, absent = (
            text(domain.queries["id"]),
            positions(domain.queries["label"], text(domain.data.train["label"])) < 0,
        )
    return absent[positions(truth.query_ids, ids)][truth.scored]


def compare(run: Path, data: str, rerank: str | None) -> None:
    """Embeddings that the run lacks are added to it."""
    recipe = load_recipe(run / "recipe.yaml")
    model, (domain,) = (
        open_model(run, scales=recipe.search.scales),
        domains_of(recipe, open_sets(data, recipe.seed), run),
    )
    rerank, truth = rerank or model.rerank, domain.truth
    if truth is None or not parse_chain(rerank).reorders:
        raise SystemExit(f"There is nothing to compare: it takes data with truth, and a re-ranking, not {rerank}.")
    roles = domain.sets(untrained=False, with_labelled=parse_chain(rerank).needs_train)
    embed_sets(model, dict(roles.values()), Compute(), "Embedding", recipe.runtime.precision)
    with tempfile.TemporaryDirectory() as folder:
        outs = {"none": Path(folder, "none.parquet"), rerank: Path(folder, "reranked.parquet")}
        train = roles["train"][0] if "train" in roles else None
        search_many(roles["queries"][0], roles["gallery"][0], outs, k=domain.k, train=train)
        values = {name: [per_query(file, truth, name) for file in outs.values()] for name in PROTOCOLS[truth.protocol]}
    absent = absent_from_training(domain, truth)
    groups = {"all": np.ones_like(absent), "of trained classes": ~absent, "of classes absent from training": absent}
    print(f"{rerank}\n| Metric | Queries | Without | With | Gain (95% interval) |")
    for name, (before, after) in values.items():
        for group, some in groups.items():
            if some.any():
                gains = (after - before)[some]
                low, high = interval(gains)
                print(
                    f"| {name} | {some.sum():,} {group} | {before[some].mean():.3f} | {after[some].mean():.3f} | "
                    f"{gains.mean():+.3f} ({low:+.3f} to {high:+.3f}) |"
                )


def time_soft(share: float, dim: int) -> None:
    rng, sizes = np.random.default_rng(0), {name: round(size * share) for name, size in _GLDV2.items()}
    centres = rng.standard_normal((sizes["classes"], dim), np.float32)
    popularity = 1 / (np.arange(sizes["classes"]) + 50.0)  # a long tail, with a few classes far larger than k

    def draw(name: str) -> Labelled:
        labels = rng.choice(sizes["classes"], sizes[name], p=popularity / popularity.sum())
        return Labelled(ArrayVectors(centres[labels] + rng.standard_normal((len(labels), dim), np.float32)), labels)

    queries, gallery, train = draw("queries").vectors, draw("gallery").vectors, draw("train")

    def seconds(*jobs: tuple[VectorSource, VectorSource, int, str]) -> float:
        started = time.perf_counter()
        for asked, searched, k, rerank in jobs:
            for _ in search_chunks(Searcher(LocalShards()), asked, searched, k, [rerank], train):
                pass
        return time.perf_counter() - started

    seconds((ArrayVectors(centres[:256]), gallery, _K, "none"))  # pays for imports
    needed = seconds(
        (queries, train.vectors, VOTERS, "none"),
        (gallery, train.vectors, VOTERS, "none"),
        (queries, gallery, _K, "none"),
    )
    soft = seconds((queries, gallery, _K, "soft"))
    print(f"{sizes}, {dim}-d: the three searches take {needed:.1f} s and soft {soft:.1f} s ({soft / needed - 1:+.0%}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run, soft = commands.add_parser("run"), commands.add_parser("soft")
    run.add_argument("run", type=lambda name: Path(name).resolve())
    run.add_argument("data")
    run.add_argument("--rerank", help="A chain to score in place of the model's own.")
    soft.add_argument("--share", type=float, default=0.1, help="Of each of GLDv2's sizes.")
    soft.add_argument("--dim", type=int, default=512)
    given = parser.parse_args()
    if given.command == "run":
        compare(given.run, given.data, given.rerank)
    else:
        time_soft(given.share, given.dim)


if __name__ == "__main__":
    main()
