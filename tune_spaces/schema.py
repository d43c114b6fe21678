"""The typed form of a space file."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from arcray.recipes.schema import Count, Description, Positive, Section

MAX_TRIALS = 1000
MAX_PARAMETERS = MAX_CHOICES = 50


class Parameter(Section):
    choices: Annotated[list[JsonValue], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    low: float | None = None
    high: float | None = None
    step: Positive | None = None
    log: bool = False
    """Draw the logarithm evenly."""
    relative: bool = False
    """The values are multiples of the base recipe's, in each stage its own."""

    @model_validator(mode="before")
    @classmethod
    def _list_of_choices(cls, value: object) -> object:
        if not isinstance(value, list | dict):
            raise ValueError(f"{value!r:.80} is neither a list of choices nor a range such as {{low: 0, high: 1}}")
        return {"choices": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.step or self.log:
                raise ValueError("give choices or a range, not both")
            if self.relative and not all(type(choice) in (int, float) for choice in self.choices):
                raise ValueError("relative choices must be numbers")
        elif self.low is None or self.high is None:
            raise ValueError("a range needs both low and high")
        elif self.low >= self.high:
            raise ValueError(f"low {self.low:g} must be below high {self.high:g}")
        elif self.log and self.low <= 0:
            raise ValueError(f"a log range must start above 0, not at {self.low:g}")
        elif self.step and (self.log or not self.covers(self.high)):
            raise ValueError(f"step {self.step:g} must lead from low to high in even steps, without log")
        return self

    def covers(self, value: float) -> bool:
        """Whether a range can give this value."""
        if self.low is None or self.high is None or not self.low <= value <= self.high:
            return False
        return not self.step or abs(math.remainder(value - self.low, self.step)) < 1e-9 * self.step


class SpaceFile(Section):
    description: Description = ""
    base: Any = "default"
    """A recipe's name or file, or its settings."""
    parameters: Annotated[dict[str, Parameter], Field(min_length=1, max_length=MAX_PARAMETERS)]
    """By recipe key, as `--set` spells it."""
    metric: str = "map@100"
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 20
    minutes: Positive | None = None
    classes: Annotated[int, Field(ge=4)] | None = None
    """Search on this many classes of each data set."""
    grace_epochs: Count = 2
    """The worse half of the trials stops after this many epochs, and again after twice as many, and so on."""
    keep: Annotated[int, Field(ge=0)] = 3
    """How many of the best trials keep their checkpoints."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Of the sampler and the choice of classes."""
