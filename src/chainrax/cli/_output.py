"""The results of `chainrax check` as a table, as JSON and as a plot."""

import collections
import dataclasses
import importlib.util
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from chainrax.check import Report
from chainrax.cli._errors import UsageError

_COLOURS = {
    "pass": "green",
    "fail": "red",
    "inconclusive": "yellow",
    "unchecked": "yellow",
}
_MAX_PANELS = 24


@dataclasses.dataclass(frozen=True)
class Result:
    """A report, or the reason why there is none."""

    name: str
    report: Report | None
    reason: str = ""

    @property
    def status(self) -> str:
        """The report's status, or "unchecked"."""
        return "unchecked" if self.report is None else self.report.status

    @property
    def mode(self) -> str:
        """The report's mode, if there is one."""
        return "" if self.report is None else self.report.mode


def plain(text: str) -> str:
    """The user's text with its control characters spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(results: Sequence[Result], seed: int) -> None:
    """One row for each result, and then the reasons, each on one line."""
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table("rule", "mode", "status", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for result in results:
        status = Text(result.status, _COLOURS[result.status])
        table.add_row(Text(plain(result.name)), result.mode, status)
    console.print(table)
    for result in results:
        lines = [result.reason]
        if result.report is not None:
            lines = [*map(str, result.report.findings)]
            lines += [f"note: {note}" for note in result.report.notes]
        if lines:
            console.print(
                f"\n{plain(result.name)} {result.mode}".rstrip(),
                style="bold",
                soft_wrap=True,
            )
        for line in lines:
            console.print(f"  {plain(line)}", soft_wrap=True)
    counts = collections.Counter(result.status for result in results)
    totals = ", ".join(
        f"{counts[status]} {status}" for status in _COLOURS if counts[status]
    )
    console.print(f"\n{totals} (--seed {seed})")


def _encode(value: Any) -> Any:
    """JSON has no complex numbers, no NaN and no infinity."""
    if isinstance(value, complex):
        return {"real": _encode(value.real), "imag": _encode(value.imag)}
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )


def print_json(results: Sequence[Result], seed: int) -> None:
    """One object, with an entry in "results" for each row of the table."""
    entries = [
        {
            "name": result.name,
            "mode": result.mode,
            "status": result.status,
            "findings": [
                {
                    key: _encode(value)
                    for key, value in dataclasses.asdict(finding).items()
                }
                for finding in (() if result.report is None else result.report.findings)
            ],
            "notes": [result.reason] if result.report is None else result.report.notes,
        }
        for result in results
    ]
    print(json.dumps({"seed": seed, "results": entries}, indent=1))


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

    drawn = [
        (r, r.report.curves)
        for r in results
        if r.report is not None and r.report.curves
    ]
    drawn = sorted(drawn, key=lambda pair: pair[0].status == "pass")[:_MAX_PANELS]
    columns = max(min(len(drawn), 3), 1)
    rows = max(math.ceil(len(drawn) / columns), 1)
    figure = Figure(figsize=(5 * columns, 3.4 * rows), layout="constrained")
    for number, (result, curves) in enumerate(drawn, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for curve in curves[:8]:
            errors = [max(error, 1e-17) for error in curve.errors]
            axes.loglog(curve.steps, errors, ".-", label=plain(curve.path))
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
