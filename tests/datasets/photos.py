"""Small seeded photos and data sets for the tests."""

import numpy as np
import pyarrow as pa
from PIL import Image

from arcray.datasets.manifest import Data, image_table, join_splits
from arcray.recipes.schema import Recipe, Stage, Validation


def picture(seed, size=(48, 36), detail=6):
    """A smooth random picture, unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(256, size=(detail, detail, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return str(path)


def write_photos(root, names):
    return [save(picture(seed), root / name, format="JPEG") for seed, name in enumerate(names)]


def class_names(sizes, prefix=""):
    return [f"{prefix}c{label:03}/{photo:03}.jpg" for label, size in enumerate(sizes) for photo in range(size)]


def training_set(sizes, root=None, name=None, clean=None):
    """Classes of these sizes, all for training. The files exist only if `root` is given."""
    ids = class_names(sizes)
    paths = write_photos(root, ids) if root else [f"/absent/{photo}" for photo in ids]
    table = image_table(pa.array(ids), pa.array(paths), pa.array([photo.split("/")[0] for photo in ids]))
    if clean is not None:
        table = table.append_column("subset:clean", pa.array(np.arange(len(ids)) < clean))
    return Data(name, join_splits({"train": table}))


def recipe(data=None, seed=0, **validation):
    return Recipe(seed=seed, stages={"only": Stage(data=data or {})}, validation=Validation(**validation))
