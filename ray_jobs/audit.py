"""`arcray data audit`: the training photos that are probably mislabelled, and the classes that are probably one."""

import math
import shutil
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from arcray.core.compute import DEFAULT_WAIT, Compute, Device
from arcray.core.errors import UserError
from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say
from arcray.core.receipts import check_replaceable, receipted_file
from arcray.core.sheets import write_table_sheet
from arcray.core.storage import (
    Location,
    PathLike,
    is_inside,
    locate,
    output_folder,
    read_record,
    scratch_folder,
    write_record,
)
from arcray.core.tables import source_of
from arcray.datasets.classes import encode_labels
from arcray.datasets.cleaned import write_cleaned
from arcray.datasets.references import shown
from arcray.datasets.sources import open_data
from arcray.datasets.splits import NO_DRAW
from arcray.inference.catalogue import is_backbone_name, model_folder
from arcray.inference.descriptors import Leaf, Pixels
from arcray.inference.embedder import Embedder, open_model
from arcray.models.head_store import centre_shape, head_beside, head_labels, load_head_rows
from arcray.models.network import Network
from arcray.models.store import RECORD, load_network, network_fingerprint
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.shards import actor_shards
from arcray.retrieval.arrays import Bools, Floats, Ints, positions
from arcray.retrieval.audit import (
    NEIGHBOURS,
    THRESHOLD,
    Looks,
    Merges,
    Suspects,
    find_merges,
    find_suspects,
    merged_classes,
)
from arcray.retrieval.embeddings import Embeddings
from arcray.retrieval.search import Searcher

_RECORD = "audit.json"
_FILES = ("suspects.csv", "merges.csv", "manifest.csv", "manifest.parquet")
_EMBEDDING_WEIGHT = 0.8


@dataclass(frozen=True)
class Audit:
    photos: int
    suspects: pa.Table
    """The columns of `suspects.csv`."""
    merges: pa.Table
    """The columns of `merges.csv`."""
    out: Location
    manifest: Location
    """The cleaned data set."""


