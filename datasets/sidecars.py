"""Labels in a small file beside each photo, such as `0001.cls` or `0001.json` beside `0001.jpg`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from arcray.core.tables import LABEL_HEADERS, header_key

LABEL_SUFFIXES = (".cls", ".label", ".json")
SIDECAR_SUFFIXES = (*LABEL_SUFFIXES, ".txt", ".xml")
SIDECAR_BYTES = 2**20
LABEL_FIELDS = tuple(map(header_key, ("label", "cls", *LABEL_HEADERS)))
VAGUE_FIELDS = ("target", "category")  # as often a coarse group as a class
PLAIN_FIELDS = tuple(field for field in LABEL_FIELDS if field not in VAGUE_FIELDS)


def label_fields(field: str | None) -> tuple[str, ...]:
    """The one that the user named, or the usual ones."""
    return LABEL_FIELDS if field is None else (header_key(field),)


def sample_key(name: str) -> str:
    """WebDataset's files of one sample agree up to the first dot of their base name."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def stem_of(sidecar: str) -> str:
    return sidecar.rpartition(".")[0]


def stems(image: str) -> Iterator[str]:
    """What an image's sidecar may be called without its extension, closest first: `a.1.jpg`, `a.1` and `a`."""
    yield image
    while "." in image.rpartition("/")[2]:
        image = stem_of(image)
        yield image


def label_in(name: str, content: bytes, fields: Sequence[str]) -> str | None:
    """The label in the sidecar `name`: a `.cls` file's text if `cls` is among the `fields`, or a field of a `.json`."""
    if "cls" in fields and name.lower().endswith((".cls", ".label")):
        return content.decode("utf-8-sig", "backslashreplace").strip()
    if name.lower().endswith(".json"):
        with suppress(ValueError, RecursionError):
            found = json.loads(content, parse_int=str, parse_float=str)
            if isinstance(found, dict):
                texts = {header_key(key): value for key, value in found.items() if isinstance(value, str)}
                label = next((texts[key] for key in fields if key in texts), None)
                return label and label.encode(errors="backslashreplace").decode()  # JSON allows half a character
    return None


def sidecar_labels(images: Sequence[str], sidecars: Mapping[str, str | None]) -> list[str | None]:
    """Each image's label, given the label in each sidecar. Names may hold dots, as `2023.05.01.jpg` does."""
    json_first = sorted(sidecars.items(), key=lambda item: not item[0].lower().endswith(".json"))
    by_stem = {stem_of(name): label for name, label in json_first if label}  # so a `.cls` overrules a `.json`
    found = [next((by_stem[stem] for stem in stems(image) if stem in by_stem), None) for image in images]
    if all(found) or not by_stem:
        return found
    # `a.meta.json` belongs to `a.jpg`, but `2023.05.01.cls` never to `2023.05.02.jpg`.
    claimed = {stem for image in images for stem in stems(image)}
    by_key = {sample_key(stem): label for stem, label in by_stem.items() if stem not in claimed}
    photos = Counter(map(sample_key, images))
    return [
        label or (by_key.get(key) if photos[key] == 1 else None)
        for label, key in zip(found, map(sample_key, images), strict=True)
    ]
