"""Which ids go with which query, held so that the size is queries plus ids, however large a class is."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from arcray.retrieval.arrays import Bools, Column, Ints, encode, positions, text


@dataclass(frozen=True, eq=False)
class Groups:
    """An id goes with a query if both are in one group."""

    of_queries: Ints
    """-1 for a query in no group."""
    ids: pa.Array
    of_ids: Ints

    @classmethod
    def by_key(cls, query_keys: Column, ids: Column, id_keys: Column) -> "Groups":
        """Equal keys make a group, and a null key joins none."""
        groups, keys = encode(id_keys)
        return cls(positions(text(query_keys), keys), text(ids).filter(groups >= 0), groups[groups >= 0])

    @cached_property
    def _encoded(self) -> tuple[Ints, pa.Array]:
        """The sorted, distinct (group, id) pairs as single numbers, and the distinct ids."""
        codes, names = encode(self.ids)
        pairs = np.sort(self.of_ids * len(names) + codes)  # np.unique hashes, which takes many times as long
        return pairs[np.diff(pairs, prepend=pairs[:1] - 1) > 0], names

    def codes(self, ids: pa.Array) -> Ints:
        """A number for each id; -1 for one in no group."""
        return positions(ids, self._encoded[1])

    def holds(self, queries: Ints, codes: Ints) -> Bools:
        """For each pair of a query's row and an id's code."""
        pairs, names = self._encoded
        asked = self.of_queries[queries] * len(names) + codes
        # np.isin would sort both again on each call. The extra pair is for those that lie beyond the last.
        return np.asarray(
            (codes >= 0) & (np.append(pairs, np.iinfo(np.int64).max)[np.searchsorted(pairs, asked)] == asked)
        )

    @cached_property
    def sizes(self) -> Ints:
        """How many ids go with each query."""
        pairs, names = self._encoded
        first = self.of_queries * len(names)
        return np.asarray(np.searchsorted(pairs, first + len(names)) - np.searchsorted(pairs, first))

    def shared_with(self, other: "Groups") -> Ints:
        """How many ids go with each query both here and in `other`."""
        mine, theirs = (
            pa.table({"id": each.ids, name: each.of_ids}).group_by(["id", name]).aggregate([])
            for each, name in ((self, "mine"), (other, "theirs"))
        )
        both, span = mine.join(theirs, "id", join_type="inner"), int(other.of_ids.max(initial=0)) + 1
        pairs = np.sort(both["mine"].to_numpy() * span + both["theirs"].to_numpy())
        asked = self.of_queries * span + other.of_queries
        counts = np.searchsorted(pairs, asked, "right") - np.searchsorted(pairs, asked)
        return np.where(other.sizes > 0, counts, 0)
