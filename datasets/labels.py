"""Labels that come from folders' names, and labels that are probably one class written in two ways."""

import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import check_choice
from arcray.datasets.remarks import Remarks
from arcray.datasets.splits import SPLIT_NAMES


def folders_of(names: pa.Array) -> pa.Array:
    """The folder of each relative path; null at the top."""
    return pc.struct_field(pc.extract_regex(names, r"(?s)^(?P<folder>.*)/"), "folder")


def last_part(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"(?s)^.*/", "")


def folder_labels(folders: pa.Array, choice: str | None, where: str, remarks: Remarks) -> pa.Array:
    """Each photo's label, given its folder's path: that folder's name, or with the choice `apart`, the whole path.

    Without a choice, folders of one split that share a name raise a question. `acme/1001` and `bolt/1001` are two
    products, `day1/mug` and `day2/mug` are one, and nothing in the names tells which. Across splits they get a note.
    """
    if choice is not None:
        check_choice("#folders", choice, ("merge", "apart"))
    distinct = pc.unique(folders).drop_null()
    labels: list[str] = []
    first: dict[tuple[str, ...], str] = {}
    first_anywhere: dict[str, tuple[str, str]] = {}
    clash = across_splits = None
    for folder in distinct.to_pylist():
        *above, name = folder.split("/")
        splits = [part for part in above if part.lower() in SPLIT_NAMES]
        whole = "/".join([*(part for part in above if part not in splits), name])
        labels.append(whole if choice == "apart" else name)
        if (other := first.setdefault((*splits, name), folder)) != folder:
            clash = clash or f"'{other}' and '{folder}'"
        other_whole, other = first_anywhere.setdefault(name, (whole, folder))
        if other_whole != whole:
            across_splits = across_splits or f"'{other}' and '{folder}'"
    advice = (
        f"Give '{where}#folders=apart' to label photos by their whole folder path, or '{where}#folders=merge' if they "
        "are one class."
    )
    if clash and choice is None:
        remarks.questions.append(f"{where}: folders with the same name, such as {clash}, would be one class. {advice}")
    elif across_splits and choice is None:
        remarks.notes.append(f"{where}: folders such as {across_splits} are taken for one class. {advice}")
    return pa.array(labels, pa.string()).take(pc.index_in(folders, distinct))


def similar_labels(labels: pa.ChunkedArray, where: str) -> list[str]:
    """A note if some labels differ only by case, by spaces or by Unicode form."""
    written = pc.unique(labels).drop_null()
    plain = pc.utf8_lower(pc.utf8_normalize(written, "NFKD"))
    plain = pc.utf8_trim_whitespace(pc.replace_substring_regex(plain, r"\s+", " "))
    plain = pc.replace_substring_regex(plain, r"[\p{Cf}\p{Cc}]", "")  # such as a zero-width space
    counts = pc.value_counts(plain)
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(shared):
        return []
    example = written.filter(pc.equal(plain, shared[0])).to_pylist()[:2]
    return [
        f"{where}: {len(shared):,} label(s) are written in ways that differ only by case, spaces or Unicode form, such "
        f"as {' and '.join(map(ascii, example))}. Each way is a class of its own: rename them if they are one."
    ]
