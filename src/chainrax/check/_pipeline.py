"""The steps of one check, in the order of the manual."""

import dataclasses
from typing import NamedTuple

import numpy as np

from chainrax._support.leaves import PyTree
from chainrax.check import _contract
from chainrax.check._contract import RuleCall
from chainrax.check._numeric import linearity
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import claims_of
from chainrax.check._numeric.compare import Comparer, objections
from chainrax.check._numeric.diagnosis import Diagnosis
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._numeric.float64 import InFloat64
from chainrax.check._problem import Primal, Problem, tangent_vectors
from chainrax.check._report import Finding, Remarks
from chainrax.check._vectors import (
    Vectors,
    divided,
    draw_like,
    epsilon,
    joined,
    to_vector,
)
from chainrax.rules import CustomRule


class Options(NamedTuple):
    """See `check_rrule`."""

    reverse: bool
    seed: int
    cotangent: PyTree
    directions: PyTree
    rtol: float | None
    atol: float
    order: int
    curves: bool


def run_check(problem: Problem, options: Options) -> Remarks:
    """Run every step that the earlier ones leave meaningful."""
    rng, reverse = np.random.default_rng(options.seed), options.reverse
    given = options.directions
    given = given if isinstance(given, list) else [] if given is None else [given]
    directions = list(map(problem.direction, given))

    # 1. The function, at the point.
    primal = problem.evaluate()
    if obstacle := _obstacle(problem, primal):
        yield obstacle
        return
    weights = _cotangents(primal, options.cotangent, rng)
    moves = [part.any() for parts in directions for part in parts]
    if not weights.any() or (moves and not any(moves)):
        yield _untested("the given cotangent or directions are all zeros.")
        return

    # 2. The rule, in the user's own precision.
    seeds = (
        divided(weights[0], primal.outputs)
        if reverse
        else draw_like(rng, problem.point)
    )
    call = _contract.call_rule(problem, primal, seeds, reverse=reverse)
    if isinstance(call, Finding):
        yield call
        return
    remarks = [
        *_contract.check_jit(primal, call),
        *_contract.check_results(problem, primal, call, reverse=reverse),
        *(_contract.check_vmap(problem, call) if call.jit_error is None else ()),
    ]

    # 3. The numbers, in float64.
    function = InFloat64(problem.function, problem.point)
    claims = claims_of(problem, primal.outputs, weights, rng, reverse=reverse)
    comparer = Comparer(function, claims, primal.outputs, options.rtol, options.atol)
    remarks += _check_rounding(problem, primal, call, comparer)
    remarks += _check_derivatives(
        problem, primal, comparer, directions, _findings(remarks), options, rng
    )

    # 4. The rules of a `custom_rule`, as written.
    rrule, frule = problem.own_rules()
    if reverse and rrule:
        remarks += _contract.check_constants(problem, rrule)
    elif rrule and frule:
        remarks += _contract.check_frule_value(problem, primal, frule, call.eps)
    yield from remarks

    # 5. The derivative of the rule, for fixed seeds.
    if options.order == 2 and not _findings(remarks):
        rule = problem.with_function(lambda x: call.apply(x, call.seeds)[1])
        for x in _findings(run_check(rule, options._replace(cotangent=None, order=1))):
            yield dataclasses.replace(x, message=f"at second order, {x.message}")


def _findings(remarks: Remarks) -> list[Finding]:
    return [remark for remark in remarks if isinstance(remark, Finding)]


def _untested(message: str) -> Finding:
    return Finding("inconclusive", "untested", "", message)


