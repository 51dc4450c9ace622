"""What a rule says the derivatives are, in either mode."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from chainrax.check._blocks import (
    LARGE,
    by_blocks,
    largest,
    moved_out,
    products,
    weighted_norms,
)
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._problem import FloatLeaf, Problem
from chainrax.check._vectors import (
    Arrays,
    Stored,
    Vectors,
    divided,
    epsilon,
    is_round,
    joined,
    single,
    to_vector,
    widest,
)


class Direction(NamedTuple):
    """A change of some elements of one leaf."""

    leaf: FloatLeaf
    elements: slice
    values: np.ndarray

    def dense(self, point: Vectors) -> Vectors:
        """One tangent for each leaf."""
        tangents = [np.zeros(array.shape, array.dtype) for array in point]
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
        self._is_large = sum(x.size for x in self.point) >= LARGE
        self._is_compact = self._is_large and rule.given_eps >= tol.SINGLE
        self._neighbours: dict[int, Vectors] = {}

    def _rounded(self, x: np.ndarray, sign: int) -> np.ndarray:
        """One rounding up or down, at random but alike for equal numbers."""
        signs = np.sign(np.sin(self._salt * np.frexp(np.abs(x := to_vector(x)))[0]))
        return x * (1 + sign * self.rule.traits.eps * np.nan_to_num(signs))

    def _shifted(self, x: np.ndarray, sign: int) -> np.ndarray:
        """Round numbers and the rule's constants stay: they may be special cases."""
        is_constant = np.isin(np.abs(x), np.abs([*self.rule.traits.scalars]))
        stays = is_round(x, max(self.rule.traits.eps, tol.SINGLE)) | is_constant
        return np.where(stays, x, self._rounded(x, sign))

    def _nearby(self, seeds: Vectors, sign: int) -> Vectors:
        """The rule's result one rounding away."""

        def moved(move: Callable[..., np.ndarray], vectors: Vectors) -> Vectors:
            return [
                by_blocks(functools.partial(move, sign=sign), widest(x.dtype), x)
                for x in vectors
            ]

        if (point := self._neighbours.get(sign)) is None:
            point = moved(self._shifted, self.point)
            if not self._is_large:
                self._neighbours[sign] = point
        # The seeds move too, or a point of round numbers would show no noise.
        return self.rule([*point, *moved(self._rounded, seeds)])

    def of_rule(self, rule: InFloat64) -> "Claims":
        """The claims of a changed rule, for the same cotangents."""
        return type(self)(rule, len(self.point), self.weights, self._rng)

    def with_weights(self, weights: np.ndarray) -> "Claims":
        """The claims of the same rule, for other cotangents."""
        return type(self)(self.rule, len(self.point), weights, self._rng)

    def prepare(self) -> None:
        """Do now what the first claim would do, while less memory is in use."""

    def stored(self, result: np.ndarray) -> Stored:
        """A result in the form in which it is kept."""
        if not self._is_compact:
            return Stored(result, 1.0)
        scale = largest(result) or 1.0
        return Stored(
            by_blocks(lambda x: x / scale, single(result.dtype), result), scale
        )

    def apply(self, seeds: Vectors) -> Vectors:
        """The rule's result for these cotangents, or tangents."""
        return self.rule([*self.point, *seeds])

    def apply_with_noise(self, seeds: Vectors) -> tuple[Vectors, Vectors]:
        results = list(map(moved_out, self.apply(seeds)))
        is_half = self.rule.traits.eps > tol.SINGLE

        def noise(x: np.ndarray, *near: np.ndarray) -> np.ndarray:
            # Over half precision's rounding the true slope changes too, but oppositely
            # on the two sides. Their sum has six times the variance of one result.
            gaps = np.array(near) - x
            size = np.abs(gaps.sum(0)) / 6**0.5 if is_half else np.abs(gaps).max(0)
            return np.nan_to_num(size, posinf=0)

        # So many elements show their noise from one side.
        signs = (1,) if self._is_large and not is_half else (1, -1)
        parts = zip(
            results, *(self._nearby(seeds, sign) for sign in signs), strict=True
        )
        dtype = jnp.bfloat16 if self._is_compact else np.float64
        return results, [by_blocks(noise, dtype, *part) for part in parts]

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
        is_used = self.weights.any(axis=0)
        return products(
            self.weights, change if is_used.all() else np.where(is_used, change, 0)
        )

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        change, noise = map(joined, self.apply_with_noise(direction.dense(self.point)))
        return self._weigh(change), weighted_norms(self.weights, noise)


class ReverseClaims(Claims):
    """The claims of a pullback, which runs once for each cotangent."""

    @functools.cached_property
    def _rows(self) -> list[tuple[list[Stored], Vectors]]:
        """For each cotangent, each leaf's gradient and noise."""

        def row(weights: np.ndarray) -> tuple[list[Stored], Vectors]:
            seeds = divided(weights, self.rule.point[len(self.point) :])
            gradients, noises = self.apply_with_noise(seeds)
            return list(map(self.stored, gradients)), noises

        return list(map(row, self.weights))

    def prepare(self) -> None:
        _ = self._rows

    def gradient(self, number: int, row: int) -> np.ndarray:
        """One leaf's gradient for one cotangent."""
        return self._rows[row][0][number].whole()

    def noise(self, number: int, row: int) -> np.ndarray:
        return self._rows[row][1][number]

    def change(self, direction: Direction) -> np.ndarray:
        stored = (gradients[direction.leaf.number] for gradients, _ in self._rows)
        part, vector = direction.elements, direction.values
        return np.array(
            [x.scale * products(x.values[None, part], vector)[0] for x in stored]
        )

    def slope(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        number, part = direction.leaf.number, np.s_[None, direction.elements]

        def noise(gradients: list[Stored], noises: Vectors) -> float:
            own = weighted_norms(noises[number][part], direction.values)[0]
            values, scale = gradients[number]
            if epsilon(values.dtype) == tol.DOUBLE:
                return own
            terms = scale * weighted_norms(values[part], direction.values)[0]
            return own + tol.SINGLE / 4 * terms

        return self.change(direction), np.array([noise(*row) for row in self._rows])


def rule_in_float64(
    apply: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
    problem: Problem,
    seeds: Arrays,
) -> InFloat64:
    """`Problem.pull` or `Problem.push`, as a function of the point and the seeds."""
    count = len(problem.point)
    vectors = [
        *(leaf.values for leaf in problem.leaves),
        *map(np.ravel, map(np.asarray, seeds)),
    ]
    return InFloat64(
        lambda x: apply([*x[:count]], [*x[count:]])[1],
        [*problem.point, *seeds],
        vectors,
    )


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
