"""`arcray embed`: images to a folder of embeddings."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.compute import DEFAULT_WAIT, Cluster, Compute, Device
from arcray.core.fast_paths import Precision, resolve_precision
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.storage import Location, PathLike, locate
from arcray.core.tables import source_of
from arcray.datasets.blocks import ImageBlocks
from arcray.datasets.manifest import IMAGE_COLUMNS, survey_images
from arcray.datasets.sources import open_catalogue
from arcray.inference.embedder import Embedder, open_model
from arcray.ray_jobs.chores import logged_session
from arcray.ray_jobs.cluster import check_machine, unstarted
from arcray.ray_jobs.infer import infer, runs_here
from arcray.retrieval.arrays import text
from arcray.retrieval.earlier_parts import Stamps
from arcray.retrieval.embeddings import SKIPPED_FILE, Embeddings
from arcray.retrieval.embeddings_writer import EmbeddingsWriter


def embed(
    model: str | Path,
    images: PathLike,
    *,
    out: PathLike,
    size: int | None = None,
    scales: Sequence[float] = (1.0,),
    precision: Precision = "auto",
    allow_removal: bool = False,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> Embeddings:
    """Embed a folder or table of images into the folder `out`.

    An interrupted job continues where it stopped. If the images have changed, only new and changed ones are embedded.
    One that cannot be read keeps its vector, and many are removed only with `allow_removal`.
    """
    compute, folder, table = Compute(workers, device, wait), locate(out), open_catalogue(images)
    embedder, source = open_model(model, size=size, scales=scales), source_of(images)
    origin = " ".join(filter(None, [str(source.path), source.part, source.options.get("sheet")]))
    sets = {folder: table}
    finished = embed_sets(embedder, sets, compute, "Embedding", precision, origin=origin, allow_removal=allow_removal)
    return finished[folder]


def embed_sets(
    embedder: Embedder,
    sets: Mapping[Location, pa.Table],
    compute: Compute,
    title: str,
    precision: Precision = "auto",
    *,
    origin: str | None = None,
    allow_removal: bool = False,
) -> dict[Location, Embeddings]:
    """Fill each folder from its table of id, path and label. Ray starts only if much is left to do.

    `origin` is where the user's own folder gets its images. In one that arcray chose, other embeddings are replaced.
    No finished folder changes until all the sets are ready.
    """
    precision = resolve_precision(precision)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(_writer(embedder, folder, table, precision, origin, allow_removal))
            for folder, table in sets.items()
        ]
        sources = [
            ImageBlocks(table["path"], writer.pending.astype("int64"), embedder.sizes)
            for table, writer in zip(sets.values(), writers, strict=True)
        ]
        if any(map(len, sources)):
            with (
                _cluster_for(sources, compute, writers[0].folder / "_ray.log") as cluster,
                closing(infer(embedder, sources, cluster, title, precision)) as results,
            ):
                for done in results:
                    writers[done.source].add(done.rows, done.vectors, done.reasons)
        for writer in writers:
            writer.seal()
        finished = {writer.folder: writer.finish() for writer in writers}
    for folder, embeddings in finished.items():
        if len(embeddings.skipped):
            say(f"{len(embeddings.skipped):,} image(s) could not be embedded: see {folder / SKIPPED_FILE}")
    return finished


def _cluster_for(sources: Sequence[ImageBlocks], compute: Compute, log: Location) -> AbstractContextManager[Cluster]:
    if (machine := unstarted(compute)) and runs_here(sources, machine):
        check_machine(compute)
        return nullcontext(machine)
    return logged_session(compute, log, [source.paths for source in sources])


def _writer(
    embedder: Embedder,
    folder: Location,
    table: pa.Table,
    precision: Precision,
    origin: str | None,
    allow_removal: bool = False,
) -> EmbeddingsWriter:
    survey = survey_images(table, each_file=True)
    assert survey.files is not None and survey.changed is not None
    stamps = text(pc.binary_join_element_wise(table["path"], *map(text, survey.files.T), precision, "\n"))
    return EmbeddingsWriter(
        folder,
        table if origin else table.select(IMAGE_COLUMNS),
        model=embedder.fingerprint,
        inputs=fingerprint(survey.fingerprint, precision),
        replace=origin is None,
        stamps=Stamps(stamps, survey.changed),
        origin=origin,
        allow_removal=allow_removal,
        dim=embedder.dim,
        rerank=embedder.rerank,
        members=embedder.members,
    )
