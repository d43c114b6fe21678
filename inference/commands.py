"""`arcray ensemble` and `arcray export`, which need no cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from arcray.core.errors import UserError, check_choice
from arcray.core.storage import Location, PathLike, check_writable, locate
from arcray.inference.embedder import open_model
from arcray.inference.ensemble import agreed_rerank, write_ensemble
from arcray.inference.export import export_onnx, export_pt2
from arcray.inference.export_guie import export_guie
from arcray.recipes.schema import Combine

# Each format's suffix, its writer, and bytes that our own exports have near their end.
_EXPORTS = {
    "pt2": (".pt2", export_pt2, b"/extra/fingerprint"),
    "onnx": (".onnx", export_onnx, b"\x0bfingerprint\x12\x18"),
    "guie": (".zip", export_guie, b"/__torch__/arcray/"),
}
_END_BYTES = 2**22


def ensemble(
    models: Sequence[PathLike], *, out: PathLike, weights: Sequence[float] | None = None, combine: Combine = "concat"
) -> Location:
    """Join finished models into the model folder `out`."""
    check_choice("way to combine", combine, get_args(Combine))
    write_ensemble(models, locate(out), weights=weights, combine=combine, rerank=agreed_rerank(models))
    return locate(out)


def export(
    model: str | Path, *, format: str, out: PathLike, size: int | None = None, scales: Sequence[float] = (1.0,)
) -> Location:
    """Write `model` as a file that runs without arcray, from uint8 N x 3 x H x W to unit vectors.

    `format` is `pt2`, `onnx`, or `guie` for the 2022 competition's `submission.zip`. `size` and `scales` are `embed`'s.
    """
    check_choice("format", format, _EXPORTS)
    (suffix, write, mark), path = _EXPORTS[format], locate(out)
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"--out {out} must name a {suffix} file, such as model{suffix}.")
    if path.exists() and not _is_export(path, mark):
        raise UserError(f"{path} exists and is not an export of arcray's, so it stays as it is. Choose another --out.")
    check_writable(path)
    write(open_model(model, size=size, scales=scales), path)
    return path


def _is_export(file: Location, mark: bytes) -> bool:
    size = file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(max(0, size - _END_BYTES))
        return not size or mark in stream.read()
