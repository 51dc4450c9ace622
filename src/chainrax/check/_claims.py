"""What a rule says the derivatives are, in either mode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chainrax.check._precise import Precise, divided, joined
from chainrax.check._problem import Leaf, Problem


class Direction(NamedTuple):
    """A change of some elements of one leaf."""

    leaf: Leaf
    elements: slice
    values: np.ndarray

    def dense(self, point: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One tangent for each leaf."""
        tangents = [np.zeros_like(array) for array in point]
        tangents[self.leaf.number][self.elements] = self.values
        return tangents


class Claims:
    """A rule as a linear map, at the point and at two points one rounding away.

    How much its result differs between them measures the rule's own noise.
    """

    def __init__(self, rule: Precise, count: int, rng: np.random.Generator) -> None:
        self.rule, self.traits = rule, rule.traits
        self.point = rule.point[:count]
        shifts = [rule.traits.eps * rng.choice([-1, 1], x.size) for x in self.point]
        self._neighbours = [
            [
                x * (1 + sign * shift)
                for x, shift in zip(self.point, shifts, strict=True)
            ]
            for sign in (1, -1)
        ]

    def apply(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The rule's result for these cotangents, or tangents."""
        return self.rule([*self.point, *vectors])

    def apply_with_noise(
        self, vectors: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The rule's result and its noise."""
        results = self.apply(vectors)
        near = [self.rule([*point, *vectors]) for point in self._neighbours]
        return results, [
            np.nan_to_num(np.maximum(np.abs(a - result), np.abs(b - result)), posinf=0)
            for result, a, b in zip(results, *near, strict=True)
        ]

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        """The derivative along `direction` for each cotangent, and its noise."""
        raise NotImplementedError


class ReverseClaims(Claims):
    """The claims of a pullback. `gradients[leaf]` has one row for each cotangent."""

    def __init__(
        self,
        problem: Problem,
        outputs: Sequence[Any],
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        count = len(problem.point)
        rule = Precise(
            lambda *arrays: problem.pull(arrays[:count], arrays[count:])[1],
            [*problem.point, *outputs],
        )
        super().__init__(rule, count, rng)
        rows = [self.apply_with_noise(divided(row, outputs)) for row in weights]
        self.gradients, self._noise = (
            [np.array(leaf) for leaf in zip(*side, strict=True)]
            for side in zip(*rows, strict=True)
        )

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        part = np.s_[:, direction.elements]
        gradient = self.gradients[direction.leaf.number][part]
        noise = self._noise[direction.leaf.number][part]
        return (gradient @ direction.values).real, np.linalg.norm(
            noise * direction.values, axis=1
        )


class ForwardClaims(Claims):
    """The claims of a pushforward."""

    def __init__(
        self, problem: Problem, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        count = len(problem.point)
        rule = Precise(
            lambda *arrays: problem.push(arrays[:count], arrays[count:])[1],
            problem.point * 2,
        )
        super().__init__(rule, count, rng)
        self._weights = weights

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        change, noise = map(joined, self.apply_with_noise(direction.dense(self.point)))
        change = np.where(self._weights.any(axis=0), change, 0)
        return (self._weights @ change).real, np.linalg.norm(
            self._weights * noise, axis=1
        )
