"""What a rule says the derivatives are, in either mode."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._problem import FloatLeaf
from chainrax.check._vectors import Arrays, Vectors, divided, is_round, joined


class Direction(NamedTuple):
    """A change of some elements of one leaf."""

    leaf: FloatLeaf
    elements: slice
    values: np.ndarray

    def dense(self, point: Vectors) -> Vectors:
        """One tangent for each leaf."""
        tangents = [np.zeros_like(array) for array in point]
        tangents[self.leaf.number][self.elements] = self.values
        return tangents


class Claims:
    """A rule as a linear map. `weights` has one cotangent in each row.

    How much its result differs one rounding away from the point is the rule's noise.
    """

    def __init__(
        self, rule: InFloat64, count: int, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.rule, self.weights, self.point = rule, weights, rule.point[:count]
        self._rng, self._salt = rng, rng.uniform(1e5, 1e6)
        self._neighbours = [[self._shifted(x, s) for x in self.point] for s in (1, -1)]

    def _rounded(self, x: np.ndarray, sign: int) -> np.ndarray:
        """One rounding up or down, at random but alike for equal numbers."""
        signs = np.sign(np.sin(self._salt * np.frexp(np.abs(x))[0]))
        return x * (1 + sign * self.rule.traits.eps * np.nan_to_num(signs))

    def _shifted(self, x: np.ndarray, sign: int) -> np.ndarray:
        """Round numbers and the rule's constants stay: they may be special cases."""
        is_constant = np.isin(np.abs(x), np.abs([*self.rule.traits.scalars]))
        stays = is_round(x, max(self.rule.traits.eps, tol.SINGLE)) | is_constant
        return np.where(stays, x, self._rounded(x, sign))

    def of_rule(self, rule: InFloat64) -> "Claims":
        """The claims of a changed rule, for the same cotangents."""
        return type(self)(rule, len(self.point), self.weights, self._rng)

    def with_weights(self, weights: np.ndarray) -> "Claims":
        """The claims of the same rule, for other cotangents."""
        return type(self)(self.rule, len(self.point), weights, self._rng)

    def apply(self, seeds: Vectors) -> Vectors:
        """The rule's result for these cotangents, or tangents."""
        return self.rule([*self.point, *seeds])

    def apply_with_noise(self, seeds: Vectors) -> tuple[Vectors, Vectors]:
        results = self.apply(seeds)
        # The seeds move too, or a point of round numbers would show no noise.
        near = [
            self.rule([*point, *(self._rounded(x, sign) for x in seeds)])
            for point, sign in zip(self._neighbours, (1, -1), strict=True)
        ]
        pairs = [(a - x, b - x) for x, a, b in zip(results, *near, strict=True)]
        if self.rule.traits.eps > tol.SINGLE:
            # Over so wide a rounding the true slope changes too, but oppositely on the
            # two sides. The sum has six times the variance of one result.
            noises = [np.abs(a + b) / 6**0.5 for a, b in pairs]
        else:
            noises = [np.maximum(np.abs(a), np.abs(b)) for a, b in pairs]
        return results, [np.nan_to_num(noise, posinf=0) for noise in noises]

    def change(self, direction: Direction) -> np.ndarray:
        """The derivative along `direction` for each cotangent."""
        raise NotImplementedError

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        """The derivative along `direction` for each cotangent, and its noise."""
        raise NotImplementedError


class ForwardClaims(Claims):
    """The claims of a pushforward, which runs once for each direction."""

    def change(self, direction: Direction) -> np.ndarray:
        return self._weigh(joined(self.apply(direction.dense(self.point))))

    def _weigh(self, change: np.ndarray) -> np.ndarray:
        return (self.weights @ np.where(self.weights.any(axis=0), change, 0)).real

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        change, noise = map(joined, self.apply_with_noise(direction.dense(self.point)))
        return self._weigh(change), np.linalg.norm(self.weights * noise, axis=1)


class ReverseClaims(Claims):
    """The claims of a pullback. `gradients[leaf]` has one row for each cotangent."""

    def __init__(
        self, rule: InFloat64, count: int, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        super().__init__(rule, count, weights, rng)
        rows = [self.apply_with_noise(divided(w, rule.point[count:])) for w in weights]
        self.gradients, self._noise = (
            [np.array(leaf) for leaf in zip(*side, strict=True)]
            for side in zip(*rows, strict=True)
        )

    def gradient(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A leaf's gradient for the first cotangent, and its noise."""
        return self.gradients[number][0], self._noise[number][0]

    def change(self, direction: Direction) -> np.ndarray:
        gradients = self.gradients[direction.leaf.number][:, direction.elements]
        return (gradients @ direction.values).real

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        number, part = direction.leaf.number, np.s_[:, direction.elements]
        noise = np.linalg.norm(self._noise[number][part] * direction.values, axis=1)
        return self.change(direction), noise


def rule_in_float64(
    apply: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
    point: Arrays,
    seeds: Arrays,
) -> InFloat64:
    """`Problem.pull` or `Problem.push`, as a function of the point and the seeds."""
    count = len(point)
    return InFloat64(lambda x: apply([*x[:count]], [*x[count:]])[1], [*point, *seeds])


def claims_of(
    rule: InFloat64,
    count: int,
    weights: np.ndarray,
    rng: np.random.Generator,
    *,
    reverse: bool,
) -> Claims:
    """The claims of a rule for `count` leaves."""
    return (ReverseClaims if reverse else ForwardClaims)(rule, count, weights, rng)
