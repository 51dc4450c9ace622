"""The one place that decides whether a rule agrees with finite differences."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Claims, Direction
from chainrax.check._numeric.differences import Differences, Estimate, Ladder
from chainrax.check._numeric.float64 import InFloat64
from chainrax.check._problem import FloatLeaf
from chainrax.check._report import Curve
from chainrax.check._vectors import Arrays, epsilon, joined


def agree(
    a: np.ndarray, b: np.ndarray, slack: np.ndarray, tolerance: np.ndarray
) -> np.ndarray:
    """Whether they differ by no more than their errors, and what is tolerated."""
    return np.abs(a - b) <= slack + tolerance


@dataclasses.dataclass
class Comparison:
    """A rule's claim along one direction, beside the measured derivative.

    Attributes:
        slack: What the errors of both allow. Like all here, one for each cotangent.
        size: The scale against which the relative tolerance counts.
        tolerance: The error that a right rule may have.
        is_sharp: Whether the slack is so small that no other step need be tried.
        fits_coarse_steps: Whether a precise window of coarser steps gives the claim.
    """

    direction: Direction
    ladder: Ladder
    claim: np.ndarray
    estimate: Estimate
    slack: np.ndarray
    size: np.ndarray
    tolerance: np.ndarray
    is_sharp: bool
    fits_coarse_steps: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        return self.claim - self.estimate.value

    def agrees(self, least_tolerance: float = 0.0) -> np.ndarray:
        tolerance = np.maximum(self.tolerance, least_tolerance)
        is_close = agree(self.claim, self.estimate.value, self.slack, tolerance)
        return is_close | self.fits_coarse_steps


class Comparer:
    """Compares one rule with one function, at one point, along any direction."""

    def __init__(
        self,
        function: InFloat64,
        claims: Claims,
        outputs: Arrays,
        rtol: float | None,
        atol: float,
    ) -> None:
        self.function, self.claims, self.weights = function, claims, claims.weights
        self._rtol, self.atol = rtol, atol
        self.eps = max(function.traits.eps, claims.rule.traits.eps)
        self.loops = function.traits.loops or claims.rule.traits.loops
        self._output_eps = max(epsilon(output.dtype) for output in outputs)
        self.finite = np.isfinite(joined(function.at_point))
        self._centre = np.where(self.finite, joined(function.at_point), 0)

    def rtol(self, leaf: FloatLeaf) -> float:
        """The relative tolerance for one leaf."""
        eps = max(epsilon(leaf.dtype), self._output_eps, self.eps)
        default = tol.default_rtol(eps, loops=self.loops)
        return default if self._rtol is None else self._rtol

    def ladder(self, unit: float, reach: float) -> Ladder:
        return Ladder.around(unit, reach, self.function.traits.eps, loops=self.loops)

    def differences(self, direction: Direction) -> Differences:
        """The function along `direction`."""
        number, point = direction.leaf.number, self.function.point

        def evaluate(step: float) -> np.ndarray:
            moved = point[number].copy()
            moved[direction.elements] += step * direction.values
            try:
                outputs = self.function([*point[:number], moved, *point[number + 1 :]])
                return np.where(self.finite, joined(outputs), 0)
            except Exception:
                # Code that runs on the host may raise outside its domain.
                return np.full_like(self._centre, np.nan)

        return Differences(evaluate, self._centre, self.weights)

    def compare(
        self, direction: Direction, ladder: Ladder, steps: np.ndarray | None = None
    ) -> Comparison:
        """A comparison with the given steps, or the whole ladder."""
        steps = ladder.steps() if steps is None else steps
        estimate = self.differences(direction).estimate(steps, ladder)
        claim, noise = self.claims.slope(direction)
        rtol = self.rtol(direction.leaf)
        claimed = np.abs(np.nan_to_num(claim, posinf=0, neginf=0))
        size = np.maximum.reduce([claimed, np.abs(estimate.value), estimate.terms])
        slack = tol.SAFETY * (estimate.error + noise) + self.atol
        is_sharp = bool(np.all(slack - self.atol <= rtol * size) and size[0] > 0)

        # Fine steps see the staircase of a solver or of cancellation, where coarse
        # ones see the function that is meant. The rule may match either.
        may_solve = self.loops or self.function.traits.opaque
        tight = claimed * (tol.COARSE_WINDOW_SOLVER if may_solve else tol.COARSE_WINDOW)
        slacks = tol.SAFETY * (estimate.errors + noise)
        fits = (slacks <= tight) & agree(claim, estimate.values, slacks, rtol * claimed)
        fits &= ~agree(estimate.values, estimate.value, slacks, slack)
        fits = (
            fits.any(axis=0)
            & (tight > 0)
            & ~np.isin(estimate.trouble, ["kink", "jump"])
        )
        estimate.trouble[fits], slack[fits] = "", np.minimum(slack, tight)[fits]
        return Comparison(
            direction, ladder, claim, estimate, slack, size, rtol * size, is_sharp, fits
        )

    def by_autodiff(self, direction: Direction) -> np.ndarray | None:
        """The derivative of the function's body, if it has one."""
        changes = self.function.autodiff(direction.dense(self.function.point))
        if changes is None:
            return None
        return (self.weights @ np.where(self.finite, joined(changes), 0)).real

    def curve(self, comparison: Comparison) -> Curve:
        """How far plain central differences are from the claim, at each step."""
        direction, steps = comparison.direction, comparison.ladder.steps()
        ups, downs, *_ = self.differences(direction).sample(steps)
        errors = np.abs((ups - downs)[:, 0] / (2 * steps) - comparison.claim[0])
        errors, steps = (
            errors / (comparison.size[0] or 1),
            steps / comparison.ladder.unit,
        )
        return Curve(direction.leaf.path, list(steps), list(errors))


