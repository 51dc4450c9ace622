"""Penalties on the size of parameters."""

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import PyTree
from chainrax._support.paths import Patterns
from chainrax.regularizers._penalty import (
    Penalty,
    direction,
    penalty_rule,
    safe_root,
    squared,
)
from chainrax.regularizers._selection import selected
from chainrax.rules import ignore_derivatives


@penalty_rule
def l2(
    model: PyTree,
    *,
    biases: bool = False,
    min_ndim: int = 0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of the squares of a model's float parameters.

    Frozen layers and state, such as batch statistics, are left out, and so is all of an
    `Interpolant` but its coefficients. Half precision is summed in float32.

    Args:
        model: Any pytree: layers, dicts, or Flax NNX or Equinox modules.
        biases: Also take the leaves named `bias`, `bias_*` or `*_bias`.
        min_ndim: Take only the leaves with at least this many axes. 2 leaves out
            vectors, such as the scales of a normalisation.
        select: Take only the leaves whose path matches a pattern, such as
            `"layers[0]"`, `"encoder.*.kernel"` or the name of a Chain's entry. It may
            also be a list of patterns, or a function from the path to a bool.
        exclude: Leave out the leaves that match, in the same forms as `select`.

    Raises:
        ValueError: If nothing is selected, or a pattern matches nothing.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import l2
        >>> float(l2({"w": jnp.array([1.0, 2.0]), "bias": jnp.ones(9)}))
        5.0
    """
    chosen = selected("l2", model, biases, select, exclude, min_ndim)
    return Penalty(model, chosen, lambda w: squared(w).sum(), lambda w: 2 * w.conj())


@penalty_rule
def l1(
    model: PyTree,
    *,
    biases: bool = False,
    min_ndim: int = 0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of absolute values, with a zero gradient at zero.

    The options are those of `l2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import l1
        >>> float(l1({"w": jnp.array([1.0, -2.0])}))
        3.0
    """
    chosen = selected("l1", model, biases, select, exclude, min_ndim)
    return Penalty(model, chosen, lambda w: abs(w).sum(), direction)


@penalty_rule
def elastic_net(
    model: PyTree,
    *,
    l1_ratio: float = 0.5,
    biases: bool = False,
    min_ndim: int = 0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """`l1_ratio * l1(model) + (1 - l1_ratio) * l2(model)`.

    The other options are those of `l2`.

    Examples:
        >>> from chainrax.regularizers import elastic_net
        >>> float(elastic_net({"w": 4.0}, l1_ratio=0.25))
        13.0
    """
    if not is_tracer(l1_ratio) and not 0 <= l1_ratio <= 1:
        raise ValueError(
            f"elastic_net: l1_ratio must be from 0 to 1, but is {l1_ratio}."
        )

    def mix(first: jax.Array, second: jax.Array) -> jax.Array:
        ratio = jnp.asarray(l1_ratio, first.dtype)
        return ratio * first + (1 - ratio) * second

    return Penalty(
        model,
        selected("elastic_net", model, biases, select, exclude, min_ndim),
        lambda w: mix(abs(w), squared(w)).sum(),
        lambda w: mix(direction(w), 2 * w.conj()),
    )


@penalty_rule
def group_lasso(
    model: PyTree,
    *,
    axis: int | None = -1,
    biases: bool = False,
    min_ndim: int = 0,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Penalty:
    """The sum of the Euclidean norms of groups, with a zero gradient for a zero group.

    Each index along `axis` is a group: by default each output unit or filter (for
    Equinox's layers that is axis 0). With None, each leaf is one. For the other
    options, see `l2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import group_lasso
        >>> float(group_lasso({"w": jnp.array([[3.0, 0.0], [4.0, 0.0]])}))
        5.0
    """

    def norms(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each group's norm, and the gradient of their sum."""
        if axis is not None and w.ndim and not -w.ndim <= axis < w.ndim:
            raise ValueError(
                f"group_lasso: a leaf of shape {w.shape} has no axis {axis}. Leave it "
                "out with select= or exclude=."
            )
        within = [k for k in range(w.ndim) if axis is None or k != axis % w.ndim]
        # Unscaled, the squares of a group that is on its way to zero would underflow.
        largest = abs(w).max(within, keepdims=True, initial=0)
        scale = ignore_derivatives(
            jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1)
        )
        scaled = w / scale.astype(w.dtype)
        root, inverse = safe_root(squared(scaled).sum(within, keepdims=True))
        return scale * root, scaled.conj() * inverse.astype(w.dtype)

    return Penalty(
        model,
        selected("group_lasso", model, biases, select, exclude, min_ndim),
        lambda w: norms(w)[0].sum(),
        lambda w: norms(w)[1],
    )
