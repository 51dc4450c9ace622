"""The steps of one check, in the order of the manual."""

import dataclasses
from collections.abc import Collection

import numpy as np

from chainrax._support.leaves import PyTree
from chainrax._support.messages import is_out_of_memory
from chainrax.check import _contract
from chainrax.check._blocks import LARGE, by_blocks, largest
from chainrax.check._contract import RuleCall
from chainrax.check._held import listed, name_skipped
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.assumptions.excuse import excuse, symmetry_of
from chainrax.check._numeric.derivatives import Setup, compare_leaves, widen
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._numeric.linearity import check_adjoint
from chainrax.check._numeric.special import special_points
from chainrax.check._problem import Options, Primal, Problem, tangent_vectors
from chainrax.check._report import Finding, Remarks, Resolution
from chainrax.check._vectors import (
    Arrays,
    Vectors,
    divided,
    draw_like,
    epsilon,
    joined,
    to_vector,
)
from chainrax.rules import CustomRule

_SKIPPED = "Special points skipped"


def run_check(problem: Problem, options: Options) -> Remarks:
    """Run every step that the earlier ones leave meaningful."""
    rng, reverse = np.random.default_rng(options.seed), options.reverse
    given = options.directions
    given = given if isinstance(given, list) else [] if given is None else [given]
    directions = list(map(problem.direction, given))

    if options.structure is not None:
        projectors = problem.projectors(options.structure)
        problem = problem.projected(projectors)
        yield "Only the directions that structure= allows were checked."

    # 1. The function, at the point.
    primal = problem.evaluate()
    measured = problem.evaluate_reference(primal)
    if obstacle := _obstacle(problem, primal, measured):
        yield obstacle
        return
    if problem.reference:
        yield _contract.compare_with_reference(primal, measured)
    weights = _cotangents(problem.where, primal, options.cotangent, rng)
    moves = [part.any() for parts in directions for part in parts]
    if not weights.any() or (moves and not any(moves)):
        yield _untested("the given cotangent or directions are all zeros.")
        return

    yield from name_skipped(problem, primal, weights, directions)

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
        *_contract.check_dtypes(problem, primal, call, reverse=reverse),
        *_contract.check_nan(problem, primal, call, call.results, reverse=reverse),
        *(_contract.check_vmap(problem, call) if call.jit_error is None else ()),
    ]

    # 3. The numbers, in float64, and the assumptions that could explain a difference.
    widened = widen(problem, measured.run, call.apply, call.seeds)
    setup = Setup(problem, primal, options, weights, directions, call.seeds, *widened)
    remarks += _check_rounding(setup, call)
    # The rule's value comes from a second call, in which any chance or state shows.
    may_vary = _contract.differ(primal.outputs, call.values)
    if may_vary and (varies := _contract.check_repeatable(problem, primal)):
        yield varies
        return
    # Only the comparisons are left, and they need the memory.
    call, primal = call._replace(values=[], results=[]), primal.types_only()
    setup = setup._replace(primal=primal)
    del setup.rule.at_point, measured
    comparer, probes, objections, findings, resolutions = compare_leaves(setup, rng)
    yield from resolutions
    has_nan = {x.path for x in _findings(remarks) if x.kind == "nan"}
    findings = [x for x in findings if x.path not in has_nan]
    may_be_chance = any(map(_may_be_chance, [*remarks, *findings]))
    if may_be_chance and (varies := _find_chance(setup)):
        yield from (x for x in [*remarks, *findings, varies] if not _may_be_chance(x))
        return
    symmetric = [leaf.path for leaf in problem.leaves if symmetry_of(leaf)]
    remarks += excuse(setup, findings, symmetric, rng)
    if not _findings(remarks) and all(problem.own_rules()):
        remarks += check_adjoint(problem, primal, probes, rng)
    for probe, objection in zip(probes, objections, strict=True):
        if options.curves and probe.comparisons:
            yield comparer.curve(
                objection.comparison if objection else probe.comparisons[0]
            )

    # 4. The rules of a `custom_rule`, as written.
    rrule, frule = problem.own_rules()
    if reverse and rrule:
        remarks += _contract.check_constants(problem, rrule)
    elif rrule and frule:
        remarks += _contract.check_frule_value(problem, primal, frule, call.eps)

    # 5. Special points. A fault at the given one would only be found again.
    if options.special and all(x.status != "fail" for x in _findings(remarks)):
        remarks += _check_special_points(setup, call, symmetric, rng)
    yield from remarks

    # 6. The derivative of the rule, for fixed seeds, at all the same points.
    if options.order == 2 and not _findings(remarks):
        rule = problem.with_function(lambda x: call.apply(x, call.seeds)[1])
        again = options._replace(cotangent=None, order=1, structure=None)
        for x in run_check(rule, again):
            if isinstance(x, Finding):
                yield _prefixed("at second order", x)
            elif isinstance(x, Resolution):
                yield x
            elif isinstance(x, str) and x.startswith(_SKIPPED):
                yield x.replace(_SKIPPED, f"{_SKIPPED} at second order")


