"""Tiny models on disk, and their embeddings of fixed images."""

import numpy as np

from arcray.inference.embedder import open_model
from arcray.models.store import save_network
from tests.models.tiny import VIT, make, nudge, pixels


def arrays(sizes, count=3):
    return {size: pixels(size, count).permute(0, 2, 3, 1).numpy() for size in sizes}


def embed(model, count=3, **options):
    embedder = open_model(model, **options)
    return embedder.embed(arrays(embedder.sizes, count))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def stored(folder, backbone=VIT, *, tuned=None, **settings):
    """Networks with one `seed` share their neck; `tuned` seeds a change to the backbone alone."""
    network = make(backbone, **settings)
    if tuned is not None:
        nudge(network.backbone, tuned)
    save_network(network, folder)
    return folder
