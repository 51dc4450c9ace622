"""Holding layers still."""

from typing import Any, ClassVar, TypeVar

import jax

from chainrax.layers._adapters import as_given, as_layer
from chainrax.layers._layer import Layer
from chainrax.rules import ignore_derivatives

Tree = TypeVar("Tree")


class Frozen(Layer):
    """What `freeze` returns. Its `layer` stays among the model's leaves."""

    layer: Any
    # Regularizers and reprs look for this, and need not know the class.
    trainable: ClassVar[bool] = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return ignore_derivatives(self.layer)(*args, **kwargs)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, as_given(self.layer))]


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def freeze(layer: Any) -> Frozen:
    """Give a layer's parameters a zero gradient. Gradients still pass through it.

    Weight decay in an optimizer moves even those; see `frozen_mask`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Dense, freeze
        >>> model = freeze(Dense(jnp.ones((2, 1))))
        >>> jax.grad(lambda m: m(jnp.ones(2)).sum())(model).layer.weight.ravel()
        Array([0., 0.], dtype=float32)
    """
    return (
        layer if _is_frozen(layer) else Frozen(as_layer(layer, "freeze: the argument"))
    )


def unfreeze(model: Tree) -> Tree:
    """Undo every `freeze` in a model."""
    return jax.tree.map(
        lambda node: unfreeze(node.layer) if _is_frozen(node) else node,
        model,
        is_leaf=_is_frozen,
    )


def frozen_mask(model: Tree) -> Tree:
    """True for each leaf of a frozen layer, for `optax.transforms.freeze`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from chainrax.layers import Chain, Dense, freeze, frozen_mask
        >>> model = Chain(freeze(Dense(jnp.ones((2, 2)))), Dense(jnp.ones((2, 1))))
        >>> hold = optax.transforms.freeze(frozen_mask(model))
        >>> optimizer = optax.chain(optax.adamw(1e-3), hold)
    """
    return jax.tree.map(
        lambda node: jax.tree.map(lambda _: _is_frozen(node), node),
        model,
        is_leaf=_is_frozen,
    )
