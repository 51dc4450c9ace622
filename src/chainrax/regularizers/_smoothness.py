"""Penalties on the roughness of fields `(N, *spatial, C)`, such as a warp's."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import PyTree, total
from chainrax._support.paths import Patterns
from chainrax._support.validation import spatial_rank
from chainrax.regularizers._penalty import Penalty, direction, penalty_rule, squared
from chainrax.regularizers._selection import selected

Spacing = ArrayLike | Sequence[ArrayLike]

# By exponent: the cost of a difference, and its gradient.
_COSTS: dict[int, tuple[Callable[[jax.Array], jax.Array], ...]] = {
    1: (abs, direction),
    2: (squared, lambda d: 2 * d.conj()),
}


@penalty_rule
def total_variation(
    field: PyTree,
    *,
    spacing: Spacing = 1.0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of the absolute differences between neighbours, along each spatial axis.

    Args:
        field: Of shape `(N, *spatial, C)`, such as `SpatialTransformer.displacement`
            gives, or a pytree of such arrays.
        spacing: The distance between samples: one number, or one for each spatial
            axis in the array's order. Differences are divided by it, and the sum is
            multiplied by the volume of one cell, so it approximates an integral.
        select: As for `l2`.
        exclude: As for `l2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import total_variation
        >>> float(total_variation(jnp.array([0.0, 2.0, 1.0]).reshape(1, 3, 1)))
        3.0
    """
    return _roughness(
        "total_variation", field, spacing, select, exclude, order=1, exponent=1
    )


@penalty_rule
def diffusion(
    field: PyTree,
    *,
    spacing: Spacing = 1.0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of the squared differences between neighbours: the squared gradient.

    It is zero for a constant field. The arguments are those of `total_variation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import diffusion
        >>> field = jnp.array([0.0, 2.0, 1.0]).reshape(1, 3, 1)
        >>> float(diffusion(field)), float(diffusion(field, spacing=0.25))
        (5.0, 20.0)
    """
    return _roughness("diffusion", field, spacing, select, exclude, order=1, exponent=2)


@penalty_rule
def bending_energy(
    field: PyTree,
    *,
    spacing: Spacing = 1.0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of the squared second differences: in 2-D, `xx**2 + 2 xy**2 + yy**2`.

    It is zero for an affine field. The arguments are those of `total_variation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import bending_energy
        >>> float(bending_energy(jnp.array([0.0, 2.0, 1.0]).reshape(1, 3, 1)))
        9.0
    """
    return _roughness(
        "bending_energy", field, spacing, select, exclude, order=2, exponent=2
    )


def _roughness(
    where: str,
    field: PyTree,
    spacing: Spacing,
    select: Patterns,
    exclude: Patterns,
    *,
    order: int,
    exponent: int,
) -> Penalty:
    """The integral of `abs(derivative) ** exponent`, over all of that order."""
    cost, cost_slope = _COSTS[exponent]

    def terms(u: jax.Array) -> Iterator[tuple[tuple[int, ...], jax.Array, jax.Array]]:
        """Each difference, with the axes that it is along and a factor for it.

        That is the root of its weight, which itself may be too large for a float.
        """
        steps = _steps(where, spacing, u)
        for axes in itertools.product(range(1, u.ndim - 1), repeat=order):
            difference = u
            for axis in axes:
                difference = jnp.diff(difference, axis=axis)
            factor = math.prod(
                step ** (1 / exponent - axes.count(axis))
                for axis, step in enumerate(steps, start=1)
            )
            yield axes, difference, jnp.asarray(factor).astype(u.dtype)

    def value(u: jax.Array) -> jax.Array:
        return total(cost(factor * d).sum() for _, d, factor in terms(u))

    def slope(u: jax.Array) -> jax.Array:
        gradient = jnp.zeros_like(u)
        for axes, difference, factor in terms(u):
            if difference.size:
                part = factor * cost_slope(factor * difference)
                for axis in axes:
                    # The transpose of a difference is minus that of the padded array.
                    pads = [(k == axis,) * 2 for k in range(u.ndim)]
                    part = -jnp.diff(jnp.pad(part, np.array(pads, int)), axis=axis)
                gradient += part
        return gradient

    return Penalty(field, selected(where, field, True, select, exclude), value, slope)


def _steps(where: str, spacing: Spacing, field: jax.Array) -> list[Any]:
    """The spacing along each axis. Known values are multiplied in double precision."""
    rank = spatial_rank(where, "a field", field)
    steps: Any
    is_valid: bool | np.bool
    if any(map(is_tracer, jax.tree.leaves(spacing))):
        with jax.numpy_dtype_promotion("standard"):
            steps, is_valid = jnp.asarray(spacing, float), True
    else:
        steps = np.asarray(spacing)
        is_valid = steps.dtype.kind in "iufV" and np.all(
            np.isfinite(steps := steps.astype(float)) & (steps > 0)
        )
    if not is_valid or steps.shape not in ((), (rank,)):
        raise ValueError(
            f"{where}: spacing must be one positive number, or one for each of the "
            f"{rank} spatial axes of a field of shape {field.shape}, which is "
            f"(N, *spatial, C), but is {spacing!r}."
        )
    return list(steps) if steps.ndim else [steps] * rank
