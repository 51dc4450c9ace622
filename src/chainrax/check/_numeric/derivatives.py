"""The numerical part of a check: all leaves of one problem, at one point."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import claims_of, rule_in_float64
from chainrax.check._numeric.compare import Comparer, Objection
from chainrax.check._numeric.diagnosis import Diagnosis
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._numeric.half.probe import FittedProbe
from chainrax.check._numeric.linearity import check_linearity, measure_linearity
from chainrax.check._numeric.resolution import (
    aligned_comparison,
    is_confirmed_by_autodiff,
    resolution,
)
from chainrax.check._problem import Options, Primal, Problem
from chainrax.check._report import Finding, Resolution
from chainrax.check._vectors import Arrays, Vectors


class Setup(NamedTuple):
    """What is compared. Assumptions and special points replace some of its fields.

    Attributes:
        weights: One cotangent in each row.
        directions: The user's own, if any, each with one vector for each leaf.
        seeds: Cotangents or tangents of the types that the rule takes.
    """

    problem: Problem
    primal: Primal
    options: Options
    weights: np.ndarray
    directions: list[Vectors]
    seeds: Vectors
    function: InFloat64
    rule: InFloat64


def widen(
    problem: Problem,
    function: Callable[[Arrays], Arrays],
    apply: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
    seeds: Vectors,
) -> tuple[InFloat64, InFloat64]:
    """The last two fields of a `Setup`."""
    wide = InFloat64(function, problem.point, [leaf.values for leaf in problem.leaves])
    return wide, rule_in_float64(apply, problem, seeds)


class Outcome(NamedTuple):
    """What the comparisons show. `objections` has one, or None, for each probe."""

    comparer: Comparer
    probes: list[LeafProbe]
    objections: list[Objection | None]
    findings: list[Finding]
    resolutions: list[Resolution]


def compare_leaves(setup: Setup, rng: np.random.Generator) -> Outcome:
    """Compare each leaf with finite differences, and say what is wrong with it."""
    problem, primal, options = setup.problem, setup.primal, setup.options
    leaves = problem.leaves
    claims = claims_of(
        setup.rule, len(leaves), setup.weights, rng, reverse=options.reverse
    )
    comparer = Comparer(
        setup.function, claims, primal.outputs, options.rtol, options.atol
    )
    kind = FittedProbe if setup.function.traits.eps > tol.SINGLE else LeafProbe
    probes = [kind(comparer, leaf) for leaf in leaves]
    # First, while no gradient or direction takes up memory.
    bends = measure_linearity(problem, primal, comparer, rng)
    claims.prepare()
    for probe in probes:
        probe.run(leaves, setup.directions, rng)
    findings = list(check_linearity(bends, probes))
    nonlinear = {finding.path for finding in findings}
    everything = [comparison for probe in probes for comparison in probe.comparisons]
    largest = max((c.resolved[0] * c.ladder.unit for c in everything), default=0.0)
    objections = [probe.objection(largest) for probe in probes]
    resolutions = []
    for probe, objection in zip(probes, objections, strict=True):
        if probe.leaf.path in nonlinear:
            continue
        diagnosis = Diagnosis(probe, probes, primal, rng, bool(problem.reference))
        finding, fault = _conclude(setup, diagnosis, objection)
        findings += [finding] if finding else []
        resolutions += [] if fault is None else [Resolution(probe.leaf.path, fault)]
    return Outcome(comparer, probes, objections, findings, resolutions)


def _conclude(
    setup: Setup, diagnosis: Diagnosis, objection: Objection | None
) -> tuple[Finding | None, float | None]:
    """One leaf's finding and resolution. A pass that could see little looks harder."""
    probe, options = diagnosis.probe, setup.options
    comparer, is_fitted = probe.comparer, isinstance(probe, FittedProbe)
    fault = resolution(comparer, probe.comparisons)
    if objection and not (is_fitted and objection.reason != "domain"):
        if probe.is_tie(objection, diagnosis.rng):
            objection = objection._replace(reason="kink")
        return diagnosis.finding(objection), fault
    # What the user tolerates on purpose is no blindness of the check.
    accepted = np.inf if options.atol else options.rtol or 0
    if not objection and (fault is None or fault <= tol.SHARP + accepted):
        return None, fault

    aligned = aligned_comparison(
        probe,
        own_direction=not setup.directions,
        own_cotangent=options.cotangent is None,
    )
    if is_fitted or not aligned.estimate.trouble[0]:  # Else it is not judged.
        faults = [fault, resolution(comparer, [aligned], inherits=False)]
        fault = min((x for x in faults if x is not None), default=None)
    by_reason = {x.reason: x for x in (objection, probe.judge(aligned)) if x}
    if "mismatch" in by_reason:
        return diagnosis.of_whole_leaf(by_reason["mismatch"], aligned), fault
    if "kink" in by_reason:
        return diagnosis.finding(by_reason["kink"]), fault
    if fault is None or fault <= tol.BLURRED + accepted:
        return None, fault
    if is_confirmed_by_autodiff(probe):
        return None, probe.rtol
    return diagnosis.unresolved(fault), fault
