"""The Google Universal Image Embedding submission: a zip that holds one TorchScript model."""

import io
import math
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit._serialization import load, save  # torch 2.16 has them under no public name
from torch.jit._trace import trace
from torch.overrides import TorchFunctionMode

from arcray.core.errors import UserError
from arcray.core.storage import Location, atomic_file
from arcray.inference.embedder import Embedder
from arcray.inference.export import EXAMPLE_SHAPE, AnySize, check_export, recording

_MAX_DIM = 64
_MEMBER = "saved_model.pt"


def export_guie(embedder: Embedder, out_zip: Location) -> None:
    """Write `saved_model.pt`, from uint8 N x 3 x H x W of any size to unit N x `dim`, once it matches `embedder`."""
    if embedder.dim > _MAX_DIM:
        raise UserError(
            f"The model has {embedder.dim} dimensions and the competition allows {_MAX_DIM}. "
            f"Reduce it first, or train with model.dim={_MAX_DIM}."
        )
    with recording("guie"):
        # TorchScript is deprecated, but it is the format. Shapes after the resize are constant, as tracing assumes.
        saved = _trace(AnySize(embedder))
        check_export(load(io.BytesIO(saved)), embedder)
    with atomic_file(out_zip) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_MEMBER, saved)


class _OldOperators(TorchFunctionMode):
    """Spells out the operators that are new or changed since PyTorch 1.11, which the competition runs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        older: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: _attend, F.gelu: _gelu, F.pad: _pad}
        return older.get(func, func)(*args, **kwargs or {})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    scores = query * (scale or int(query.shape[-1]) ** -0.5) @ key.transpose(-2, -1)
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """One `gelu` in the graph would raise the file's format version to one that 1.11 refuses."""
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _pad(tensor: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        return F.pad(tensor, pad, mode)
    return torch.constant_pad_nd(tensor, [int(side) for side in pad], value or 0)


def _trace(model: AnySize) -> bytes:
    file = io.BytesIO()
    with _OldOperators():
        traced = trace(model, torch.zeros(EXAMPLE_SHAPE, dtype=torch.uint8), check_trace=False)
    save(traced, file)
    return file.getvalue()
