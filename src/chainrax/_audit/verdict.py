"""From the recorded calls of one rule to its one report."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._audit import screen
from chainrax._audit.report import RuleReport
from chainrax._audit.sampling import Log
from chainrax._audit.scope import Scope, listed
from chainrax._audit.site import Recording
from chainrax._support.jax_internals.traces import lacks_axis_name
from chainrax._support.leaves import FloatFunction, Leaf, PyTree, is_differentiable
from chainrax._support.messages import first_line
from chainrax._support.paths import leaf_paths
from chainrax.check import _kinds as kinds
from chainrax.check._api import checks_for
from chainrax.check._kinds import Definition, Function
from chainrax.check._report import Finding, Report

# A rule gets a full check at its most suspicious calls, and at one ordinary call for
# each of its smallest signatures. Only the first of those may be large.
_SUSPECTS, _SUSPICION = 3, 1e-3
_ORDINARY, _LARGE_BYTES = 3, 2**20
# The kinds of inconclusive finding that another point may cure.
_LOCAL = ("kink", "jump", "domain", "noise")
# Libraries whose outputs without a derivative are known to be a solver's state.
_SOLVERS = ("optimistix.",)
# The checker's notes that are about how the audit called it.
_OWN_DOING = ("Not checked, since fixed=", "To find the rule at fault")
_AT_A_POLE = Finding(
    "inconclusive",
    "domain",
    "",
    "a part of the function's value is not finite, and neither is the derivative.",
)
# How far "nearby" is, as a fraction of each element.
_NEARBY = 0.01


class Examiner:
    """Checks one rule.

    Args:
        options: For `check_rrule` and `check_frule`; it has at least the seed.
    """

    def __init__(self, definition: Definition, log: Log, options: Mapping[str, Any]):
        self._definition, self._log, self._options = definition, log, options
        self._seed = options["seed"]

    def report(self) -> RuleReport:
        """The first failure, or else the least reassuring of the results."""
        results: list[RuleReport] = []
        for call, spare in self._chosen_calls():
            results.append(self._check_or_retry(call, spare))
            if results[-1].status == "fail":
                return results[-1]
        if self._log.problem:
            results.append(self._unchecked(self._log.problem))
        result = min(results, key=_weight)
        notes = list(result.notes)
        for other in results:
            if result.ok and not other.ok:
                why = other.reason or other.findings[0]
                notes.append(f"Another call could not be checked: {why}")
        if self._log.is_partial:
            notes.append("It had too many shapes or options to keep a call of each.")
        return dataclasses.replace(result, notes=tuple(dict.fromkeys(notes)))

    def _chosen_calls(self) -> Iterator[tuple[Recording, Recording | None]]:
        """Calls to check, each with another to fall back on."""
        groups = [sample.calls() for sample in self._log.samples.values()]
        groups.sort(key=lambda calls: calls[0].nbytes)
        scores: dict[Recording, float] = {}
        for calls in groups:
            paths = self._log.usage.inputs or calls[0].site.paths.values()
            is_only = len(groups) == len(calls) == 1
            found = [0.0] if is_only else screen.suspicions(calls, paths, self._seed)
            scores |= zip(calls, found, strict=True)
        usable = [
            [c for c in calls if scores[c] != screen.UNUSABLE] for calls in groups
        ]
        usable = list(filter(None, usable)) or groups[:1]
        suspects = [call for call in scores if scores[call] > _SUSPICION]
        suspects = sorted(suspects, key=lambda call: -round(scores[call], 2))[
            :_SUSPECTS
        ]
        ordinary = [
            calls[0]
            for place, calls in enumerate(usable[:_ORDINARY])
            if not place or calls[0].nbytes < _LARGE_BYTES
        ]
        spares = {call: calls[-1] for calls in usable for call in calls[:-1]}
        for call in dict.fromkeys(suspects + ordinary):
            yield call, spares.get(call)

    def _check_or_retry(self, call: Recording, spare: Recording | None) -> RuleReport:
        """A call on a kink or an edge says nothing, so look next to it or elsewhere."""
        first = self._check_what_matters(call)
        if first.status != "inconclusive" or not any(
            x.kind in _LOCAL for x in first.findings
        ):
            return first
        blamed = {finding.path for finding in first.findings}
        rng = np.random.default_rng(self._seed)
        retries = [
            (_nearby(call, blamed, rng, inwards=False), "a point nearby"),
            (_nearby(call, blamed, rng, inwards=True), "a point nearby"),
            *([(spare, "another call")] if spare else []),
        ]
        for other, where in retries:
            result = self._check_what_matters(other)
            if result.status in ("pass", "fail"):
                note = (
                    f"This is at {where}, as one was inconclusive: {first.findings[0]}"
                )
                return dataclasses.replace(result, notes=(*result.notes, note))
        return first

    def _check_what_matters(self, call: Recording) -> RuleReport:
        """A rule may leave out a derivative that the program never asks for.

        If it does give one, that must be right.
        """
        whole, scope = self._check(call, Scope()), Scope.of(call.site, self._log.usage)
        if whole.ok or scope == Scope():
            return whole
        wrong = [
            x for x in whole.findings if x.status == "fail" and x.expected and x.actual
        ]
        if wrong and not scope.changes_function:
            return whole
        part = self._check(call, scope)
        if part.status == "fail" and scope.changes_function and whole.status == "fail":
            return whole  # Only the rule itself can be checked again from a file.
        findings, notes = part.findings, (*part.notes, *scope.notes())
        if scope.constant and self._definition.module.startswith(_SOLVERS):
            notes += (f"Left out, as the solver's state: {listed(scope.constant)}.",)
        elif part.ok and scope.constant and whole.status == "fail":
            message = (
                f"the rule gives no derivative for {listed(scope.constant)}, and is "
                "right otherwise. If your program needs none there, ignore the rule."
            )
            findings = (Finding("inconclusive", "constant", "", message),)
        return dataclasses.replace(part, findings=findings, notes=notes)

    def _check(self, call: Recording, scope: Scope) -> RuleReport:
        site, fixed = call.site, {*call.site.held, *scope.idle}
        try:
            leaves = site.restore(call.arrays)
            args, kwargs = site.arguments(leaves)
            checks = checks_for(kinds.jax_level(site.rule), args, kwargs)
            with site.settings(), site.closure(leaves):
                report = self._check_modes(
                    checks,
                    scope.narrow(site.rule),
                    args,
                    kwargs,
                    {*fixed, *scope.twins},
                )
                if _only_nan(report) and not _is_finite(site.rule(*args, **kwargs)):
                    report = dataclasses.replace(report, findings=(_AT_A_POLE,))
        except Exception as error:
            return self._unchecked(_why_not_alone(error))
        return dataclasses.replace(
            self._unchecked(""),
            name=self._name(call),
            mode=report.mode,
            findings=report.findings,
            notes=tuple(x for x in report.notes if not x.startswith(_OWN_DOING)),
            curves=report.curves,
            _inputs=(self._definition, call, fixed),
        )

    def _check_modes(
        self,
        checks: Sequence[Callable[..., Report]],
        function: Function,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        fixed: set[str],
    ) -> Report:
        """The first mode that does not pass. Raises what is no fault of the rule."""
        options = {**self._options, "kwargs": kwargs}
        options["fixed"] = fixed.__contains__ if fixed else None
        reports = []
        for check in checks:
            reports.append(check(function, *args, **options))
            if not reports[-1].ok and not _crashed(reports[-1]):
                break
        ran = [report for report in reports if not _crashed(report)]
        if not ran:
            _raise_if_blameless(functools.partial(function, **kwargs), args, fixed)
            return reports[0]
        result = next((report for report in ran if not report.ok), ran[0])
        notes = [f"It has no {x.mode}: {x.findings[0]}" for x in reports if _crashed(x)]
        return dataclasses.replace(result, notes=(*result.notes, *notes))

    def _name(self, call: Recording) -> str:
        name = self._definition.name
        is_anonymous = not name.isidentifier()
        return (is_anonymous and self._definition.variable(call.site.rule)) or name

    def _unchecked(self, reason: str) -> RuleReport:
        return RuleReport(
            self._definition.name,
            "",
            self._seed,
            location=self._definition.location,
            calls=self._log.count,
            reason=reason,
        )


def pull_back(function: FloatFunction, floats: Sequence[Leaf]) -> PyTree:
    """Run both passes of reverse mode."""
    outputs, pullback = jax.vjp(function, floats)
    return pullback(outputs)


def _raise_if_blameless(function: Function, args: PyTree, fixed: set[str]) -> None:
    """A rule that raises may miss the program around it, or decline on purpose."""
    pairs = zip(leaf_paths(args, "args"), jax.tree.leaves(args), strict=True)
    moving = [is_differentiable(x) and path not in fixed for path, x in pairs]
    on_floats = FloatFunction(function, args, moving)
    try:
        pull_back(on_floats, on_floats.point)
    except Exception as error:
        is_alone = _has_leaked(error) or lacks_axis_name(error)
        if is_alone or isinstance(error, NotImplementedError):
            raise


def _only_nan(report: Report) -> bool:
    """Whether a rule fails, but by no finite number."""
    faults = [x for x in report.findings if x.status == "fail"]
    return bool(faults) and all(
        x.kind == "nan" or not np.isfinite(x.actual or 0) for x in faults
    )


def _is_finite(value: PyTree) -> bool:
    floats = filter(is_differentiable, jax.tree.leaves(value))
    return all(jnp.isfinite(x).all() for x in floats)


def _crashed(report: Report) -> bool:
    return any(finding.kind == "crash" for finding in report.findings)


def _weight(report: RuleReport) -> int:
    """A pass outweighs a call with nothing to test, but not a doubt."""
    has_doubt = any(x.kind not in ("domain", "untested") for x in report.findings)
    return 0 if has_doubt else 1 if report.ok else 2 if report.findings else 3


def _has_leaked(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, jax.errors.UnexpectedTracerError)
        or _has_leaked(error.__cause__)
    )


def _why_not_alone(error: Exception) -> str:
    if _has_leaked(error):
        return (
            "it reads a traced value that is no argument, such as an attribute or a "
            "global. Pass that value as an argument."
        )
    return f"it cannot run apart from the program: {first_line(error)}"


def _nearby(
    call: Recording, paths: set[str], rng: np.random.Generator, *, inwards: bool
) -> Recording:
    """Move the leaves at `paths`, or else all, and keep symmetric matrices so.

    `inwards` makes zeros positive and the rest smaller, which suits most domains.
    """
    arrays, free = list(call.arrays), call.site.paths
    for number in [n for n, path in free.items() if path in paths] or free:
        old = arrays[number]
        x = screen.wide(old)
        sizes = np.abs(x[np.isfinite(x) & (x != 0)])
        reach = max(_NEARBY, 8 * float(jnp.finfo(old.dtype).eps))
        step = reach * rng.uniform(0.5, 1, x.shape)
        step *= 1 if inwards else rng.choice([-1, 1], x.shape)
        new = np.where(
            x == 0, step * (sizes.mean() if sizes.size else 1), x * (1 - step)
        )
        with contextlib.suppress(ValueError):
            if np.array_equal(x, x.conj().mT) and x.shape[-1] > 1:
                new = (new + new.conj().mT) / 2
        arrays[number] = new.astype(old.dtype)
    return Recording(call.site, arrays)
