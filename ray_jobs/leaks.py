"""The last step of `arcray run`: check each scored split for leaks, and state them with the scores."""

from collections.abc import Sequence
from typing import Any

from arcray.core.progress import say
from arcray.core.sheets import write_skipped
from arcray.core.storage import write_record
from arcray.datasets.manifest import Data
from arcray.ray_jobs.evaluate import RESULTS, Domain
from arcray.retrieval.pooling import pool_leaks
from arcray.retrieval.results import RUN_LEAKS, Results, read_results
from arcray.retrieval.scoring import LEAKED, metric_names
from arcray.training.leaks import find_leaks, leak_scores, leak_warning
from arcray.training.run_folder import RunFolder


def state_leaks(
    metrics: dict[str, Any], domains: Sequence[Domain], sets: Sequence[Data], folder: RunFolder
) -> dict[str, Any]:
    """Add the leaks to `metrics` and `metrics.json`, unless they are there. Warn of any, each time."""
    if "queries" not in metrics:
        return metrics
    if LEAKED not in metrics:
        if "domains" in metrics:
            by_name = {each.data.name: each for each in domains}
            named = {name: _checked(scores, by_name[name], sets) for name, scores in metrics["domains"].items()}
            metrics = metrics | pool_leaks(list(named.values())) | {"domains": named}
        else:
            metrics = _checked(metrics, domains[0], sets)
        write_record(folder.metrics, "metrics", metrics)
    if metrics[LEAKED]:
        lists = [str(file) for each in domains if (file := each.folder / RUN_LEAKS).exists()]
        say(f"{leak_warning(metrics)} See {', '.join(lists)}" if lists else leak_warning(metrics))
    return metrics


def _checked(scores: dict[str, Any], domain: Domain, sets: Sequence[Data]) -> dict[str, Any]:
    results, truth = read_results(domain.folder / RESULTS), domain.truth
    assert isinstance(results, Results) and truth is not None
    leaks = find_leaks(results, truth, domain.queries, domain.gallery, [each.train for each in sets])
    if leaks:
        write_skipped(domain.folder / RUN_LEAKS, leaks.items())
    else:
        (domain.folder / RUN_LEAKS).unlink(missing_ok=True)
    return scores | leak_scores(results, truth, leaks, metric_names(scores))
