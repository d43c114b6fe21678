"""Scores on held-out training photos, and the choice of re-ranking that rests on them.

Each held-out photo queries all the others. One that is alone in its class stays in the gallery but is not scored.
"""

from typing import Any

import numpy as np

from arcray.retrieval.arrays import Bools, Column, Floats, encode
from arcray.retrieval.bootstrap import interval
from arcray.retrieval.metrics import evaluate
from arcray.retrieval.search import rank

_METRICS = ("map@100", "recall@1", "mp@5")
_DEPTH = 100
_TOLERATED_LOSS = 0.01


class _HeldOut:
    def __init__(self, vectors: Floats, labels: Column, unseen: Bools) -> None:
        self._vectors, self._codes = vectors, encode(labels)[0]
        self._relevant = np.bincount(self._codes + 1)[self._codes + 1] - 1
        self.scored = np.flatnonzero((self._codes >= 0) & (self._relevant > 0))
        self.unseen = np.asarray(unseen, bool)[self.scored]

    def per_query(self, **reranking: Any) -> dict[str, Floats]:
        rows = rank(self._vectors, self._vectors, _DEPTH, same_set=True, **reranking).rows[self.scored]
        hits = self._codes[rows] == self._codes[self.scored, None]
        return {name: evaluate(name, hits, self._relevant[self.scored]) for name in _METRICS}

    def means(self, values: dict[str, Floats]) -> dict[str, float]:
        scores = {name: float(each.mean()) for name, each in values.items()}
        for name, members in (("seen", ~self.unseen), ("unseen", self.unseen)):
            if members.any():
                scores[f"map@100/{name}"] = float(values["map@100"][members].mean())
        return scores


def validation_scores(
    vectors: Floats, labels: Column, unseen: Bools, domains: Column | None = None
) -> dict[str, float]:
    """`map@100`, `recall@1` and `mp@5`; `map@100/seen` and `/unseen`; and `METRIC/domain/NAME` for several domains.

    `unseen` marks the photos whose whole class was held out. A group with no scored photo has no key, so the result is
    empty if no class has two photos.
    """
    held = _HeldOut(vectors, labels, unseen)
    if not len(held.scored):
        return {}
    values = held.per_query()
    scores = held.means(values)
    codes, names = encode([] if domains is None else domains)
    for code, domain in enumerate(names.to_pylist() if len(names) > 1 else []):
        members = codes[held.scored] == code
        if members.any():
            scores |= {f"{name}/domain/{domain}": float(each[members].mean()) for name, each in values.items()}
    return scores


def choose_rerank(
    vectors: Floats, labels: Column, unseen: Bools, reference_vectors: Floats, reference_labels: Column, seed: int = 0
) -> dict[str, Any]:
    """`rerank` (soft or none) and the `reason`; where they can be measured, `scores` both ways and the mAP `gain`.

    The reference photos are those that were trained on. The soft re-rank gives every photo one of their labels, which
    harms other classes, so it must show a gain and show that held-out classes do not pay for it.
    """
    held = _HeldOut(vectors, labels, unseen)
    if not len(held.scored) or not len(reference_vectors):
        return {"rerank": "none", "reason": "Too few photos are held out to test soft re-ranking.", "scores": {}}
    plain = held.per_query()
    soft = held.per_query(rerank="soft", train=reference_vectors, train_labels=reference_labels)
    before, after = held.means(plain), held.means(soft)
    change = {name: after[name] - before[name] for name in before}
    low, high = interval(soft["map@100"] - plain["map@100"], seed)
    gain = f"{change['map@100']:+.3f} (95% interval {low:+.3f} to {high:+.3f})"

    rerank = "none"
    if not held.unseen.any():
        reason = "No whole class is held out, so the harm of soft re-ranking to new classes cannot be measured."
    elif low <= 0:
        reason = f"Soft re-ranking shows no clear gain in validation mAP@100: {gain}."
    elif change["recall@1"] < -_TOLERATED_LOSS:
        reason = f"Soft re-ranking lowers validation recall@1 by {-change['recall@1']:.3f}."
    elif change["map@100/unseen"] < -_TOLERATED_LOSS:
        reason = f"Soft re-ranking lowers the mAP@100 of held-out classes by {-change['map@100/unseen']:.3f}."
    else:
        rerank, reason = "soft", f"Soft re-ranking changes validation mAP@100 by {gain} and spares held-out classes."
    return {
        "rerank": rerank,
        "reason": reason,
        "scores": {"none": before, "soft": after},
        "gain": {"mean": change["map@100"], "low": low, "high": high},
    }
