"""A layer as a Flax NNX module. NNX is slow to import, so `to_nnx` loads this."""

from typing import Any

import flax
import jax

from chainrax._support.leaves import PyTree, is_differentiable
from chainrax._support.parameters import is_frozen, is_variable
from chainrax._support.pickles import publish_private

try:
    from flax import nnx
except (AttributeError, ImportError) as error:
    # Flax sets no upper bound on JAX, whose internals NNX uses.
    raise ImportError(
        f"to_nnx needs flax.nnx, but Flax {flax.__version__} cannot import it with JAX "
        f"{jax.__version__}. Run `pip install --upgrade flax`. If Flax is up to date, "
        f"it has not caught up with JAX: run `pip install 'jax<{jax.__version__}'`. "
        "The rest of chainrax works with this pair."
    ) from error


class NnxLayer(nnx.Module):
    """Holds each trainable array of a layer in a `Param` of its own."""

    def __init__(self, layer: Any) -> None:
        def box(node: PyTree) -> PyTree:
            if is_frozen(node):
                return jax.tree.map(_held, node, is_leaf=is_variable)
            is_param = isinstance(node, nnx.Param) or is_differentiable(node)
            return nnx.Param(node) if is_param else nnx.Variable(node)

        self.boxed = nnx.data(
            jax.tree.map(box, layer, is_leaf=lambda x: is_frozen(x) or is_variable(x))
        )

    @property
    def layer(self) -> Any:
        """The layer, with the current parameters."""
        return jax.tree.map(_unboxed, self.boxed, is_leaf=is_variable)

    def _inner_layers(self) -> tuple[PyTree]:
        return (self.layer,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


def _held(node: PyTree) -> nnx.Variable[Any]:
    """NNX would find a `Param` inside another box, so only its description goes in."""
    if not is_variable(node):
        return nnx.Variable(node)
    was = type(node), tuple(node.get_metadata().items())
    return nnx.Variable(node.get_value(), was=was)


def _unboxed(box: nnx.Variable[Any]) -> PyTree:
    if "was" not in box.get_metadata():
        return box.get_value()
    kind, metadata = box.get_metadata("was")
    return kind(box.get_value(), **dict(metadata))


publish_private("chainrax.layers", NnxLayer)
