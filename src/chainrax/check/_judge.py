"""Comparing one claimed derivative with finite differences."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from chainrax.check._claims import Claims, Direction
from chainrax.check._differences import Differences, Estimate, Ladder
from chainrax.check._precise import Precise, joined
from chainrax.check._problem import Leaf, epsilon
from chainrax.check._widen import DOUBLE

SAFETY = 5
"""How many error estimates apart two numbers must be to differ."""


def default_rtol(eps: float, *, loops: bool) -> float:
    """The relative error that a right rule of this precision may have.

    A loop that stops at a tolerance leaves an error well above rounding.
    """
    if eps > 1e-4:
        return 2 * eps
    if eps > 1e-10:
        return 5e-4 if loops else 2e-5
    return 1e-6 if loops else 1e-8


@dataclasses.dataclass
class Trial:
    """A rule's claim along one direction, beside the measured derivative.

    Attributes:
        slack: What the errors of both allow, for each cotangent.
        size: The scale against which the relative tolerance counts.
        agrees: Whether the two agree.
        is_sharp: Whether that settles it, so that no other step need be tried.
    """

    direction: Direction
    ladder: Ladder
    claim: np.ndarray
    estimate: Estimate
    slack: np.ndarray
    size: np.ndarray
    agrees: np.ndarray
    is_sharp: bool

    @property
    def gap(self) -> np.ndarray:
        """The claim less the measurement."""
        return self.claim - self.estimate.value


class Judge:
    """Runs trials of one rule at one point."""

    def __init__(
        self,
        function: Precise,
        claims: Claims,
        weights: np.ndarray,
        output_dtypes: Sequence[np.dtype],
        rtol: float | None,
        atol: float,
    ) -> None:
        self.function, self.claims, self.weights = function, claims, weights
        self._rtol, self.atol = rtol, atol
        self.eps = max(function.traits.eps, claims.traits.eps)
        self.loops = function.traits.loops or claims.traits.loops
        self._opaque = self.loops or function.traits.opaque
        self._output_eps = max(map(epsilon, output_dtypes))
        self._finite = np.isfinite(joined(function.at_point))
        self._centre = np.where(self._finite, joined(function.at_point), 0)

    def rtol(self, leaf: Leaf) -> float:
        """The relative tolerance for one leaf."""
        if self._rtol is not None:
            return self._rtol
        eps = max(epsilon(leaf.dtype), self._output_eps, self.eps)
        return default_rtol(eps, loops=self.loops)

    def ladder(self, unit: float, reach: float) -> Ladder:
        """Steps from half of `reach` down to where rounding takes over."""
        eps = self.function.traits.eps
        finest = 1e-12 if eps == DOUBLE else min(8 * eps, 0.02)
        if self.loops and unit > 0 and eps < 1e-4:
            # Far from the point, a solver may never stop.
            return Ladder(unit, max(unit, reach / 100) / 8, unit * finest)
        if unit == 0:
            return Ladder(reach, reach / 2, reach * finest * 1e-6, is_origin=True)
        return Ladder(unit, max(unit, reach) / 2, max(unit * finest, 1e-300))

    def differences(self, direction: Direction) -> Differences:
        """The function along `direction`."""
        number, point = direction.leaf.number, self.function.point

        def evaluate(step: float) -> np.ndarray:
            moved = point[number].copy()
            moved[direction.elements] += step * direction.values
            try:
                outputs = self.function([*point[:number], moved, *point[number + 1 :]])
                return np.where(self._finite, joined(outputs), 0)
            except Exception:
                # Code that runs on the host may raise outside its domain.
                return np.full_like(self._centre, np.nan)

        return Differences(
            evaluate, self._centre, self.weights, self.function.traits.eps
        )

    def glance(self, direction: Direction, ladder: Ladder) -> Trial:
        """A trial with one window, which settles most derivatives."""
        first = 3e-4 if self.function.traits.eps == DOUBLE else 0.05
        steps = ladder.unit * first * np.exp(-0.9 * np.arange(3))
        return self.trial(direction, ladder, steps)

    def trial(
        self, direction: Direction, ladder: Ladder, steps: np.ndarray | None = None
    ) -> Trial:
        """A trial with the given steps, or the whole ladder."""
        steps = ladder.steps() if steps is None else steps
        estimate = self.differences(direction).estimate(steps, ladder)
        claim, noise = self.claims.slope(direction)
        rtol = self.rtol(direction.leaf)
        finite = np.nan_to_num(claim, posinf=0, neginf=0)
        size = np.maximum.reduce(
            [np.abs(finite), np.abs(estimate.value), estimate.terms]
        )
        slack = SAFETY * (estimate.error + noise) + self.atol
        agrees = np.abs(claim - estimate.value) <= slack + rtol * size
        is_sharp = bool(np.all(slack - self.atol <= rtol * size) and size[0] > 0)

        # Fine steps see the staircase of a solver or of cancellation, where coarse
        # ones see the function that is meant. Either may vouch for the rule.
        tight = (1e-3 if self._opaque else 1e-6) * np.abs(finite)
        allowed = SAFETY * (estimate.errors + noise)
        vouches = (allowed <= tight) & (
            np.abs(claim - estimate.values) <= allowed + rtol * np.abs(finite)
        )
        vouches &= np.abs(estimate.values - estimate.value) > allowed + slack
        for k in np.flatnonzero(vouches.any(axis=0) & (tight > 0)):
            if estimate.trouble[k] not in ("kink", "jump"):
                agrees[k], estimate.trouble[k] = True, ""
                slack[k] = min(slack[k], tight[k])
        return Trial(direction, ladder, claim, estimate, slack, size, agrees, is_sharp)

    def second_opinion(self, direction: Direction) -> np.ndarray | None:
        """The derivative by autodiff of the body, if it has one."""
        changes = self.function.autodiff(direction.dense(self.function.point))
        if changes is None:
            return None
        return (self.weights @ np.where(self._finite, joined(changes), 0)).real
