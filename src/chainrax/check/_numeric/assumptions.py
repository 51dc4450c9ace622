"""The assumptions under which a rule that disagrees could still be right.

Each is an experiment: the check is repeated in a world where the assumption holds. A
fault that is still there afterwards stays a fault.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.derivatives import Setup, compare_leaves, widen
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._problem import FloatLeaf
from chainrax.check._report import Finding, number
from chainrax.check._vectors import epsilon, joined
from chainrax.rules import Symmetric

_DOUBTFUL = ("mismatch", "surrogate", "nonlinear", "staircase")


class Experiment(NamedTuple):
    """A setup in which assumptions hold, the kind of the first, and words for all."""

    setup: Setup
    kind: str = ""
    words: str = ""


def excuse(
    setup: Setup,
    findings: list[Finding],
    symmetric: Collection[str],
    rng: np.random.Generator,
) -> list[Finding]:
    """Make the findings inconclusive that an assumption, or several, explain.

    `symmetric` has the paths of the leaves that the user may mean to be symmetric.
    """
    findings = list(findings)
    doubted = {n: x.path for n, x in enumerate(findings) if x.kind in _DOUBTFUL}
    assumptions: list[Callable[[Setup], Experiment | None]] = [
        lambda setup: _along_symmetric(setup, set(doubted.values()) & set(symmetric)),
        _without_phases,
        _by_quantile,
        _with_tight_solver,
    ]
    experiments = [Experiment(setup)]
    for assume in assumptions:
        for earlier in list(experiments):
            if not doubted or (new := assume(earlier.setup)) is None:
                continue
            kind, words = earlier.kind or new.kind, f"{earlier.words} {new.words}"
            experiments.append(Experiment(new.setup, kind, words))
            left = (
                compare_leaves(new.setup, rng).findings
                if new.setup.weights.any()
                else []
            )
            for n, path in list(doubted.items()):
                again = next((x for x in left if x.path == path), None)
                if again is None:
                    findings[n] = _excused(findings[n], kind, words)
                    del doubted[n]
                elif findings[n].kind == "staircase" and again.status == "fail":
                    findings[n] = again
    return findings


def _excused(finding: Finding, kind: str, words: str) -> Finding:
    seen = "the rule is not quite linear."
    if finding.expected is not None and finding.actual is not None:
        seen = (
            f"finite differences give {number(finding.expected, 8)}, but the rule "
            f"gives {number(finding.actual, 8)}."
        )
    message = seen + words
    return dataclasses.replace(
        finding, status="inconclusive", kind=kind, message=message
    )


def symmetry_of(leaf: FloatLeaf) -> Symmetric | None:
    """The projector of a leaf that holds symmetric or Hermitian matrices."""
    if len(leaf.shape) < 2 or not leaf.shape[-1] == leaf.shape[-2] > 1:
        return None
    a = leaf.values.reshape(leaf.shape)
    rounding = tol.ROUNDINGS * epsilon(leaf.dtype) * np.abs(a).max(initial=0)
    for mirror, hermitian in (a.conj(), np.iscomplexobj(a)), (a, False):
        if np.abs(a - mirror.swapaxes(-1, -2)).max(initial=0) <= rounding:
            return Symmetric(hermitian=hermitian)
    return None


def _along_symmetric(setup: Setup, paths: Collection[str]) -> Experiment | None:
    leaves = setup.problem.leaves
    projectors = [symmetry_of(x) if x.path in paths else None for x in leaves]
    if not (found := next(filter(None, projectors), None)):
        return None
    problem = setup.problem.projected(projectors)
    apply = problem.pull if setup.options.reverse else problem.push
    function, rule = widen(
        problem, problem.reference or problem.function, apply, setup.seeds
    )
    word, option = (
        ("Hermitian", "hermitian=True") if found.hermitian else ("symmetric", "")
    )
    return Experiment(
        setup._replace(problem=problem, function=function, rule=rule),
        "symmetric",
        f"The matrix is {word}, and the rule is right along directions that keep it "
        f"so. If it always is, pass structure=cr.Symmetric({option}); else check at a "
        "matrix that is not.",
    )


def _without_phases(setup: Setup) -> Experiment | None:
    """Use cotangents that are blind to the phase of each complex eigenvector."""
    function, count = setup.function, setup.function.traits.phase_count
    if not 0 < count <= tol.MAX_PHASES:
        return None

    def outputs(phases: np.ndarray) -> np.ndarray:
        return np.nan_to_num(joined(function.changed(phases=phases).at_point), posinf=0)

    step = tol.QUICK_STEP
    turns = np.array([outputs(h) - outputs(-h) for h in step * np.eye(count)]) / step
    # The real part of w . y is the inner product of (Re w, -Im w) and (Re y, Im y).
    _, sizes, basis = np.linalg.svd(np.hstack([turns.real, turns.imag]), False)
    basis = basis[sizes > tol.PHASE_EFFECT * np.linalg.norm(outputs(np.zeros(count)))]
    if not len(basis):
        return None
    rows = np.hstack([setup.weights.real, -setup.weights.imag])
    blind = rows - rows @ basis.T @ basis
    blind[np.abs(blind) < tol.PHASE_EFFECT * np.abs(rows).max()] = 0
    real, imaginary = np.hsplit(blind, 2)
    weights = real - 1j * imaginary if np.iscomplexobj(setup.weights) else real
    return Experiment(
        setup._replace(weights=weights),
        "phase",
        "The value depends on the phase of complex eigenvectors or singular vectors, "
        "which is free, and nothing else differs. Check a function that does not, such "
        "as abs(v) ** 2, or pass a cotangent= that ignores it.",
    )


def _by_quantile(setup: Setup) -> Experiment | None:
    if "random_gamma" not in setup.function.traits.operations:
        return None
    function, rule = (x.changed(by_quantile=True) for x in (setup.function, setup.rule))
    return Experiment(
        setup._replace(function=function, rule=rule),
        "sampler",
        "The function draws by rejection, so the key does not fix the quantile of the "
        "draw. At a fixed quantile the rule is right. Pass fixed= for this leaf.",
    )


def _with_tight_solver(setup: Setup) -> Experiment | None:
    """Shrink the numbers at which loops stop, be they constants or arguments."""
    sides, leaves = (setup.function, setup.rule), setup.problem.leaves
    step_sizes = _step_tolerances(setup.function)
    tolerances = [step_sizes | _thresholds(side, leaves) for side in sides]
    if not any(tolerances):
        return None
    is_rounded = step_sizes and setup.function.traits.constants_eps > tol.DOUBLE
    tightest = tol.TIGHTEST_STEP_NARROW if is_rounded else tol.TIGHTEST
    for factor in tol.TIGHTENINGS:
        factors = [
            {c: min(max(factor, tightest / c), 1) for c in each} for each in tolerances
        ]
        # Both must stay at one point, so an argument counts only if both agree on it.
        arguments = dict(factors[0].items() & factors[1].items())
        function, rule = (
            _scaled(side, leaves, constants, arguments)
            for side, constants in zip(sides, factors, strict=True)
        )
        before, after = (
            np.nan_to_num(joined([*a.at_point, *b.at_point]), posinf=np.pi, nan=np.inf)
            for a, b in (sides, (function, rule))
        )
        if np.array_equal(np.isfinite(before), np.isfinite(after)):
            break
    else:
        return None
    left = tol.SOLVER_ERROR * factor * max(set.union(*tolerances))
    usual = tol.default_rtol(max(epsilon(x.dtype) for x in leaves), loops=True)
    rtol = max(min(left, tol.SOLVER_ERROR_LIMIT), usual, setup.options.rtol or 0)
    problem = setup.problem.at(function.point)
    options = setup.options._replace(rtol=rtol)
    return Experiment(
        setup._replace(problem=problem, function=function, rule=rule, options=options),
        "solver",
        "A solver stops at its tolerance, and with a tighter one the rule is right. "
        "Tighten it, or pass rtol= to accept its error.",
    )


def _scaled(
    side: InFloat64,
    leaves: Sequence[FloatLeaf],
    constants: Mapping[float, float],
    arguments: Mapping[float, float],
) -> InFloat64:
    """The function with some of its scalars multiplied, each by the factor given."""
    point = [
        x.values * arguments.get(x.values.item(), 1) if x.shape == () else x.values
        for x in leaves
    ]
    factors = np.array([constants.get(c, 1.0) for c in side.traits.scalars])
    return side.changed(point, factors=factors)


def _thresholds(side: InFloat64, leaves: Sequence[FloatLeaf]) -> set[float]:
    """The small numbers that are only compared with: a nudge changes no result."""
    arguments = [x.values.real.item() for x in leaves if x.shape == ()]
    numbers = {*side.traits.scalars, *arguments}
    small = [c for c in numbers if tol.TIGHTEST < c <= tol.LOOSEST]
    if not (small and side.traits.operations & {"while", "scan"}):
        return set()

    def nudged(chosen: list[float]) -> np.ndarray:
        factors = dict.fromkeys(chosen, 1 + tol.NUDGE)
        return joined(_scaled(side, leaves, factors, factors).at_point)

    unchanged = nudged([])
    return {c for c in small if np.array_equal(nudged([c]), unchanged, equal_nan=True)}


def _step_tolerances(function: InFloat64) -> set[float]:
    """An integrator's tolerances also set its steps. They are small round decimals."""
    return {
        c
        for c in (function.traits.scalars if function.traits.adapts_steps else ())
        if tol.TIGHTEST < c <= tol.LOOSEST_STEP
        and abs(float(f"{c:.1e}") / c - 1) <= tol.SINGLE
    }
