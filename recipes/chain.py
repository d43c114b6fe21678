"""A re-ranking written as one string, such as `qe:k=3,alpha=3+diffuse+keep`. docs/reranking.md explains the steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from arcray.core.errors import UserError, check_choice


class _Setting(NamedTuple):
    default: float | None
    """None if it must be given."""
    low: float
    high: float
    whole: bool = False


def _count(default: int, high: int = 100) -> _Setting:
    return _Setting(default, 1, high, whole=True)


# In the order in which they run.
_STEPS: dict[str, dict[str, _Setting]] = {
    "none": {},
    "soft": {},
    "hard": {},
    "shortlist": {"k": _count(200, 2000)},
    "whiten": {"power": _Setting(0.25, 0, 0.5)},
    "dba": {"k": _count(2), "alpha": _Setting(3, 0, 32)},
    "qe": {"k": _count(3), "alpha": _Setting(3, 0, 32)},
    "diffuse": {"k": _count(5), "alpha": _Setting(4, 0, 32), "anchor": _Setting(0.1, 0.001, 1000)},
    "superglobal": {"k": _count(9), "beta": _Setting(0.15, 0, 10)},
    "labels": {
        "at": _Setting(None, -10, 10),
        "width": _Setting(0.05, 0.001, 10),
        "bonus": _Setting(0, 0, 10),
        "penalty": _Setting(0.2, 0, 10),
    },
    "keep": {"k": _count(2)},
    "hold": {"k": _count(10)},
    "match": {"above": _Setting(None, -1, 1)},
}
_ALONE = ("none", "soft", "hard")
_LABELLED = ("soft", "hard", "labels")


@dataclass(frozen=True)
class Chain:
    steps: Mapping[str, Mapping[str, float]]
    """Each step's settings, with the defaults filled in."""

    def __str__(self) -> str:
        """Settings are spelt out, so a stored chain keeps its meaning if a default changes."""
        words = [
            f"{name}:{','.join(f'{key}={value:.12g}' for key, value in settings.items())}" if settings else name
            for name, settings in self.steps.items()
        ]
        return "+".join(words if self.steps.keys() - {"match"} else ["none", *words])

    @property
    def needs_train(self) -> bool:
        return any(name in self.steps for name in _LABELLED)

    @property
    def reorders(self) -> bool:
        """Whether its ranking can differ from a plain search's."""
        return bool(self.steps.keys() - {"shortlist", "keep", "hold", "match"})

    @property
    def threshold(self) -> float | None:
        """A query whose best plain cosine is not above this has no match."""
        return self.steps["match"]["above"] if "match" in self.steps else None

    @property
    def shortlist(self) -> int:
        """How many of a query's results the steps may reorder."""
        return int(self.steps.get("shortlist", _settings("shortlist", ""))["k"])

    def without(self, *names: str) -> "Chain":
        return Chain({name: settings for name, settings in self.steps.items() if name not in names})

    def without_labels(self) -> "Chain":
        """What is left to do when there is no labelled set."""
        return self.without(*_LABELLED)


def parse_chain(text: str) -> Chain:
    """Steps are joined by `+`. Each is a name, and optionally `:` and settings `KEY=NUMBER` joined by commas."""
    parts = [part.partition(":") for part in text.split("+")]
    names = [name.strip() for name, _, _ in parts]
    for name in names:
        check_choice("re-ranking", name, _STEPS)
    ordered = [name for name in _STEPS if name in names]
    if ordered[0] in _ALONE and set(ordered[1:]) - {"match"}:
        raise UserError(f"In the re-ranking '{text}', {ordered[0]} cannot be joined with {ordered[1]}. Use one alone.")
    if names != ordered:
        raise UserError(f"In the re-ranking '{text}', give each step once, in the order {'+'.join(ordered)}.")
    steps = {name: _settings(name, given) for name, (_, _, given) in zip(names, parts, strict=True)}
    return Chain(steps).without("none")


def needs_train(rerank: str) -> bool:
    """Whether the re-ranking predicts labels from a labelled set."""
    return parse_chain(rerank).needs_train


def check_setting(text: str) -> str:
    """For the schema: `auto` or a chain, unchanged."""
    try:
        if "+" not in text and ":" not in text:
            check_choice("re-ranking", text, ["auto", *_STEPS])
        if text != "auto":
            parse_chain(text)
    except UserError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return text


def _settings(step: str, text: str) -> dict[str, float]:
    known, given = _STEPS[step], dict[str, float]()
    for pair in text.split(",") if text.strip() else ():
        key, _, number = (word.strip() for word in pair.partition("="))
        if key not in known or key in given:
            takes = f"{', '.join(known)}, each once" if known else "no settings"
            raise UserError(f"The re-ranking step {step} cannot take '{pair}'. It takes {takes}.")
        given[key] = _number(f"{step}:{key}", number, known[key])
    values = {}
    for key, setting in known.items():
        if (value := given.get(key, setting.default)) is None:
            raise UserError(f"The re-ranking step {step} needs a value, as in {step}:{key}=0.5.")
        values[key] = value
    return values


def _number(name: str, text: str, setting: _Setting) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not setting.low <= value <= setting.high or (setting.whole and not value.is_integer()):
        kind = "a whole number" if setting.whole else "a number"
        raise UserError(f"The re-ranking's {name} is '{text}'; it must be {kind} from {setting.low} to {setting.high}.")
    return value
