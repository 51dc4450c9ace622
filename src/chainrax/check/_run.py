"""One check from start to end."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from chainrax._support.messages import first_line
from chainrax.check import _as_written, _contract
from chainrax.check._as_given import AsGiven
from chainrax.check._claims import Claims, ForwardClaims, ReverseClaims
from chainrax.check._diagnosis import Diagnosis
from chainrax.check._judge import Judge, default_rtol
from chainrax.check._precise import Precise, divided, joined
from chainrax.check._problem import Leaf, Problem, epsilon, to_host
from chainrax.check._report import Curve, Finding
from chainrax.check._survey import Survey
from chainrax.check._tangents import draw_like
from chainrax.check._value import Value
from chainrax.rules import CustomRule


@dataclasses.dataclass(frozen=True)
class Options:
    """See `check_rrule`."""

    seed: int
    cotangent: Any
    directions: Any
    rtol: float | None
    atol: float
    curves: bool


class Run:
    """Checks one mode of a problem, and collects what it finds."""

    def __init__(self, problem: Problem, mode: str, options: Options) -> None:
        self._problem, self._options = problem, options
        self._reverse = mode == "rrule"
        self._rng = np.random.default_rng(options.seed)
        given = options.directions
        given = given if isinstance(given, list) else [] if given is None else [given]
        self._directions = list(map(problem.direction, given))
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.curves: list[Curve] = []

    def _add(self, results: Iterable[Finding | str]) -> None:
        for result in results:
            if isinstance(result, str):
                self.notes.append(result)
            else:
                self.findings.append(result)

    def _stop(self, status: Any, kind: str, message: str, path: str = "") -> None:
        self.findings.append(Finding(status, kind, path, message))

    def check(self) -> None:
        """Run every step that the earlier ones leave meaningful."""
        problem = self._problem
        self._value = Value(problem)
        self.outputs = self._value.outputs
        if not any(leaf.values.size for leaf in problem.leaves):
            message = "no argument has a float to perturb. Integers have no gradient."
            return self._stop("inconclusive", "untested", message)
        if not any(output.size for output in self.outputs):
            return self._stop("inconclusive", "untested", "the value holds no float.")
        centre = self._value.vector()
        if np.isnan(centre).any() or not np.isfinite(centre).any():
            message = "the function's value is not finite. Check at another point."
            return self._stop("inconclusive", "domain", message)
        if isinstance(rule := problem.rule, CustomRule) and not any(
            problem.own_rules()
        ):
            message = (
                f"no rule of {rule.__name__} applies to these arguments, so autodiff "
                "would run. Define one, or check the class given as `on=`."
            )
            return self._stop("fail", "unused", message)
        self.weights = self._value.cotangents(self._options.cotangent, self._rng)
        moves = [part.any() for parts in self._directions for part in parts]
        if not self.weights.any() or (moves and not any(moves)):
            message = "the given cotangent or directions are all zeros."
            return self._stop("inconclusive", "untested", message)
        if self._reverse:
            vectors = divided(self.weights[0], self.outputs)
        else:
            vectors = draw_like(self._rng, problem.point)
        self.given = AsGiven(problem, self._value, vectors, reverse=self._reverse)
        self._add(self.given.check())
        if self.given.results is not None:
            self._check_numbers()
            self._check_as_written()

    def derivative(self) -> Problem:
        """The rule itself, for fixed seeds, as a function of the point."""
        given = self.given
        return self._problem.replace_function(lambda x: given.mode(x, given.seeds)[1])

    def _check_as_written(self) -> None:
        rrule, frule = self._problem.own_rules()
        if self._reverse and rrule:
            self._add(_as_written.check_constants(self._problem, rrule))
        elif rrule and frule:
            values = _as_written.frule_value(self._problem, frule) or []
            if list(map(np.shape, values)) == list(map(np.shape, self.outputs)):
                rtol = self.given.eps**0.5
                self._add(
                    _contract.check_value(self._value.paths, self.outputs, values, rtol)
                )

    def _check_value(self, function: Precise) -> None:
        """Rounding explains a difference only if it vanishes in double precision."""
        paths, problem = self._value.paths, self._problem
        rtol = default_rtol(self.given.eps, loops=function.traits.loops)
        if not list(
            _contract.check_value(paths, self.outputs, self.given.values, rtol)
        ):
            return
        rule = Precise(
            lambda *x: self.given.mode(x, self.given.seeds)[0], problem.point
        )
        shaped = [
            array.reshape(output.shape)
            for array, output in zip(function.at_point, self.outputs, strict=True)
        ]
        rtol = max(rtol, 100 * rule.traits.eps, 100 * function.traits.eps)
        self._add(_contract.check_value(paths, shaped, rule.at_point, rtol))

    def _claims(self, *, reverse: bool) -> Claims:
        if reverse:
            return ReverseClaims(self._problem, self.outputs, self.weights, self._rng)
        return ForwardClaims(self._problem, self.weights, self._rng)

    def _check_numbers(self) -> None:
        problem, options = self._problem, self._options
        function = Precise(lambda *floats: problem(floats), problem.point)
        self._check_value(function)
        claims = self._claims(reverse=self._reverse)
        dtypes = [output.dtype for output in self.outputs]
        judge = Judge(
            function, claims, self.weights, dtypes, options.rtol, options.atol
        )
        for who, traits in (("function", function.traits), ("rule", claims.traits)):
            if (
                traits.narrowest is not None
                and epsilon(traits.narrowest) > self.given.eps
            ):
                self.notes.append(f"The {who} rounds to {traits.narrowest} inside.")

        precise = claims.apply(list(map(to_host, self.given.seeds)))
        self._add(
            _contract.check_precision(self.given.paths, self.given.results, precise)
        )

        blamed = {finding.path for finding in self.findings if finding.kind == "nan"}
        surveys = [self._survey(judge, leaf) for leaf in problem.leaves]
        slack = [survey.slack_per_element() for survey in surveys]
        nonlinear = self._nonlinear(judge, slack)
        self._add(nonlinear)
        blamed |= {finding.path for finding in nonlinear}
        for survey in surveys:
            verdicts = survey.verdicts(essential=1)
            if verdicts and survey.leaf.path not in blamed:
                diagnosis = Diagnosis(
                    survey, problem.leaves, self.outputs, self._value.paths, self._rng
                )
                self.findings.append(diagnosis.finding(verdicts))
            if options.curves and survey.trials:
                self.curves.append(survey.curve(verdicts))
        if not self.findings and all(self._problem.own_rules()):
            self._check_adjoint(judge, surveys, slack)

    def _survey(self, judge: Judge, leaf: Leaf) -> Survey:
        survey, leaves = Survey(judge, leaf), self._problem.leaves
        # Each element costs several calls, so a large model gets fewer of them.
        is_large = len(leaves) > 24 or sum(x.values.size for x in leaves) > 50_000
        if self._directions:
            given = [direction[leaf.number] for direction in self._directions]
            vectors = [vector for vector in given if vector.any()]
            survey.trials = survey.by_direction(vectors) if vectors else []
        elif leaf.values.size <= (4 if is_large else 48):
            survey.trials = survey.by_element(range(leaf.values.size))
        elif np.isfinite(leaf.values).any():
            survey.trials = survey.by_direction(survey.random_directions(self._rng))
        return survey

    def _nonlinear(self, judge: Judge, slack: list[float]) -> list[Finding]:
        problem = self._problem
        rtol = max(
            1e-3,
            30 * judge.eps,
            *(20 * judge.rtol(x) for x in problem.leaves if judge.loops),
        )
        if self._reverse:
            finite = np.isfinite(joined(judge.function.at_point))
            seeds = [
                divided(
                    joined(draw_like(self._rng, self.outputs)) * finite, self.outputs
                )
                for _ in "uv"
            ]
            paths, what = [leaf.path for leaf in problem.leaves], "cotangent"
        else:
            seeds = [draw_like(self._rng, problem.point) for _ in "uv"]
            paths, what = self._value.paths, "tangent"
            slack = [sum(slack)] * len(paths)
        return list(
            _contract.check_linearity(judge.claims, paths, seeds, slack, rtol, what)
        )

    def _check_adjoint(
        self, judge: Judge, surveys: list[Survey], slack: list[float]
    ) -> None:
        try:
            other = self._claims(reverse=not self._reverse)
        except NotImplementedError:
            return
        except Exception as error:
            return self._stop(
                "fail", "adjoint", f"the other mode raised {first_line(error)}"
            )
        for survey, allowed in zip(surveys, slack, strict=True):
            if survey.trials:
                vector = survey.random_directions(self._rng)[1]
                self._add(
                    _contract.check_adjoint(judge, other, survey.leaf, vector, allowed)
                )
