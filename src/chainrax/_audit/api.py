"""`audit`, and the steps that it shares with `chainrax audit`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from chainrax._audit.recorder import Recorder, paused
from chainrax._audit.report import Audit, RuleReport
from chainrax._audit.sampling import Log, Usage
from chainrax._audit.verdict import Examiner, pull_back
from chainrax._support.jax_internals.traces import is_staging
from chainrax._support.leaves import FloatFunction, PyTree
from chainrax._support.messages import describe, name_of
from chainrax._support.validation import require_function
from chainrax.check import _kinds as kinds
from chainrax.check._api import check_rrule
from chainrax.check._kinds import Definition, Rule
from chainrax.check._report import Status


def audit(
    f: Callable[..., Any],
    /,
    *args: PyTree,
    kwargs: Mapping[str, PyTree] | None = None,
    ignore: str | Callable[..., Any] | Collection[str | Callable[..., Any]] = (),
    seed: int = 0,
    special: bool = False,
    order: int = 1,
    rtol: float | None = None,
) -> Audit:
    """Run `f(*args)`, and check each hand-written rule that it calls, at its inputs.

    It finds `custom_rule`, `custom_vjp`, `custom_jvp` and Equinox's filtered forms,
    in your code and in libraries, under any transform. `f` need not differentiate.
    If it does not, and a rule leaves out a derivative, `f` is traced once more to see
    whether its gradient would need that one.

    Args:
        f: Any function that runs JAX code. What it raises is not caught.
        *args: Its arguments.
        kwargs: Its keyword arguments.
        ignore: Rules that are wrong on purpose, such as a straight-through estimator.
            Give a rule, its name, or its module or package, or a list of those. In a
            name, `*` stands for anything.
        seed: Decides which calls are kept, and the checks' random directions.
        special: As for `check_rrule`: also check at zeros, ones and singular matrices.
        order: 2 also checks the derivative of each rule.
        rtol: The relative error that a rule may have.

    Returns:
        An object with `status`, `ok`, `f`'s `value`, and `reports`. Each report is a
        `Report` that also has the rule's `location` and the `args` it was checked at,
        and can `save` those. Its status may be "unchecked", with a `reason`.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> square = jax.custom_vjp(jnp.square)
        >>> square.defvjp(lambda x: (x**2, x), lambda x, dy: (dy * x,))
        >>> result = cr.audit(jax.jit(lambda x: square(jax.nn.relu(x))), jnp.ones(2))
        >>> [(report.name, report.status) for report in result.reports]
        [('relu', 'pass'), ('square', 'fail')]
    """
    require_function("audit", f, "audit(f, *args)")
    if is_staging():
        raise TypeError(
            "audit has to run the function, but is itself being traced. Write "
            "audit(jax.jit(f), *args), and not the other way round."
        )
    options = {"seed": seed, "special": special, "order": order, "rtol": rtol}
    _validate(options)
    recorder = Recorder(_as_list(ignore), seed)

    def run(*args: PyTree) -> Any:
        return f(*args, **(kwargs or {}))

    with recorder.recording():
        value = run(*args)
    reports = []
    for definition, log in rules_that_ran(recorder):
        report = examine(definition, log, options)
        if not log.usage.inputs and _may_be_unneeded(report, log):
            log.usage = _usage_in_gradient(run, args).get(definition, log.usage)
            report = examine(definition, log, options) if log.usage.inputs else report
        reports.append(report)
    notes = tuple(left_out(recorder))
    release(recorder)
    statuses = {report.status for report in reports}
    is_clear = statuses <= {"pass"} and bool(reports or recorder.ignored)
    status: Status = "pass" if is_clear else "inconclusive"
    return Audit("fail" if "fail" in statuses else status, tuple(reports), notes, value)


def _validate(options: Mapping[str, Any]) -> None:
    """Refuse bad options before the program runs, with the checker's own messages."""
    try:
        with paused():
            check_rrule(lambda: 0, **options)
    except ValueError as error:
        raise ValueError(str(error).replace("check_rrule", "audit")) from None


def _as_list(ignore: Any) -> list[str | Rule]:
    is_many = isinstance(ignore, list | tuple | set | frozenset)
    entries = [getattr(x, "__func__", x) for x in (ignore if is_many else [ignore])]
    for entry in entries:
        if not isinstance(entry, str) and not kinds.is_rule(entry):
            raise TypeError(
                "audit: ignore takes rules and their names, but got "
                f"{describe(entry)}. For a function that calls a rule, give the name "
                "that the rule has in the report."
            )
    return entries


def _may_be_unneeded(report: RuleReport, log: Log) -> bool:
    """Whether a fault could lie in a part of the rule that no gradient would use."""
    sites = [sample.calls()[0].site for sample in log.samples.values()]
    is_omission = not any(x.expected and x.actual for x in report.findings)
    return report.status == "fail" and any(
        site.twins or len(site.outputs) > 1 or (len(site.paths) > 1 and is_omission)
        for site in sites
    )


def _usage_in_gradient(
    run: Callable[..., Any], args: PyTree
) -> dict[Definition, Usage]:
    """Which leaves of each rule a gradient of the function would need.

    The function is only traced. If it cannot be, all of them count.
    """
    recorder = Recorder((), 0)
    with contextlib.suppress(Exception), recorder.recording():
        function = FloatFunction(run, args)
        if function.point:
            jax.eval_shape(functools.partial(pull_back, function), function.point)
        return {key: log.usage for key, log in recorder.logs.items()}
    return {}


def rules_that_ran(recorder: Recorder) -> Sequence[tuple[Definition, Log]]:
    """The rules to report on."""
    return [
        (key, log) for key, log in recorder.logs.items() if log.count or log.problem
    ]


def examine(definition: Definition, log: Log, options: Mapping[str, Any]) -> RuleReport:
    """Check one rule. The program has already given any warning that it has."""
    with paused(), warnings.catch_warnings(action="ignore"):
        return Examiner(definition, log, options).report()


def left_out(recorder: Recorder) -> list[str]:
    """A note for each reason why a rule has no report."""
    idle = {
        k.name for k, log in recorder.logs.items() if not (log.count or log.problem)
    }
    unused = {x if isinstance(x, str) else name_of(x) for x in recorder.unused}
    groups = {
        "Left out on purpose": recorder.ignored,
        "Not checked, as they never ran on floats outside a derivative": idle,
        "To be ignored, but never called": unused,
    }
    notes = [f"{why}: {', '.join(sorted(x))}." for why, x in groups.items() if x]
    if not recorder.logs and not recorder.ignored:
        notes.append("No hand-written rule was called.")
    return notes


def release(recorder: Recorder) -> None:
    """Free the recorded arrays, which JAX's caches would keep alive."""
    for log in recorder.logs.values():
        log.samples.clear()
