"""The one place that decides whether a rule agrees with finite differences."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chainrax._support.leaves import replaced
from chainrax._support.messages import is_out_of_memory
from chainrax.check._blocks import blocks, by_blocks, finite, length, products
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Claims, Direction
from chainrax.check._numeric.differences import Differences, Estimate, Ladder
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._numeric.trend import Trend, find_trend
from chainrax.check._problem import FloatLeaf
from chainrax.check._report import Curve
from chainrax.check._vectors import Arrays, Vectors, epsilon, joined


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
        noise: How much the claim changes one rounding away.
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
    noise: np.ndarray
    fits_coarse_steps: np.ndarray
    differences: Differences

    @functools.cached_property
    def trend(self) -> Trend | None:
        """The overall slope of a staircase. It takes hundreds of evaluations."""
        # The slope of a single stair is sharp, but nowhere near the overall one.
        if self.is_sharp and np.all(np.abs(self.gap) < tol.STAIR_GAP * self.size):
            return None
        return find_trend(self.differences, self.ladder)

    @property
    def gap(self) -> np.ndarray:
        return self.claim - self.estimate.value

    @property
    def resolved(self) -> np.ndarray:
        """The size of the measured slope, or zero if it is within the slack."""
        slope = np.abs(self.estimate.value)
        return np.where(self.slack < slope, slope, 0)

    @property
    def is_smooth(self) -> bool:
        """Whether the function surely has a finite slope here, whatever is claimed."""
        x = self.estimate
        scale = max(abs(x.value[0]), x.terms[0], x.secant[0])
        least = tol.SATURATED * x.level[0] / self.ladder.unit
        is_known = tol.SAFETY * x.error[0] <= max(tol.BLURRED * scale, least)
        return x.trouble[0] in ("", "flat") and bool(is_known)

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
        self._rtol, self.atol, self.outputs = rtol, atol, outputs
        self.eps = max(function.traits.eps, claims.rule.traits.eps)
        self.loops = function.traits.loops or claims.rule.traits.loops
        traits = function.traits
        # Rounding makes stairs on purpose: a rule that ignores them is a surrogate.
        self.may_bisect = not traits.operations & {"round", "floor", "ceil"} and bool(
            traits.opaque
            or traits.comparisons >= tol.UNROLLED_SOLVER
            or (traits.comparisons and traits.operations & {"while", "scan"})
        )
        self.constants_eps = max(traits.constants_eps, claims.rule.traits.constants_eps)
        # Rounding errs in proportion to the whole leaf. So does that of a kernel's
        # constants, which no experiment can round otherwise.
        in_kernels = max(traits.kernel_eps, claims.rule.traits.kernel_eps)
        self.inherited_rounding = max(
            tol.LEAF_ROUNDINGS * self.eps,
            min(tol.LEAF_ROUNDINGS * in_kernels, tol.HALF_TOLERANCE),
            tol.LEAF_ROUNDING_DOUBLE,
        )
        self._output_eps = max(epsilon(output.dtype) for output in outputs)
        self.finite = finite(joined(function.at_point))
        self.centre = self._masked(function.at_point)

    def rtol(self, leaf: FloatLeaf) -> float:
        """The relative tolerance for one leaf."""
        eps = max(epsilon(leaf.dtype), self._output_eps, self.eps)
        default = min(tol.default_rtol(eps, loops=self.loops), tol.HALF_TOLERANCE)
        return default if self._rtol is None else self._rtol

    def ladder(self, unit: float, reach: float) -> Ladder:
        return Ladder.around(unit, reach, self.function.traits.eps, loops=self.loops)

    def with_weights(self, weights: np.ndarray) -> "Comparer":
        """The same function and rule, for other cotangents."""
        claims = self.claims.with_weights(weights)
        return Comparer(self.function, claims, self.outputs, self._rtol, self.atol)

    def evaluate(self, leaf: FloatLeaf, moved: np.ndarray) -> np.ndarray:
        """All outputs, when a leaf takes other values."""
        try:
            outputs = self.function(
                replaced(self.function.point, [leaf.number], [moved])
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Code that runs on the host may raise outside its domain.
            return np.full_like(self.centre, np.nan)
        return self._masked(outputs)

    def _masked(self, outputs: Vectors) -> np.ndarray:
        """One vector, with zeros for the outputs that are infinite at the point."""
        vector = joined(outputs)
        return vector if self.finite.all() else np.where(self.finite, vector, 0)

    def differences(self, direction: Direction) -> Differences:
        """The function along `direction`."""
        point = self.function.point[direction.leaf.number]

        def evaluate(step: float) -> np.ndarray:
            moved = by_blocks(np.copy, point.dtype, point)
            changed = moved[direction.elements]
            for part in blocks(changed.size):
                changed[part] += np.float64(step) * direction.values[part]
            return self.evaluate(direction.leaf, moved)

        return Differences(evaluate, self.centre, self.weights)

    def compare(
        self, direction: Direction, ladder: Ladder, steps: np.ndarray | None = None
    ) -> Comparison:
        """A comparison with the given steps, or the whole ladder."""
        steps = ladder.steps() if steps is None else steps
        differences = self.differences(direction)
        estimate = differences.estimate(steps, ladder)
        claim, noise = self.claims.slope(direction)
        rtol = self.rtol(direction.leaf)
        claimed = np.abs(np.nan_to_num(claim, posinf=0, neginf=0))
        size = np.maximum.reduce([claimed, np.abs(estimate.value), estimate.terms])
        # The rule's noise may explain a gap, but must not blur a claim that agrees.
        explained = np.fmin(tol.SAFETY * noise, np.abs(claim - estimate.value))
        slack = tol.SAFETY * estimate.error + explained + self.atol
        is_sharp = bool(np.all(slack - self.atol <= rtol * size) and size[0] > 0)

        # A rounded pi leaves a slight kink where a range reduction starts anew.
        estimate.trouble[(estimate.trouble == "kink") & (slack <= rtol * size)] = ""

        # Fine steps see the staircase of a solver or of cancellation, where coarse
        # ones see the function that is meant. The rule may match either.
        slacks = tol.SAFETY * (estimate.errors + noise)
        windows = agree(claim, estimate.values, slacks, rtol * claimed)
        windows &= ~agree(estimate.values, estimate.value, slacks, slack)
        windows &= (claimed > 0) & ~np.isin(estimate.trouble, ["kink", "jump"])
        least = np.where(windows, slacks, np.inf).min(axis=0)
        may_solve = self.loops or self.function.traits.opaque
        limit = tol.COARSE_WINDOW_SOLVER if may_solve else tol.COARSE_WINDOW
        fits = least <= limit * claimed
        estimate.trouble[fits], slack[fits] = "", np.minimum(slack, least)[fits]
        return Comparison(
            direction,
            ladder,
            claim,
            estimate,
            slack,
            size,
            rtol * size,
            is_sharp,
            noise,
            fits,
            differences,
        )

    @functools.cached_property
    def _with_other_constants(self) -> list["Comparer"]:
        others = [copy.copy(self) for _ in range(3)]
        for n, other in enumerate(others, start=1):
            other.function = self.function.changed(rounding=float(n))
            other.claims = self.claims.of_rule(
                self.claims.rule.changed(rounding=n + 0.5)
            )
            other.centre = self._masked(other.function.at_point)
        return others

    def rounding_of_constants(self, comparison: Comparison) -> np.ndarray:
        """How much the gap would change, had the constants been rounded otherwise."""
        direction, ladder = comparison.direction, comparison.ladder
        gaps = [
            other.compare(direction, ladder).gap for other in self._with_other_constants
        ]
        return np.abs(np.array(gaps) - comparison.gap).max(axis=0)

    def by_autodiff(self, direction: Direction) -> np.ndarray | None:
        """The derivative of the function's body, if it has one."""
        changes = self.function.autodiff(direction.dense(self.function.point))
        if changes is None:
            return None
        slopes = products(self.weights, self._masked(changes))
        return slopes if np.isfinite(slopes).all() else None

    def curve(self, comparison: Comparison) -> Curve:
        """How far plain central differences are from the claim, at each step."""
        direction, steps = comparison.direction, comparison.ladder.steps()
        ups, downs, *_ = comparison.differences.sample(steps)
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


