"""What callers may see of a gallery. The server searches this view, so no route or filter can reach the rest."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError, suggest
from arcray.core.progress import say, visible
from arcray.retrieval.embeddings import Embeddings

_ALWAYS = ("id", "label")
_ABSOLUTE = r"^([/\\]|~[/\\]|[A-Za-z]:[/\\]|(s3|gs|file)://)"
_FOLDER_AND_NAME = r"(?s)^(?P<folder>.*[/\\])(?P<name>.*)$"


def public_view(gallery: Embeddings, columns: Sequence[str]) -> Embeddings:
    """The gallery with only its ids, its labels and the named `columns`, and with no absolute path for an id."""
    others = [name for name in gallery.columns if name not in (*_ALWAYS, "path")]
    named = {_column_named(name, others) for name in columns if name not in _ALWAYS}
    if hidden := [name for name in others if name not in named]:
        say(f"Callers cannot see or filter on {visible(', '.join(hidden)):.500}. To serve one, add --column NAME.")
    served = tuple(name for name in gallery.columns if name in _ALWAYS or name in named)
    return replace(gallery, ids=_without_folders(gallery.ids), columns=served)


def _column_named(name: str, columns: Sequence[str]) -> str:
    """The stored name of a column, which may be given as the table's header spells it."""
    stored = name if name in columns else re.sub(r"[\s_-]+", "_", name.strip().lower())
    if stored == "path":
        raise UserError("The server keeps its paths to itself. Leave out --column path.")
    if stored not in (*_ALWAYS, *columns):
        raise UserError(f"--column is '{name}', which the gallery lacks. {suggest(name, [*_ALWAYS, *columns])}")
    return stored


def _without_folders(ids: pa.Array) -> pa.Array:
    """Replace the folder in each id that is an absolute path with its digest, which keeps ids distinct and stable."""
    absolute = pc.match_substring_regex(ids, _ABSOLUTE)
    if not pc.any(absolute).as_py():
        return ids
    parts = pc.extract_regex(ids.filter(absolute), _FOLDER_AND_NAME)
    folders = parts.field("folder").dictionary_encode()
    digests = [hashlib.sha256(folder.encode()).hexdigest()[:16] for folder in folders.dictionary.to_pylist()]
    served = pc.binary_join_element_wise(pa.array(digests).take(folders.indices), parts.field("name"), "/")
    say(
        f"{len(served):,} ids are absolute paths, so callers get them without their folders, such as "
        f"'{visible(served[0])}'. To choose the ids, embed a table with an id column."
    )
    return pc.replace_with_mask(ids, absolute, served.cast(ids.type))