def _prefixed(words: str, finding: Finding) -> Finding:
    return dataclasses.replace(finding, message=f"{words}, {finding.message}")


def _findings(remarks: Remarks) -> list[Finding]:
    return [remark for remark in remarks if isinstance(remark, Finding)]


def _untested(message: str) -> Finding:
    return Finding("inconclusive", "untested", "", message)


def _obstacle(problem: Problem, primal: Primal, measured: Primal) -> Finding | None:
    """Why there is nothing to check."""
    if not any(leaf.values.size for leaf in problem.leaves):
        return _untested(
            "no argument has a float to perturb. Integers have no gradient."
        )
    if not any(output.size for output in primal.outputs):
        return _untested("the value holds no float.")
    for who, outputs in (("function", primal.outputs), ("reference", measured.outputs)):
        has_nan = any(np.isnan(y).any() for y in outputs)
        if has_nan or not any(np.isfinite(y).any() for y in outputs):
            message = f"the {who}'s value is not finite. Check at another point."
            return Finding("inconclusive", "domain", "", message)
    if isinstance(rule := problem.rule, CustomRule) and not any(problem.own_rules()):
        message = (
            f"no rule of {rule.__name__} applies to these arguments, so autodiff "
            "would run. Define one, or check the class given as `on=`."
        )
        return Finding("fail", "unused", "", message)
    return None


def _cotangents(
    where: str, primal: Primal, given: PyTree, rng: np.random.Generator
) -> np.ndarray:
    """One cotangent in each row: two for all outputs, then some for a part."""
    outputs, finite = primal.outputs, np.isfinite(value := primal.vector())
    if given is not None:
        parts = tangent_vectors(where, "cotangent", "output", primal.outline, given)
        return joined([part for part in parts if part is not None])[None] * finite
    rows = [joined(draw_like(rng, outputs)) for _ in range(2)]
    top, (least, most) = largest(value), tol.OUTPUT_BOOST

    def boost(y: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(y) & (y != 0), np.minimum(top / np.abs(y), most), 1)

    boosts = by_blocks(boost, rows[1].real.dtype, value)
    may_boost = max(epsilon(y.dtype) for y in outputs) <= tol.SINGLE
    if may_boost and value.size >= LARGE:
        rows[1] *= boosts  # One row stands for all the others, to save memory.
        return np.array(rows) if finite.all() else np.array(rows) * finite
    if (groups := min(len(outputs), tol.OUTPUT_GROUPS)) > 1:
        owners = np.repeat(range(len(outputs)), [y.size for y in outputs])
        rows += [rows[0] * (owners % groups == group) for group in range(groups)]
    if may_boost and boosts.max() > least:
        rows.append(rows[1] * boosts)
    return np.array(rows) * finite


def _may_be_chance(remark: object) -> bool:
    kinds = "noise", "resolution", "vmap", "nonlinear"
    return isinstance(remark, Finding) and remark.kind in kinds


def _find_chance(setup: Setup) -> Finding | None:
    """Name the code that makes noise by giving other results on each call."""
    measured = "reference" if setup.problem.reference else "function"
    for who, side in (measured, setup.function), ("rule", setup.rule):
        if side.traits.opaque and _contract.differ(side.at_point, side(side.point)):
            return _contract.unrepeatable(who)
    return None


