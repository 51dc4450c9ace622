"""Choosing the widths of a fit, and judging what it shows."""

from collections.abc import Sequence

import numpy as np

from chainrax.check._blocks import largest, length, weighted_norms
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Direction
from chainrax.check._numeric.compare import Comparer, Comparison, Objection
from chainrax.check._numeric.differences import Estimate
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._numeric.half.fit import Samples, excess
from chainrax.check._problem import FloatLeaf
from chainrax.check._vectors import Vectors


class FittedProbe(LeafProbe):
    """Moves a leaf only as a whole, since one element's effect drowns in rounding."""

    def run(
        self,
        leaves: Sequence[FloatLeaf],
        given: list[Vectors],
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        vectors = [each[self.leaf.number] for each in given]
        if not given and self.leaf.values.size:
            vectors = [*self.random_directions(rng)[:2], *self.invariances()]
        self.comparisons = [self.along(self.comparer, v) for v in vectors if v.any()]

    def objection(self, largest_change: float) -> Objection | None:
        lengths = [length(c.direction.values) for c in self.comparisons]
        pairs = list(zip(self.comparisons, lengths, strict=True))
        # One slope can be small by chance or by an invariance, but its rounding is not.
        slope = np.max([c.size / n for c, n in pairs] or [0], axis=0)
        for c, n in pairs:
            c.tolerance = np.maximum(c.tolerance, 2 * self.comparer.eps * slope * n)
        objections = list(filter(None, map(self.judge, self.comparisons)))
        faults = [x for x in objections if x.reason == "mismatch"]
        kinks = [x for x in objections if x.reason == "kink"]
        # A wide move may leave the domain or cross a kink, while another does not.
        is_hopeless = len(objections) == len(self.comparisons)
        doubts = kinks if len(kinks) > 1 else objections * is_hopeless
        return next(iter(faults or doubts), None)

    def judge(self, comparison: Comparison) -> Objection | None:
        trouble = comparison.estimate.trouble
        if trouble[0] == "domain":
            return Objection("domain", comparison, 0)
        for row in map(int, np.flatnonzero(~comparison.agrees())):
            # Stairs can look like a kink, but no kink scales all slopes alike.
            is_kink = trouble[row] == "kink" and not self.is_scaled(comparison)
            return Objection("kink" if is_kink else "mismatch", comparison, row)
        return None

    def along(
        self, comparer: Comparer, vector: np.ndarray, goal: float = np.inf
    ) -> Comparison:
        """Narrow the steps while curvature matters, then add samples up to `goal`."""
        direction = Direction(self.leaf, slice(0, vector.size), vector)
        unit = self.unit_along(vector)
        width = min(max(unit, 1 / largest(vector)), unit * tol.FIT_REACH) / 2
        if np.all(np.abs(vector) <= np.abs(self.leaf.values)):
            width = (
                1 / 2
            )  # No element changes its sign, where kinks and poles tend to be.
        finest = unit * tol.FIT_FINEST * comparer.function.traits.eps
        noise = comparer.claims.slope(direction)[1]
        # Along random signs a spread would turn a fault into scatter, and so hide it.
        spread = tol.FIT_SPREAD if np.isfinite(goal) else 0.0
        scan = [Samples(comparer, direction, width, spread, self._rng)]
        most = max(tol.FIT_SAMPLES, min(tol.FIT_MOST, tol.FIT_BUDGET // vector.size))
        while True:
            best, bias = _best(scan)
            result = self._comparison(comparer, direction, best, bias, noise)
            is_suspect = not result.agrees().all()
            # A fault must stand down to the finest steps, or it may be a ripple.
            is_open = is_suspect or best is scan[-1] or not np.isfinite(bias[0])
            scatter = best.fit.scatter[0] / (result.size[0] or np.inf)
            is_hopeless = (
                tol.SAFETY * scatter * (len(best) / most) ** 0.5 > tol.FIT_HOPELESS
            )
            is_clear = best.fit.scatter < tol.FIT_CLEAR * np.abs(result.gap)
            is_settled = np.any(is_clear & ~result.agrees())
            is_rough = scatter > goal and not (is_hopeless or is_settled)
            if is_open and scan[-1].width / tol.FIT_RATIO >= finest:
                narrower = scan[-1].width / tol.FIT_RATIO
                scan.append(Samples(comparer, direction, narrower, spread, self._rng))
            elif (is_rough and 4 * len(best) <= most) or (
                is_suspect and len(best) == tol.FIT_SAMPLES
            ):
                best.extend()
            else:
                return result

    def _comparison(
        self,
        comparer: Comparer,
        direction: Direction,
        samples: Samples,
        bias: np.ndarray,
        noise: np.ndarray,
    ) -> Comparison:
        fit, terms = samples.fit, np.nan_to_num(samples.terms, posinf=0)
        value, error = fit.claim + np.nan_to_num(fit.gap), np.hypot(fit.scatter, bias)
        is_kink = fit.kink.max() > tol.CAUSE_FIT * np.abs(fit.gap).max()
        trouble = "domain" if np.isinf(bias).any() else "kink" if is_kink else ""
        estimate = Estimate(
            value,
            error,
            terms,
            np.zeros_like(value),
            weighted_norms(comparer.weights, comparer.centre),
            np.full(len(value), trouble, object),
            np.array([samples.width]),
            value[None],
            error[None],
        )
        size = np.maximum.reduce([np.abs(fit.claim), np.abs(value), terms])
        return Comparison(
            direction,
            comparer.ladder(self.unit_along(direction.values), samples.width),
            fit.claim,
            estimate,
            tol.SAFETY * np.hypot(error, noise) + comparer.atol,
            size,
            self.rtol * size,
            False,
            noise,
            np.zeros(len(value), bool),
            comparer.differences(direction),
        )


def _best(scan: Sequence[Samples]) -> tuple[Samples, np.ndarray]:
    """The width with the least error, and its bias, which narrower ones can expose."""
    biases = []
    for n, samples in enumerate(scan):
        own, finer = samples.fit, [x.fit for x in scan[n + 1 :]]
        drifts = [
            excess(own.gap - x.gap, np.hypot(own.scatter, x.scatter) + x.bias)
            for x in finer
        ]
        biases.append(np.max([own.bias, *drifts], axis=0))
    errors = [np.hypot(x.fit.scatter, b)[0] for x, b in zip(scan, biases, strict=True)]
    best = int(np.argmin(np.nan_to_num(errors, nan=np.inf)))
    return scan[best], biases[best]
