"""Results as terminal tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from arcray.core.progress import visible

if TYPE_CHECKING:
    from arcray.training.forecast import StageForecast

_COUNTS = ("unanswered", "ignored", "no_match", "leaked")  # shown only where there are some
_PARTS = ("public", "private", "easy", "medium", "hard", "without_leaked")
_WIDEST = 7


def show(header: Sequence[str], rows: Iterable[Sequence[str]], *, figures: bool = True) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if figures and number else "left", overflow="fold")
    for row in rows:
        table.add_row(*("\n".join(map(visible, cell.split("\n"))) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def show_scores(rankings: Mapping[str, Mapping[str, Any]]) -> None:
    """One row for each named set of scores, with its parts beneath."""
    rows = {}
    for name, scores in rankings.items():
        rows[name] = scores
        parts = [key for key in scores if key in _PARTS or key.startswith("domain:")]
        rows |= {f"{name}, {_part_title(part)}": scores[part] for part in parts}
    # Protocols differ in their metrics, and one table of them all would not fit a terminal.
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, row in rows.items():
        alike.setdefault(tuple(key for key, value in row.items() if isinstance(value, float)), []).append(name)
    for number, (metrics, names) in enumerate(alike.items()):
        counts = ["queries", *(key for key in _COUNTS if any(rows[name].get(key) for name in names))]
        for start in range(0, max(len(metrics), 1), _WIDEST):
            columns = [*metrics[start : start + _WIDEST], *(() if start else counts)]
            if number or start:
                print()
            show(["", *columns], ([name, *(_figure(rows[name].get(key)) for key in columns)] for name in names))


def _part_title(key: str) -> str:
    return key.replace("_", " ") if key in _PARTS else key.removeprefix("domain:")


def show_run(metrics: Mapping[str, Any]) -> None:
    rankings: dict[str, Mapping[str, Any]] = {}
    for prefix, scores in [*((f"{name}: ", each) for name, each in metrics.get("domains", {}).items()), ("", metrics)]:
        if "map@100" in scores:
            rankings |= {
                prefix + key.replace("_", " "): scores[key] for key in ("untrained", "before_rerank") if key in scores
            }
            rankings[prefix + ("re-ranked" if "before_rerank" in scores else "trained")] = scores
    if rankings:
        show_scores(rankings)


def show_plan(stages: "Sequence[StageForecast]") -> None:
    header = ["stage", "px", "parameters", "trained", "classes", "epochs", "steps", "batch", "GiB", "hours"]
    rows = [
        [
            each.name,
            str(each.size),
            f"{each.parameters / 1e6:.1f} M",
            f"{each.trainable / 1e6:.1f} M",
            *map(_figure, (each.classes, each.epochs, each.steps)),
            f"{each.layout.workers} x {each.layout.accumulation} x {each.layout.share}",
            f"{each.memory_bytes / 2**30:.1f}",
            _figure(each.hours),
        ]
        for each in stages
    ]
    hours = [each.hours for each in stages if each.hours is not None]
    total = ["total", *[""] * 5, _figure(sum(each.steps for each in stages)), "", "", _figure(sum(hours) or None)]
    show(header, [*rows, total])


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
