"""Google Landmarks v2, as Google and Kaggle lay it out: CSV lists, and images at `<split>/<a>/<b>/<c>/<id>.jpg`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError
from arcray.core.tables import read_header, read_table, require_columns
from arcray.datasets.folders import list_images
from arcray.datasets.manifest import SUBSET_PREFIX, Data, check_images, image_table, join_splits

_SPLITS = {"index": "gallery", "test": "query"}


def is_gldv2(root: Path) -> bool:
    listing = root / "train.csv"
    return listing.is_file() and {"id", "landmark_id"} <= set(read_header(listing))


def is_gldv2_split(folder: Path) -> bool:
    """Whether this is `train/`, `index/` or `test/` of GLDv2, perhaps downloaded without the others."""
    if folder.name not in ("train", *_SPLITS):
        return False
    listing = folder.with_suffix(".csv")
    nested = next(folder.glob("?/?/?/*.jpg"), None)
    if nested is None or nested.name[:3] != "".join(nested.parts[-4:-1]):
        return False
    return not listing.is_file() or "id" in read_header(listing)


def list_split(folder: Path) -> pa.Table:
    """One split's images. Only `train` has labels: the index's landmark ids are numbered apart from train's."""
    listing = folder.with_suffix(".csv")
    if not listing.is_file():  # Kaggle lists only train
        found = list_images(folder)
        images = image_table(pc.replace_substring_regex(found["id"], r"^.*/|\.[^./]*$", ""), found["path"])
        check_images(images, str(folder))
        return images
    labelled = folder.name == "train"
    table = _read(listing, "id", *(["landmark_id"] if labelled else []))
    ids = table["id"]
    levels = [pc.utf8_slice_codeunits(ids, start, start + 1) for start in range(3)]
    paths = pc.binary_join_element_wise(str(folder), *levels, pc.binary_join_element_wise(ids, "jpg", "."), "/")
    images = image_table(ids, paths, table["landmark_id"] if labelled else None)
    check_images(images, str(listing))
    if labelled and images["label"].null_count:
        photo = ids.filter(images["label"].is_null())[0]
        raise UserError(f"{listing}: '{photo}' has no landmark_id. Fill it in, or remove the row.")
    return images


def read_gldv2(root: Path) -> Data:
    notes: list[str] = []
    splits = {"train": _with_subsets(list_split(root / "train"), root, notes)}
    for folder, split in _SPLITS.items():
        if (root / folder).is_dir():
            splits[split] = list_split(root / folder)
        else:
            notes.append(f"{root} has no {folder}/ folder, so there is no {split} set to search.")

    solutions = root.glob("retrieval_solution*.csv") if "query" in splits else ()
    truth = max(solutions, key=lambda path: path.stem, default=None)  # the newest version
    if not truth and len(splits) == 3:
        notes.append(f"{root} has no retrieval_solution_v2.1.csv, so the search results cannot be scored.")
    return Data(None, join_splits(splits), truth=truth, is_gldv2=True, notes=tuple(notes))


def _read(path: Path, *columns: str) -> pa.Table:
    table = read_table(path)
    require_columns(table, columns, path)
    return table.select(columns)


def _with_subsets(train: pa.Table, root: Path, notes: list[str]) -> pa.Table:
    """Flag GLDv2c, the cleaned list, and GLDv2x, every training photo of its landmarks."""
    listing = root / "train_clean.csv"
    if listing.is_file():
        ids = pc.list_flatten(pc.ascii_split_whitespace(_read(listing, "images")["images"]))
        ids = pc.unique(ids.filter(pc.not_equal(ids, "")))
        clean = pc.is_in(train["id"], ids)
        if absent := len(ids) - pc.sum(clean).as_py():
            notes.append(f"{listing} lists {absent:,} photos that train.csv lacks. They are not used.")
    elif "url" in read_header(root / "train.csv"):
        return train
    else:
        clean = pa.repeat(True, len(train))
        notes.append(f"{root}: Kaggle's train.csv is the cleaned list, so 'clean' and 'extended' are both all of it.")
    extended = pc.is_in(train["label"], pc.unique(train["label"].filter(clean)))
    return train.append_column(f"{SUBSET_PREFIX}clean", clean).append_column(f"{SUBSET_PREFIX}extended", extended)
