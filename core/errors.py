"""The errors that arcray raises on purpose."""

import difflib
from collections.abc import Collection, Iterable


class ArcrayError(Exception):
    """A job failed for a reason that its message explains in full. The command line exits 1."""


class UserError(ArcrayError):
    """The request cannot work as given; the message names the value and the fix. The command line exits 2."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence naming the option nearest to a misspelt `word`, or all the options if none is near."""
    known = sorted(options)
    near = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(known)}."


def check_choice(what: str, value: str, options: Collection[str]) -> None:
    if value not in options:
        raise UserError(f"Unknown {what} '{value}'. {suggest(value, options)}")
