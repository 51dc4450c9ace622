"""A layer as a Flax NNX module. NNX is slow to import, so `to_nnx` loads this."""

from typing import Any

import jax
from flax import nnx

from chainrax._support.leaves import Leaf, is_differentiable
from chainrax._support.parameters import is_variable
from chainrax._support.pickles import publish_private
from chainrax.layers._frozen import frozen_mask


class NnxLayer(nnx.Module):
    """Holds each trainable array of a layer in a `Param` of its own."""

    def __init__(self, layer: Any) -> None:
        def box(leaf: Leaf, is_frozen: bool) -> Any:
            is_trained = is_differentiable(leaf) and not is_frozen
            return nnx.Param(leaf) if is_trained else nnx.Variable(leaf)

        self.boxed = nnx.data(jax.tree.map(box, layer, frozen_mask(layer)))

    @property
    def layer(self) -> Any:
        """The layer, with the current parameters."""
        return jax.tree.map(
            lambda box: box.get_value(), self.boxed, is_leaf=is_variable
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


publish_private("chainrax.layers", NnxLayer)
