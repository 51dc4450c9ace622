"""Flax's Linen modules as layers, and layers as its NNX modules."""

from typing import Any, Self

import jax
from flax import struct

from chainrax._support.leaves import PyTree
from chainrax.layers._base.entries import as_layer
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.state import stateful_error
from chainrax.layers._constants.static_function import unwrap


class Linen(Layer):
    """A stateless Flax Linen module together with its parameters, as a layer.

    Attributes:
        module: The unbound module.
        params: Its `"params"` collection.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from chainrax.layers import Chain, Linen
        >>> x = jnp.ones((5, 3))
        >>> norm = Linen.init(nn.LayerNorm(), x, key=jax.random.key(0))
        >>> Chain(norm, jnp.tanh)(x).shape
        (5, 3)
    """

    module: Any = struct.field(pytree_node=False)
    params: Any

    @classmethod
    def init(cls, module: Any, x: PyTree, *, key: jax.Array, **options: object) -> Self:
        """Initialise `module` for inputs like `x`, and the keywords of its call.

        Raises:
            TypeError: If the module has variables other than parameters.
        """
        variables = dict(module.init(key, x, **options))
        params = variables.pop("params", {})
        if variables:
            state = f"the collection {next(iter(variables))!r}"
            raise stateful_error("Linen.init", module, state)
        return cls(module, params)

    def __call__(
        self, x: PyTree, *, key: jax.Array | None = None, **options: object
    ) -> PyTree:
        """Apply the module. A key feeds all of its random streams."""
        streams = None
        if key is not None:
            # Linen serves any stream that it is not given from "params".
            first, second = jax.random.split(key)
            streams = {"params": first, "dropout": second}
        # `apply` would take some keywords for its own.
        return self.module.apply(
            {"params": self.params},
            rngs=streams,
            method=lambda module: module(x, **options),
        )

    def _inner_layers(self) -> tuple[Any]:
        return (self.module,)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        return [("module", type(unwrap(self.module))), ("params", self.params)]


def to_nnx(layer: Layer) -> Any:
    """A Flax NNX module that calls `layer`, and whose parameters NNX trains.

    Its attribute `layer` gives the layer back, with the current parameters.

    Raises:
        ImportError: If the installed Flax is too old for the installed JAX.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Dense, to_nnx
        >>> to_nnx(Dense(jnp.ones((3, 2)))).layer
        Dense(weight=float32[3,2], bias=None)  # 6 parameters
    """
    from chainrax.layers._base.nnx_module import NnxLayer

    return NnxLayer(as_layer(layer, "to_nnx: the argument"))
