"""The split that a shard's name gives, such as `train-00000-of-00004.parquet` or `val/0007.tar`."""

import re
from collections.abc import Sequence

from arcray.datasets.remarks import Remarks
from arcray.datasets.splits import SPLIT_NAMES

_FILLERS = {"tar", "parquet", "of", "shard", "shards", "part", "chunk", "set", "split", "data", "images"}


def shard_splits(names: Sequence[str], where: str, remarks: Remarks) -> list[str | None]:
    """Each shard's split, as it is spelt, or None.

    A split's name counts at the end of a name, as in `imagenet-val-0.tar`. Elsewhere, as in `index-cards-0.tar`, it
    counts only if every shard has one, and they differ. Unless such a word stands alone, a note says what was done.
    """
    parts = [[_words(part) for part in reversed(name.split("/"))] for name in names]
    anywhere = [_last_split([word for words in reversed(each) for word in words]) for each in parts]
    alone = [next((words[0] for words in each if len(words) == 1 and words[0] in SPLIT_NAMES), None) for each in parts]
    ending = [next((words[-1] for words in each if words and words[-1] in SPLIT_NAMES), None) for each in parts]
    splits = [first or second for first, second in zip(alone, ending, strict=True)]
    guessed = [split or word for split, word in zip(splits, anywhere, strict=True)]
    if all(guessed) and len({SPLIT_NAMES[word] for word in guessed if word}) > 1:
        splits = guessed

    told = set()
    for name, split, word, sure in zip(names, splits, guessed, alone, strict=True):
        if word and not sure and SPLIT_NAMES[word] != "train" and word not in told:
            told.add(word)
            remarks.notes.append(
                f"{where}: by its name, '{name}' is in the {split} split. If not, give '{where}#split='."
                if split
                else f"{where}: '{name}' is not taken for the {word} split. If it is, move it to a folder {word}/."
            )
    return splits


def _words(part: str) -> list[str]:
    return [word for word in re.findall("[a-z]{2,}", part.lower()) if word not in _FILLERS]


def _last_split(words: Sequence[str]) -> str | None:
    return next((word for word in reversed(words) if word in SPLIT_NAMES), None)
