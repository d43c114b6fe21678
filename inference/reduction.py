"""Training-free linear maps to a narrower embedding. `write_mapped` stores one with its model."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcray.core.errors import UserError

Vectors = NDArray[np.floating]


class LinearMap(NamedTuple):
    """v -> matrix @ v + bias, with `matrix` of shape outputs x inputs."""

    matrix: NDArray[np.float32]
    bias: NDArray[np.float32]


def linear_map(matrix: Vectors, bias: Vectors | None = None) -> LinearMap:
    bias = np.zeros(len(matrix)) if bias is None else bias
    return LinearMap(np.array(matrix, np.float32, order="C"), np.array(bias, np.float32))


def group_average(width: int, dim: int, entries: int | None = None) -> LinearMap:
    """Each output is the mean of one run of neighbouring entries, or of only that run's first `entries`."""
    _require_narrower(width, dim)
    if entries is not None and not 1 <= entries <= width // dim:
        raise UserError(f"Cannot average {entries} entries of groups of {width // dim}. Give 1 to {width // dim}.")
    matrix = np.zeros((dim, width))
    for row, group in zip(matrix, np.array_split(np.arange(width), dim), strict=True):
        row[group[:entries]] = 1 / len(group[:entries])
    return linear_map(matrix)


def random_projection(width: int, dim: int, seed: int) -> LinearMap:
    """Random orthonormal rows, which distort angles less than independent ones."""
    _require_narrower(width, dim)
    basis, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, dim)))
    return linear_map(basis.T)


def pca(vectors: Vectors, dim: int) -> LinearMap:
    """Centre, then keep the `dim` directions in which `vectors` (N x width) vary most."""
    _require_narrower(vectors.shape[1], dim)
    if len(vectors) <= dim:
        raise UserError(f"PCA to {dim} dimensions needs more than {dim} images, and has {len(vectors)}. Give more.")
    _, directions = np.linalg.eigh(np.atleast_2d(np.cov(vectors, rowvar=False)))
    matrix = directions[:, ::-1][:, :dim].T
    return linear_map(matrix, -matrix @ vectors.mean(0, dtype=np.float64))


def _require_narrower(width: int, dim: int) -> None:
    if not 1 <= dim <= width:
        raise UserError(f"Cannot reduce {width} dimensions to {dim}. Give 1 to {width}.")
