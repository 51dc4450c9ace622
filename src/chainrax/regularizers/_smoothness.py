"""Penalties on the roughness of fields `(N, *spatial, C)`, such as a warp's."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import PyTree
from chainrax._support.paths import Patterns
from chainrax._support.validation import spatial_rank
from chainrax.regularizers._penalty import Penalty, direction, penalty_rule, squared
from chainrax.regularizers._selection import selected


@penalty_rule
def total_variation(
    field: PyTree, *, select: Patterns = None, exclude: Patterns = None
) -> Penalty:
    """The sum of the absolute differences between neighbours, along each spatial axis.

    Args:
        field: Of shape `(N, *spatial, C)`, such as `SpatialTransformer.displacement`
            gives, or a pytree of such arrays.
        select: As for `l2`.
        exclude: As for `l2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import total_variation
        >>> float(total_variation(jnp.array([0.0, 2.0, 1.0]).reshape(1, 3, 1)))
        3.0
    """
    return _of_differences("total_variation", field, select, exclude, 1, abs, direction)


@penalty_rule
def bending_energy(
    field: PyTree, *, select: Patterns = None, exclude: Patterns = None
) -> Penalty:
    """The sum of the squared second differences: in 2-D, `xx**2 + 2 xy**2 + yy**2`.

    It is zero for an affine field. The arguments are those of `total_variation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import bending_energy
        >>> float(bending_energy(jnp.array([0.0, 2.0, 1.0]).reshape(1, 3, 1)))
        9.0
    """
    return _of_differences(
        "bending_energy", field, select, exclude, 2, squared, lambda d: 2 * d.conj()
    )


def _of_differences(
    where: str,
    field: PyTree,
    select: Patterns,
    exclude: Patterns,
    order: int,
    cost: Callable[[jax.Array], jax.Array],
    cost_slope: Callable[[jax.Array], jax.Array],
) -> Penalty:
    def differences(u: jax.Array) -> list[tuple[tuple[int, ...], jax.Array]]:
        rank = spatial_rank(where, "a field", u)
        terms = []
        for axes in itertools.product(range(1, rank + 1), repeat=order):
            difference = u
            for axis in axes:
                difference = jnp.diff(difference, axis=axis)
            terms.append((axes, difference))
        return terms

    def value(u: jax.Array) -> jax.Array:
        return jnp.stack([cost(d).sum() for _, d in differences(u)]).sum()

    def slope(u: jax.Array) -> jax.Array:
        total = jnp.zeros_like(u)
        for axes, difference in differences(u):
            if difference.size:
                part = cost_slope(difference)
                for axis in axes:
                    # The transpose of a difference is minus that of the padded array.
                    pads = [(k == axis,) * 2 for k in range(u.ndim)]
                    part = -jnp.diff(jnp.pad(part, np.array(pads, int)), axis=axis)
                total += part
        return total

    return Penalty(field, selected(where, field, True, select, exclude), value, slope)
