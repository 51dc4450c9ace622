"""What a rule says the derivatives are, in either mode."""

from typing import NamedTuple

import numpy as np

from chainrax.check._numeric.float64 import InFloat64
from chainrax.check._problem import FloatLeaf, Problem
from chainrax.check._vectors import Arrays, Vectors, divided, joined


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
        shifts = [rule.traits.eps * rng.choice([-1, 1], x.size) for x in self.point]
        self._neighbours = [
            [x * (1 + sign * dx) for x, dx in zip(self.point, shifts, strict=True)]
            for sign in (1, -1)
        ]

    def apply(self, seeds: Vectors) -> Vectors:
        """The rule's result for these cotangents, or tangents."""
        return self.rule([*self.point, *seeds])

    def apply_with_noise(self, seeds: Vectors) -> tuple[Vectors, Vectors]:
        results = self.apply(seeds)
        near = [self.rule([*point, *seeds]) for point in self._neighbours]
        return results, [
            np.nan_to_num(np.maximum(np.abs(a - result), np.abs(b - result)), posinf=0)
            for result, a, b in zip(results, *near, strict=True)
        ]

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        """The derivative along `direction` for each cotangent, and its noise."""
        raise NotImplementedError


class ForwardClaims(Claims):
    """The claims of a pushforward, which runs once for each direction."""

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        change, noise = map(joined, self.apply_with_noise(direction.dense(self.point)))
        change = np.where(self.weights.any(axis=0), change, 0)
        noise = np.linalg.norm(self.weights * noise, axis=1)
        return (self.weights @ change).real, noise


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

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        number, part = direction.leaf.number, np.s_[:, direction.elements]
        noise = np.linalg.norm(self._noise[number][part] * direction.values, axis=1)
        return (self.gradients[number][part] @ direction.values).real, noise


def claims_of(
    problem: Problem,
    outputs: Arrays,
    weights: np.ndarray,
    rng: np.random.Generator,
    *,
    reverse: bool,
) -> Claims:
    """The claims of the rule of one mode."""
    count, apply = len(problem.point), problem.pull if reverse else problem.push
    rule = InFloat64(
        lambda arrays: apply(arrays[:count], arrays[count:])[1],
        [*problem.point, *(outputs if reverse else problem.point)],
    )
    return (ReverseClaims if reverse else ForwardClaims)(rule, count, weights, rng)
