"""`chainrax check`, in its worker: import one source, and check its rules."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from chainrax.check._discovery import Case, example_cases
from chainrax.check._kinds import Function
from chainrax.check._problem import UnfitReference
from chainrax.cli import _inputs, _loading
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Job, Result, Send, Step, check_options
from chainrax.rules import CustomRule


def run(job: Job, send: Send) -> None:
    """Send a result for each mode of each example."""
    options = job.options
    rng = np.random.default_rng(options["seed"])
    inputs = [_inputs.parse(text, rng) for text in options["arg"]]
    if _inputs.needs_x64(inputs):
        jax.config.update("jax_enable_x64", True)
    sys.path += [folder for folder in options["path"] if folder not in sys.path]
    seen: set[int] = set()
    functions = list(_loading.functions(job, send))
    reference = _loading.reference(job) if functions else None
    for name, function in functions:
        if options["k"].lower() not in name.lower() or id(function) in seen:
            continue
        seen.add(id(function))
        for case in _cases(name, function, inputs):
            if case.name in job.skip:
                continue
            send(Step("rule", case.name))
            if isinstance(case, Result):
                send(case)
                continue
            try:
                reports = case.run(
                    (UnfitReference,), reference=reference, **check_options(options)
                )
            except UnfitReference as error:
                raise UsageError(f"{name}: {str(error).partition(': ')[2]}") from None
            if inputs and not all(reports):
                _inputs.refuse_slips(options["arg"], inputs, case)
            for report in reports:
                send(Result.of(case.name, report))


def _cases(name: str, function: Function, inputs: list[Any]) -> Sequence[Case | Result]:
    if not inputs:
        reason = "it has no example. Add one with def_example, or give --arg."
        if not isinstance(function, CustomRule):
            reason = (
                "it has no example, and only a custom_rule can have examples. "
                "Give it inputs with --arg, or run a program under `chainrax audit`."
            )
        return example_cases(name, function) or [Result.unchecked(name, reason)]
    try:
        args, kwargs, fixed = _inputs.arguments_for(function, inputs)
    except TypeError as error:
        return [Result.unchecked(name, f"the --arg inputs do not fit: {error}.")]
    options = {"kwargs": kwargs, "fixed": fixed.__contains__ if fixed else None}
    return [Case(name, function, lambda: tuple(args), options)]
