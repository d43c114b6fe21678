"""Scores on held-out training photos, and the choice of re-ranking that rests on them.

Each held-out photo queries all the others. One that is alone in its class stays in the gallery but is not scored.
"""

from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from arcray.recipes.chain import parse_chain
from arcray.retrieval.arrays import Bools, Column, Floats, Ints, encode, text
from arcray.retrieval.bootstrap import class_interval
from arcray.retrieval.calibration import match_threshold, vote_curve
from arcray.retrieval.search import rank
from arcray.retrieval.trials import (
    DEPTH,
    REPORTED,
    Photos,
    Scores,
    Trial,
    among_themselves,
    in_sparse_galleries,
    in_training_photos,
    scores_of,
    with_company,
)
from arcray.retrieval.vectors import normalise

# Few, so that a hundred photos can choose among them, and in order of preference: validation has fewer photos of each
# object than most galleries, which flatters a small k. There is no `dba`, whose cost is the square of the gallery.
_LABEL_FREE = (
    "diffuse:k=8,alpha=4,anchor=0.1",
    "diffuse:k=5,alpha=3,anchor=0.03",
    "diffuse:k=3,alpha=3,anchor=0.1",
    "diffuse:k=2,alpha=3,anchor=0.1",
    "diffuse:k=2,alpha=6,anchor=0.3",
    "superglobal",
    "qe",
    "whiten",
)
# On any data, this fixes recall@1, @5 and @10 and mP@5. Validation has too few failing queries to guard them.
_PROTECTION = "keep:k=5+hold:k=10"
_TOLERATED_LOSS, _TOLERATED_EXPOSED_LOSS, _TOLERATED_MISSES = 0.005, 0.01, 3
# A 99% interval at twice the variance, since a pair of photos counts once for each of them as the query.
_STANDARD_ERRORS = 3.65
_LEAST_GAIN, _LEAST_LEAD = 0.005, 0.015
_EPOCH_METRICS = ("map@100", "recall@1", "mp@5")


def _codes(labels: Column) -> Ints:
    """A photo without a label is a class of its own."""
    codes, names = encode(labels)
    return np.where(codes < 0, len(names) + np.arange(len(codes)), codes)


def _means(values: Scores, unseen: Bools) -> dict[str, float]:
    scores = {name: float(each.mean()) for name, each in values.items()}
    for name, members in (("seen", ~unseen), ("unseen", unseen)):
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
    classes = _codes(labels)
    scored = with_company(classes)
    if not len(scored):
        return {}
    found = rank(vectors, vectors, DEPTH, same_set=True).rows[scored]
    values = scores_of(found, classes[scored], classes, own=True, metrics=_EPOCH_METRICS)
    scores = _means(values, np.asarray(unseen, bool)[scored])
    codes, names = encode([] if domains is None else domains)
    for code, domain in enumerate(names.to_pylist() if len(names) > 1 else []):
        members = codes[scored] == code
        if members.any():
            scores |= {f"{name}/domain/{domain}": float(each[members].mean()) for name, each in values.items()}
    return scores


class _Judge:
    def __init__(self, held: Photos, unseen: Bools, references: Photos, seed: int) -> None:
        rng, self._seed = np.random.default_rng(seed), seed
        self.held_out = among_themselves(held, unseen, references, rng)
        self.catalogue = in_training_photos(held, references, rng)
        self._sparse = in_sparse_galleries(held, references, rng)
        self.refused: dict[str, str] = {}
        """Why a chain could not be chosen."""

    def best(self, chains: list[str], base: str, trials: list[Trial]) -> str:
        """The first chain that gains over `base` without harm, unless a later one is clearly better; or else `base`."""
        for trial in trials:
            trial.run([base, *chains])
        best = base
        for chain in chains:
            margin = _LEAST_GAIN if best == base else _LEAST_LEAD
            if not any(_leads(trial, chain, best, margin) for trial in trials):
                self.refused[chain] = "shows no clear gain" if best == base else f"is not clearly better than {best}"
            elif harm := self._harm(chain, base):
                self.refused[chain] = harm
            else:
                best = chain
        return best

    def _harm(self, chain: str, base: str) -> str | None:
        unseen = self.held_out.unseen
        for trial, queries, where in (
            (self.held_out, unseen, "on held-out classes"),
            (self.held_out, ~unseen, "on trained classes"),
            (self._sparse, slice(None), "in galleries with one or two photos of each object"),
            (self.catalogue, slice(None), "where the training photos are the gallery"),
        ):
            for metric, other in (("map@100", base), *product(REPORTED, ["none"])):
                gains = trial.gains(chain, other, metric)[queries]
                # In a small search, one query that loses its only hit is more than the tolerated share.
                spared = _TOLERATED_MISSES if metric.startswith("recall") else 0
                if -gains.sum() > max(_TOLERATED_LOSS * len(gains), spared):
                    return f"lowers {metric} by {-gains.mean():.3f} {where}"
        # The few held-out photos of a trained class fit in the protected places, which those of a gallery do not.
        for other in (base, "none"):
            gains = self.held_out.gains(_exposed(chain), _exposed(other))[~unseen]
            if -gains.sum() > _TOLERATED_EXPOSED_LOSS * len(gains):
                return f"lowers map@100 by {-gains.mean():.3f} on trained classes when only two results are kept"
        return None

    def describe(self, chain: str, trial: Trial) -> dict[str, float]:
        low, high = class_interval(trial.gains(chain), trial.labels, self._seed)
        return {"mean": float(trial.gains(chain).mean()), "low": low, "high": high}


