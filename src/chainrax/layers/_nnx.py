"""A layer as a Flax NNX module. NNX is slow to import, so `to_nnx` loads this."""

from typing import Any

import jax
from flax import nnx

from chainrax.rules import is_differentiable


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


class NnxLayer(nnx.Module):
    """Holds each float array of a layer in a `Param` of its own."""

    def __init__(self, layer: Any) -> None:
        def box(leaf: Any) -> Any:
            return nnx.Param(leaf) if is_differentiable(leaf) else nnx.Variable(leaf)

        self.boxed = nnx.data(jax.tree.map(box, layer))

    @property
    def layer(self) -> Any:
        """The layer, with the current parameters."""
        return jax.tree.map(
            lambda box: box.get_value(), self.boxed, is_leaf=_is_variable
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)
