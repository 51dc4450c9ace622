"""Evaluating a function or a rule as precisely as it allows."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from chainrax.check._numeric.widen import Traits, run_wide
from chainrax.check._vectors import Arrays, Vectors, epsilon, to_vector, widest

Flat = Callable[[Arrays], Arrays]


@contextlib.contextmanager
def _doubles() -> Iterator[None]:
    """Thread-local, so the user's configuration stays as it is."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        yield


class InFloat64:
    """A flat function of arrays, called with vectors and returning vectors.

    It uses the first of these that works: tracing with doubles; tracing as given and
    widening the trace; calling it with doubles; calling it as given.
    """

    def __init__(self, function: Flat, examples: Arrays) -> None:
        self._shapes = [example.shape for example in examples]
        self.point = [to_vector(example) for example in examples]
        self._jvp: Callable[[Arrays, Arrays], Arrays] | None = None
        narrow = [example.dtype for example in examples]
        ways = [(True, True), (True, False), (False, True), (False, False)]
        for traced, doubles in ways:
            try:
                self._adopt(function, narrow, traced=traced, doubles=doubles)
                self.at_point = self(self.point)
            except Exception:
                if (traced, doubles) == ways[-1]:
                    raise
            else:
                # A callback that refuses doubles, or a very long loop, gives NaN.
                has_nan = any(np.isnan(array).any() for array in self.at_point)
                is_risky = self.traits.opaque or self.traits.loops
                if not (traced and is_risky and has_nan):
                    return

    def _adopt(
        self, function: Flat, narrow: list[np.dtype], *, traced: bool, doubles: bool
    ) -> None:
        wide = list(map(widest, narrow))
        self._context = _doubles if traced or doubles else contextlib.nullcontext
        self._dtypes = wide if traced or doubles else narrow
        self._wide: Flat | None = None
        if not traced:
            eps = max(map(epsilon, self._dtypes))
            self.traits = Traits(eps=eps, opaque=True)
            self._run = lambda arrays: function(list(map(jnp.asarray, arrays)))
            return
        types = map(jax.ShapeDtypeStruct, self._shapes, wide if doubles else narrow)
        with _doubles() if doubles else contextlib.nullcontext():
            closed = jax.make_jaxpr(lambda *arrays: function(arrays))(*types)
        self.traits = traits = Traits()
        self._wide = lambda arrays: run_wide(closed, arrays, traits)
        self._run = jax.jit(self._wide)

    def _shaped(self, arrays: Vectors) -> Vectors:
        return [
            array.reshape(shape).astype(dtype, copy=False)
            for array, shape, dtype in zip(
                arrays, self._shapes, self._dtypes, strict=True
            )
        ]

    def __call__(self, arrays: Vectors) -> Vectors:
        with self._context():
            return [to_vector(result) for result in self._run(self._shaped(arrays))]

    def autodiff(self, tangents: Vectors) -> Vectors | None:
        """The derivative of the body without its rules, or None if it is opaque."""
        if (wide := self._wide) is None:
            return None
        self._jvp = self._jvp or jax.jit(lambda x, v: jax.jvp(wide, (x,), (v,))[1])
        try:
            with _doubles():
                changes = self._jvp(self._shaped(self.point), self._shaped(tangents))
        except Exception:
            self._wide = None
            return None
        return list(map(to_vector, changes))
