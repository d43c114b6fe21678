"""The line under a report's title: the network and the data that the run really used."""

from collections.abc import Iterator, Mapping
from typing import Any

from arcray.web.report_run import Run

_MOST_NAMED = 5


def summary(run: Run) -> str:
    """From what the run stored. A recipe's own description is not used, since --set and --data can outdate it."""
    return " ".join([f"{_network(run)}{_training(run)}.", *_searches(run)])


def _network(run: Run) -> str:
    if members := run.recipe.get("members"):
        return f"An ensemble of {_counted(len(members), 'model')}"
    model = run.recipe.get("model", {})
    name = " on ".join(filter(None, (model.get("backbone"), model.get("cnn")))) or "A network"
    if run.recipe.get("init"):
        return f"{name} from an earlier model"
    if model.get("weights"):
        return f"{name} from a file of weights"
    return name if model.get("pretrained", True) else f"{name} from random weights"


def _training(run: Run) -> str:
    """An ensemble's members are all given the same data."""
    data = next((each.training["data"] for each in run.networks.values() if "data" in each.training), None)
    if not data:
        return ""
    sets = [_data_set(each) for each in data[:_MOST_NAMED]]
    more = f"; and {_counted(len(data) - _MOST_NAMED, 'more set')}" if len(data) > _MOST_NAMED else ""
    return f", trained on {'; '.join(sets)}{more}"


def _data_set(described: Mapping[str, Any]) -> str:
    size = f"{_counted(described['photos'], 'photo')} of {described['classes']:,} classes"
    return f"{size} in {described['name']}" if described["name"] else size


def _searches(run: Run) -> Iterator[str]:
    if len(run.searches) > 1:
        yield f"Searched in {len(run.searches):,} data sets."
    elif run.searches and (queries := run.searches[0].queries):
        gallery = run.searches[0].gallery or queries
        yield f"Searched in a gallery of {_counted(gallery.count, 'photo')}."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
