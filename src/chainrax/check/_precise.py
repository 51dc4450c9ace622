"""Evaluating a function or a rule as precisely as it allows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax.check._problem import epsilon, to_host, widest
from chainrax.check._widen import Traits, run_wide

Flat = Callable[..., Sequence[Any]]


@contextlib.contextmanager
def _doubles() -> Iterator[None]:
    """Thread-local, so the user's configuration stays as it is."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        yield


class Precise:
    """A flat function of arrays, called with and returning NumPy doubles.

    It uses the first of these that works: tracing with doubles; tracing as given and
    widening the trace; calling it with doubles; calling it as given.
    """

    def __init__(self, function: Flat, examples: Sequence[Any]) -> None:
        self._shapes = [example.shape for example in examples]
        self.point = [to_host(example) for example in examples]
        self._jvp: Flat | None = None
        narrow = [example.dtype for example in examples]
        ways = [
            (traced, doubles) for traced in (True, False) for doubles in (True, False)
        ]
        for traced, doubles in ways:
            try:
                self._adopt(function, narrow, traced=traced, doubles=doubles)
                self.at_point = self(self.point)
            except Exception:
                if (traced, doubles) == ways[-1]:
                    raise
            else:
                # A callback that refuses doubles, or a very long loop, gives NaN.
                is_spoilt = any(np.isnan(array).any() for array in self.at_point)
                is_risky = self.traits.opaque or self.traits.loops
                if not (traced and is_risky and is_spoilt):
                    return

    def _adopt(
        self, function: Flat, narrow: list[Any], *, traced: bool, doubles: bool
    ) -> None:
        wide = list(map(widest, narrow))
        self._context = _doubles if traced or doubles else contextlib.nullcontext
        self._dtypes = wide if traced or doubles else narrow
        self._wide: Flat | None = None
        if not traced:
            eps = max(map(epsilon, self._dtypes))
            self.traits = Traits(eps=eps, opaque=True)
            self._run = lambda *arrays: function(*map(jnp.asarray, arrays))
            return
        types = map(jax.ShapeDtypeStruct, self._shapes, wide if doubles else narrow)
        with _doubles() if doubles else contextlib.nullcontext():
            closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)
        self.traits = traits = Traits()
        self._wide = lambda *arrays: run_wide(closed, arrays, traits)
        self._run = jax.jit(self._wide)

    def _shaped(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            array.reshape(shape).astype(dtype, copy=False)
            for array, shape, dtype in zip(
                arrays, self._shapes, self._dtypes, strict=True
            )
        ]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._context():
            return [to_host(result) for result in self._run(*self._shaped(arrays))]

    def autodiff(self, tangents: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The derivative of the body without its rules, or None if it is opaque."""
        if (wide := self._wide) is None:
            return None
        self._jvp = self._jvp or jax.jit(lambda x, v: jax.jvp(wide, x, v)[1])
        try:
            with _doubles():
                changes = self._jvp(self._shaped(self.point), self._shaped(tangents))
        except Exception:
            self._wide = None
            return None
        return list(map(to_host, changes))


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Flat arrays as one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def divided(vector: np.ndarray, models: Sequence[Any]) -> list[np.ndarray]:
    """Undo `joined`, for arrays with the sizes and kinds of `models`."""
    parts = np.split(vector, np.cumsum([model.size for model in models])[:-1])
    return [
        part.astype(complex) if model.dtype.kind == "c" else part.real
        for part, model in zip(parts, models, strict=True)
    ]