class Objection(NamedTuple):
    """Why a comparison is no pass for cotangent `row`. A fault is a "mismatch"."""

    reason: str
    comparison: Comparison
    row: int

    @property
    def element(self) -> int | None:
        """The flat index, if only one element was moved."""
        direction = self.comparison.direction
        return direction.elements.start if direction.values.size == 1 else None


def objections(
    comparer: Comparer, comparisons: Sequence[Comparison]
) -> list[Objection]:
    """What speaks against one leaf, the plainest fault first.

    Cotangents after the first can expose a fault, but need not be resolved for a pass.
    """
    if not comparisons:
        return []
    lengths = np.array([[np.linalg.norm(c.direction.values)] for c in comparisons])
    slopes = np.abs([c.estimate.value for c in comparisons])
    resolved = np.where([c.slack for c in comparisons] < slopes, slopes, 0)
    scales = lengths * np.max(resolved / lengths, axis=0)
    found = [
        Objection(reason, comparison, row)
        for comparison, scale in zip(comparisons, scales, strict=True)
        for row in range(len(scale))
        if (reason := _reason(comparer, comparison, row, scale[row]))
        and (reason == "mismatch" or row == 0)
    ]

    def rank(x: Objection) -> tuple[bool, bool, int, float]:
        gap = np.nan_to_num(abs(x.comparison.gap[x.row]))
        return x.reason != "mismatch", x.element is None, x.row, -gap

    return sorted(found, key=rank)


def _reason(comparer: Comparer, comparison: Comparison, row: int, scale: float) -> str:
    """Why a comparison is no pass, or "". `scale` is the leaf's largest derivative."""
    estimate, eps = comparison.estimate, comparer.eps
    trouble, claim = str(estimate.trouble[row]), comparison.claim[row]
    rtol = comparer.rtol(comparison.direction.leaf)
    slack = comparison.slack[row] - comparer.atol
    if trouble in ("jump", "domain"):
        return trouble
    # Rounding and solvers err in proportion to the whole leaf.
    rounding = max(tol.LEAF_ROUNDINGS * eps, tol.LEAF_ROUNDING_DOUBLE)
    agrees = comparison.agrees(scale * (rtol if comparer.loops else rounding))[row]
    if trouble == "kink":
        return trouble if agrees or not np.isfinite(claim) else "mismatch"
    context = max(comparison.size[row], scale, estimate.secant[row])
    if agrees and slack <= max(tol.BLURRED, tol.ROUNDINGS * eps) * context:
        return ""
    if not agrees and trouble != "flat":
        is_singular = not (slack < abs(estimate.value[row]) or np.isfinite(claim))
        return "noise" if is_singular else "mismatch"

    # The function barely moves, so autodiff of its body gets a say.
    opinion = comparer.by_autodiff(comparison.direction)
    other = 0.0 if opinion is None else opinion[row]
    if opinion is not None and abs(claim - other) <= rtol * abs(other):
        return ""
    if not agrees:
        return "mismatch"
    change = (abs(claim) + slack) * comparison.ladder.unit
    is_saturated = eps == tol.DOUBLE and change < tol.SATURATED * estimate.level[row]
    is_disputed = claim * other != 0 and abs(claim / other - 1) > tol.DISPUTED
    return "" if is_saturated and not is_disputed else "noise"
