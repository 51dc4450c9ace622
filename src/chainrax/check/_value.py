"""The function's value at the point, and the cotangents to try on it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from chainrax._support.leaves import is_differentiable, split
from chainrax._support.paths import leaf_paths
from chainrax.check._precise import joined
from chainrax.check._problem import Problem, dense_parts, epsilon, to_host
from chainrax.check._tangents import draw_like

_OWN_COTANGENTS = 6


class Value:
    """One call of the function. An error in it is the caller's, not the rule's.

    Attributes:
        outputs: The float arrays of the value.
        paths: Their paths.
        traces: Whether the function works under jit.
    """

    def __init__(self, problem: Problem) -> None:
        def evaluate(floats: Sequence[Any]) -> list[Any]:
            value = problem.value(floats)
            self._skeleton = jax.tree.map(_placeholder, value)
            return list(filter(is_differentiable, jax.tree.leaves(value)))

        try:
            self.outputs, self.traces = jax.jit(evaluate)(problem.point), True
        except Exception:
            self.outputs = list(map(jax.numpy.asarray, evaluate(problem.point)))
            self.traces = False
        _, floats = split(self._skeleton, is_differentiable)
        self.paths = floats.pick(leaf_paths(self._skeleton, "output"))

    def vector(self) -> np.ndarray:
        """All outputs as one."""
        return joined(list(map(to_host, self.outputs)))

    def cotangents(self, given: Any, rng: np.random.Generator) -> np.ndarray:
        """One cotangent in each row: two for all outputs, then some for a part."""
        finite = np.isfinite(vector := self.vector())
        if given is not None:
            parts = dense_parts(self._skeleton, given)
            return joined([part for part in parts if part is not None])[None] * finite
        rows = [joined(draw_like(rng, self.outputs)) for _ in range(2)]
        owners = np.repeat(range(len(self.outputs)), [y.size for y in self.outputs])
        if (groups := min(len(self.outputs), _OWN_COTANGENTS)) > 1:
            rows += [rows[0] * (owners % groups == group) for group in range(groups)]
        # A small output beside large ones needs a weight of its own to be seen.
        sizes = np.where(finite, np.abs(vector), 0)
        boost = np.where(sizes > 0, np.minimum(sizes.max() / sizes, 1e8), 1)
        if boost.max() > 1e3 and max(epsilon(y.dtype) for y in self.outputs) < 1e-4:
            rows.append(rows[1] * boost)
        return np.array(rows) * finite


def _placeholder(leaf: Any) -> Any:
    """A concrete stand-in for a leaf of the value, without memory of its own."""
    if is_differentiable(leaf):
        return np.broadcast_to(np.zeros((), jax.typeof(leaf).dtype), np.shape(leaf))
    return 0