def _obstacle(problem: Problem, primal: Primal) -> Finding | None:
    """Why there is nothing to check."""
    if not any(leaf.values.size for leaf in problem.leaves):
        return _untested(
            "no argument has a float to perturb. Integers have no gradient."
        )
    if not any(output.size for output in primal.outputs):
        return _untested("the value holds no float.")
    if np.isnan(value := primal.vector()).any() or not np.isfinite(value).any():
        message = "the function's value is not finite. Check at another point."
        return Finding("inconclusive", "domain", "", message)
    if isinstance(rule := problem.rule, CustomRule) and not any(problem.own_rules()):
        message = (
            f"no rule of {rule.__name__} applies to these arguments, so autodiff "
            "would run. Define one, or check the class given as `on=`."
        )
        return Finding("fail", "unused", "", message)
    return None


def _cotangents(primal: Primal, given: PyTree, rng: np.random.Generator) -> np.ndarray:
    """One cotangent in each row: two for all outputs, then some for a part."""
    outputs, finite = primal.outputs, np.isfinite(value := primal.vector())
    if given is not None:
        parts = tangent_vectors(primal.outline, given)
        return joined([part for part in parts if part is not None])[None] * finite
    rows = [joined(draw_like(rng, outputs)) for _ in range(2)]
    owners = np.repeat(range(len(outputs)), [y.size for y in outputs])
    if (groups := min(len(outputs), tol.OUTPUT_GROUPS)) > 1:
        rows += [rows[0] * (owners % groups == group) for group in range(groups)]
    sizes, (least, most) = np.where(finite, np.abs(value), 0), tol.OUTPUT_BOOST
    boost = np.where(sizes > 0, np.minimum(sizes.max() / sizes, most), 1)
    if boost.max() > least and max(epsilon(y.dtype) for y in outputs) <= tol.SINGLE:
        rows.append(rows[1] * boost)
    return np.array(rows) * finite


def _check_rounding(
    problem: Problem, primal: Primal, call: RuleCall, comparer: Comparer
) -> Remarks:
    """Rounding explains a difference only if it vanishes in double precision."""
    function, claims, outputs = comparer.function, comparer.claims, primal.outputs
    rtol = tol.default_rtol(call.eps, loops=function.traits.loops)
    if list(_contract.check_value(primal.paths, outputs, call.values, rtol)):
        rule = InFloat64(lambda x: call.apply(x, call.seeds)[0], problem.point)
        pairs = zip(function.at_point, outputs, strict=True)
        shaped = [vector.reshape(output.shape) for vector, output in pairs]
        eps = max(rule.traits.eps, function.traits.eps)
        rtol = max(rtol, tol.WIDENED_ROUNDINGS * eps)
        yield from _contract.check_value(primal.paths, shaped, rule.at_point, rtol)
    for who, traits in (("function", function.traits), ("rule", claims.rule.traits)):
        if traits.narrowest is not None and epsilon(traits.narrowest) > call.eps:
            yield f"The {who} rounds to {traits.narrowest} inside."
    precise = claims.apply(list(map(to_vector, call.seeds)))
    yield from _contract.check_precision(call, precise)


def _check_derivatives(
    problem: Problem,
    primal: Primal,
    comparer: Comparer,
    directions: list[Vectors],
    earlier: list[Finding],
    options: Options,
    rng: np.random.Generator,
) -> Remarks:
    """Compare each leaf with finite differences, and say what is wrong with it."""
    probes = [LeafProbe(comparer, leaf) for leaf in problem.leaves]
    for probe in probes:
        probe.run(problem.leaves, directions, rng)
    found = list(linearity.check_linearity(problem, primal, probes, rng))
    blamed = {x.path for x in earlier + found if x.kind in ("nan", "nonlinear")}
    for probe in probes:
        against = objections(comparer, probe.comparisons)
        if against and probe.leaf.path not in blamed:
            diagnosis = Diagnosis(probe, problem.leaves, primal, rng)
            found.append(diagnosis.finding(against[0]))
        if options.curves and probe.comparisons:
            yield comparer.curve(
                against[0].comparison if against else probe.comparisons[0]
            )
    yield from found
    if not (earlier or found) and all(problem.own_rules()):
        yield from linearity.check_adjoint(problem, primal, probes, rng)
