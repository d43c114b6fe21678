"""Creating timm models by name, so that a wrong name or a bad weight is an error."""

import logging
import sys
from typing import Any

import timm
import torch
from timm.models import load_checkpoint, model_entrypoint, split_model_name_tag

from arcray.core.errors import ArcrayError, UserError, suggest
from arcray.core.storage import local_copy, locate


def create(name: str, *, download: bool, file: str | None = None, drop_path: float = 0.0, **options: Any) -> Any:
    """The model `timm:NAME` without its classifier. Its weights come from `file`, else the hub, else at random."""
    source, _, model = name.partition(":")
    if source != "timm":
        raise UserError(f"'{name}' is not a timm model. Write it as timm:NAME.")
    known = timm.list_pretrained() if "." in model else timm.list_models()
    if model not in known and not _is_untrained_tag(model):
        raise UserError(f"timm has no model '{model}'. {suggest(model, known)}")
    logging.getLogger("timm.models._builder").addFilter(_is_news)
    try:
        if file is None:
            return _create(model, drop_path, pretrained=download, **options)
        with local_copy(locate(file)) as path:
            whole = _create(model, drop_path)
            _load_strictly(whole, str(path))
            if not options:
                return whole
            return _create(model, drop_path, pretrained=True, pretrained_cfg_overlay={"file": str(path)}, **options)
    except ArcrayError:
        raise
    except Exception as error:  # the hub client, the file readers and timm itself share no narrower class
        if file is not None:
            raise UserError(f"Cannot load {file} into {name}: {error}. Give that model's weights.") from error
        fix = (
            "Check the name and the connection, or give the backbone a file as model.weights"
            if download
            else "Choose another"
        )
        raise UserError(f"Cannot create {name}: {error}. {fix}.") from error


def at_input_size(body: Any, size: int) -> Any:
    """A model from `create` that timm builds for one input size, built again for another with the same weights.

    It shares each tensor whose shape stays the same. Tables of positions are resized as timm does for published ones.
    """
    model, drop_path, options = body.arcray_arguments
    learnt = body.state_dict(keep_vars=True)
    device = next(body.parameters()).device
    with torch.random.fork_rng(devices=[]), torch.device("meta" if device.type == "meta" else "cpu"):
        resized = _create(model, drop_path, **options | {"img_size": size}).to(device)
    shapes = {name: tensor.shape for name, tensor in resized.state_dict().items()}
    tables = {name: tensor.detach() for name, tensor in learnt.items() if tensor.shape != shapes.get(name)}
    convert = getattr(
        sys.modules[model_entrypoint(split_model_name_tag(model)[0]).__module__], "checkpoint_filter_fn", None
    )
    if tables and convert:
        learnt |= {name: table.contiguous() for name, table in convert(tables, resized).items()}
    result = resized.load_state_dict(learnt, strict=False, assign=True)
    if result.unexpected_keys:
        raise ValueError(f"{result.unexpected_keys[0]} has no place at {size} px")
    for name in result.missing_keys:  # `body` was rid of these, which nothing reads
        owner, _, leaf = name.rpartition(".")
        if getattr(body.get_submodule(owner), leaf) is not None:
            raise ValueError(f"{name} has no weights at {size} px")
        setattr(resized.get_submodule(owner), leaf, None)
    return resized.train(body.training)


def description(body: Any) -> dict[str, Any]:
    """The input size and normalisation that a model's weights were published with."""
    published = body.pretrained_cfg
    return {"size": published["input_size"][-1], "mean": published["mean"], "std": published["std"]}


def _is_news(record: logging.LogRecord) -> bool:
    """A model built without its last layers is meant to leave their published weights unused."""
    return not record.getMessage().startswith("Unexpected keys")


def _is_untrained_tag(model: str) -> bool:
    return model.endswith(".untrained") and timm.is_model(model)


def _create(model: str, drop_path: float, **options: Any) -> Any:
    try:
        # Passed even when zero, since some models default to more.
        body = timm.create_model(model, num_classes=0, drop_path_rate=drop_path, **options)
    except TypeError as error:
        if "drop_path_rate" not in str(error):
            raise
        if drop_path:
            raise UserError(f"timm:{model} has no stochastic depth. Set drop_path to 0, not {drop_path}.") from error
        body = timm.create_model(model, num_classes=0, **options)
    shaping = {name: value for name, value in options.items() if not name.startswith("pretrained")}
    body.arcray_arguments = model, drop_path, shaping  # type: ignore[assignment]
    return body


def _load_strictly(body: Any, path: str) -> None:
    """timm's own loader only logs missing weights once the classifier is dropped."""
    convert = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)
    result = load_checkpoint(body, path, strict=False, filter_fn=convert)
    classifier = body.pretrained_cfg["classifier"]
    extra = [key for key in result.unexpected_keys if not key.startswith(classifier)]
    if result.missing_keys or extra:
        first = (result.missing_keys + extra)[0]
        raise ValueError(f"it lacks {len(result.missing_keys)} tensors and has {len(extra)} too many, such as {first}")
