"""The albumentations transforms that a recipe lists. No other module imports that library."""

import inspect
import os
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from arcray.core.errors import UserError, suggest
from arcray.datasets.decode import Pixels
from arcray.recipes.schema import Transform


class Pipeline:
    """Transforms in order, each drawing from the generator that it is given."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._steps = [(transform.name, _build(transform)) for transform in transforms]

    def __call__(self, image: Pixels, rng: np.random.Generator, *, force: bool = False) -> Pixels:
        """Transform a uint8 S x S x 3 image. `force` applies every step, whatever its probability."""
        for name, step in self._steps:
            # albumentations' own seeding gives every step the same stream, so their coin flips would agree.
            step.set_random_state(rng, random.Random(int(rng.integers(2**63))))
            try:
                result = step(image=image, force_apply=force)["image"]
            except Exception as error:  # the library checks most arguments only by tripping over them
                raise UserError(f"augment.transforms: {name} fails on a {len(image)} px image: {error}") from error
            if result.shape != image.shape or result.dtype != image.dtype:
                raise UserError(
                    f"augment.transforms: {name} turns uint8 {image.shape} into {result.dtype} {result.shape}. "
                    "Remove it: the stage sets the size, and the model normalises the pixels."
                )
            image = result
        return image


def _build(transform: Transform) -> Any:
    # The import is slow, and without this variable it asks the network for a newer version.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    known = {
        name: kind
        for name, kind in vars(albumentations).items()
        if inspect.isclass(kind) and issubclass(kind, albumentations.BasicTransform)
    }
    name = transform.name
    if name not in known:
        raise UserError(f"augment.transforms: '{name}' is not an albumentations transform. {suggest(name, known)}")
    # The library only warns of an argument that it does not know, and then runs with its default.
    parameters = set(inspect.signature(known[name].__init__).parameters) - {"self"}
    for argument in transform.args:
        if argument not in parameters:
            raise UserError(f"augment.transforms: {name} has no argument '{argument}'. {suggest(argument, parameters)}")
    try:
        return known[name](**transform.args)
    except (TypeError, ValueError) as error:
        cause = error.__cause__ or error
        problem = str(cause)
        if isinstance(cause, pydantic.ValidationError):
            problem = "; ".join(" ".join([*map(str, item["loc"][:1]), item["msg"]]) for item in cause.errors())
        raise UserError(f"augment.transforms: {name} cannot take {transform.args}: {problem}") from error
