"""A network's stages and their curves, read back from its TensorBoard events and `training.json`."""

import struct
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from arcray.core.storage import Location, list_files
from arcray.retrieval.arrays import Floats

_POINTS = 160
_HEADER, _CHECKSUM = struct.Struct("<QI"), 4
_SPEED = "step/images_per_second"
# The fields of TensorBoard's event.proto that are read. tensorboardX has them too, but takes seconds to import torch.
_EVENT_FIELDS = """
name: "event"
message_type { name: "Event"
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "summary" number: 5 type_name: "Summary" }
  field { name: "session_log" number: 7 type: TYPE_BYTES } }
message_type { name: "Summary" field { name: "value" number: 1 type_name: "Value" label: LABEL_REPEATED } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_STRING }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT } }
"""


class Curve(NamedTuple):
    x: Floats
    """The share of the stage that is done."""
    y: Floats


@dataclass(frozen=True)
class Stage:
    name: str
    settings: Mapping[str, Any]
    epochs: int
    steps: int
    """0 if the events were deleted, which leaves only each epoch's figures."""
    seconds: float
    curves: dict[str, Curve]
    """By the name in `training.json`, or `step/` and a figure of each step."""
    summary: Mapping[str, float]
    """Each figure's last value, but the mean over time of the speed and of the share of waiting."""
    skipped_steps: int


def read_stages(folder: Location, recipe: Mapping[str, Any], training: Mapping[str, Any]) -> list[Stage]:
    """The stages that have begun, in the recipe's order."""
    logs = folder / "logs" / "tensorboard"
    files, stages = [name for name in list_files(logs) if "tfevents" in name], []
    for name, settings in recipe.get("stages", {}).items():
        own = [logs / file for file in files if file.startswith(f"{name}/")]
        stage = _stage(name, settings, own, training.get("stages", {}).get(name, {}))
        stages += [stage] if stage.curves else []
    return stages


def _stage(name: str, settings: Mapping[str, Any], files: Sequence[Location], record: Mapping[str, Any]) -> Stage:
    logged = _scalars(files)
    steps = max((int(each.x[-1]) for each in logged.values()), default=0)
    whole = {tag.replace("_at_", "@"): Curve(x / steps, y) for tag, (x, y) in logged.items()}
    if epochs := record.get("epochs"):
        for key in dict.fromkeys(key for epoch in epochs for key in epoch):
            points = [(epoch["epoch"] / len(epochs), epoch[key]) for epoch in epochs if key in epoch]
            whole[key] = Curve(*np.array(points, float).T)
    summary, seconds = {key: float(curve.y[-1]) for key, curve in whole.items()}, 0.0
    if _SPEED in logged and (speed := logged[_SPEED]).y.any():
        images, timed = np.diff(speed.x, prepend=0) * settings["batch_size"], speed.y > 0
        spans = images[timed] / speed.y[timed]
        seconds = float(spans.sum())
        summary[_SPEED] = float(images[timed].sum() / seconds)
        waits = logged.get("step/feed_wait", Curve(speed.x, np.zeros(len(speed.x))))
        summary["step/feed_wait"] = float(np.average(np.interp(speed.x[timed], *waits), weights=spans))
        # Speeds are averaged over time, so it is the seconds for each image that are thinned.
        pace = _thinned(Curve(speed.x[timed] / steps, 1 / speed.y[timed]))
        whole[_SPEED] = Curve(pace.x, 1 / pace.y)
    curves = {key: _thinned(curve) for key, curve in whole.items()}
    return Stage(
        name, settings, int(summary.get("epoch", 0)), steps, seconds, curves, summary, record.get("skipped_steps", 0)
    )


def _thinned(curve: Curve) -> Curve:
    """The means of runs of neighbouring points."""
    if len(curve.x) <= _POINTS:
        return curve
    runs = np.arange(len(curve.x)) * _POINTS // len(curve.x)
    return Curve(*(np.bincount(runs, values) / np.bincount(runs) for values in curve))


def _scalars(files: Sequence[Location]) -> dict[str, Curve]:
    """Each tag's finite values by step. `files` are oldest first; a resumed run replaces the steps that it redoes."""
    found: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    for file in files:
        for event in _events(file.read_bytes()):
            for value in event.summary.value:
                steps, values = found[value.tag]
                steps.append(event.step)
                values.append(value.simple_value)
            if event.HasField("session_log"):
                for steps, values in found.values():
                    redone = bisect_left(steps, event.step)
                    del steps[redone:], values[redone:]
    curves = {tag: (np.array(pair), np.isfinite(pair[1])) for tag, pair in found.items()}
    return {tag: Curve(*points[:, finite]) for tag, (points, finite) in curves.items() if finite.any()}


def _events(data: bytes) -> Iterator[Any]:
    """Of a TFRecord file, up to a record that a kill or a full disk tore. The one object is filled anew each time."""
    fields = text_format.Parse(_EVENT_FIELDS, descriptor_pb2.FileDescriptorProto())
    at, event = 0, message_factory.GetMessages([fields])["Event"]()
    with suppress(DecodeError):
        while (start := at + _HEADER.size) <= len(data):
            stop = start + _HEADER.unpack_from(data, at)[0]
            if (at := stop + _CHECKSUM) <= len(data):
                event.ParseFromString(data[start:stop])
                yield event
