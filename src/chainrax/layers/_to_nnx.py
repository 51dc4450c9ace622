"""Putting a layer inside a Flax NNX model."""

from typing import Any

from chainrax.layers._adapters import as_layer
from chainrax.layers._layer import Layer


def to_nnx(layer: Layer) -> Any:
    """A Flax NNX module that calls `layer`, and whose parameters NNX trains.

    Its attribute `layer` gives the layer back, with the current parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Dense, to_nnx
        >>> to_nnx(Dense(jnp.ones((3, 2)))).layer
        Dense(weight=float32[3,2], bias=None)  # 6 parameters
    """
    from chainrax.layers._nnx_module import NnxLayer

    return NnxLayer(as_layer(layer, "to_nnx: the argument"))
