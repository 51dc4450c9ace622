"""What Dense and Conv share: initialisation, the bias and the activation."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from chainrax._support.leaves import is_inexact
from chainrax._support.messages import describe
from chainrax.layers._base.dtypes import convert, parameter_dtype
from chainrax.layers._base.keywords import check_key, check_keywords, keywords_for
from chainrax.layers._base.layer_path import inside, locate

Activation = Callable[..., jax.Array]

glorot_uniform = jax.nn.initializers.glorot_uniform()


def identity(x: jax.Array) -> jax.Array:
    """The default activation."""
    return x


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
    _check_activation(where, activation)
    dtype = parameter_dtype(dtype, where)
    check_key(where, key)

    def draw(name: str, initializer: Any, key: jax.Array, shape: Any) -> jax.Array:
        array = initializer(key, shape, dtype) if callable(initializer) else initializer
        if not callable(initializer) or getattr(array, "shape", None) != shape:
            raise TypeError(
                f"{where}: {name}(key, shape, dtype) must give an array of shape "
                f"{shape}, but gave {describe(array)}. Pass an initializer such as "
                "jax.nn.initializers.he_normal(), with its parentheses."
            )
        return jnp.asarray(array).astype(dtype)

    weight_key, bias_key = jax.random.split(key)
    weight = draw("weight_init", weight_init, weight_key, shape)
    bias = draw("bias_init", bias_init, bias_key, shape[-1:]) if use_bias else None
    return weight, bias


def _check_activation(where: str, activation: Any) -> None:
    if not callable(activation):
        raise TypeError(
            f"{where}: activation must be a function such as jax.nn.relu, but is "
            f"{activation!r}."
        )


def checked_weight(layer: Any) -> jax.Array:
    """The layer's weight, which sets its dtype."""
    if isinstance(layer.weight, int | tuple):
        raise TypeError(
            f"{locate(layer)}: weight must be an array, but is {layer.weight}. To make "
            f"a layer from sizes, call {type(layer).__name__}.init."
        )
    weight = jnp.asarray(layer.weight)
    if not is_inexact(weight):
        raise TypeError(
            f"{locate(layer)}: weight must be a float array, but is {weight.dtype}, "
            "which has no gradient. Convert it with weight.astype(jnp.float32)."
        )
    return weight


def activate(
    layer: Any, y: jax.Array, key: jax.Array | None, options: Mapping[str, object]
) -> jax.Array:
    """Add the layer's bias along the last axis, and apply its activation."""
    _check_activation(locate(layer), layer.activation)
    if layer.bias is not None:
        if callable(layer.bias) or np.shape(layer.bias) != y.shape[-1:]:
            raise ValueError(
                f"{locate(layer)}: bias must have shape {y.shape[-1:]} to match the "
                f"weight, but is {describe(layer.bias)}. Use None for no bias."
            )
        bias = convert(layer, layer.bias, y.dtype, "bias")
        y += jnp.expand_dims(bias, range(y.ndim - 1))
    if key is None and not options:
        return layer.activation(y)
    check_keywords(layer, options)
    with inside(type(layer).__name__, "activation"):
        return layer.activation(y, **keywords_for(layer.activation, key, options))