class _AroundTheNeck(Leaf):
    """The embedding beside the features that it is made from, which have learnt far less of the wrong labels."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, raw_features=True)
        self.dim = network.dim + network.feature_width
        self.fingerprint = fingerprint("audit", _EMBEDDING_WEIGHT, network_fingerprint(network))

    def forward(self, pixels: Pixels) -> Tensor:
        features = super().forward(pixels)
        embeddings = _EMBEDDING_WEIGHT * F.normalize(self.network.project(features))
        return F.normalize(torch.cat([embeddings, F.normalize(features)], dim=1))


def audit(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    threshold: float = THRESHOLD,
    relabel: bool = False,
    merge: bool = False,
    workers: int | None = None,
    device: Device = "auto",
    wait: float = DEFAULT_WAIT,
) -> Audit:
    """Judge the training labels of `data` (`[NAME=]PATH`) by `model`, best a run that trained on it.

    The cleaned manifest leaves the suspects out. With `relabel`, those that clearly fit another class move there, and
    with `merge`, the listed classes are joined. Another call with the same `out` embeds only changed photos, and
    replaces no file that has been edited.
    """
    compute, folder = Compute(workers, device, wait), locate(out)
    if not 0 < threshold < math.inf:
        raise UserError(f"--threshold is {threshold}; it must be a number above 0.")
    source = open_data(data, NO_DRAW)
    if len(pc.unique(source.train["label"])) < 2:
        raise UserError(f"{data} has fewer than 2 classes of training photos, so there are no labels to compare.")
    if is_inside(source_of(str(data).removeprefix(f"{source.name}=")).path, folder):
        raise UserError(f"The audit would overwrite {data}. Choose another --out.")
    embedder, head = _open(model)
    for note in source.notes:
        say(note)
    with output_folder(folder, _RECORD):
        for name in _FILES:
            check_replaceable(folder / name)
        write_record(folder / _RECORD, "run", {"job": "audit"})
        sets = {folder / "embeddings": source.train}
        (embedded,) = embed_sets(embedder, sets, compute, "Embedding", allow_removal=True).values()
        photos = source.train.take(positions(embedded.ids, source.train["id"].combine_chunks()))
        classes, names = encode_labels(photos["label"])
        looks = Looks(embedded.vectors, classes, _centres(head, names, source.name))
        neighbours = _neighbours(embedded, compute)
        merges = find_merges(looks, classes, neighbours)
        suspects = find_suspects(looks, embedded.vectors, classes, neighbours, merges, threshold)

        moved = suspects.clear & relabel
        lists = _suspect_list(suspects, moved, photos, names), _merge_list(merges, looks.sizes, names)
        verdicts = names.take(pa.array(suspects.suggested, mask=~moved))
        joined = names.take(merged_classes(merges, looks.sizes)) if merge else names
        with scratch_folder() as drafts:
            write_table_sheet(drafts / "suspects.csv", lists[0])
            write_table_sheet(drafts / "merges.csv", lists[1])
            manifest = write_cleaned(source, drafts, (lists[0]["id"], verdicts), (names, joined))
            for name in _FILES:
                with receipted_file(folder / name) as draft:
                    shutil.copyfile(drafts / name, draft)
    return Audit(embedded.count, *lists, folder, folder / manifest.name)


def _open(model: PathLike) -> tuple[Embedder, Location | None]:
    """What to embed with, and the class centres if the model has some."""
    if not is_backbone_name(model):
        folder = model_folder(model)
        if read_record(folder / RECORD, "model")["type"] == "network":
            return Embedder(_AroundTheNeck(load_network(folder))), head_beside(folder)
    return open_model(str(model)), None


def _centres(head: Location | None, labels: pa.Array, name: str | None) -> Floats | None:
    """None where they could not divide any class."""
    if head is None or (shape := centre_shape(head))[0] == 1:
        return None
    labels = pc.binary_join_element_wise(name, labels, "/") if name else labels
    if (positions(labels, stored := head_labels(head)) < 0).all():
        say(f"The run's sub-centers are not used: its labels are like '{stored[0]}', and these like '{labels[0]}'.")
        return None
    centres = torch.zeros(len(labels), *shape)
    load_head_rows(head, labels, {"centres": centres})
    return centres.numpy()


def _neighbours(embedded: Embeddings, compute: Compute) -> Ints:
    if embedded.count < 2:
        raise UserError(f"Only {embedded.count} photo could be read. `arcray data check` says why.")
    k = min(NEIGHBOURS, embedded.count - 1)
    with actor_shards([embedded], None, compute) as shards:
        searcher = Searcher(shards, progress=True)
        searcher.load(embedded.vectors)
        chunks = searcher.chunks("Finding neighbours", embedded.vectors, k)
        return np.concatenate([searcher.nearest(vectors, k, rows).rows for rows, vectors in chunks])


def _suspect_list(suspects: Suspects, moved: Bools, photos: pa.Table, names: pa.Array) -> pa.Table:
    doubtful = photos.take(suspects.rows)
    columns = {
        "id": doubtful["id"],
        "label": doubtful["label"],
        "suggested": names.take(suspects.suggested),
        "doubt": suspects.doubt.astype(float).round(1),
        "support": suspects.support.astype(float).round(2),
        "action": pa.array(np.where(moved, "relabelled", "left out"), pa.string()),
        "path": pa.array(map(shown, doubtful["path"].to_pylist()), pa.string()),
    }
    return pa.table(columns)


def _merge_list(merges: Merges, sizes: Ints, names: pa.Array) -> pa.Table:
    first, second = merges.pairs.T
    columns = {
        "label": names.take(first),
        "other": names.take(second),
        "photos": sizes[first],
        "other_photos": sizes[second],
        "likeness": merges.likeness.round(2),
        "mixing": merges.mixing.round(2),
    }
    return pa.table(columns)