def choose_rerank(
    vectors: Floats,
    labels: Column,
    unseen: Bools,
    reference_vectors: Floats,
    reference_labels: Column,
    seed: int = 0,
    *,
    by_labels: bool = True,
) -> dict[str, Any]:
    """The chain as `rerank`, and the `reason`. Where they can be measured, also `scores` with and without it, its
    `gain` in mAP, why others were `refused`, and the threshold of a `match`.

    The reference photos are those that were trained on. A label-free step is chosen first, so that it stands alone in
    a search that has no labelled set. If `by_labels`, labels are then tried on top of it.
    """
    codes, count = _codes(pa.concat_arrays([text(labels), text(reference_labels)])), len(vectors)
    held = Photos(normalise(vectors)[0], codes[:count])
    references = Photos(normalise(reference_vectors)[0], codes[count:])
    if not len(with_company(held.labels)):
        return {"rerank": "none", "reason": "Too few photos are held out to test re-ranking.", "scores": {}}
    unseen = np.asarray(unseen, bool)
    judge = _Judge(held, unseen, references, seed)
    chain = judge.best([_chain(step) for step in _LABEL_FREE], "none", [judge.held_out])
    testable = by_labels and judge.held_out.unseen.any() and judge.catalogue.queries
    if testable and (curve := vote_curve(held, references)):
        before = [] if chain == "none" else [_unprotected(chain)]
        with_labels = _chain(*before, f"labels:at={curve[0]:.3f},width={max(curve[1], 0.001):.3f}")
        chain = judge.best([with_labels], chain, [judge.held_out, judge.catalogue])

    scores = {each: _means(judge.held_out.scores(each), judge.held_out.unseen) for each in ("none", chain)}
    choice = {"rerank": chain, "reason": _reason(judge, chain, scores), "scores": scores, "refused": judge.refused}
    if chain != "none":
        choice["gain"] = judge.describe(chain, judge.held_out)
    if match := match_threshold(held, references, np.random.default_rng(seed)):
        choice["match"] = match._asdict()
        choice["rerank"] = f"{chain}+match:above={match.above}"
        choice["reason"] = (
            f"{choice['reason']} A best cosine of {match.above} or less means no match, which is wrong for "
            f"{match.missed:.0%} of queries that have one and misses {match.false:.0%} of those that have none."
        )
    return choice


def _chain(*steps: str) -> str:
    return str(parse_chain("+".join([*steps, _PROTECTION])))


def _unprotected(chain: str) -> str:
    return str(parse_chain(chain).without("keep", "hold"))


def _exposed(chain: str) -> str:
    return chain if chain == "none" else f"{_unprotected(chain)}+keep:k=2"


def _leads(trial: Trial, chain: str, other: str, margin: float) -> bool:
    lead, classes = trial.gains(chain, other), np.unique(trial.labels, return_inverse=True)[1]
    if len(lead) < 2 or lead.mean() < max(margin, _STANDARD_ERRORS * lead.std(ddof=1) / len(lead) ** 0.5):
        return False
    # The few classes that are held out whole supply most queries, and would pick the chain that suits them alone.
    return other == "none" or bool(np.mean(np.bincount(classes, lead) / np.bincount(classes)) >= margin)


def _reason(judge: _Judge, chain: str, scores: dict[str, dict[str, float]]) -> str:
    if chain == "none":
        best = max(judge.refused, key=lambda each: judge.held_out.gains(each).mean())
        fault = judge.refused[best]
        return f"No re-ranking gains clearly and safely on validation photos: the best, {best}, {fault}."
    gain, before, after = judge.describe(chain, judge.held_out), scores["none"], scores[chain]
    parts = [
        f"It takes validation mAP@100 from {before['map@100']:.3f} to {after['map@100']:.3f} "
        f"(95% interval of the gain, over classes: {gain['low']:+.3f} to {gain['high']:+.3f})"
    ]
    for group, classes in (("map@100/seen", "trained"), ("map@100/unseen", "held-out")):
        if group in before:
            parts.append(f"changes it by {after[group] - before[group]:+.3f} on {classes} classes")
    if judge.catalogue.queries:
        parts.append(f"changes it by {judge.catalogue.gains(chain).mean():+.3f} with the training photos as gallery")
    return f"{'; '.join(parts)}. It cannot change recall@1, @5 or @10, or mP@5."