class _Scales(NamedTuple):
    """What else the check has seen, in the units of one comparison's slope.

    Attributes:
        leaf: The leaf's largest slope.
        noise: The rule's largest noise in the leaf.
        problem: The largest slope of any leaf.
    """

    leaf: float
    noise: float
    problem: float


def first_objection(
    comparer: Comparer, comparisons: Sequence[Comparison], largest_change: float
) -> Objection | None:
    """The plainest thing that speaks against one leaf.

    `largest_change` is the most that any leaf changes the value when moved by its own
    size. Cotangents after the first can expose a fault, but need not be resolved.
    """
    if not comparisons:
        return None
    lengths = np.array([[length(c.direction.values)] for c in comparisons])
    slopes = lengths * np.max([c.resolved for c in comparisons] / lengths, axis=0)
    noises = lengths * np.max([c.noise for c in comparisons] / lengths, axis=0)
    found = []
    for c, slope, noise in zip(comparisons, slopes, noises, strict=True):
        for row in range(len(slope)):
            scales = _Scales(slope[row], noise[row], largest_change / c.ladder.unit)
            reason = _reason(comparer, c, row, scales)
            found.append((Objection(reason, c, row), scales))

    def rank(x: Objection) -> tuple[bool, bool, int, float]:
        gap = np.nan_to_num(abs(x.comparison.gap[x.row]))
        return x.reason != "mismatch", x.element is None, x.row, -gap

    found.sort(key=lambda pair: rank(pair[0]))
    doubt = None
    for x, scales in found:
        if x.reason == "mismatch" and _is_rounded_constant(comparer, x, scales):
            continue
        if (x := _by_trend(comparer, x, scales)).reason == "mismatch":
            return x
        if doubt is None and (x.reason == "staircase" or (x.reason and x.row == 0)):
            doubt = x
    return doubt


