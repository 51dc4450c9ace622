"""The results as a table, as JSON and as a plot."""

import collections
import importlib.util
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from chainrax._audit.options import GRADIENT
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Result

_COLOURS = {
    "pass": "green",
    "fail": "red",
    "inconclusive": "yellow",
    "unchecked": "yellow",
}
_MAX_PANELS = 24


def plain(text: str) -> str:
    """The user's text with its control characters spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(
    results: Sequence[Result], errors: Sequence[Error], notes: Sequence[str], seed: int
) -> None:
    """One row for each result, and then the reasons, each on one line."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    has_places = any(result.location for result in results)
    rows = [["rule", "mode", "status", "location" if has_places else ""]]
    rows += [[plain(x.name), x.mode, x.status, _short(x.location)] for x in results]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    for row in rows if results else ():
        line = Text(style="bold" if row is rows[0] else "")
        for place, (cell, width) in enumerate(zip(row, widths, strict=True)):
            line.append(cell.ljust(width), _COLOURS.get(cell) if place == 2 else None)
        line.rstrip()
        console.print(line)
    sections = [
        (f"{x.name} {x.mode}", x.lines) for x in results if x.status != "unchecked"
    ]
    unchecked = collections.defaultdict(list)
    for result in results:
        if result.status == "unchecked":
            unchecked[tuple(result.lines)].append(result.name)
    sections += [(", ".join(names), list(why)) for why, names in unchecked.items()]
    sections += [("Errors", [f"{error.name}: {error.message}" for error in errors])]
    for title, lines in [*sections, ("Notes", list(notes))]:
        if lines:
            console.print(f"\n{plain(title)}".rstrip(), style="bold")
        for text in lines:
            console.print(f"  {plain(text)}")
    totals = _totals([result for result in results if not _is_gradient(result)])
    totals += [f"{len(errors)} error{'s' * (len(errors) > 1)}"] if errors else []
    summary = ", ".join(totals) or "no rule checked"
    if gradients := _totals(list(filter(_is_gradient, results))):
        summary += f"; gradients: {', '.join(gradients)}"
    console.print(f"\n{summary} (--seed {seed})")


def _is_gradient(result: Result) -> bool:
    return result.name.startswith(GRADIENT)


def _totals(results: Sequence[Result]) -> list[str]:
    counts = collections.Counter(result.status for result in results)
    return [f"{counts[status]} {status}" for status in _COLOURS if counts[status]]


def _short(location: str) -> str:
    """A path from the current folder, or from where libraries are installed."""
    location = location.rpartition(f"site-packages{os.sep}")[2]
    return plain(location.removeprefix(f"{Path.cwd()}{os.sep}"))


def print_json(
    results: Sequence[Result], errors: Sequence[Error], notes: Sequence[str], seed: int
) -> None:
    """One object. A gradient is among its "results" only for a fault of its own."""

    def entry(result: Result) -> dict[str, Any]:
        keys = "name", "mode", "status", "findings", "notes", "resolution"
        location = {"location": result.location} if result.location else {}
        return {key: getattr(result, key) for key in keys} | location

    content = {
        "seed": seed,
        "results": [entry(result) for result in results if not result.adds_nothing],
        "gradients": [entry(result) for result in results if _is_gradient(result)],
        "errors": [{"name": error.name, "message": error.message} for error in errors],
        "notes": notes,
    }
    print(json.dumps(content, indent=1))


def prepare_plot(path: Path) -> None:
    """Fail before the checks run, not after."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs Matplotlib. Install chainrax[plot].")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise UsageError(
            f"--plot needs a .png, .svg or .pdf in a folder that exists, not {path}."
        )


def plot(results: Sequence[Result], path: Path) -> None:
    """A right rule's curve is a V. A wrong one's has a flat floor."""
    from matplotlib.figure import Figure

    drawn = [result for result in results if result.curves]
    drawn = sorted(drawn, key=lambda result: result.status == "pass")[:_MAX_PANELS]
    columns = max(min(len(drawn), 3), 1)
    rows = max(math.ceil(len(drawn) / columns), 1)
    figure = Figure(figsize=(5 * columns, 3.4 * rows), layout="constrained")
    for number, result in enumerate(drawn, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for leaf, steps, errors in result.curves[:8]:
            floored = [max(error, 1e-17) for error in errors]
            axes.loglog(steps, floored, ".-", label=plain(leaf))
        title = f"{plain(result.name)} {result.mode}: {result.status}"
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.set(
            xlabel="step, relative to the point",
            ylabel="relative error",
            ylim=(1e-17, 1e2),
        )
        for label in axes.legend(fontsize=8).get_texts():
            label.set_parse_math(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error}") from None
    print(f"Wrote {plain(str(path))}", file=sys.stderr)
