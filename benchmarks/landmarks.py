"""`python -m benchmarks.landmarks DATA NON_LANDMARKS OUT MODEL...`: models compared on a set in GLDv2's layout.

Prints mAP@100 under each re-ranking, GAP with and without the penalty, and the paired differences in mAP@100.
"""

import argparse
from itertools import combinations
from pathlib import Path

import arcray
from arcray.core.compute import Compute
from arcray.datasets.sources import open_images
from arcray.inference.embedder import open_model
from arcray.ray_jobs.cluster import session
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.search import search_many
from arcray.retrieval.arrays import Floats
from arcray.retrieval.bootstrap import interval
from arcray.retrieval.scoring import per_query


def with_interval(values: Floats) -> str:
    low, high = interval(values, 0)
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def measure(model: str, data: Path, non_landmarks: Path, out: Path) -> Floats:
    """Print the model's row, and return each query's AP without re-ranking."""
    images = {"test": data / "test", "index": data / "index", "train": data / "train", "other": non_landmarks}
    embed_sets(open_model(model), {out / name: open_images(path) for name, path in images.items()}, Compute(), model)
    results = {rerank: out / f"{rerank}.parquet" for rerank in ("none", "hard", "soft")}
    search_many(out / "test", out / "index", results, train=out / "train")
    truth = data / "retrieval_solution_v2.1.csv"
    cells = [with_interval(per_query(file, truth)) for file in results.values()]
    for penalty in (None, out / "other"):
        predicted = arcray.recognize(out / "test", out / "train", out=out / "labels.csv", non_landmarks=penalty)
        cells.append(f"{arcray.score(predicted.path, data / 'recognition_solution_v2.1.csv')['gap']:.3f}")
    print(f"| {model} | {' | '.join(cells)} |", flush=True)
    return per_query(results["none"], truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "non_landmarks", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="+")
    given = parser.parse_args()
    print("| Model | No re-ranking | Hard | Soft | GAP | GAP with the penalty |")
    with session(Compute(), given.out / "ray.log"):
        found = {m: measure(m, given.data, given.non_landmarks, given.out / str(n)) for n, m in enumerate(given.models)}
    for first, second in combinations(found, 2):
        print(f"{second} - {first}: {with_interval(found[second] - found[first])}")


if __name__ == "__main__":
    main()
