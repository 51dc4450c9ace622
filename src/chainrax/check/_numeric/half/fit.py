"""One directional derivative, by a fit through many wide steps.

With 8 or 11 bits, no step is both fine enough for a difference and wide enough to
rise above the rounding. But rounding errors average out, and a polynomial takes up the
curvature. What is fitted is the function's rise less the rule's claim for the very
same move. So the rounding of the moved point, which can be far larger than that of the
value, cancels.
"""

from typing import NamedTuple

import numpy as np

from chainrax.check._blocks import products, weighted_norms
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Direction
from chainrax.check._numeric.compare import Comparer
from chainrax.check._vectors import epsilon, to_vector


class Fit(NamedTuple):
    """What the steps up to one width show. Each has an entry for each cotangent.

    Attributes:
        claim: The rule's slope.
        gap: How far the function's slope lies above it.
        scatter: The standard error of the gap, which more samples would lower.
        bias: The error that they would not lower: curvature, kinks and wide stairs.
        kink: Half the difference of the slopes on the two sides, where that is clear.
    """

    claim: np.ndarray
    gap: np.ndarray
    scatter: np.ndarray
    bias: np.ndarray
    kink: np.ndarray


class Samples:
    """Pairs of evaluations on both sides of the point, at up to `width` from it.

    Each element's step varies at random by the part `spread`, so that the samples of a
    single output do not climb the same few stairs.

    Attributes:
        terms: The size of the terms that sum to the slope.
    """

    def __init__(
        self,
        comparer: Comparer,
        direction: Direction,
        width: float,
        spread: float,
        rng: np.random.Generator,
    ) -> None:
        self._comparer, self._direction, self._rng = comparer, direction, rng
        self.width, self._spread = width, spread
        self._rows: list[tuple[float, np.ndarray, np.ndarray, np.ndarray]] = []
        self.extend()

    def __len__(self) -> int:
        return len(self._rows)

    def extend(self) -> None:
        """Take three times as many samples again."""
        comparer, leaf = self._comparer, self._direction.leaf
        count = 3 * len(self) or tol.FIT_SAMPLES
        changes, rise = np.zeros(comparer.centre.shape, np.int32), np.zeros(())
        for place in (np.arange(count) + self._rng.random(count)) / count:
            points = self._moved(place * self.width)
            up, down = (
                comparer.evaluate(leaf, point) - comparer.centre for point in points
            )
            with_last, rise = rise, (up - down) / 2
            changes += rise != with_last
            move = np.nan_to_num((points[0] - points[1]) / 2)
            claim = comparer.claims.change(self._direction._replace(values=move))
            odd, even = (products(comparer.weights, x) for x in (rise, (up + down) / 2))
            self._rows.append((place, claim, odd - claim, even))
        self.terms = weighted_norms(comparer.weights, rise / (place * self.width))
        # Samples on one stair repeat one error, which no number of them averages away.
        # Independent ones are alike by chance, about half of the time.
        self._independent = max(2 * changes.max() * len(self) / count, tol.FIT_SAMPLES)
        stairs = comparer.function.traits.eps * np.abs(comparer.centre) / 2
        stairs *= np.minimum(1, tol.FIT_STAIRS / (1 + changes))
        self._stairs = weighted_norms(comparer.weights, stairs)
        self.fit = self._fitted()

    def _moved(self, step: float) -> list[np.ndarray]:
        """A point on each side, both exact in the leaf's dtype."""
        leaf, vector = self._direction.leaf, to_vector(self._direction.values)
        sizes = np.where(vector != 0, np.abs(leaf.values), 0)
        # A shake of one spacing gives close steps rounding errors of their own.
        shake = self._comparer.function.traits.eps * self._rng.uniform(
            -1, 1, sizes.size
        )
        steps = step * (1 + self._spread * self._rng.uniform(-1, 1, sizes.size))
        move = steps * vector + shake * sizes
        if epsilon(leaf.dtype) <= tol.SINGLE:
            return [leaf.values + move, leaf.values - move]

        def rounded(x: np.ndarray) -> np.ndarray:
            return x.astype(leaf.dtype).astype(float)

        # Floats are sparser away from zero, so what is exact there is so on both sides.
        move = np.sign(move) * (rounded(sizes + np.abs(move)) - sizes)
        return [rounded(leaf.values + move), rounded(leaf.values - move)]

    def _fitted(self) -> Fit:
        places, claims, gaps, evens = map(np.array, zip(*self._rows, strict=True))
        if not np.isfinite(evens).all():  # A step has left the domain.
            zeros = np.zeros(claims.shape[1])
            return Fit(
                claims[-1] / places[-1] / self.width,
                zeros,
                zeros,
                zeros + np.inf,
                zeros,
            )
        repeats = max(len(self) / self._independent, 1) ** 0.5
        powers = [[1, 3, 5, 7, 9, 11][:n] for n in (3, 4, 5, 6)]
        slopes, errors = zip(
            *(_first_term(places, p, gaps) for p in powers), strict=True
        )
        # A further term changes the slope by chance too, so only the excess counts.
        steps = zip(np.diff(slopes, axis=0), errors[1:], strict=True)
        curvature = np.max([excess(step, repeats * error) for step, error in steps], 0)
        kink, kink_error = _first_term(places, [1, 0, 2, 4, 6], evens)
        parts = (
            places @ claims / (places @ places),
            slopes[1],
            repeats * errors[1],
            curvature + self._stairs,
            np.where(np.abs(kink) > tol.SAFETY * repeats * kink_error, np.abs(kink), 0),
        )
        return Fit(*(part / self.width for part in parts))


def excess(difference: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The part of a difference that its standard error does not explain."""
    return np.nan_to_num(np.maximum(np.abs(difference) - 2 * error, 0))


def _first_term(
    places: np.ndarray, powers: list[int], values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficient of the first power by least squares, and its standard error."""
    design = places[:, None] ** np.array(powers)
    solver = np.linalg.pinv(design)
    terms = solver @ values
    variance = ((values - design @ terms) ** 2).sum(0) / (len(places) - len(powers))
    return terms[0], np.sqrt(variance) * np.linalg.norm(solver[0])
