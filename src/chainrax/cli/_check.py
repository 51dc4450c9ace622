"""`chainrax check`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from chainrax.check._discovery import Case, example_cases
from chainrax.cli import _inputs, _output, _targets
from chainrax.cli._errors import UsageError
from chainrax.cli._output import Result
from chainrax.rules import CustomRule


def run(options: argparse.Namespace) -> int:
    """Check what the command line names, print the results, and return the status."""
    if options.seed < 0:
        raise UsageError(f"--seed must not be negative, but is {options.seed}.")
    if options.plot:
        _output.prepare_plot(options.plot)
    rng = np.random.default_rng(options.seed)
    inputs = [_inputs.parse(text, rng) for text in options.arg]
    if inputs and not options.targets:
        raise UsageError("--arg needs a target, such as rules.py:function.")
    if _inputs.needs_x64(inputs):
        jax.config.update("jax_enable_x64", True)

    targets = options.targets or _targets.OWN_PACKAGES
    # What the user's code prints must not end up among the results.
    with contextlib.redirect_stdout(sys.stderr):
        planned = list(_plan(targets, options.k, inputs))
        results = [item for item in planned if isinstance(item, Result)]
        cases = [item for item in planned if isinstance(item, Case)]
        if not planned:
            chosen = f" with {options.k!r} in its name" if options.k else ""
            raise UsageError(f"nothing to check: there is no rule{chosen}.")
        if inputs and not cases:
            raise UsageError(f"{results[0].name}: {results[0].reason}")
        results[:0] = _run_cases(cases, options)

    (_output.print_json if options.json else _output.print_table)(results, options.seed)
    if options.plot:
        _output.plot(results, options.plot)
    statuses = {result.status for result in results}
    return 1 if "fail" in statuses else 0 if statuses == {"pass"} else 3


def _plan(
    targets: Sequence[str], text: str, inputs: list[Any]
) -> Iterator[Case | Result]:
    seen: dict[int, object] = {}
    for target in targets:
        for name, function, problem in _targets.find(target):
            if problem:
                yield Result(name, None, problem)
            elif text.lower() in name.lower() and id(function) not in seen:
                seen[id(function)] = function
                yield from _cases(name, function, inputs)


def _cases(name: str, function: Any, inputs: list[Any]) -> Sequence[Case | Result]:
    if not inputs:
        reason = "it has no example. Add one with def_example, or give --arg."
        if not isinstance(function, CustomRule):
            reason = (
                "it has no example, and only a custom_rule can have examples. "
                "Give it inputs with --arg."
            )
        return example_cases(name, function) or [Result(name, None, reason)]
    try:
        args = _inputs.arguments_for(function, inputs)
    except TypeError as error:
        return [Result(name, None, f"the --arg inputs do not fit: {error}.")]
    return [Case(name, function, lambda: args)]


def _run_cases(cases: Sequence[Case], options: argparse.Namespace) -> list[Result]:
    console, results = Console(stderr=True), []
    with Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        for case in bar.track(cases, description="Checking"):
            reports = case.run(
                seed=options.seed, order=options.order, curves=bool(options.plot)
            )
            results += [Result(case.name, report) for report in reports]
    return results