def _by_trend(comparer: Comparer, x: Objection, scales: _Scales) -> Objection:
    """Judge a wide gap again, if the function is a staircase.

    The stairs can make a right rule look wrong, and their noise can hide a fault.
    """
    c, row = x.comparison, x.row
    claim, rtol = c.claim[row], comparer.rtol(c.direction.leaf)
    least_gap = max(tol.TREND_GAP, rtol) * max(c.size[row], scales.leaf) + comparer.atol
    if not (
        comparer.may_bisect
        and c.estimate.trouble[row] in ("", "flat")
        and not c.fits_coarse_steps[row]
        and tol.CLEAR * scales.noise < abs(claim) < np.inf
        and abs(c.gap[row]) > least_gap
        and (trend := c.trend)
    ):
        return x
    slope, slack = trend.value[row], tol.SAFETY * trend.error[row]
    if abs(claim - slope) > slack + least_gap:
        c.estimate.value[row], c.slack[row] = slope, slack
        return x._replace(reason="mismatch")
    if not x.reason or slack > tol.STAIRCASE * abs(claim):
        return x
    c.estimate.value[row], c.slack[row] = slope, slack
    is_known = slack <= max(tol.COARSE_WINDOW_SOLVER, rtol) * abs(claim)
    return x._replace(reason="" if is_known else "staircase")


def _is_rounded_constant(comparer: Comparer, x: Objection, scales: _Scales) -> bool:
    """Whether the gap is no more than tracing has rounded off the constants.

    `x ** 3 * (1 / 3) - x` is not quite stationary at 1 if a third is a float32.
    """
    comparison, row, eps = x.comparison, x.row, comparer.constants_eps
    estimate, gap = comparison.estimate, abs(comparison.gap[row])
    context = max(comparison.size[row], scales.leaf, estimate.secant[row])
    # A slope that is zero, or zero but for rounding, has no scale of its own.
    of_value = max(scales.problem, estimate.level[row] / comparison.ladder.unit)
    if min(abs(estimate.value[row]), abs(comparison.claim[row])) < tol.BLURRED * gap:
        context = max(context, of_value)
    is_small = gap <= min(tol.CONSTANT_ROUNDINGS * eps, 2 * tol.BLURRED) * context
    if eps == tol.DOUBLE or not is_small:
        return False
    safety = tol.SAFETY if eps <= tol.SINGLE else tol.SAFETY_HALF_CONSTANTS
    allowed = safety * comparer.rounding_of_constants(comparison)[row]
    if is_explained := bool(comparison.agrees(allowed)[row]):
        comparison.tolerance[row] = allowed  # So much is left unresolved.
    return is_explained


def _reason(
    comparer: Comparer, comparison: Comparison, row: int, scales: _Scales
) -> str:
    """Why a comparison is no pass, or ""."""
    estimate, eps = comparison.estimate, comparer.eps
    trouble, claim = str(estimate.trouble[row]), comparison.claim[row]
    rtol = comparer.rtol(comparison.direction.leaf)
    slack = comparison.slack[row] - comparer.atol
    if trouble in ("jump", "domain"):
        return trouble
    # Rounding and solvers err in proportion to the whole leaf.
    inherited = max(rtol * comparer.loops, comparer.inherited_rounding)
    agrees = comparison.agrees(scales.leaf * inherited)[row]
    if trouble == "kink":
        return trouble if agrees or not np.isfinite(claim) else "mismatch"
    context = max(comparison.size[row], scales.leaf, estimate.secant[row])
    if agrees and slack <= max(tol.BLURRED, tol.ROUNDINGS * eps) * context:
        return ""
    if not agrees and trouble != "flat":
        is_singular = not (slack < abs(estimate.value[row]) or np.isfinite(claim))
        return "noise" if is_singular else "mismatch"

    # The function barely moves. The slope may be zero, as that of a bias before a
    # normalisation is, and then the claim is nothing but the rule's noise.
    noise = tol.CLEAR * scales.noise
    negligible = max(tol.SATURATED, tol.NEGLIGIBLE * eps) * scales.problem
    change = abs(claim) + slack
    is_saturated = eps == tol.DOUBLE and (
        change * comparison.ladder.unit < tol.SATURATED * estimate.level[row]
    )
    if agrees and abs(claim) <= noise and (is_saturated or change < negligible):
        return ""
    # Else autodiff of its body gets a say.
    opinion = comparer.by_autodiff(comparison.direction)
    other = 0.0 if opinion is None else opinion[row]
    both_zero = agrees and max(abs(claim), abs(other)) <= min(noise, slack)
    if opinion is not None and (both_zero or abs(claim - other) <= rtol * abs(other)):
        return ""
    if not agrees:
        return "mismatch"
    is_disputed = claim * other != 0 and abs(claim / other - 1) > tol.DISPUTED
    return "" if is_saturated and not is_disputed else "noise"
