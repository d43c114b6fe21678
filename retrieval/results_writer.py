"""Writing result files atomically: Kaggle's CSV, or Parquet with scores."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.errors import UserError
from arcray.core.receipts import check_replaceable, receipted_file
from arcray.core.storage import Location, PathLike, atomic_file, check_writable, locate
from arcray.retrieval.arrays import Bools, examples
from arcray.retrieval.embeddings import META_FILE, Embeddings
from arcray.retrieval.files import open_parquet, stamp
from arcray.retrieval.index_files import INDEX_FILE
from arcray.retrieval.narrowing import NO_ROW
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.results import Predictions

_RANKS = pa.schema(
    {"query_id": pa.string(), "rank": pa.int32(), "id": pa.string(), "score": pa.float32()}, stamp("results")
)
_PREDICTION_COLUMNS = ["id", "label", "confidence"]
_SEARCH_HEADER, _RECOGNITION_HEADER = "id,images", "id,landmarks"


def check_output(out: PathLike, inputs: Sequence[Embeddings], words: Sequence[pa.Array]) -> Location:
    """The absolute path of a result file that can be written and harms nothing. `words` are the ids it will hold."""
    path = locate(out)
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise UserError(f"--out {path} must be a file whose name ends in .csv or .parquet.")
    try:
        marked = any((path.parent / name).exists() for name in (META_FILE, INDEX_FILE))
        if marked or path.parent.resolve() in [each.path.resolve() for each in inputs]:
            raise UserError(f"--out {path} is in an embeddings folder, which holds nothing else. Choose another.")
        if _is_csv(path):
            check_replaceable(path)
        elif path.exists() and not _holds_results(path):
            raise UserError(f"{path} exists and is not a result file, so it stays as it is. Choose another --out.")
        for column in words if _is_csv(path) else ():
            _check_csv_words(column)
        check_writable(path)
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --out.") from error
    return path


def _is_csv(path: Location) -> bool:
    return path.suffix.lower() == ".csv"


def _result_file(path: Location) -> AbstractContextManager[Path]:
    return receipted_file(path) if _is_csv(path) else atomic_file(path)


def _holds_results(path: Location) -> bool:
    """By the mark in its metadata: a user's own table may have the same columns."""
    try:
        with open_parquet(path) as parquet:
            return (parquet.schema_arrow.metadata or {}).get(b"format") in (b"arcray.results", b"arcray.predictions")
    except pa.ArrowInvalid:
        return not path.stat().st_size


def _check_csv_words(words: pa.Array) -> None:
    spaced = words.filter(pc.match_substring_regex(words, r"[\s\v\pZ\x1c-\x1f\x85]"))
    if len(spaced):
        raise UserError(
            f"Kaggle's CSV separates values with spaces, so it cannot hold {examples(spaced)}. "
            "Give --out a .parquet name."
        )
    # An escaped id would no longer match its image, so these are refused instead. A signed number is harmless.
    risky = words.filter(pc.match_substring_regex(words, r"^([=@]|[-+].*\D)"))
    if len(risky):
        raise UserError(f"A spreadsheet would run {examples(risky)} in a CSV as a formula. Give --out a .parquet name.")


@contextmanager
def _csv_rows(draft: Path, header: str) -> Iterator[Any]:
    with draft.open("w", encoding="utf-8", newline="") as file:
        file.write(header + "\n")
        yield csv.writer(file, lineterminator="\n")


@contextmanager
def results_writer(
    path: Location, query_ids: pa.Array, gallery_ids: pa.Array, unanswered: Sequence[str] = ()
) -> Iterator[Callable[[Ranking], None]]:
    """Yield a function that takes the ranking of each chunk of queries in turn.

    Kaggle wants a row for every query, so in a CSV the `unanswered` ones get an empty list.
    """
    written = 0

    def next_ids(ranking: Ranking) -> tuple[pa.Array, pa.Array, Bools]:
        nonlocal written
        written, real = written + len(ranking.rows), ranking.rows != NO_ROW
        return query_ids[written - len(ranking.rows) : written], gallery_ids.take(ranking.rows[real]), real

    def write_csv(ranking: Ranking) -> None:
        asked, found, real = next_ids(ranking)
        lists = pa.ListArray.from_arrays(np.pad(real.sum(axis=1).cumsum(), (1, 0)), found)
        rows.writerows(zip(asked.to_pylist(), pc.binary_join(lists, " ").to_pylist(), strict=True))

    def write_parquet(ranking: Ranking) -> None:
        asked, found, real = next_ids(ranking)
        queries, places = np.nonzero(real)
        parquet.write_table(pa.table([asked.take(queries), places + 1, found, ranking.scores[real]], schema=_RANKS))

    with _result_file(path) as draft:
        if _is_csv(path):
            with _csv_rows(draft, _SEARCH_HEADER) as rows:
                yield write_csv
                rows.writerows(zip(unanswered, repeat("")))
        else:
            with pq.ParquetWriter(draft, _RANKS, use_dictionary=["query_id", "rank"]) as parquet:
                yield write_parquet


def write_predictions(path: Location, predictions: Predictions) -> None:
    ids, labels = predictions.query_ids, predictions.labels
    confidence = pa.array(predictions.confidence, mask=np.asarray(labels.is_null()))
    with _result_file(path) as draft:
        if _is_csv(path):
            cells = pc.binary_join_element_wise(labels, confidence.cast(pa.string()), " ")
            with _csv_rows(draft, _RECOGNITION_HEADER) as rows:
                rows.writerows(zip(ids.to_pylist(), cells.to_pylist(), strict=True))
        else:
            table = pa.table([ids, labels, confidence], _PREDICTION_COLUMNS)
            pq.write_table(table.replace_schema_metadata(stamp("predictions")), draft)
