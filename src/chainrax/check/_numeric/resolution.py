"""The smallest fault that a leaf's comparisons would show, and how to lower it."""

from collections.abc import Sequence

import numpy as np

from chainrax.check._blocks import LARGE, length
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import ReverseClaims
from chainrax.check._numeric.compare import Comparer, Comparison
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._vectors import divided, joined, to_vector


def resolution(
    comparer: Comparer, comparisons: Sequence[Comparison], *, inherits: bool = True
) -> float | None:
    """By what part the rule's gradient could grow, and still agree.

    None for a gradient of zero, which no factor changes. `inherits` says whether the
    comparisons were allowed the rounding of the whole leaf.
    """
    least = 2 * comparer.constants_eps
    least = max(least, comparer.inherited_rounding) if inherits else least
    faults = [fault for c in comparisons for fault in _faults(comparer, c, least)]
    return float(min(faults)) if faults else None


def _faults(comparer: Comparer, c: Comparison, least: float) -> np.ndarray:
    claimed, blur = np.abs(c.claim), np.maximum(c.slack, tol.SAFETY * c.noise)
    is_slope = claimed * c.ladder.unit > tol.SATURATED * c.estimate.level
    if comparer.eps > tol.SINGLE:
        is_slope &= claimed > tol.SAFETY * c.noise
    else:  # A claim within the slack has passed only as that of a stationary point.
        is_slope &= claimed > np.maximum(blur - comparer.atol, tol.CLEAR * c.noise)
    tolerance = np.maximum(c.tolerance, least * claimed)
    return ((blur + tolerance) / claimed)[is_slope & np.isfinite(claimed)]


def is_confirmed_by_autodiff(probe: LeafProbe) -> bool:
    """Whether autodiff of the body gives the claims that noise has left in doubt."""
    for c in probe.comparisons:
        opinion = probe.comparer.by_autodiff(c.direction)
        if opinion is None or abs(c.claim[0] - opinion[0]) > probe.rtol * c.size[0]:
            return False
    return True


def aligned_comparison(
    probe: LeafProbe, *, own_direction: bool, own_cotangent: bool
) -> Comparison:
    """A comparison in which all elements and all outputs add to the slope.

    With random signs a slope of n terms grows as sqrt(n), and so does its rounding
    error. Here it grows as n, which shows a factor that no single term could. What the
    user gave is kept, so the flags say what may be chosen.
    """
    comparer, leaf = probe.comparer, probe.leaf
    best = min(
        probe.comparisons,
        key=lambda c: np.nan_to_num(c.slack[0] / c.size[0], nan=np.inf),
    )
    direction, claims, bias = best.direction, comparer.claims, 0.0
    vector = direction.dense(claims.point)[leaf.number]
    if own_direction and isinstance(claims, ReverseClaims):
        gradient, noise = claims.gradient(leaf.number, 0), claims.noise(leaf.number, 0)
        sizes = (
            np.abs(vector)
            if direction.values.size > 1
            else probe.scaled_sizes(leaf.values)
        )
        vector = sizes * np.nan_to_num(np.sign(gradient.conj()))
        # The signs follow the rule's own rounding too, and so favour its claim.
        bias = np.nan_to_num(np.divide(length(noise), length(gradient)) ** 2)
    if not vector.any():
        return best
    if own_cotangent:
        step = best.estimate.steps[0] * probe.unit_along(vector) / best.ladder.unit
        up, down = (
            comparer.evaluate(leaf, leaf.values + h * vector) for h in (step, -step)
        )
        rise = np.nan_to_num(up - down, posinf=0, neginf=0).conj()
        # An output that has moved by a spacing or two was picked by its rounding.
        rounding = tol.LEAF_ROUNDINGS * comparer.function.traits.eps
        rise *= np.abs(rise) > rounding * np.abs(comparer.centre)
        if rise.any():
            parts = divided(rise / np.abs(rise).max(), comparer.outputs)
            pairs = zip(parts, comparer.outputs, strict=True)
            weights = joined([to_vector(part.astype(y.dtype)) for part, y in pairs])
            comparer = comparer.with_weights(_with_parts(weights, comparer))
    result = probe.along(comparer, vector, tol.FIT_GOAL)
    result.slack = result.slack + tol.SAFETY * bias * np.abs(result.claim)
    # A slight part inherits the rounding of the others.
    result.tolerance = np.maximum(result.tolerance, result.tolerance[0] / tol.PARTS)
    return result


def _with_parts(weights: np.ndarray, comparer: Comparer) -> np.ndarray:
    """A cotangent, and for a fit the same for some blocks of rows and of columns."""
    if comparer.function.traits.eps <= tol.SINGLE or weights.size >= LARGE:
        return weights[None]
    width = max(comparer.outputs, key=lambda y: y.size).shape[-1:] or (1,)
    places = np.arange(weights.size)
    owners = places * tol.PARTS // weights.size, places % width * tol.PARTS // width
    masks = np.unique([x == n for x in owners for n in range(tol.PARTS)], axis=0)
    parts = [x for x in weights * masks if x.any() and (x != weights).any()]
    return np.array([weights, *parts])
