"""Run folders made by hand, so that what a report should say is known."""

import math

import numpy as np
import pyarrow as pa
import yaml

from arcray.core.storage import write_record
from arcray.datasets.demo import DEMO_PHOTOS
from arcray.retrieval.embeddings_writer import EmbeddingsWriter
from arcray.retrieval.pooling import pool_scores
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.results import RUN_RESULTS
from arcray.retrieval.results_writer import results_writer
from arcray.retrieval.scoring import score
from arcray.retrieval.truth import truth_by_label, write_truth
from arcray.training.curves import open_curves

PHOTO = str(min(DEMO_PHOTOS.glob("test/*/*.jpg")))
HTML = '<img src=x onerror="alert(1)"><script>alert(2)</script>&amp;'
GALLERY = {"a1": "apple", "a2": "apple", "b1": HTML, "b2": HTML, "c1": "corn", "c2": "corn"}
QUERIES = {"qa": "apple", "qa2": "apple", "qb": HTML, "qc": "corn"}
# Average precisions of 1/2, 0, 1 and 7/12.
FINAL = {"qa": "b1 a1 c1 a2", "qa2": "b2 b1 c1 c2", "qb": "b1 b2 a1 a2", "qc": "a1 c1 c2 b1"}
PERFECT = {"qa": "a1 a2 b1 b2", "qa2": "a1 a2 b1 b2", "qb": "b1 b2 a1 a2", "qc": "c1 c2 a1 b1"}
BAD = {"qa": "b1 b2 c1 c2", "qa2": "b1 b2 c1 c2", "qb": "a1 a2 c1 c2", "qc": "a1 a2 b1 b2"}


def images(labels, path=PHOTO):
    return pa.table({"id": list(labels), "label": pa.array(labels.values(), pa.string()), "path": [path] * len(labels)})


def embed(folder, table, unreadable=()):
    with EmbeddingsWriter(folder, table, model="m", inputs="i", dim=2) as writer:
        reasons = ["truncated" if name in unreadable else None for name in table["id"].to_pylist()]
        writer.add(np.arange(len(table)), np.ones((len(table), 2), np.float32), reasons)
        writer.finish()


def search(folder, queries=None, gallery=None, *, truth=None, unreadable=(), final=FINAL, **earlier):
    """One data set's files; its scores. `gallery=queries` searches them among themselves."""
    queries, gallery = queries or images(QUERIES), gallery or images(GALLERY)
    embed(folder / "embeddings/queries", queries, unreadable)
    if gallery is not queries:
        embed(folder / "embeddings/gallery", gallery, unreadable)
    ids = gallery["id"].combine_chunks()
    row_of = {name: row for row, name in enumerate(ids.to_pylist())}
    for name, lists in {"final": final, **earlier}.items():
        rows = np.array([[row_of[each] for each in listed.split()] for listed in lists.values()])
        scores = np.tile(0.9 - np.arange(rows.shape[1], dtype=np.float32) / 100, (len(rows), 1))
        with results_writer(folder / RUN_RESULTS[name], pa.array(lists), ids) as write:
            write(Ranking(rows=rows, scores=scores))
    if truth is False:
        return {}
    truth = truth or truth_by_label(queries, gallery, same_set=gallery is queries)
    write_truth(truth, folder / "truth.parquet")
    return score(folder / RUN_RESULTS["final"], truth) | {
        name: score(folder / RUN_RESULTS[name], truth) for name in earlier
    }


def log_steps(folder, steps, loss=lambda step: 1 / step):
    with open_curves(folder / "logs/tensorboard/one", steps[0] - 1) as curves:
        for step in steps:
            figures = {"loss": loss(step), "rate": math.sin(step / 9) ** 2, "images_per_second": 50, "feed_wait": 0.25}
            curves.plot("step/", figures, step)


def run(folder, scores=None, rerank="none", **settings):
    """The rest of a finished run around the files of `search`. `scores` may be those of several sets, by name."""
    recipe = {"description": HTML, "seed": 0, "stages": {"one": {"size": 32, "batch_size": 10, "lr": 0.1}}} | settings
    write_record(folder / "run.json", "run", {})
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    epochs = [{"epoch": 1.0, "loss": 2.0, "validation/map@100": 0.5}, {"epoch": 2.0, "loss": 1.25}]
    write_record(folder / "training.json", "training", {"stages": {"one": {"epochs": epochs}}})
    if scores is not None:
        if scores and "queries" not in scores:
            scored = {name: each for name, each in scores.items() if each}
            scores = pool_scores(list(scored.values())) | {"domains": scored}
        write_record(folder / "metrics.json", "metrics", scores | {"rerank": rerank, "rerank_reason": "It is set."})
    return folder