def _check_rounding(setup: Setup, call: RuleCall) -> Remarks:
    """Rounding explains a difference only if it vanishes in double precision."""
    primal, function, outputs = setup.primal, setup.function, setup.primal.outputs
    rtol = tol.default_rtol(call.eps, loops=function.traits.loops)
    if list(_contract.check_value(primal.paths, outputs, call.values, rtol)):
        if setup.problem.reference:
            function = InFloat64(primal.run, setup.problem.point)
        rule = InFloat64(lambda x: call.apply([*x], call.seeds)[0], setup.problem.point)
        pairs = zip(function.at_point, outputs, strict=True)
        shaped = [vector.reshape(output.shape) for vector, output in pairs]
        eps = max(rule.traits.eps, function.traits.eps)
        rtol = max(rtol, tol.WIDENED_ROUNDINGS * eps)
        yield from _contract.check_value(primal.paths, shaped, rule.at_point, rtol)
    for who, traits in (("function", function.traits), ("rule", setup.rule.traits)):
        if traits.narrowest is not None and epsilon(traits.narrowest) > call.eps:
            yield f"The {who} rounds to {traits.narrowest} inside."
    yield from _contract.check_precision(call, setup.rule.at_point)


def _check_special_points(
    setup: Setup, call: RuleCall, symmetric: Collection[str], rng: np.random.Generator
) -> Remarks:
    """The first fault of each leaf, and a note of the points that gave no verdict."""
    blamed: set[str] = set()
    skipped: dict[str, list[str]] = {}
    for words, point in special_points(setup.problem.leaves, rng):
        faults, reason = _check_special_point(setup, call, point, symmetric, rng)
        if reason:
            skipped.setdefault(reason, []).append(words)
        for fault in faults:
            if fault.path not in blamed:
                blamed.add(fault.path)
                yield _prefixed(f"with {words}", fault)
    for reason, points in skipped.items():
        yield f"{_SKIPPED}, since {reason}: {listed(points, '; ')}."


def _check_special_point(
    setup: Setup,
    call: RuleCall,
    point: Vectors,
    symmetric: Collection[str],
    rng: np.random.Generator,
) -> tuple[list[Finding], str]:
    """The faults at another point, and why some or all of it was skipped."""
    problem, primal, reverse = (
        setup.problem.at(point),
        setup.primal,
        setup.options.reverse,
    )
    try:
        function, rule = setup.function.at(point), setup.rule.at(point)
        # Only a widened loop is sure to end.
        outputs: Arrays = function.at_point
        results: Arrays = rule.at_point
        if not (function.traits.loops or rule.traits.loops):
            outputs = primal.run(problem.point)
            _, results = call.apply(problem.point, call.seeds)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return [], "the function or its rule raises"
    values = [joined(list(map(to_vector, x))) for x in (outputs, function.at_point)]
    if not np.isfinite(np.array(values)[:, setup.weights.any(axis=0)]).all():
        return [], "the value is not finite"

    setup = setup._replace(problem=problem, function=function, rule=rule)
    _, probes, _, findings, _ = compare_leaves(setup, rng)
    troubles = {c.estimate.trouble[0] for p in probes for c in p.comparisons}
    if (troubles | {x.kind for x in findings}) & {"kink", "jump"}:
        return [], "the function has a kink or a jump"
    rough = {p.leaf.path for p in probes if not all(c.is_smooth for c in p.comparisons)}
    pairs = zip(outputs, primal.outputs, strict=True)
    primal = primal._replace(outputs=[y.reshape(like.shape) for y, like in pairs])
    nans = list(_contract.check_nan(problem, primal, call, results, reverse=reverse))
    # Pivoting jumps at a zero matrix, but not if one element moves at a time.
    arrays = [p for p in probes if p.leaf.values.size > 1 and (findings or nans)]
    if not (rough or all(probe.has_derivative(rng) for probe in arrays)):
        return [], "the function has a kink or a jump"
    if rough:
        # An infinite slope in one leaf turns into NaN in others.
        findings = [
            x for x in findings if x.path not in rough and np.isfinite(x.actual or 0)
        ]
    elif nans:
        return nans, ""
    findings = excuse(setup, findings, symmetric, rng)
    faults = [x for x in findings if x.status == "fail"]
    is_whole = not rough and faults == findings
    return faults, "" if is_whole else "the check is inconclusive there"
