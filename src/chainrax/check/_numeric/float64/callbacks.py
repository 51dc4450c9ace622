"""Calling code on the host from a widened function."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.jaxprs import Equation
from chainrax._support.leaves import is_inexact
from chainrax._support.messages import is_out_of_memory
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.float64.traits import Traits
from chainrax.check._vectors import Vectors, epsilon, reproduces, wide_dtype


class HostCall:
    """A `pure_callback`, which gets doubles if it proves to compute in them.

    It counts in `traits` only once it has run, since libraries put callbacks that raise
    errors into branches that are never taken.
    """

    def __init__(self, eqn: Equation, traits: Traits) -> None:
        self._callback, self._traits = eqn.params["callback"], traits
        self._inputs = [var.aval for var in eqn.invars]
        self._outputs = [var.aval for var in eqn.outvars]
        self._takes_doubles: bool | None = None

    def __call__(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        call: jax.custom_jvp = jax.custom_jvp(self._call)
        # Autodiff would see the bytes as constants, and give zeros.
        call.defjvp(lambda x, _: (y := self._call(*x), list(map(_unknown_tangent, y))))
        return call(*values)

    def _call(self, *values: jax.Array) -> list[jax.Array]:
        """Arrays cross as bytes: on the callback's thread, JAX would narrow doubles."""
        sizes = [aval.size * wide_dtype(aval).itemsize for aval in self._outputs]
        results = jax.pure_callback(
            self._on_host,
            [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes],
            *(jnp.ravel(jnp.asarray(value)).view(np.uint8) for value in values),
        )
        pairs = zip(results, self._outputs, strict=True)
        return [
            result.view(wide_dtype(aval)).reshape(aval.shape) for result, aval in pairs
        ]

    def _on_host(self, *buffers: jax.Array) -> Vectors:
        pairs = zip(buffers, self._inputs, strict=True)
        arrays = [
            np.array(b).view(wide_dtype(aval)).reshape(aval.shape) for b, aval in pairs
        ]
        results = [
            np.full(aval.shape, np.nan if is_inexact(aval) else 0)
            for aval in self._outputs
        ]
        # Host code often raises for a step outside its domain. That would have ended
        # the program, so later callbacks must not run: Equinox's asks for input.
        with jax.enable_x64(True), np.errstate(all="ignore"):
            try:
                if not self._traits.has_raised:
                    if self._takes_doubles is None:
                        self._takes_doubles = self._try_doubles(arrays)
                    results = self._run(arrays, doubles=self._takes_doubles)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._traits.has_raised = True
        typed = zip(results, self._outputs, strict=True)
        return [np.array(y, wide_dtype(a)).reshape(-1).view(np.uint8) for y, a in typed]

    def _run(self, arrays: Vectors, *, doubles: bool) -> Vectors:
        pairs = zip(arrays, self._inputs, strict=True)
        inputs = [jnp.asarray(x if doubles else x.astype(a.dtype)) for x, a in pairs]
        return list(map(np.asarray, self._callback(*inputs)))

    def _try_doubles(self, arrays: Vectors) -> bool:
        """Whether doubles give the same results, and with more digits."""
        given, self._traits.opaque = self._run(arrays, doubles=False), True
        floats = {
            n: aval.dtype for n, aval in enumerate(self._outputs) if is_inexact(aval)
        }
        eps = max(map(epsilon, floats.values()), default=tol.DOUBLE)
        inputs = [epsilon(aval.dtype) for aval in self._inputs if is_inexact(aval)]
        if not (floats and inputs) or (eps := max(eps, *inputs)) == tol.DOUBLE:
            return False
        try:
            wide = self._run(arrays, doubles=True)
            gains_digits = all(
                reproduces(wide[n], given[n], eps)
                and (wide[n] != wide[n].astype(t)).any()
                for n, t in floats.items()
            )
        except Exception:
            gains_digits = False
        if not gains_digits:
            self._traits.eps = max(self._traits.eps, eps)
        elif eps > tol.SINGLE:  # Code for half precision computes in float32 at best.
            self._traits.eps = max(self._traits.eps, tol.SINGLE)
        return gains_digits


def _unknown_tangent(value: jax.Array) -> jax.Array | np.ndarray:
    return value * np.nan if is_inexact(value) else np.zeros(value.shape, jax.float0)
