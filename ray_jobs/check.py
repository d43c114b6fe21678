"""`arcray data check`: read every image, and report what would spoil a run."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.compute import DEFAULT_WAIT, Compute
from arcray.core.errors import UserError
from arcray.core.progress import bar
from arcray.core.receipts import check_replaceable, receipted_file
from arcray.core.sheets import write_skipped
from arcray.core.storage import PathLike, locate
from arcray.core.tables import spelling
from arcray.datasets.boxes import keeping_empty_boxes
from arcray.datasets.copies import MARK, MarkBlocks
from arcray.datasets.findings import Finding, Report, class_sizes, counts, duplicate_ids, image_findings, split_tables
from arcray.datasets.manifest import Data, collecting_repeats
from arcray.ray_jobs.chores import load_all, lost_its_splits, open_any
from arcray.retrieval.arrays import positions
from arcray.retrieval.truth import read_truth, truth_by_label


def check(data: PathLike, *, out: PathLike | None = None, seed: int = 0, wait: float = DEFAULT_WAIT) -> Report:
    """Check a data set, or any images. `out` is a .csv file for the findings, and `seed` is the recipe's."""
    compute, sheet = Compute(device="cpu", wait=wait), None if out is None else locate(out)
    if seed < 0:
        raise UserError(f"--seed is {seed}; it must be 0 or more.")
    if sheet is not None and sheet.suffix.lower() != ".csv":
        raise UserError(f"--out is {sheet}; it must be a .csv file.")
    if sheet is not None:
        check_replaceable(sheet)
    with collecting_repeats() as repeated, keeping_empty_boxes():
        source = open_any(data, seed)
    manifest, notes, findings = source.manifest, source.notes, []
    if lost_its_splits(source, data):
        findings, notes = [Finding("refused", "images", spelling(data), notes[0])], notes[1:]
    manifest = manifest.set_column(manifest.column_names.index("split"), "split", manifest["split"].fill_null("images"))

    blocks, marks = MarkBlocks(manifest["path"]), np.zeros(len(manifest), MARK)
    reasons: dict[int, str] = {}
    with (
        bar("Checking", len(manifest)) as progress,
        closing(load_all(blocks, manifest["path"], len(manifest), compute, None)) as results,
    ):
        for block in results:
            marks[block["row"]] = np.ascontiguousarray(block["mark"]).view(MARK).ravel()
            bad = block["reason"] != ""
            reasons.update(zip(block["row"][bad].tolist(), block["reason"][bad], strict=True))
            progress.advance(len(bad))

    splits = split_tables(manifest)
    findings += image_findings(manifest, reasons, marks)
    findings += duplicate_ids(manifest, repeated)
    readable = np.ones(len(manifest), bool)
    readable[list(reasons)] = False
    findings += _unmatched(source, manifest.filter(readable))
    if sheet is not None:
        with receipted_file(sheet) as draft:
            write_skipped(draft, ((each.id, f"{each.kind} in {each.split}: {each.detail}") for each in findings))
    sizes = class_sizes(splits.get("train", manifest)["label"])
    return Report({split: counts(images) for split, images in splits.items()}, sizes, findings, notes)


def _unmatched(data: Data, readable: pa.Table) -> Iterator[Finding]:
    """Queries that no readable gallery image answers. A truth file's own distractors are meant to be such."""
    if data.queries is None or data.gallery is None:
        return
    split = "query" if data.same_set else "train" if data.gallery_is_train else "gallery"
    gallery, ids = readable.filter(pc.equal(readable["split"], split)), data.queries["id"]
    if data.truth:
        truth = read_truth(data.truth)
        present = np.asarray(pc.is_in(truth.answers.ids, gallery["id"]))
        answered = np.isin(truth.answers.of_queries, truth.answers.of_ids[present])
        for query, row in zip(ids.to_pylist(), positions(ids, truth.query_ids).tolist(), strict=True):
            if row < 0 or (truth.scored[row] and not answered[row]):
                detail = f"not in {data.truth.name}" if row < 0 else "none of its answers is a readable gallery image"
                yield Finding("no_match", "query", query, detail)
        return
    queries = data.manifest.filter(pc.field("split") == "query")
    queries = queries.take(positions(pc.unique(ids), ids))  # repeated ids are findings of their own
    alone = queries.filter(truth_by_label(queries, gallery, data.same_set).relevant == 0)
    other = "readable image outside its sequence" if "sequence" in queries.column_names else "other readable image"
    for query, label in zip(alone["id"].to_pylist(), alone["label"].to_pylist(), strict=True):
        detail = "it has no label" if label is None else f"no {other} in {split} is labelled {label}"
        yield Finding("no_match", "query", query, detail)
