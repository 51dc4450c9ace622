"""From the recorded calls of one rule to its one report."""

import contextlib
import dataclasses
import functools
import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._audit.alone import screen
from chainrax._audit.alone.scope import Scope, listed
from chainrax._audit.recording.operands import Recording, Signature
from chainrax._audit.recording.sampling import Log
from chainrax._audit.recording.site import Site
from chainrax._audit.report import Inputs, RuleReport, has_leaked, why_not_repeatable
from chainrax._support.jax_internals.traces import lacks_axis_name
from chainrax._support.leaves import FloatFunction, Leaf, PyTree, is_differentiable
from chainrax._support.paths import leaf_paths
from chainrax.check import _kinds as kinds
from chainrax.check._api import checks_for
from chainrax.check._kinds import Function
from chainrax.check._report import Finding, Report

Call = Recording[Site]

# A rule gets a full check at its most suspicious calls, and at one ordinary call of
# each kind. Then come other numbers and shapes, until there are so many ordinary ones.
_SUSPECTS, _SUSPICION = 3, 1e-3
_NUMBERS, _SHAPES, _LARGE_BYTES = 6, 3, 2**20
# The kinds of inconclusive finding that another point may cure.
_LOCAL = ("kink", "jump", "domain", "noise")
# Libraries whose outputs without a derivative are known to be a solver's state.
_SOLVERS = ("optimistix.",)
# The checker's notes that are about how the audit called it.
_OWN_DOING = ("Not checked, since fixed=", "If a hand-written rule inside")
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

    def __init__(self, log: Log[Site], options: Mapping[str, Any]) -> None:
        self._definition, self._log, self._options = log.definition, log, options
        self._seed = options["seed"]
        self._not_truly_constant: set[tuple[str, ...]] = set()

    def report(self) -> RuleReport:
        """The first failure, or else the least reassuring of the results."""
        results: list[RuleReport] = []
        for call, spare in self._chosen_calls():
            results.append(self._check_or_retry(call, spare))
            if results[-1].status == "fail":
                return self._with_way_out(results[-1], call)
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

    def _with_way_out(self, report: RuleReport, call: Call) -> RuleReport:
        """A rule that is flat, clips or is the identity is most often so on purpose."""
        is_odd = any(x.kind in ("surrogate", "nonlinear") for x in report.findings)
        if self._log.reference or not (is_odd or _is_identity(call)):
            return report
        name = (
            report.name
            if report.name.isidentifier()
            else self._definition.qualified_name
        )
        note = (
            f'If that is meant, leave it out with ignore="{name}" or --ignore '
            f'{shlex.quote(name)}, or put "{name}" = "the reason" under '
            "[tool.chainrax.ignore] in pyproject.toml."
        )
        return dataclasses.replace(report, notes=(*report.notes, note))

    def _chosen_calls(self) -> Iterator[tuple[Call, Call | None]]:
        """Calls to check, each with another to fall back on."""
        groups = {key: sample.calls() for key, sample in self._log.samples.items()}
        groups = dict(sorted(groups.items(), key=lambda pair: pair[1][0].nbytes))
        scores: dict[Call, float] = {}
        for calls in groups.values():
            found = [0.0] * len(calls)
            if not (len(groups) == len(calls) == 1 or self._log.reference):
                found = screen.suspicions(calls, self._log.usage, self._seed)
            scores |= zip(calls, found, strict=True)
        usable = {
            key: finite
            for key, calls in groups.items()
            if (finite := [call for call in calls if scores[call] != screen.UNUSABLE])
        } or dict(itertools.islice(groups.items(), 1))
        suspects = [call for call in scores if scores[call] > _SUSPICION]
        suspects.sort(key=lambda call: -round(scores[call], 2))
        spares = {call: calls[-1] for calls in usable.values() for call in calls[:-1]}
        for call in dict.fromkeys(suspects[:_SUSPECTS] + _ordinary(usable)):
            yield call, spares.get(call)

    def _check_or_retry(self, call: Call, spare: Call | None) -> RuleReport:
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

    def _check_what_matters(self, call: Call) -> RuleReport:
        """What the program never differentiates does not count."""
        scope = Scope.of(call.site, self._log.usage)
        part = self._check(call, scope)
        findings, notes = part.findings, (*part.notes, *scope.notes())
        if scope.constant and self._definition.module.startswith(_SOLVERS):
            notes += (f"Left out, as the solver's state: {listed(scope.constant)}.",)
        elif part.ok and scope.constant and self._fails_with_all_outputs(call, scope):
            message = (
                f"the rule gives no derivative for {listed(scope.constant)}, and is "
                "right otherwise. If your program needs none there, ignore the rule."
            )
            findings = (Finding("inconclusive", "constant", "", message),)
        return dataclasses.replace(part, findings=findings, notes=notes)

    def _fails_with_all_outputs(self, call: Call, scope: Scope) -> bool:
        if scope.constant not in self._not_truly_constant:
            whole = dataclasses.replace(scope, constant=())
            if self._check(call, whole).status == "fail":
                self._not_truly_constant.add(scope.constant)
        return scope.constant in self._not_truly_constant

    def _check(self, call: Call, scope: Scope) -> RuleReport:
        site, fixed = call.site, {*call.site.held, *scope.idle}
        try:
            leaves = site.restore(call.arrays)
            args, kwargs = site.arguments(leaves)
            checks = checks_for(kinds.jax_level(site.rule), args, kwargs)
            with site.settings(), site.closure(leaves):
                reference = self._log.reference and scope.narrow(self._log.reference)
                report = self._check_modes(
                    [functools.partial(x, reference=reference) for x in checks],
                    scope.narrow(site.rule),
                    args,
                    kwargs,
                    {*fixed, *scope.twins},
                )
                if _only_nan(report) and not _is_finite(site.rule(*args, **kwargs)):
                    report = dataclasses.replace(report, findings=(_AT_A_POLE,))
        except Exception as error:
            return self._unchecked(why_not_repeatable(error))
        return dataclasses.replace(
            self._unchecked(""),
            name=self._name(call),
            mode=report.mode,
            findings=report.findings,
            notes=tuple(x for x in report.notes if not x.startswith(_OWN_DOING)),
            curves=report.curves,
            resolution=report.resolution,
            _inputs=Inputs(self._log, call, scope, self._options),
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

    def _name(self, call: Call) -> str:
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


def _ordinary(groups: Mapping[Signature, Sequence[Call]]) -> list[Call]:
    """The first call of some signatures, which come smallest first."""
    chosen: dict[Signature, Call] = {}
    for fields, most in ((1, len(groups)), (2, _NUMBERS), (3, _SHAPES)):
        for signature, (call, *_) in groups.items():
            is_new = all(signature[:fields] != other[:fields] for other in chosen)
            is_cheap = fields < 3 or call.nbytes < _LARGE_BYTES
            if is_new and is_cheap and len(chosen) < most:
                chosen[signature] = call
    return list(chosen.values())


def _is_identity(call: Call) -> bool:
    site = call.site
    with contextlib.suppress(Exception), site.settings():
        args, kwargs = site.arguments(leaves := site.restore(call.arrays))
        with site.closure(leaves):
            outputs = jax.tree.leaves(site.rule(*args, **kwargs))
        inputs = [x for x in call.arrays if x.any()]  # Much else maps zero to zero.
        return all(any(np.array_equal(y, x) for x in inputs) for y in outputs)
    return False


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
        is_alone = has_leaked(error) or lacks_axis_name(error)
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
    """A pass outweighs a call with nothing to test, but no doubt and no omission."""
    has_doubt = any(x.kind not in ("domain", "untested") for x in report.findings)
    return 0 if has_doubt else 1 if report.reason else 2 if report.ok else 3


def _nearby(
    call: Call, paths: set[str], rng: np.random.Generator, *, inwards: bool
) -> Call:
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
