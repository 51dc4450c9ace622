"""Penalties on the size of parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from chainrax._support.paths import Patterns
from chainrax.regularizers._penalty import (
    Penalty,
    define_rules,
    direction,
    safe_root,
    squared,
)
from chainrax.regularizers._selection import selected
from chainrax.rules import custom_rule, ignore_derivatives


@custom_rule
def l2(
    model: Any,
    *,
    biases: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
) -> jax.Array:
    """The sum of the squares of a model's float parameters.

    Frozen layers and state, such as batch statistics, are left out. Half precision is
    summed in float32.

    Args:
        model: Any pytree: layers, dicts, or Flax NNX or Equinox modules.
        biases: Also take the leaves named `bias`, `bias_*` or `*_bias`.
        select: Take only the leaves whose path holds one of these parts, such as
            `"layers[0]"`, `"encoder.*.kernel"` or the name of a Chain's entry; or a
            predicate on the path.
        exclude: Likewise, to leave out.

    Raises:
        ValueError: If nothing is selected, or a pattern matches nothing.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import l2
        >>> float(l2({"w": jnp.array([1.0, 2.0]), "bias": jnp.ones(9)}))
        5.0
    """
    return _l2(model, biases=biases, select=select, exclude=exclude).total(model)


def _l2(model: Any, **selection: Any) -> Penalty:
    chosen = selected("l2", model, **selection)
    return Penalty(chosen, lambda w: squared(w).sum(), lambda w: 2 * w.conj())


@custom_rule
def l1(
    model: Any,
    *,
    biases: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
) -> jax.Array:
    """The sum of absolute values, with a zero gradient at zero. See `l2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.regularizers import l1
        >>> float(l1({"w": jnp.array([1.0, -2.0])}))
        3.0
    """
    return _l1(model, biases=biases, select=select, exclude=exclude).total(model)


def _l1(model: Any, **selection: Any) -> Penalty:
    return Penalty(
        selected("l1", model, **selection), lambda w: abs(w).sum(), direction
    )


@custom_rule
def elastic_net(
    model: Any,
    *,
    l1_ratio: float = 0.5,
    biases: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
) -> jax.Array:
    """`l1_ratio * l1(model) + (1 - l1_ratio) * l2(model)`. See `l2`.

    Examples:
        >>> from chainrax.regularizers import elastic_net
        >>> float(elastic_net({"w": 4.0}, l1_ratio=0.25))
        13.0
    """
    return _elastic_net(
        model, l1_ratio=l1_ratio, biases=biases, select=select, exclude=exclude
    ).total(model)


def _elastic_net(model: Any, *, l1_ratio: Any, **selection: Any) -> Penalty:
    if not isinstance(l1_ratio, jax.core.Tracer) and not 0 <= l1_ratio <= 1:
        raise ValueError(
            f"elastic_net: l1_ratio must be from 0 to 1, but is {l1_ratio}."
        )

    def mix(first: jax.Array, second: jax.Array) -> jax.Array:
        ratio = jnp.asarray(l1_ratio, first.dtype)
        return ratio * first + (1 - ratio) * second

    return Penalty(
        selected("elastic_net", model, **selection),
        lambda w: mix(abs(w), squared(w)).sum(),
        lambda w: mix(direction(w), 2 * w.conj()),
    )


@custom_rule
def group_lasso(
    model: Any,
    *,
    axis: int | None = -1,
    biases: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
) -> jax.Array:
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
    return _group_lasso(
        model, axis=axis, biases=biases, select=select, exclude=exclude
    ).total(model)


def _group_lasso(model: Any, *, axis: int | None, **selection: Any) -> Penalty:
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
        selected("group_lasso", model, **selection),
        lambda w: norms(w)[0].sum(),
        lambda w: norms(w)[1],
    )


def _example() -> tuple[Any]:
    weight = jax.random.normal(jax.random.key(0), (3, 4))
    return ({"weight": weight, "bias": weight[0], "activation": jnp.tanh},)


define_rules(l2, _l2, _example)
define_rules(l1, _l1, _example)
define_rules(elastic_net, _elastic_net, _example)
define_rules(group_lasso, _group_lasso, _example)
