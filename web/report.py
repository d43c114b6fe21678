"""`report.html`: one run on one page. Every list on it has a cap, which is what bounds its size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from markupsafe import escape

from arcray.core.fingerprint import fingerprint
from arcray.core.progress import say, visible
from arcray.core.storage import Location
from arcray.retrieval.arrays import Floats
from arcray.web.report_charts import training_charts
from arcray.web.report_curves import read_stages
from arcray.web.report_findings import (
    MAX_CLASSES,
    MAX_CONFUSIONS,
    STRIP_RESULTS,
    STRIPS,
    Findings,
    Photo,
    Strip,
    examine,
)
from arcray.web.report_page import is_report, write_page
from arcray.web.report_photos import thumbnails
from arcray.web.report_run import Run, Skipped
from arcray.web.report_scores import MAX_SETS, score_tables
from arcray.web.report_search import EARLIER, Estimate
from arcray.web.report_summary import summary

REPORT = "report.html"
MAX_SKIPPED, MAX_SKIPPED_BYTES = 2000, 1_000_000

_BINS, _OPEN_CLASSES = 20, 10


def refresh_report(folder: Location) -> None:
    """After a job: write the report unless it is up to date. The job's work is stored, so a failure is only told."""
    file = folder / REPORT
    try:
        if not is_report(file, _stamp(run := Run.open(folder))):
            file.unlink(missing_ok=True)  # rather none than one with the scores of before
            write_report(run, file)
    except Exception as error:
        say(f"The run is complete, but its report failed: {error!r}. To try again: arcray report {folder}")
    else:
        say(f"Report: {file}")


def _stamp(run: Run) -> str:
    return fingerprint(run.recipe_text, run.training, run.metrics)


def write_report(run: Run, out: Location) -> None:
    findings = [examine(search) for search in run.searches]
    networks = {name: read_stages(each.folder, each.recipe, each.training) for name, each in run.networks.items()}
    strips = _strips(findings)
    confusions = sorted(chain(*(each.confusions for each in findings)), key=lambda each: -each.times)[:MAX_CONFUSIONS]
    shown = [*chain(*map(_photos, chain(*strips.values()))), *chain(*(each.example for each in confusions))]
    classes = sorted(chain(*(each.classes for each in findings)), key=lambda each: each.value)[:MAX_CLASSES]
    samples = [each.sample for each in classes[:_OPEN_CLASSES]]
    pictures = thumbnails(photo.path for photo in shown + samples if photo.path)
    class_values = np.concatenate([[], *(each.class_values for each in findings)])
    skipped = list(run.skipped())
    skipped_files = _skipped_files(skipped)
    unread_queries, unread_gallery = run.unreadable("queries"), run.unreadable("gallery")
    never_read = {*unread_queries, *unread_gallery}
    lost = {(photo.id, photo.path) for photo in shown if photo.path not in pictures and photo.id not in never_read}
    write_page(
        "report.jinja",
        out,
        run=run,
        stamp=_stamp(run),
        summary=summary(run),
        tables=score_tables(run.metrics),
        gains=_gains(run, findings),
        networks={name: (stages, training_charts(stages)) for name, stages in networks.items() if stages},
        stages=list(chain(*networks.values())),
        classes=classes,
        labelled=all(each.labelled for each in findings),
        class_values=class_values,
        histogram=np.histogram(class_values.clip(0, 1), _BINS, (0, 1))[0].tolist(),
        confusions=confusions,
        strips=strips,
        pictures=pictures,
        lost=len(lost),
        unreadable={"queries": len(unread_queries), "gallery": len(unread_gallery)},
        skipped=skipped,
        skipped_count=sum(map(len, skipped_files)),
        skipped_rows=_skipped_rows(skipped_files),
        limits={"sets": MAX_SETS, "skipped": MAX_SKIPPED, "results": STRIP_RESULTS, "classes": _OPEN_CLASSES},
    )


def _in_turn[T](lists: Iterable[Sequence[T]]) -> Iterator[T]:
    """One from each list in turn, so that under a cap no list crowds out the others."""
    return (item for turn in zip_longest(*lists) for item in turn if item is not None)


def _strips(findings: Sequence[Findings]) -> dict[str, list[Strip]]:
    chosen = {}
    for name, most in STRIPS.items():
        lists = [each.strips.get(name, []) for each in findings]
        found = list(_in_turn(lists))
        if name == "typical" and len(found) > most:  # these must still span the range
            found = sorted(found, key=lambda strip: strip.value or 0)[:: -(-len(found) // most)]
        chosen[name] = sorted(found[:most], key=lambda strip: strip.value or 0, reverse=name == "best")
    unscored = list(_in_turn(each.strips.get("unscored", []) for each in findings))
    chosen["unscored"] = unscored[: STRIPS["best" if chosen["worst"] else "worst"]]
    return {name: strips for name, strips in chosen.items() if strips}


def _photos(strip: Strip) -> list[Photo]:
    return [strip.query, *(match.photo for match in [*strip.matches, strip.missed] if match)]


def _gains(run: Run, findings: Sequence[Findings]) -> dict[str, Any]:
    """What training and re-ranking each added to the headline metric, where all scored sets can say."""
    scored = [(search, each) for search, each in zip(run.searches, findings, strict=True) if "queries" in search.scores]
    if not scored or any(search.metric != scored[0][0].metric or not len(each.values) for search, each in scored):
        return {}

    def pooled(name: str) -> Floats:
        return np.concatenate([each.earlier.get(name, each.values) for _, each in scored])

    final, trained = pooled("final"), pooled("before_rerank")
    gains = {"final": Estimate.of(final)}
    if any(name in search.scores and name not in each.earlier for search, each in scored for name in EARLIER):
        return gains
    if "untrained" in run.metrics:
        gains["Training"] = Estimate.of(trained - pooled("untrained"))
    if any("before_rerank" in each.earlier for _, each in scored):
        gains["Re-ranking"] = Estimate.of(final - trained)
    return gains


@dataclass
class _SkippedFile:
    id: str
    reason: str
    roles: list[str]


def _skipped_files(skipped: Sequence[Skipped]) -> list[list[_SkippedFile]]:
    """Each file once, with all that it was needed for, under the first list that has it."""
    # In a named set, training's ids start with `NAME/`. A run that searched only one set does not keep its name.
    trained = [name for each in skipped if each.search is None for name, _ in each.entries]
    as_trained = {name.partition("/")[2]: name for name in trained} | {name: name for name in trained}
    files: dict[str, _SkippedFile] = {}
    lists: list[list[_SkippedFile]] = []
    for each in skipped:
        lists.append([])
        for name, reason in each.entries:
            key = f"{each.search.name}/{name}" if each.search and each.search.name else as_trained.get(name, name)
            if key not in files:
                files[key] = _SkippedFile(name, reason, [])
                lists[-1].append(files[key])
            files[key].roles.append(each.role)
    return lists


def _skipped_rows(lists: Sequence[Sequence[_SkippedFile]]) -> list[tuple[str, str, str]]:
    """Roles, id and reason. No name is ever shortened; very long ones end the list sooner."""
    rows: list[tuple[int, str, str, str]] = []
    size = 0
    for number, file in _in_turn([(n, file) for file in files[:MAX_SKIPPED]] for n, files in enumerate(lists)):
        roles = ", ".join(file.roles)
        size += len(escape(visible(roles + file.id + file.reason)).encode())
        if len(rows) == MAX_SKIPPED or size > MAX_SKIPPED_BYTES:
            break
        rows.append((number, file.id, file.reason, roles))
    return [(roles, name, reason) for _, name, reason, roles in sorted(rows)]
