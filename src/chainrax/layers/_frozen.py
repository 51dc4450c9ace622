"""Keeping layers from being trained."""

from typing import Any, ClassVar, TypeVar

import jax

from chainrax._support.masks import as_mask
from chainrax._support.parameters import frozen_leaves, is_frozen
from chainrax._support.paths import Keys
from chainrax.layers._base.entries import as_given, as_layer
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.layer_path import locate
from chainrax.layers._base.state import holding, refuse_state
from chainrax.rules import ignore_derivatives

Tree = TypeVar("Tree")


class Frozen(Layer):
    """What `freeze` returns. Its `layer` stays among the model's leaves.

    That layer's attributes and entries can be read through it, and stay frozen.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Dense, Frozen, freeze
        >>> layer = freeze(Dense(jnp.ones((2, 1))))
        >>> isinstance(layer, Frozen), layer.weight.shape
        (True, (2, 1))
    """

    layer: Any
    _is_frozen: ClassVar[bool] = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = ignore_derivatives(self.layer)
        where = locate(self)
        if not (states := refuse_state(layer, where, frozen=True)):
            return layer(*args, **kwargs)
        with holding(states, layer, where):
            return layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "layer":
            raise AttributeError(f"Frozen has no attribute {name!r}.")
        return getattr(as_given(ignore_derivatives(self.layer)), name)

    def __getitem__(self, key: Any) -> "Frozen":
        return freeze(self.layer[key])

    def _name_keys(self, keys: Keys) -> Keys:
        """Freezing changes no leaf's name."""
        return keys[1:]

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, as_given(self.layer))]


def freeze(layer: Any) -> Frozen:
    """Give a layer's parameters a zero gradient. Gradients still pass through it.

    An optimizer's weight decay still changes them, unless it is given `frozen_mask`.
    An NNX module with state, such as a BatchNorm, must be in evaluation mode.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Dense, freeze
        >>> model = freeze(Dense(jnp.ones((2, 1))))
        >>> jax.grad(lambda m: m(jnp.ones(2)).sum())(model).layer.weight.ravel()
        Array([0., 0.], dtype=float32)
    """
    if is_frozen(layer):
        return layer
    return Frozen(as_layer(layer, "freeze: the argument", frozen=True))


def unfreeze(model: Tree) -> Tree:
    """Undo every `freeze` in a model.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Chain, Dense, freeze, unfreeze
        >>> unfreeze(Chain(freeze(Dense(jnp.ones((2, 1))))))
        Chain(Dense(weight=float32[2,1], bias=None))  # 2 parameters
    """

    def undo(node: Any) -> Any:
        if is_frozen(node):
            return as_given(without_frozen(node))
        return without_frozen(node) if isinstance(node, Layer) else node

    # Inside a layer, a function keeps the wrapper that `jax.jit` needs.
    return jax.tree.map(undo, model, is_leaf=lambda node: isinstance(node, Layer))


def without_frozen(model: Tree) -> Tree:
    """Replace each `Frozen` by its field `layer`."""
    return jax.tree.map(
        lambda node: without_frozen(node.layer) if is_frozen(node) else node,
        model,
        is_leaf=is_frozen,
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
    return as_mask(model, frozen_leaves(model))
