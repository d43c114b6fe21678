"""The linear map G that takes one model's embeddings into another's space, in closed form.

Row i of `source` and of `target` is the same image under the two models. G @ source[i] approaches target[i].
"""

import numpy as np

from arcray.core.errors import UserError
from arcray.inference.reduction import LinearMap, Vectors, linear_map


def procrustes(source: Vectors, target: Vectors) -> LinearMap:
    """The best rotation: U Vᵀ from the SVD of Σ target sourceᵀ. At equal widths it keeps the source's own ranking."""
    _require_pairs(source, target)
    u, _, vt = np.linalg.svd(target.T.astype(np.float64) @ source, full_matrices=False)
    return linear_map(u @ vt)


def least_squares(source: Vectors, target: Vectors) -> LinearMap:
    """The linear map with the smallest squared error."""
    _require_pairs(source, target)
    return linear_map(np.linalg.lstsq(source.astype(np.float64), target)[0].T)


def _require_pairs(source: Vectors, target: Vectors) -> None:
    if len(source) != len(target):
        raise UserError(
            f"Alignment got {len(source)} and {len(target)} vectors. Embed the same images with each model."
        )
    if len(source) < source.shape[1]:
        raise UserError(f"{len(source)} images cannot align {source.shape[1]} dimensions. Give at least as many.")
