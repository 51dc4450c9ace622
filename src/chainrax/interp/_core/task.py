"""What a back end is given for one gather or one scatter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from chainrax.interp._core.plan import Order, Plan


class Task(NamedTuple):
    """What is static. `primitives.py` says what is computed.

    Attributes:
        plan: Has no "line" extrapolation.
        batch: The number of batch axes B.
        orders: The derivatives that are gathered or scattered. None of them vanishes.
        probes: The derivatives whose slopes a scatter finds.
    """

    plan: Plan
    batch: int
    orders: tuple[Order, ...] = ()
    probes: tuple[Order, ...] = ()


class Operands(NamedTuple):
    """The arrays of a gather or a scatter. A batch axis of length 1 serves all images.

    Attributes:
        coords: `(*B, *P, D)`, in at least the precision of the others.
        data: The coefficients, `(*B, *spatial, C)`.
        values: `(*B, *P, C)`.
        weights: `(*B, *P, J)`: the factor of each of J derivatives at each point. None
            stands for ones. A zero leaves its derivative out, even if that is NaN.
        fill: `(*B, C)`.
    """

    coords: jax.Array
    data: jax.Array | None = None
    values: jax.Array | None = None
    weights: jax.Array | None = None
    fill: jax.Array | None = None

    @classmethod
    def named(cls, names: Sequence[str], arrays: Sequence[Any]) -> Self:
        """The inverse of `given`."""
        return cls(**dict(zip(names, arrays, strict=True)))

    def given(self) -> dict[str, Any]:
        """Those that are not None, by name."""
        return {name: x for name, x in self._asdict().items() if x is not None}

    @property
    def channels(self) -> int:
        """The length C."""
        arrays = (self.data, self.values, self.fill)
        return int(next(x.shape[-1] for x in arrays if x is not None))

    @property
    def dtype(self) -> DTypeLike:
        """That of all but the coordinates."""
        return next(x.dtype for x in self[1:] if x is not None)

    def result_shapes(self, task: Task) -> list[tuple[int, ...]]:
        """Those of a scatter, or of a gather if there are no `values`."""
        plan, batch, orders, probes = task
        lead = jnp.broadcast_shapes(*(x.shape[:batch] for x in self.given().values()))
        points = (*lead, *self.coords.shape[batch:-1])
        if self.values is None:
            return [(*points, self.channels)]
        sums = (*lead, *(axis.size for axis in plan.all_axes), self.channels)
        return [sums] * bool(orders) + [(*points, len(probes))] * bool(probes)
