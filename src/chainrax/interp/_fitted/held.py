"""Holding an origin, a spacing or points where no optimizer moves them.

Weight decay shrinks every float leaf, whatever its gradient. So values that are known
are no leaves at all. Traced ones have to be, or they could not leave their transform.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.jax_internals.traces import is_tracer


class Constant:
    """Known values, with all their digits, as a static part of a pytree.

    JAX compares and hashes those in each call of a jitted function. Neither passes over
    the values again, and nor does a lookup, for which the copies below are kept.
    """

    def __init__(self, values: np.ndarray | jax.Array) -> None:
        is_single = values.dtype == np.float32
        self.values = np.array(values, np.float32 if is_single else np.float64)
        self.values.flags.writeable = False
        self._on_device: dict[tuple[float, np.dtype], jax.Array] = {}

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.values.astype(np.float64) + 0.0).tobytes())  # -0.0 is 0.0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Constant) and np.array_equal(self.values, other.values)
        )

    def __repr__(self) -> str:
        return np.array2string(self.values, threshold=6)

    @functools.cached_property
    def merge_in_float32(self) -> bool:
        """Whether float32 rounds two neighbours to one number."""
        return not np.diff(self.values.astype(np.float32)).all()

    def less(self, zero: float) -> jax.Array | np.ndarray:
        """`values - zero` in a dtype of JAX's, rounded only after the subtraction."""
        key = zero, jax.dtypes.canonicalize_dtype(self.values.dtype)
        if key not in self._on_device:
            values = (self.values.astype(np.float64) - zero).astype(key[1])
            if not jax.sharding.get_abstract_mesh().empty:
                return values  # An array made here would stay bound to this mesh.
            with jax.ensure_compile_time_eval():
                self._on_device[key] = jnp.asarray(values)
        return self._on_device[key]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sealed:
    """Traced values as leaves that pass derivatives on, but ignore an optimizer.

    Attributes:
        held: The values and then a 1, with no gradient. Weight decay shrinks them
            alike, so dividing by the last undoes it, up to rounding.
        probe: Takes the gradient in their place. Its own values are never read.
    """

    held: jax.Array
    probe: jax.Array

    @classmethod
    def of(cls, values: jax.Array) -> Self:
        """Seal `values`, whose leading axes, if any, are those of a `vmap`."""
        fixed = lax.stop_gradient(values)
        held = jnp.concatenate([fixed, jnp.ones_like(fixed[..., :1])], axis=-1)
        return cls(held, values - fixed)

    def read(self, index: Any = slice(-1)) -> jax.Array:
        """The values, or those at an array of indices."""
        held, probe = jnp.asarray(self.held), jnp.asarray(self.probe)
        if isinstance(index, slice):
            unit = held[..., -1:]
        else:
            unit, probe = held[-1], probe[index]
        # In a gradient, which has the same structure, all of `held` is 0.
        values = lax.stop_gradient(held[..., index] / jnp.where(unit == 0, 1, unit))
        # Optimizers step in proportion to the gradient, which may be infinite.
        probe = jnp.where(jnp.isfinite(probe), probe, 0)
        return values + (probe - lax.stop_gradient(probe))


Held = Constant | Sealed | jax.Array
"""A plain array is a trainable leaf."""


def hold(values: Held | np.ndarray) -> Constant | Sealed:
    """Put `values` out of an optimizer's reach."""
    if isinstance(values, Constant | Sealed):
        return values
    if is_tracer(values) or values.ndim != 1:
        return Sealed.of(jnp.asarray(values))
    return Constant(values)


def plain(held: Any) -> Any:
    """The values of what is held, or of each entry of a tuple."""
    if type(held) is tuple:
        return tuple(map(plain, held))
    if isinstance(held, Constant):
        return held.values
    return held.read() if isinstance(held, Sealed) else held
