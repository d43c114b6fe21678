"""`arcray reduce` and `arcray align`: a model followed by a linear map, fitted on embedded training photos."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import pyarrow as pa

from arcray.core.compute import DEFAULT_WAIT, FIT_PHOTOS, Compute, Device
from arcray.core.errors import UserError, check_choice
from arcray.core.storage import Location, PathLike, local_copy, locate, output_folder, write_record
from arcray.datasets.corpus import training_photos
from arcray.datasets.sources import open_sets, show_notes
from arcray.inference import alignment, reduction
from arcray.inference.embedder import Embedder, open_model
from arcray.inference.ensemble import write_mapped
from arcray.ray_jobs.chores import logged_session
from arcray.ray_jobs.embed import embed_sets
from arcray.recipes.loader import load_recipe
from arcray.retrieval.arrays import positions
from arcray.retrieval.embeddings import Embeddings
from arcray.training.aligning import train_alignment, with_centres
from arcray.training.run_folder import RunFolder

Reduction = Literal["group", "random", "pca"]
Alignment = Literal["trained", "procrustes", "least-squares"]

_RECORD = "derived.json"


def _check_numbers(photos: int, seed: int) -> None:
    if photos < 1 or seed < 0:
        raise UserError(f"--photos is {photos} and --seed is {seed}. Give 1 or more photos, and a seed of 0 or more.")


def sample_photos(table: pa.Table, photos: int, seed: int) -> pa.Table:
    return table.take(np.sort(np.random.default_rng(seed).permutation(len(table))[:photos]))


def _embedded(embedder: Embedder, sample: pa.Table, folder: Location, compute: Compute) -> Embeddings:
    return embed_sets(embedder, {folder: sample}, compute, "Embedding", allow_removal=True)[folder]


def reduce(
    model: PathLike,
    *,
    out: PathLike,
    method: Reduction = "group",
    dim: int = 64,
    entries: int | None = None,
    data: PathLike | Sequence[PathLike] = (),
    photos: int = FIT_PHOTOS,
    seed: int = 0,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> Location:
    """Narrow a model to `dim` without training, and return the new model. Only `pca` needs `data`."""
    check_choice("method", method, get_args(Reduction))
    _check_numbers(photos, seed)
    if (method == "pca") != bool(data) or (entries is not None and method != "group"):
        raise UserError("--method pca needs --data, which the others do not take; --entries is for --method group.")
    compute, folder, embedder = Compute(workers, device, wait), locate(out), open_model(model)
    if method == "group":
        mapping = reduction.group_average(embedder.dim, dim, entries)
    else:
        mapping = reduction.random_projection(embedder.dim, dim, seed)  # for pca too, this checks `dim` early
    sample = sample_photos(training_photos(show_notes(open_sets(data, seed))), photos, seed) if data else None
    with output_folder(folder, _RECORD):
        write_record(folder / _RECORD, "run", {"method": method, "source": embedder.fingerprint})
        if sample is not None:
            mapping = reduction.pca(_embedded(embedder, sample, folder / "embeddings/source", compute).read(), dim)
        write_mapped(model, folder / "model", *mapping)
    return folder / "model"


def align(
    model: PathLike,
    to: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    method: Alignment = "procrustes",
    photos: int = FIT_PHOTOS,
    seed: int = 0,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> Location:
    """Map `model` into the space of the model `to`, so that the two can be averaged, and return the new model."""
    check_choice("method", method, get_args(Alignment))
    _check_numbers(photos, seed)
    compute, folder, source, target = Compute(workers, device, wait), locate(out), open_model(model), open_model(to)
    run, table = RunFolder(locate(to)), training_photos(show_notes(open_sets(data, seed)))
    if method == "trained":
        if not (run.head.is_dir() and run.recipe.is_file()):
            raise UserError(f"--method trained needs the class centres of {to}. Give --to a finished run's folder.")
        table = with_centres(table, run.head)
    sample = sample_photos(table, photos, seed)
    with output_folder(folder, _RECORD):
        write_record(folder / _RECORD, "run", {"method": method, "source": source.fingerprint})
        with logged_session(compute, RunFolder(folder).ray_log, [sample["path"]]):
            ours = _embedded(source, sample, folder / "embeddings/source", compute)
            if method == "trained":
                with local_copy(run.recipe) as recipe:
                    loss = load_recipe(recipe).loss
                mapping = train_alignment(ours.read(), ours.require_labels(), run.head, loss, target.dim, seed)
            else:
                theirs = _embedded(target, sample, folder / "embeddings/target", compute)
                rows = positions(ours.ids, theirs.ids)  # only one of them may have kept an unreadable photo's vector
                fit = alignment.procrustes if method == "procrustes" else alignment.least_squares
                mapping = fit(ours.read()[rows >= 0], theirs.read()[rows[rows >= 0]])
        write_mapped(model, folder / "model", *mapping, aligned_to=target.fingerprint)
    return folder / "model"
