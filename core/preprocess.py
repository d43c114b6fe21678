"""The preprocessing record that travels with a model's weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocess:
    """Evaluation resizes an RGB image to `size` x `size` (bilinear, antialiased), then takes (x / 255 - mean) / std."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
