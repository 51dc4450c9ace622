"""Evaluating a function or a rule as precisely as it allows."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import is_inexact, total
from chainrax._support.messages import is_out_of_memory
from chainrax.check._blocks import converted
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.float64.traits import Changes, Traits
from chainrax.check._numeric.float64.widen import Widener
from chainrax.check._vectors import (
    Arrays,
    Vectors,
    epsilon,
    joined,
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


@functools.partial(jax.jit, static_argnums=0)
def _over_salts(
    run: Callable[[Arrays, Changes | None], Arrays],
    inputs: Arrays,
    changes: Changes,
    salts: jax.Array,
    weights: Vectors,
) -> jax.Array:
    def weighted_sum(salt: jax.Array) -> jax.Array:
        results = run(inputs, changes._replace(salt=salt))
        pairs = zip(weights, results, strict=True)
        return total(jnp.where(w != 0, w * y.ravel(), 0).real.sum() for w, y in pairs)

    return jax.vmap(weighted_sum)(salts)


class InFloat64:
    """A function from arrays to arrays, called with vectors and returning vectors.

    It is traced at the types of `point`, and the trace is widened. Tracing with doubles
    would give another function, wherever it looks at a dtype or draws random numbers.
    One that cannot be widened is called with doubles if they reproduce its results, and
    else as it is. Foreign code for half precision is traced again for float32, on the
    same condition.

    Attributes:
        given_eps: The spacing of the finest dtype in `point`.
        changes: What is changed inside a widened function, if anything.
    """

    def __init__(
        self,
        function: Callable[[Arrays], Arrays],
        point: Arrays,
        vectors: Vectors | None = None,
    ) -> None:
        """`vectors` is the point again, if the caller already holds it as such."""
        self._shapes = [x.shape for x in point]
        self.point = list(map(to_vector, point)) if vectors is None else vectors
        self.given_eps = min(
            (epsilon(x.dtype) for x in point if is_inexact(x)), default=tol.DOUBLE
        )
        self._dtypes = [widest(x.dtype) for x in point]
        self._context: Callable[[], Any] = _doubles
        self.changes: Changes | None = None
        dtypes, self._traces = [x.dtype for x in point], False
        is_wide = self._widen(function, point, dtypes, opens_kernels=True)
        if not is_wide and self._traces and "pallas_call" in self.traits.operations:
            is_wide = self._widen(function, point, dtypes, opens_kernels=False)
        if not is_wide:
            self._call_directly(jax.jit(function) if self._traces else function, point)
        if self.traits.opaque and (eps := max(map(epsilon, dtypes))) > tol.SINGLE:
            self._refine_half(function, point, eps)

    def _widen(
        self,
        function: Callable[[Arrays], Arrays],
        point: Arrays,
        dtypes: Sequence[np.dtype],
        *,
        opens_kernels: bool,
    ) -> bool:
        """Trace at `dtypes`, and say whether the widened trace can be used."""
        types = [
            jax.ShapeDtypeStruct(x.shape, dtype, weak_type=jax.typeof(x).weak_type)
            for x, dtype in zip(point, dtypes, strict=True)
        ]
        try:
            jaxpr = jax.make_jaxpr(lambda *arrays: function(arrays))(*types)
            widener = Widener(jaxpr, opens_kernels=opens_kernels)
            self.traits = traits = widener.traits
            self._traces = True
            self._run: Callable[[Arrays, Changes | None], Arrays] = jax.jit(widener)
            self._jvp: Any = jax.jit(lambda x, v: jax.jvp(widener, (x,), (v,))[1])
            self.at_point = self(self.point)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        if traits.is_stand_in or dtypes != [x.dtype for x in point]:
            return self._stands_for(function(point))
        # A loop that never ends in float64, or a callback that fails, gives NaN.
        has_nan = any(np.isnan(vector).any() for vector in self.at_point)
        return not (has_nan and (traits.opaque or traits.has_raised or traits.loops))

    def _stands_for(self, given: Arrays) -> bool:
        """Whether the results are the user's own, but for less than any fault."""
        pairs = [
            np.nan_to_num([wide, to_vector(narrow)], posinf=0, neginf=0)
            for wide, narrow in zip(self.at_point, given, strict=True)
        ]
        sizes = [np.linalg.norm(wide) for wide, _ in pairs]
        # Of a result that is zero, the user's own is nothing but rounding.
        return all(
            np.linalg.norm(wide - narrow) <= tol.STAND_IN * size
            or size < tol.SINGLE * max(sizes)
            for (wide, narrow), size in zip(pairs, sizes, strict=True)
        )

    def _refine_half(
        self, function: Callable[[Arrays], Arrays], point: Arrays, eps: float
    ) -> None:
        """Have foreign code for half precision compute in float32, if it will."""
        other = copy.copy(self)
        other._context, other._dtypes = _doubles, [widest(x.dtype) for x in point]
        single = [jnp.promote_types(x.dtype, np.float32) for x in point]
        is_usable = self.traits.eps <= tol.SINGLE or other._widen(
            function, point, single, opens_kernels=True
        )
        if (
            is_usable
            and other.traits.eps <= tol.SINGLE
            and other._feels_small_moves(eps)
        ):
            vars(self).update(vars(other))
            self.traits.eps = tol.SINGLE  # Such code computes in no more.
        else:
            self.traits.eps = max(self.traits.eps, eps)

    def _feels_small_moves(self, eps: float) -> bool:
        """Whether it is linear within a spacing of `eps`, so does not round inside."""
        rng = np.random.default_rng(0)
        moves = [to_vector(x) * rng.uniform(-eps, eps, x.size) / 8 for x in self.point]
        up, centre, down = (
            np.nan_to_num(
                joined(
                    self(
                        [
                            x + h * np.nan_to_num(v, posinf=0, neginf=0)
                            for x, v in zip(self.point, moves, strict=True)
                        ]
                    )
                ),
                posinf=0,
                neginf=0,
            )
            for h in (1, 0, -1)
        )
        bend = np.linalg.norm(up + down - 2 * centre)
        return bool(bend < tol.SMALL_MOVE_BEND * np.linalg.norm(up - down))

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
        return [converted(x, dtype).reshape(shape) for x, shape, dtype in parts]

    def __call__(self, vectors: Vectors) -> Vectors:
        self.traits.has_raised = False
        with self._context():
            arrays = self._run(self._shaped(vectors), self.changes)
        results = list(map(to_vector, arrays))
        return [x * np.nan for x in results] if self.traits.has_raised else results

    @functools.cached_property
    def at_point(self) -> Vectors:
        """The results at `point`. If deleted, they are computed again."""
        return self(self.point)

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

    def with_other_draws(
        self, vectors: Vectors, salts: np.ndarray, weights: Vectors
    ) -> np.ndarray:
        """A weighted sum of the results, with other random numbers for each salt."""
        changes = self.changes or self.traits.no_changes()
        inputs, size = self._shaped(vectors), sum(x.size for x in (*vectors, *weights))
        # One length of batch compiles once, whatever the number of salts.
        length = int(np.clip(tol.KEY_BATCH // size, 1, tol.KEY_COUNT[0]))
        batches = np.resize(salts, (-(-len(salts) // length), length))
        with _doubles():
            sums = [
                _over_salts(self._run, inputs, changes, x, weights) for x in batches
            ]
        return np.concatenate(sums)[: len(salts)]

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
