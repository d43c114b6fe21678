"""What `arcray run` does with a finished model: embed each data set's queries and gallery, search, and score."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from arcray.core.compute import Compute
from arcray.core.fingerprint import fingerprint
from arcray.core.storage import Location, concurrently, move_file, remove_tree
from arcray.datasets.manifest import Data, survey_images
from arcray.inference.embedder import Embedder
from arcray.ray_jobs.embed import embed_sets
from arcray.ray_jobs.search import search_many
from arcray.recipes.chain import parse_chain
from arcray.recipes.schema import Recipe
from arcray.retrieval.part_files import UPDATE_FOLDER, inspect_part, part_files
from arcray.retrieval.results import RUN_EMBEDDINGS, RUN_RESULTS, RUN_TRUTH
from arcray.retrieval.retries import rows_to_retry
from arcray.retrieval.scoring import score
from arcray.retrieval.truth import Truth, write_truth
from arcray.training.answers import results_needed, scoring_inputs, truth_of

RESULTS, _BEFORE_RERANK, _UNTRAINED = (RUN_RESULTS[name] for name in ("final", "before_rerank", "untrained"))
_SUBMISSION = "submission.csv"
_RESULT_FILES = (RESULTS, _BEFORE_RERANK, _UNTRAINED, _SUBMISSION, RUN_TRUTH)


@dataclass(frozen=True, eq=False)
class Domain:
    """One data set's search, kept in `folder`."""

    data: Data
    folder: Location
    queries: pa.Table
    gallery: pa.Table
    labelled: pa.Table
    """The photos whose labels re-ranking uses."""
    truth: Truth | None
    k: int

    def fingerprint(self, *, with_labelled: bool) -> str:
        tables = dict(self.sets(untrained=False, with_labelled=with_labelled).values()).values()
        return fingerprint(
            self.data.name, scoring_inputs(self.data), [survey_images(table).version for table in tables]
        )

    @property
    def draft(self) -> Location:
        """Where new results wait for `publish_results`, so that a failure leaves the old ones."""
        return self.folder / UPDATE_FOLDER

    @property
    def has_results(self) -> bool:
        return (self.folder / RESULTS).exists() and (not self.data.is_gldv2 or (self.folder / _SUBMISSION).exists())

    def can_embed_more(self, *, with_labelled: bool) -> bool:
        """Whether a photo that had a read error can be read now."""
        for untrained in (False, True):
            for folder, images in dict(self.sets(untrained=untrained, with_labelled=with_labelled).values()).items():
                parts = filter(None, concurrently(inspect_part, part_files(folder)))
                if len(rows_to_retry(images, [entry for part in parts for entry in part.skipped + part.stale])):
                    return True
        return False

    def sets(self, *, untrained: bool, with_labelled: bool) -> dict[str, tuple[Location, pa.Table]]:
        """Each role's embeddings folder and images. Roles that share their images share the folder."""
        root = self.folder / (f"{RUN_EMBEDDINGS}-untrained" if untrained else RUN_EMBEDDINGS)
        sets = {"queries": (root / "queries", self.queries)}
        sets["gallery"] = sets["queries"] if self.data.same_set else (root / "gallery", self.gallery)
        if with_labelled and self.labelled:
            sets["train"] = sets["gallery"] if self.labelled is self.gallery else (root / "train", self.labelled)
        return sets


def domains_of(recipe: Recipe, data: Sequence[Data], folder: Location) -> list[Domain]:
    """The data sets that have something to search. With several, each has its own folder under `domains/`."""
    subset = recipe.search.train_subset
    searched = [each for each in data if each.queries is not None and each.gallery is not None]
    return [
        Domain(
            each,
            folder if len(searched) == 1 else folder / "domains" / str(each.name),
            each.queries,
            each.gallery,
            each.subset(subset)
            if subset and each.subsets and (each.is_gldv2 or subset in each.subsets)
            else each.train,
            truth,
            results_needed(each, truth, recipe.search.k),
        )
        for each, truth in zip(searched, map(truth_of, searched), strict=True)
    ]


def publish_results(domain: Domain) -> None:
    """Replace a domain's result files with those of its draft."""
    for name in _RESULT_FILES:
        if (domain.draft / name).exists():
            move_file(domain.draft / name, domain.folder / name)
        else:
            (domain.folder / name).unlink(missing_ok=True)
    remove_tree(domain.draft)


def evaluate(
    recipe: Recipe,
    domains: Sequence[Domain],
    model: Embedder,
    untrained: Embedder | None,
    compute: Compute,
    *,
    allow_removal: bool = False,
) -> list[dict[str, Any]]:
    """Write each domain's results in its draft, and return its scores; none where the data has no truth."""
    chain, precision = parse_chain(model.rerank).without("match"), recipe.runtime.precision
    sets = [domain.sets(untrained=False, with_labelled=chain.needs_train) for domain in domains]
    embed = partial(embed_sets, compute=compute, precision=precision, allow_removal=allow_removal)
    embed(model, dict(pair for each in sets for pair in each.values()), title="Embedding")
    before = {each: each.sets(untrained=True, with_labelled=False) for each in domains if each.truth and untrained}
    if untrained is not None and before:
        folders = dict(pair for each in before.values() for pair in each.values())
        embed(untrained, folders, title="Embedding before training")

    def search(roles: dict[str, tuple[Location, pa.Table]], outs: dict[str, Location], k: int) -> None:
        train = roles["train"][0] if "train" in roles else None
        search_many(roles["queries"][0], roles["gallery"][0], outs, k=k, train=train, **asdict(compute))

    scores: list[dict[str, Any]] = []
    for domain, roles in zip(domains, sets, strict=True):
        folder, others = domain.draft, {}
        for stale in _RESULT_FILES:
            (folder / stale).unlink(missing_ok=True)
        possible = chain if "train" in roles else chain.without_labels()
        outs = {str(possible) if possible.reorders else "none": folder / RESULTS}
        if possible.reorders:
            outs["none"] = others["before_rerank"] = folder / _BEFORE_RERANK
        if domain.data.is_gldv2:
            outs["auto"] = folder / _SUBMISSION  # the model's own choice again, in Kaggle's form
        search(roles, outs, domain.k)
        if domain in before:
            search(before[domain], {"none": folder / _UNTRAINED}, domain.k)
            others["untrained"] = folder / _UNTRAINED
        if domain.truth is None:
            scores.append({})
            continue
        write_truth(domain.truth, folder / RUN_TRUTH)
        beneath = {name: score(path, domain.truth) for name, path in others.items()}
        scores.append(score(folder / RESULTS, domain.truth) | beneath)
    return scores
