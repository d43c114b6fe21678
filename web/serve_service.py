"""A model and a gallery that answer many callers at once."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from starlette.exceptions import HTTPException

from arcray.core.errors import UserError
from arcray.inference.loaded import LoadedModel
from arcray.retrieval.arrays import Floats
from arcray.retrieval.gallery import Gallery
from arcray.retrieval.narrowing import parse_where
from arcray.web.serve_forms import Example, Info, Match, Matches, Recognised, SearchForm
from arcray.web.serve_photos import Thumbnails, Upload

_DECODERS = 4  # bounds the memory that photos take
_EXAMPLES = 24
_LISTED_VALUES = 500


class Service:
    """The model and the gallery get one thread, since each call uses every core. Photos are decoded beside it."""

    def __init__(
        self, model: LoadedModel, gallery: Gallery, paths: pa.Array | None, threshold: float | None, upload_bytes: int
    ) -> None:
        """Callers may see all of `gallery`. `paths`, which they never see, says where its photos are."""
        gallery.check_model(model.fingerprint, model.dim)
        self._model, self._gallery, self._paths = model, gallery, paths
        self._worker, self._decoders = ThreadPoolExecutor(1), ThreadPoolExecutor(_DECODERS)
        self._readers = ThreadPoolExecutor(_DECODERS)  # their own, so that a slow bucket delays no search
        self._thumbnails = Thumbnails()
        self.info = _describe(model, gallery, threshold, upload_bytes)
        # The first call of each chooses its kernels, which no caller should wait for.
        self._worker.submit(lambda: gallery.search(model.embed(np.zeros((1, 8, 8, 3), np.uint8)), 1)).result()

    async def embed(self, upload: Upload) -> Floats:
        """1 x dim."""
        return await self._with_vector(upload, lambda vector: vector)

    async def recognize(self, upload: Upload) -> Recognised:
        (found,) = await self._with_vector(upload, self._gallery.recognize)
        return Recognised(label=found.label, confidence=found.confidence)

    async def search(self, query: Upload | str, form: SearchForm) -> Matches:
        """For a photo, or for the gallery's image of that id."""
        started, threshold = time.perf_counter(), self.info.threshold
        if form.no_match and threshold is None:
            raise UserError(
                "This model has no calibrated threshold for no_match. Start the server with --no-match-below."
            )
        if "path" in map(str.lower, where := parse_where(form.where)):
            raise UserError("The server keeps its paths to itself. Filter on another column.")
        search = partial(
            self._gallery.search,
            k=form.k,
            one_per_label=form.one_per_label,
            where=where,
            no_match=threshold if form.no_match and threshold is not None else False,
            min_score=form.min_score,
        )
        if isinstance(query, Upload):
            (hits,) = await self._with_vector(query, search)
        else:
            (hits,) = await _on(self._worker, lambda: search(self._gallery.vectors(np.array([self._row(query)]))))
        matches = [
            Match(rank=rank, id=hit.id, score=hit.score, label=hit.label, columns=dict(hit.columns))
            for rank, hit in enumerate(hits, 1)
        ]
        return Matches(matches=matches, rerank=self._gallery.rerank, milliseconds=1e3 * (time.perf_counter() - started))

    async def image(self, id: str, side: int) -> bytes:
        def read() -> bytes:
            row, paths = self._row(id), self._paths
            if paths is None or not paths[row].is_valid:
                raise HTTPException(404, "The gallery does not say where this photo is.")
            return self._thumbnails.get(paths[row].as_py(), side)

        return await _on(self._readers, read)

    async def preview(self, upload: Upload, side: int) -> tuple[bytes, int, int]:
        return await _on(self._decoders, lambda: upload.preview(side))

    def public(self, message: str) -> str:
        """Without the gallery's place on this machine."""
        return message.replace(str(self._gallery.path), "The gallery")

    async def _with_vector[T](self, upload: Upload, use: Callable[[Floats], T]) -> T:
        pixels = await _on(self._decoders, lambda: upload.resized(self._model.sizes))
        return await _on(self._worker, lambda: use(self._model.embed_resized([pixels])))

    def _row(self, id: str) -> int:
        row: int = pc.index(self._gallery.ids, id).as_py()
        if row < 0:
            raise HTTPException(404, f"The gallery has no image with the id '{id}'.")
        return row


async def _on[T](threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(threads.submit(work))


def _describe(model: LoadedModel, gallery: Gallery, threshold: float | None, upload_bytes: int) -> Info:
    rows = np.linspace(0, gallery.count - 1, min(_EXAMPLES, gallery.count), dtype=np.int64)
    labels = pa.nulls(gallery.count, pa.string()) if gallery.labels is None else gallery.labels
    return Info(
        model=model.fingerprint,
        dim=model.dim,
        images=gallery.count,
        labels=pc.count_distinct(labels).as_py(),
        columns={name: _commonest(values) for name, values in gallery.columns.items() if name != "id"},
        rerank=gallery.rerank,
        threshold=gallery.no_match_threshold if threshold is None else threshold,
        upload_bytes=upload_bytes,
        examples=[Example(id=gallery.ids[row].as_py(), label=labels[row].as_py()) for row in rows.tolist()],
    )


def _commonest(column: pa.Array) -> list[str]:
    counted = pc.value_counts(column.drop_null()).sort("descending", by="counts")
    return sorted(counted.field("values")[:_LISTED_VALUES].to_pylist())
