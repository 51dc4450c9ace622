"""Choosing the directions in which to move a leaf, and finding the element at fault."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from chainrax.check._blocks import LARGE, by_blocks, finite, largest, length, typical
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Direction
from chainrax.check._numeric.compare import (
    Comparer,
    Comparison,
    Objection,
    agree,
    first_objection,
)
from chainrax.check._numeric.differences import Estimate
from chainrax.check._problem import FloatLeaf
from chainrax.check._vectors import Vectors, storage


class LeafProbe:
    """Makes and keeps the comparisons for one leaf."""

    def __init__(self, comparer: Comparer, leaf: FloatLeaf) -> None:
        self.comparer, self.leaf, self.rtol = comparer, leaf, comparer.rtol(leaf)
        self.comparisons: list[Comparison] = []
        self._movable = finite(leaf.values)
        self.typical = typical(leaf.values)
        self._phases = [1, 1j] if leaf.dtype.kind == "c" else [1]

    def run(
        self,
        leaves: Sequence[FloatLeaf],
        given: list[Vectors],
        rng: np.random.Generator,
    ) -> None:
        """Use the `given` directions, else each element, else random signs."""
        size, (most_leaves, most_elements) = self.leaf.values.size, tol.LARGE_MODEL
        total = sum(leaf.values.size for leaf in leaves)
        is_large = len(leaves) > most_leaves or total > most_elements
        if given:
            vectors = [v for each in given if (v := each[self.leaf.number]).any()]
            self.comparisons = self.by_direction(vectors) if vectors else []
        elif size <= (tol.ELEMENTS_LARGE_MODEL if is_large else tol.ELEMENTS):
            self.comparisons = self.by_element(range(size))
        elif self._movable.any():
            vectors = self.random_directions(rng)
            if self.comparer.eps > tol.SINGLE:
                vectors += filter(np.any, self.invariances())
            self.comparisons = self.by_direction(vectors)

    def objection(self, largest_change: float) -> Objection | None:
        """The plainest thing that speaks against this leaf."""
        return first_objection(self.comparer, self.comparisons, largest_change)

    def judge(self, comparison: Comparison) -> Objection | None:
        """A fault that one more comparison shows by itself."""
        is_smooth = comparison.estimate.trouble[0] == ""
        # What the rounding of a few constants can add up to in a whole gradient.
        least = 2 * self.comparer.constants_eps * comparison.size[0]
        is_fault = is_smooth and not comparison.agrees(least)[0]
        return Objection("mismatch", comparison, 0) if is_fault else None

    def is_scaled(self, comparison: Comparison) -> bool:
        """Whether the factor by which it is off explains every other comparison too."""
        factor = comparison.claim[0] / comparison.estimate.value[0]
        return all(
            agree(c.claim / factor, c.estimate.value, c.slack, c.tolerance).all()
            for c in (comparison, *self.comparisons)
        )

    def by_element(self, elements: Iterable[int]) -> list[Comparison]:
        """Move elements one at a time, a complex one along both axes."""
        comparer, comparisons, confirmed = self.comparer, [], 0
        for element in (int(e) for e in elements if self._movable[e]):
            ladder = comparer.ladder(
                abs(self.leaf.values[element]), max(self.typical, 1.0)
            )
            for phase in self._phases:
                part = slice(element, element + 1)
                direction = Direction(self.leaf, part, np.array([phase]))
                result = comparer.compare(direction, ladder, ladder.quick_steps())
                is_known = result.agrees().all() or confirmed >= tol.CONFIRMATIONS
                if not (result.is_sharp and is_known):
                    result = comparer.compare(direction, ladder)
                    is_fault = result.is_sharp and not result.agrees().all()
                    confirmed += is_fault and not (comparer.may_bisect and result.trend)
                comparisons.append(result)
        return comparisons

    def random_directions(self, rng: np.random.Generator) -> Vectors:
        """Sign vectors: scaled to each element, alike for all, and scaled again."""
        values = self.leaf.values

        def draw(is_scaled: bool) -> np.ndarray:
            def block(x: np.ndarray) -> np.ndarray:
                signs = sum(p * rng.choice([-1.0, 1.0], x.size) for p in self._phases)
                return signs * (
                    self.scaled_sizes(x) if is_scaled else self.typical * np.isfinite(x)
                )

            # Any vector will do, so it may be rounded: bfloat16 has float32's range.
            dtype = storage(self.leaf.dtype, values.size)
            return by_blocks(
                block, jnp.bfloat16 if dtype == np.float32 else dtype, values
            )

        # Among very many elements, a third direction adds only time and memory.
        return list(map(draw, [True, False, True][: 2 if values.size >= LARGE else 3]))

    def scaled_sizes(self, values: np.ndarray) -> np.ndarray:
        """How far these elements are moved for a unit step: by their own size."""
        sizes = np.where(values == 0, self.typical, np.abs(values))
        return np.where(np.isfinite(values), sizes, 0)

    def invariances(self) -> Vectors:
        """Scaling and shifting the whole leaf, to which a norm or a softmax is blind.

        The term of the rule that makes it blind is slight in every other direction.
        """
        shift = self.typical * self._movable.astype(self.leaf.values.dtype)
        return [np.where(self._movable, self.leaf.values, 0), shift]

    def unit_along(self, vector: np.ndarray) -> float:
        """The step that moves a typical element by its own size."""
        return max(self.typical / typical(vector), 1e-300)

    def along(
        self, comparer: Comparer, vector: np.ndarray, goal: float = np.inf
    ) -> Comparison:
        """One comparison, with a relative error within `goal` if that can be had."""
        direction = Direction(self.leaf, slice(0, vector.size), vector)
        unit = self.unit_along(vector)
        ladder = comparer.ladder(unit, min(1 / largest(vector), unit / tol.FINEST_STEP))
        result = comparer.compare(direction, ladder, ladder.quick_steps())
        is_fine = np.all(result.slack <= tol.ELEMENT_SLACK * self._share(result))
        is_fine &= np.all(result.estimate.error <= goal * result.size) or np.isinf(goal)
        if result.is_sharp and is_fine and self._suspicion(result).max() <= 1:
            return result
        return comparer.compare(direction, ladder)

    def by_direction(self, vectors: Vectors) -> list[Comparison]:
        """Move along whole directions, and follow a suspicious one to an element."""
        results = [self.along(self.comparer, vector) for vector in vectors]
        # One direction's derivative can be small by chance.
        tolerance = np.max([result.tolerance for result in results], axis=0)
        for result in results:
            result.tolerance = tolerance.copy()
        worst = max(results, key=lambda result: self._suspicion(result).max())
        if self._suspicion(worst).max() <= 1:
            return results
        return self.by_element([self._bisect(worst)]) + results

    def _share(self, result: Comparison) -> np.ndarray:
        """The tolerance for one element among all that a direction moves."""
        return self.rtol * result.size / np.sqrt(result.direction.values.size)

    def _suspicion(self, result: Comparison) -> np.ndarray:
        """Above 1, the gap is large enough to come from one wrong element."""
        allowed = result.slack + tol.ELEMENT_GAP * self._share(result)
        ratio = np.nan_to_num(np.abs(result.gap) / allowed)
        return np.where(np.isfinite(result.claim), ratio, np.inf)

    def _bisect(self, whole: Comparison) -> int:
        row, values = int(np.argmax(self._suspicion(whole))), whole.direction.values
        low, high, gap = 0, values.size, whole.gap[row]
        while high - low > 1:
            middle = (low + high) // 2
            half = Direction(self.leaf, slice(low, middle), values[low:middle])
            left = self.comparer.compare(half, whole.ladder, whole.estimate.steps).gap[
                row
            ]
            if not np.isfinite(left) or abs(left) >= abs(gap - left):
                high, gap = middle, left
            else:
                low, gap = middle, gap - left
        return low

    def measure(self, vector: np.ndarray) -> Comparison:
        """One comparison along a vector with elements of size 1."""
        direction = Direction(self.leaf, slice(0, vector.size), vector)
        return self.comparer.compare(direction, self.comparer.ladder(self.typical, 1.0))

    def is_tie(self, objection: Objection, rng: np.random.Generator) -> bool:
        """Whether the element is one of several equal ones that meet in a kink.

        Moving one alone shows none in a median, but slopes then fail to add up.
        """
        element, row = objection.element, objection.row
        is_kink = objection.comparison.estimate.trouble[row] == "kink"
        if objection.reason != "mismatch" or element is None or is_kink:
            return False
        tied = self.leaf.values == self.leaf.values[element]
        if tied.sum() < 3 or self.comparer.function.traits.loops:
            return False
        return not _add_up(self._along_two_and_their_sum(tied, rng), row)

    def has_derivative(self, rng: np.random.Generator) -> bool:
        """Whether the function is smooth in all elements together, not only in each."""
        estimates = self._along_two_and_their_sum(self._movable, rng)
        is_smooth = all(x.trouble[0] in ("", "flat") for x in estimates)
        return is_smooth and _add_up(estimates, 0)

    def _along_two_and_their_sum(
        self, moved: np.ndarray, rng: np.random.Generator
    ) -> list[Estimate]:
        u, v = rng.normal(size=(2, moved.size)) * moved
        return [self.measure(x).estimate for x in (u, v, u + v)]

    def slack_per_element(self) -> float:
        """How well finite differences know one element of this leaf's gradient."""
        each = [c.slack[0] / length(c.direction.values) for c in self.comparisons]
        return max(filter(np.isfinite, each), default=0.0)


def _add_up(estimates: Sequence[Estimate], row: int) -> bool:
    """Whether the first two slopes sum to the third."""
    a, b, both = (x.value[row] for x in estimates)
    # At a kink the error is that of either side, and their mean is known better.
    errors = np.sum([x.error[row] for x in estimates if x.trouble[row] != "kink"])
    size = abs(a) + abs(b)
    return bool(agree(a + b, both, tol.SAFETY * errors, tol.BLURRED * size))
