"""Trying each assumption on the faults that a comparison has found.

Each is an experiment: the check is repeated in a world where the assumption holds. A
fault that is still there afterwards stays a fault.
"""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from chainrax.check._blocks import largest
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.assumptions.experiment import Experiment
from chainrax.check._numeric.assumptions.samplers import judge_by_mean
from chainrax.check._numeric.assumptions.solvers import (
    with_more_turns,
    with_tight_solver,
)
from chainrax.check._numeric.derivatives import Setup, compare_leaves, widen
from chainrax.check._problem import FloatLeaf
from chainrax.check._report import Finding, number
from chainrax.check._vectors import epsilon, joined
from chainrax.rules import Symmetric

_DOUBTFUL = ("mismatch", "surrogate", "nonlinear", "staircase")
_FORGOTTEN = (
    " The value hardly depends on this leaf, as a solver's result on its first guess. "
    "If it is one, name it in fixed=."
)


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
        with_tight_solver,
        with_more_turns,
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
                if (
                    again is None
                    or again.kind == "resolution"
                    or _has_faded(findings[n], again)
                ):
                    findings[n] = _excused(findings[n], kind, words)
                    del doubted[n]
                elif findings[n].kind == "staircase" and again.status == "fail":
                    findings[n] = again
    is_gamma = any(x.kind == "sampler" for x in experiments)
    for n in () if is_gamma else doubted:
        findings[n] = judge_by_mean(setup, findings[n], rng)
    for n in doubted:
        if _is_forgotten_start(setup, findings[n]):
            findings[n] = _excused(findings[n], "solver", _FORGOTTEN)
    return findings


def _has_faded(before: Finding, after: Finding) -> bool:
    """Whether the rule says zero, and the slope shrinks with a solver's tolerance."""
    if before.actual != 0 or after.actual != 0 or not before.expected:
        return False
    return abs(after.expected or 0) < tol.VANISHING * abs(before.expected)


def _is_forgotten_start(setup: Setup, finding: Finding) -> bool:
    """Whether the rule says zero, and an iteration all but forgets the leaf.

    That is so for a solver's first guess, even where the solver cannot be tightened.
    """
    traits = setup.function.traits
    iterates = traits.opaque or traits.loops or traits.repeats
    if not (iterates and finding.status == "fail" and finding.actual == 0):
        return False
    (leaf,) = (x for x in setup.problem.leaves if x.path == finding.path)
    change = abs(finding.expected or np.inf) * (np.abs(leaf.values).max() or 1)
    level = np.nan_to_num(np.abs(joined(setup.function.at_point)), posinf=0).max()
    return bool(change < tol.FORGOTTEN * level)


def _excused(finding: Finding, kind: str, words: str) -> Finding:
    if finding.kind == "staircase" and kind == "solver":
        return finding  # It says the same already, and more exactly.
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
    corner = a[..., :2, :2]  # It rules out most matrices without a large copy.
    rounding = tol.ROUNDINGS * epsilon(leaf.dtype) * largest(leaf.values)
    if (
        np.abs(np.abs(corner) - np.abs(corner.swapaxes(-1, -2))).max(initial=0)
        > rounding
    ):
        return None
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
