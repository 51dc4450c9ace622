"""Evaluating a function or a rule as precisely as it allows."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax.check._numeric.float64.traits import Changes, Traits
from chainrax.check._numeric.float64.widen import Widener
from chainrax.check._vectors import (
    Arrays,
    Vectors,
    epsilon,
    reproduces,
    to_vector,
    widest,
)


@contextlib.contextmanager
def _doubles() -> Iterator[None]:
    """Thread-local, so the user's configuration stays as it is."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


class InFloat64:
    """A function from arrays to arrays, called with vectors and returning vectors.

    It is traced at the types of `point`, and the trace is widened. Tracing with doubles
    would give another function, wherever it looks at a dtype or draws random numbers.
    One that cannot be widened is called with doubles if they reproduce its results, and
    else as it is.

    Attributes:
        at_point: The results at `point`.
        changes: What is changed inside a widened function, if anything.
    """

    def __init__(self, function: Callable[[Arrays], Arrays], point: Arrays) -> None:
        self._shapes, self.point = [x.shape for x in point], list(map(to_vector, point))
        self._dtypes = [widest(x.dtype) for x in point]
        self._context: Callable[[], Any] = _doubles
        self.changes: Changes | None = None
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
            for x in point
        ]
        with contextlib.suppress(Exception):
            widener = Widener(jax.make_jaxpr(lambda *arrays: function(arrays))(*types))
            function = jax.jit(function)
            self.traits = widener.traits
            self._run: Callable[[Arrays, Changes | None], Arrays] = jax.jit(widener)
            self._jvp: Any = jax.jit(lambda x, v: jax.jvp(widener, (x,), (v,))[1])
            self.at_point = self(self.point)
            # A loop that never ends in float64, or a callback that fails, gives NaN.
            has_nan = any(np.isnan(vector).any() for vector in self.at_point)
            traits = self.traits
            if not (has_nan and (traits.opaque or traits.has_raised or traits.loops)):
                return
        self._call_directly(function, point)

    def _call_directly(
        self, function: Callable[[Arrays], Arrays], point: Arrays
    ) -> None:
        self.traits, self._jvp = Traits(opaque=True), None
        self._run = lambda arrays, _: function(list(map(jnp.asarray, arrays)))
        given = self._run(point, None)
        eps = max(epsilon(x.dtype) for x in (*point, *given))
        with contextlib.suppress(Exception):
            self.at_point = self(self.point)
            pairs = zip(self.at_point, given, strict=True)
            if all(reproduces(wide, narrow, eps) for wide, narrow in pairs):
                return
        self._context, self._dtypes = contextlib.nullcontext, [x.dtype for x in point]
        self.traits.eps, self.at_point = eps, list(map(to_vector, given))

    def _shaped(self, vectors: Vectors) -> Vectors:
        parts = zip(vectors, self._shapes, self._dtypes, strict=True)
        return [x.reshape(shape).astype(dtype, copy=False) for x, shape, dtype in parts]

    def __call__(self, vectors: Vectors) -> Vectors:
        self.traits.has_raised = False
        with self._context():
            arrays = self._run(self._shaped(vectors), self.changes)
        results = list(map(to_vector, arrays))
        return [x * np.nan for x in results] if self.traits.has_raised else results

    def at(self, point: Vectors) -> "InFloat64":
        """The same function, with other values for its first inputs."""
        other = copy.copy(self)
        other.point = [*point, *self.point[len(point) :]]
        other.at_point = other(other.point)
        return other

    def changed(self, point: Vectors | None = None, **changes: Any) -> "InFloat64":
        """The function with some fields of `Changes` set, here or at another point."""
        other = copy.copy(self)
        other.changes = (self.changes or self.traits.no_changes())._replace(**changes)
        return other.at(point or self.point)

    def autodiff(self, tangents: Vectors) -> Vectors | None:
        """The derivative of the body without its rules, or None if it has none."""
        if self._jvp is None or self.traits.opaque:
            return None
        self.traits.has_raised = False
        try:
            with _doubles():
                changes = self._jvp(self._shaped(self.point), self._shaped(tangents))
        except Exception:
            self._jvp = None
            return None
        return list(map(to_vector, changes))
