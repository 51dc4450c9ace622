"""`audit`, the function."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from rich.console import Console
from rich.progress import track

from chainrax._audit.alone.verdict import pull_back
from chainrax._audit.inquiry import Inquiry
from chainrax._audit.recording.recorder import Recorder, paused
from chainrax._audit.recording.sampling import Log, Usage
from chainrax._audit.recording.selection import Selection
from chainrax._audit.recording.site import Site
from chainrax._audit.report import Audit, RuleReport
from chainrax._support.jax_internals.traces import is_staging
from chainrax._support.leaves import FloatFunction, PyTree
from chainrax._support.messages import describe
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
    reference: Mapping[str | Callable[..., Any], Callable[..., Any]] | None = None,
    seed: int = 0,
    special: bool = False,
    order: int = 1,
    rtol: float | None = None,
) -> Audit:
    """Run `f(*args)`, and check the rules that it calls and the gradients it takes.

    It finds `custom_rule`, `custom_vjp`, `custom_jvp` and Equinox's filtered forms,
    in your code and in libraries, under any transform, and checks each at its inputs.
    Each `grad`, `vjp` and `jvp` is checked too, with every operation in its place.
    `f` need not differentiate. If it does not, and a rule leaves out a derivative, `f`
    is traced once more to see whether its gradient would need that one.

    Args:
        f: Any function that runs JAX code. What it raises is not caught.
        *args: Its arguments.
        kwargs: Its keyword arguments.
        ignore: Rules that are wrong on purpose, such as a straight-through estimator.
            Give a rule, its name, or its module or package, or a list of those. In a
            name, `*` stands for anything. "gradient of loss" leaves out a gradient.
        reference: For such rules, named likewise, a plain function whose derivative
            the rule should have.
        seed: Decides which calls are kept, and the checks' random directions.
        special: As for `check_rrule`: also check at zeros, ones and singular matrices.
        order: 2 also checks the derivative of each rule.
        rtol: The relative error that a rule may have.

    Returns:
        An object with `status`, `ok`, `f`'s `value`, `reports` and `gradients`. Each
        report is a `Report` that also has a `location`. A rule's has the `args` it was
        checked at, and can `save` those. A status may be "unchecked", with a `reason`.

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
    recorder = Recorder(_selection(ignore, reference or {}), seed)

    def run(*args: PyTree) -> Any:
        return f(*args, **(kwargs or {}))

    with recorder.recording():
        value = run(*args)
    inquiry, console = Inquiry(recorder, options), Console(stderr=True)
    is_hidden = not console.is_terminal
    for subject in track(
        inquiry.subjects(),
        "Checking",
        console=console,
        transient=True,
        disable=is_hidden,
    ):
        report, log = inquiry.examine(subject), subject.log
        is_unused = not (subject.is_gradient or log.usage.inputs)
        if is_unused and _may_be_unneeded(report, log):
            log.usage = _usage_in_gradient(run, args).get(log.definition, log.usage)
            if log.usage.inputs:
                inquiry.examine(subject)
    (reports, gradients), notes = (
        inquiry.reports(),
        inquiry.notes() + inquiry.absences(),
    )
    recorder.forget()
    statuses = {report.status for report in reports + gradients}
    is_clear = statuses <= {"pass"} and bool(statuses or recorder.selection.ignored)
    status: Status = "pass" if is_clear else "inconclusive"
    status = "fail" if "fail" in statuses else status
    return Audit(status, tuple(reports), tuple(notes), value, tuple(gradients))


def _validate(options: Mapping[str, Any]) -> None:
    """Refuse bad options before the program runs, with the checker's own messages."""
    try:
        with paused():
            check_rrule(lambda: 0, **options)
    except ValueError as error:
        raise ValueError(str(error).replace("check_rrule", "audit")) from None


def _selection(ignore: Any, references: Any) -> Selection:
    def entry(option: str, given: Any) -> str | Rule:
        rule = getattr(given, "__func__", given)
        if not isinstance(rule, str) and not kinds.is_rule(rule):
            raise TypeError(
                f"audit: {option} takes rules and their names, but got "
                f"{describe(rule)}. For a function that calls a rule, give the name "
                "that the rule has in the report."
            )
        return rule

    if not isinstance(references, Mapping) or not all(
        map(callable, references.values())
    ):
        raise TypeError(
            f"audit: reference must map each rule to a function, but is "
            f"{describe(references)}. Write reference={{rule: function}}."
        )
    is_many = isinstance(ignore, list | tuple | set | frozenset)
    return Selection(
        {entry("ignore", x): "" for x in (ignore if is_many else [ignore])},
        {entry("reference", x): function for x, function in references.items()},
    )


def _may_be_unneeded(report: RuleReport, log: Log[Site]) -> bool:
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
    recorder = Recorder(Selection({}, {}), 0)
    with contextlib.suppress(Exception), recorder.recording():
        function = FloatFunction(run, args)
        if function.point:
            jax.eval_shape(functools.partial(pull_back, function), function.point)
        return {key: log.usage for key, log in recorder.rules.items()}
    return {}
