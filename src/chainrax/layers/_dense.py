"""The fully connected layer, and `flatten`, which feeds it."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.validation import positive_int
from chainrax.layers._base.dtypes import convert
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import locate
from chainrax.layers._base.weight_and_bias import (
    Activation,
    activate,
    checked_weight,
    glorot_uniform,
    identity,
    init_parameters,
)


class Dense(Layer):
    """A fully connected layer: `activation(x @ weight + bias)`.

    It maps `(..., n_in)` to `(..., n_out)`, so it takes one example or any batch. The
    input is converted to the weight's dtype.

    Attributes:
        weight: Of shape `(n_in, n_out)`.
        bias: Of shape `(n_out,)`, or None.
        activation: Applied to the result; the identity by default.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Dense
        >>> layer = Dense.init(3, 2, jnp.tanh, key=jax.random.key(0))
        >>> layer
        Dense(weight=float32[3,2], bias=float32[2], activation=tanh)  # 8 parameters
        >>> layer(jnp.ones((5, 3))).shape
        (5, 2)
    """

    weight: jax.Array
    bias: jax.Array | None = None
    activation: Activation = constant(identity)

    @classmethod
    def init(
        cls,
        n_in: int,
        n_out: int,
        activation: Activation = identity,
        *,
        key: jax.Array,
        use_bias: bool = True,
        weight_init: Initializer = glorot_uniform,
        bias_init: Initializer = jax.nn.initializers.zeros,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Make a layer with fresh parameters.

        Args:
            n_in: The size of the input's last axis.
            n_out: The size of the output's last axis.
            activation: Applied to the result.
            key: A random key.
            use_bias: Whether the layer has a bias.
            weight_init: One of `jax.nn.initializers`; Glorot uniform by default.
            bias_init: Likewise; zeros by default.
            dtype: The dtype of the parameters, and so of the arithmetic.
        """
        where = "Dense.init"
        weight, bias = init_parameters(
            where,
            (positive_int(where, "n_in", n_in), positive_int(where, "n_out", n_out)),
            activation,
            key=key,
            use_bias=use_bias,
            weight_init=weight_init,
            bias_init=bias_init,
            dtype=dtype,
        )
        return cls(weight, bias, activation)

    def _inner_layers(self) -> tuple[Activation]:
        return (self.activation,)

    def __call__(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        """Apply the layer. A key and other keywords are for the activation."""
        weight = checked_weight(self)
        x = convert(self, x, weight.dtype)
        if weight.ndim != 2:
            raise ValueError(
                f"{locate(self)}: weight must have shape (n_in, n_out), but has "
                f"shape {weight.shape}. To run a stack of layers, use jax.vmap."
            )
        if x.shape[-1:] != weight.shape[:1]:
            size = x.shape[-1] if x.ndim else "a scalar"
            raise ValueError(
                f"{locate(self)} expects {weight.shape[0]} input features, but got "
                f"{size} (input shape {x.shape}). Features go on the last axis: change "
                "n_in, or reshape the input."
            )
        return activate(self, x @ weight, key, options)


def flatten(x: ArrayLike, *, batch_axes: int = 1) -> jax.Array:
    """Merge all axes after the batch axis into one.

    Args:
        x: Of shape `(N, ...)`.
        batch_axes: How many leading axes to keep; 0 for a single example.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import flatten
        >>> flatten(jnp.ones((5, 28, 28, 1))).shape
        (5, 784)
    """
    x = jnp.asarray(x)
    if not 0 <= batch_axes <= x.ndim:
        raise ValueError(
            f"{locate('flatten')}: cannot keep {batch_axes} batch axes of an input "
            f"of shape {x.shape}. Pass batch_axes=0 for a single example."
        )
    return x.reshape(*x.shape[:batch_axes], math.prod(x.shape[batch_axes:]))
