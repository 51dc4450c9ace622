"""What Dense and Conv share: initialisation, the bias and the activation."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from chainrax.layers._context import describe
from chainrax.layers._precision import convert, parameter_dtype

Activation = Callable[[jax.Array], jax.Array]

glorot_uniform = jax.nn.initializers.glorot_uniform()


def identity(x: jax.Array) -> jax.Array:
    """The default activation."""
    return x


def positive_int(value: Any, name: str, where: str) -> int:
    """Check a size that a user gives."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(
            f"{where}: {name} must be a positive integer, but is {value!r}."
        )
    return operator.index(value)


def init_parameters(
    where: str,
    shape: tuple[int, ...],
    activation: Activation,
    *,
    key: jax.Array,
    use_bias: bool,
    weight_init: Initializer,
    bias_init: Initializer,
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array | None]:
    """Draw a weight of `shape`, and a bias for its last axis."""
    if not callable(activation):
        raise TypeError(
            f"{where}: activation must be a function such as jax.nn.relu, but is "
            f"{activation!r}."
        )
    dtype = parameter_dtype(dtype, where)
    weight_key, bias_key = jax.random.split(key)
    weight = weight_init(weight_key, shape, dtype)
    return weight, bias_init(bias_key, shape[-1:], dtype) if use_bias else None


def checked_bias(layer: Any, weight: jax.Array) -> jax.Array | None:
    """The layer's bias in its weight's dtype, if it has one."""
    if layer.bias is None:
        return None
    if jnp.shape(layer.bias) != weight.shape[-1:]:
        raise ValueError(
            f"{describe(layer)}: bias must have shape {weight.shape[-1:]} to match the "
            f"weight {weight.shape}, but has shape {jnp.shape(layer.bias)}. Use None "
            "for no bias."
        )
    return convert(layer, layer.bias, weight.dtype, "bias")


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Add `bias` along the last axis."""
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))
