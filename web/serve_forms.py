"""What the API takes and gives. Each field's docstring is its entry in the OpenAPI document."""

from typing import Annotated

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field

MAX_RESULTS = 1000


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class FileForm(Shape):
    file: UploadFile
    """The photo."""


class PhotoForm(FileForm):
    box: str | None = None
    """The part to use: left,top,right,bottom in pixels of the upright photo."""


class SearchForm(PhotoForm):
    file: UploadFile | None = None  # type: ignore[assignment]
    """The photo, unless id is given."""
    id: str | None = None
    """A gallery image to search from, by its stored vector. It is among its own matches."""
    k: Annotated[int, Field(ge=1, le=MAX_RESULTS)] = 10
    """The most matches to give, up to 1,000."""
    one_per_label: bool = False
    """Give only the best match of each label."""
    where: Annotated[list[str], Field(max_length=100)] = []
    """COLUMN=VALUE that a match must have. It repeats, and values of one column are alternatives."""
    no_match: bool = False
    """Give no matches if the nearest image is below the model's calibrated threshold."""
    min_score: float | None = None
    """Leave out the matches that score less."""


class Match(Shape):
    rank: int
    """From 1."""
    id: str
    """The gallery image's id."""
    score: float
    """The cosine, or the re-ranking's score."""
    label: str | None
    """Null if the image has none."""
    columns: dict[str, str | None]
    """The other columns that the server was started with."""


class Matches(Shape):
    matches: list[Match]
    """Best first. Empty if nothing matches."""
    rerank: str
    """The re-ranking that was applied, or none."""
    milliseconds: float
    """From the end of the upload to the answer."""


class Embedding(Shape):
    embedding: list[float]
    """A unit vector."""
    model: str
    """The model's fingerprint. Compare only vectors that have the same."""


class Recognised(Shape):
    label: str
    """The label that the nearest gallery images vote for."""
    confidence: float
    """The summed cosines of the voters that agree."""


class Example(Shape):
    id: str
    """A gallery image's id."""
    label: str | None
    """Null if the image has none."""


class Info(Shape):
    model: str
    """The model's fingerprint."""
    dim: int
    """Values in an embedding."""
    images: int
    """Images in the gallery."""
    labels: int
    """Different labels in the gallery."""
    columns: dict[str, list[str]]
    """The columns to filter on, each with up to 500 of its commonest values."""
    rerank: str
    """The re-ranking that searches apply, or none."""
    threshold: float | None
    """The cosine that no_match applies. Null if there is none."""
    upload_bytes: int
    """The largest file that is accepted."""
    examples: list[Example]
    """A few images from all over the gallery."""
