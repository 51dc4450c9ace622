"""One check from start to end."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from chainrax.check import _as_written, _contract
from chainrax.check._claims import Claims, ForwardClaims, ReverseClaims
from chainrax.check._diagnosis import Diagnosis
from chainrax.check._judge import Judge, default_rtol
from chainrax.check._precise import Precise, divided, joined
from chainrax.check._problem import Leaf, Problem, dense_parts, epsilon, to_host
from chainrax.check._report import Curve, Finding, first_line
from chainrax.check._survey import Survey
from chainrax.check._tangents import draw
from chainrax.rules import CustomRule, RuleError, is_differentiable

_OWN_COTANGENTS = 6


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
        self._mode = problem.pull if self._reverse else problem.push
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
        self._evaluate()
        if not any(leaf.values.size for leaf in problem.leaves):
            message = "no argument has a float to perturb. Integers have no gradient."
            return self._stop("inconclusive", "untested", message)
        if not any(output.size for output in self.outputs):
            return self._stop("inconclusive", "untested", "the value holds no float.")
        centre = joined(list(map(to_host, self.outputs)))
        if np.isnan(centre).any() or not np.isfinite(centre).any():
            message = "the function's value is not finite. Check at another point."
            return self._stop("inconclusive", "domain", message)
        if isinstance(rule := problem.rule, CustomRule) and not any(self._own_rules()):
            message = (
                f"no rule of {rule.__name__} applies to these arguments, so autodiff "
                "would run. Define one, or check the class given as `on=`."
            )
            return self._stop("fail", "unused", message)
        self.weights = self._cotangents(centre)
        moves = [part.any() for parts in self._directions for part in parts]
        if not self.weights.any() or (moves and not any(moves)):
            message = "the given cotangent or directions are all zeros."
            return self._stop("inconclusive", "untested", message)
        if self._check_as_given(np.isfinite(centre).all()):
            self._check_numbers()
            self._check_as_written()

    def _check_as_written(self) -> None:
        rrule, frule = self._own_rules()
        if self._reverse and rrule:
            self._add(_as_written.check_constants(self._problem, rrule))
        elif rrule and frule:
            values = _as_written.frule_value(self._problem, frule) or []
            if list(map(np.shape, values)) == list(map(np.shape, self.outputs)):
                rtol = self._eps**0.5
                self._add(
                    _contract.check_value(
                        self._output_paths, self.outputs, values, rtol
                    )
                )

    def _own_rules(self) -> tuple[Any, Any]:
        rule, args = self._problem.rule, self._problem.rule_args
        if not isinstance(rule, CustomRule):
            return None, None
        kwargs = self._problem.kwargs
        return rule.rrule_for(*args, **kwargs), rule.frule_for(*args, **kwargs)

    def _evaluate(self) -> None:
        """Call the function. An error here is the caller's, not the rule's."""
        problem = self._problem
        skeleton: list[Any] = []

        def evaluate(floats: Sequence[Any]) -> list[Any]:
            value = problem.value(floats)
            skeleton[:] = [jax.tree.map(_placeholder, value)]
            return list(filter(is_differentiable, jax.tree.leaves(value)))

        try:
            self.outputs, self._traces = jax.jit(evaluate)(problem.point), True
        except Exception:
            self.outputs = list(map(jax.numpy.asarray, evaluate(problem.point)))
            self._traces = False
        self._skeleton = skeleton[0]
        self._output_paths = [
            "output" + jax.tree_util.keystr(path)
            for path, leaf in jax.tree.leaves_with_path(self._skeleton)
            if is_differentiable(leaf)
        ]

    def _cotangents(self, centre: np.ndarray) -> np.ndarray:
        """One cotangent in each row: two for all outputs, then some for a part."""
        if self._options.cotangent is not None:
            parts = dense_parts(self._skeleton, self._options.cotangent)
            rows = [joined([part for part in parts if part is not None])]
        else:
            rows = [joined(self._draw(self.outputs)) for _ in range(2)]
            owners = np.repeat(range(len(self.outputs)), [y.size for y in self.outputs])
            groups = min(len(self.outputs), _OWN_COTANGENTS)
            if groups > 1:
                rows += [
                    rows[0] * (owners % groups == group) for group in range(groups)
                ]
            # A small output beside large ones needs a weight of its own to be seen.
            sizes = np.where(np.isfinite(centre), np.abs(centre), 0)
            boost = np.where(sizes > 0, np.minimum(sizes.max() / sizes, 1e8), 1)
            if boost.max() > 1e3 and max(epsilon(y.dtype) for y in self.outputs) < 1e-4:
                rows.append(rows[1] * boost)
        return np.array(rows) * np.isfinite(centre)

    def _draw(self, models: Sequence[Any]) -> list[np.ndarray]:
        return [to_host(draw(self._rng, model.shape, model.dtype)) for model in models]

    def _check_as_given(self, is_finite: bool) -> bool:
        """Run the rule in the user's own precision. False if it cannot run at all."""
        problem = self._problem
        models = self.outputs if self._reverse else problem.point
        vectors = (
            divided(self.weights[0], models) if self._reverse else self._draw(models)
        )
        seeds = [
            vector.reshape(model.shape).astype(model.dtype)
            for vector, model in zip(vectors, models, strict=True)
        ]
        eps = max(epsilon(x.dtype) for x in (*problem.point, *self.outputs))
        jit_error = None
        try:
            self._values, results = jax.block_until_ready(
                jax.jit(self._mode)(problem.point, seeds)
            )
        except Exception as error:
            jit_error = error
        if jit_error is not None:
            try:
                self._values, results = self._mode(problem.point, seeds)
            except RuleError as error:
                if isinstance(error, NotImplementedError) and problem.own_path(
                    error.path
                ):
                    raise
                self._stop(
                    "fail",
                    "contract",
                    str(error),
                    problem.own_path(error.path) or error.path,
                )
                return False
            except Exception as error:
                self._stop("fail", "crash", f"the rule raised {first_line(error)}")
                return False
            if self._traces:
                message = f"the rule does not work under jit: {first_line(jit_error)}"
                self._stop("fail", "jit", message)
            else:
                self.notes.append("The function itself does not work under jit.")

        if self._reverse:
            about = [leaf.path for leaf in problem.leaves], problem.point
        else:
            about = self._output_paths, self.outputs
        what = "cotangent" if self._reverse else "tangent"
        is_finite &= (
            all(np.isfinite(leaf.values).all() for leaf in problem.leaves)
            or self._reverse
        )
        self._add(
            finding
            for finding in _contract.check_results(*about, results, what)
            if is_finite or finding.kind != "nan"
        )
        if jit_error is None:
            self._add(_contract.check_vmap(problem, self._mode, seeds, results, eps))
        self.seeds, self._eps = seeds, eps
        return True

    def _check_value(self, function: Precise) -> None:
        """Rounding explains a difference only if it vanishes in double precision."""
        paths, problem = self._output_paths, self._problem
        rtol = default_rtol(self._eps, loops=function.traits.loops)
        if not list(_contract.check_value(paths, self.outputs, self._values, rtol)):
            return
        rule = Precise(lambda *x: self._mode(x, self.seeds)[0], problem.point)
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
            if traits.narrowest is not None and epsilon(traits.narrowest) > self._eps:
                self.notes.append(f"The {who} rounds to {traits.narrowest} inside.")

        blamed = {finding.path for finding in self.findings if finding.kind == "nan"}
        surveys = [self._survey(judge, leaf) for leaf in problem.leaves]
        slack = list(map(_slack_per_element, surveys))
        nonlinear = self._nonlinear(judge, slack)
        self._add(nonlinear)
        blamed |= {finding.path for finding in nonlinear}
        for survey in surveys:
            verdicts = survey.verdicts(essential=1)
            if verdicts and survey.leaf.path not in blamed:
                diagnosis = Diagnosis(
                    survey, problem.leaves, self.outputs, self._output_paths, self._rng
                )
                self.findings.append(diagnosis.finding(verdicts))
            if options.curves and survey.trials:
                trial = verdicts[0].trial if verdicts else survey.trials[0]
                steps = trial.ladder.steps()
                ups, downs, *_ = judge.differences(trial.direction).sample(steps)
                errors = np.abs((ups - downs)[:, 0] / (2 * steps) - trial.claim[0])
                relative = errors / (trial.size[0] or 1)
                self.curves.append(
                    Curve(
                        survey.leaf.path,
                        list(steps / trial.ladder.unit),
                        list(relative),
                    )
                )
        if not self.findings and all(self._own_rules()):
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
                divided(joined(self._draw(self.outputs)) * finite, self.outputs)
                for _ in "uv"
            ]
            paths, what = [leaf.path for leaf in problem.leaves], "cotangent"
        else:
            seeds = [self._draw(problem.point) for _ in "uv"]
            paths, what = self._output_paths, "tangent"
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


def _slack_per_element(survey: Survey) -> float:
    """How well finite differences know one element of this leaf's gradient."""
    slacks = [t.slack[0] / np.linalg.norm(t.direction.values) for t in survey.trials]
    return max(filter(np.isfinite, slacks), default=0.0)


def _placeholder(leaf: Any) -> Any:
    """A concrete stand-in for a leaf of the value, without memory of its own."""
    if is_differentiable(leaf):
        return np.broadcast_to(np.zeros((), jax.typeof(leaf).dtype), np.shape(leaf))
    return 0
