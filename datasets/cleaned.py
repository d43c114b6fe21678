"""A data set with some labels corrected, as a table that `--data` reads back."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arcray.core.progress import say
from arcray.core.sheets import write_table_sheet
from arcray.core.storage import Location, atomic_file
from arcray.datasets.manifest import Data
from arcray.datasets.references import files_of, places_of

Changes = tuple[pa.Array, pa.Array]
"""Keys, and the label for each."""

_BOX = r"\x00#box=(?P<left>[^,]+),(?P<top>[^,]+),(?P<right>[^,]+),(?P<bottom>.+)$"


def write_cleaned(data: Data, folder: Location, photos: Changes, classes: Changes) -> Location:
    """Relabel training `photos` by id, where null leaves one out; then rename `classes`, in every split."""
    exact, sheet = folder / "manifest.parquet", folder / "manifest.csv"
    table = _expressible(data)
    found = pc.index_in(table["id"], photos[0])
    judged = pc.and_(found.is_valid(), pc.equal(table["split"], "train"))
    labels = pc.if_else(judged, photos[1].take(found), table["label"])
    columns = {name: table[name] for name in ("id", "path", "label", "split", "domain") if name in table.column_names}
    columns["path"] = files_of(table["path"])
    columns["label"] = pc.coalesce(classes[1].take(pc.index_in(labels, classes[0])), labels)
    if (places := places_of(table["path"])).null_count < len(places):
        columns["in_shard"] = places
    boxes = pc.extract_regex(table["path"], _BOX)
    if boxes.null_count < len(boxes):
        columns |= {side.name: pc.struct_field(boxes, side.name).cast(pa.float64()) for side in boxes.type}
    cleaned = pa.table(columns).filter(pc.invert(pc.and_(judged, labels.is_null())))
    write_table_sheet(sheet, cleaned)
    with atomic_file(exact) as draft:
        pq.write_table(cleaned, draft)
    return exact


def _expressible(data: Data) -> pa.Table:
    """The rows that a table can hold, with the splits that make it read back as the same search."""
    table = data.manifest
    if data.truth or data.protocol != "plain" or "sequence" in table.column_names:
        say("The manifest has only the training photos: a table cannot hold the rules that score this data.")
        return table.filter(pc.equal(table["split"], "train"))
    if data.same_set:
        splits = pc.replace_substring(table["split"], "query", "gallery")
        return table.set_column(table.column_names.index("split"), "split", splits)
    return table
