"""Several data sets, each searched in its own gallery, reported as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.storage import Location, atomic_file
from arcray.retrieval.files import open_parquet
from arcray.retrieval.scoring import LEAKED, WITHOUT_LEAKED, metric_names


def pool_scores(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Scores over all queries together: counts add and means are weighted. Keys that some set lacks are left out."""
    if any("before_rerank" in each for each in scores):  # a set that was not re-ranked has only its final scores
        scores = [{"before_rerank": {k: v for k, v in each.items() if k != "untrained"}, **each} for each in scores]
    queries = sum(each["queries"] for each in scores)
    pooled: dict[str, Any] = {}
    for key, first in (scores[0] if scores else {}).items():
        if not all(key in each for each in scores):
            continue
        if isinstance(first, Mapping):
            pooled[key] = pool_scores([each[key] for each in scores])
        elif isinstance(first, int):
            pooled[key] = sum(each[key] for each in scores)
        else:
            pooled[key] = sum(each[key] * each["queries"] for each in scores) / queries
    return pooled


def pool_leaks(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """How many queries leaked in all and, if some did and some did not, the scores of the others together."""
    leaked = sum(each[LEAKED] for each in scores)
    others = [each.get(WITHOUT_LEAKED, each) for each in scores if each[LEAKED] < each["queries"]]
    if not leaked or not others:
        return {LEAKED: leaked}
    pooled = pool_scores(others)
    return {LEAKED: leaked, WITHOUT_LEAKED: {key: pooled[key] for key in (*metric_names(pooled), "queries")}}


def join_results(files: Mapping[str, Location], out: Location) -> None:
    """One Parquet result file from one for each named set. Ids gain the prefix `NAME/`."""
    with open_parquet(next(iter(files.values()))) as first:
        schema = first.schema_arrow
    with atomic_file(out) as draft, pq.ParquetWriter(draft, schema) as writer:
        for name, file in files.items():
            with open_parquet(file) as parquet:
                for batch in parquet.iter_batches():
                    for column in ("query_id", "id"):
                        prefixed = pc.binary_join_element_wise(name, batch[column], "/")
                        batch = batch.set_column(schema.get_field_index(column), column, prefixed)
                    writer.write_batch(batch)
