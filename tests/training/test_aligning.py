import numpy as np
import pyarrow as pa
import pytest
import torch

from arcray.core.errors import UserError
from arcray.models.head_store import save_head
from arcray.recipes.schema import Loss
from arcray.training.aligning import train_alignment, with_centres


def test_the_trained_map_sends_photos_to_their_class_centres(tmp_path):
    random, names = np.random.default_rng(0), pa.array(list("abcdefghijkl"))
    centres, classes = np.linalg.qr(random.normal(size=(16, 12)))[0].T.astype(np.float32), np.arange(240) % 12
    save_head(tmp_path, names, {"centres": torch.from_numpy(centres[:, None].copy())})
    vectors = (centres[classes] + 0.1 * random.normal(size=(240, 16))) @ random.normal(size=(16, 24))
    vectors, loss = vectors.astype(np.float32), Loss(sub_centers=1, scale=30.0)
    matrix, _ = train_alignment(vectors[:180], names.take(classes[:180]), tmp_path, loss, 16, seed=0)
    assert ((vectors[180:] @ matrix.T @ centres.T).argmax(1) == classes[180:]).all()
    with pytest.raises(UserError, match="names included"):
        with_centres(pa.table({"label": ["shop/a"]}), tmp_path)
