"""Layers that let functions and other libraries' modules stand in a Chain."""

from typing import Any, Self

import jax
from flax import serialization

from chainrax.layers._foreign import find_state, is_instance
from chainrax.layers._layer import Layer, as_static, constant
from chainrax.layers._repr import is_array
from chainrax.layers._static import unwrap


@jax.tree_util.register_static
class Static:
    """A pytree without leaves that carries a function, or any other constant."""

    def __init__(self, value: Any, where: str) -> None:
        self.value = as_static(value, where)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        value = other.value if isinstance(other, Static) else other
        return type(self.value) is type(value) and bool(self.value == value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


serialization.register_serialization_state(Static, lambda _: {}, lambda old, _: old)


class Module(Layer):
    """A callable pytree whose leaves are not all arrays, such as Equinox's MLP.

    Plain `jax.jit` and `jax.grad` refuse such leaves, so they are kept as `Static`.
    """

    module: Any

    def __call__(self, x: Any) -> Any:
        return self.restored()(x)

    def restored(self) -> Any:
        """The module as it was given."""
        return jax.tree.map(
            lambda leaf: unwrap(leaf.value) if isinstance(leaf, Static) else leaf,
            self.module,
            is_leaf=lambda node: isinstance(node, Static | Layer),
        )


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

    module: Any = constant()
    params: Any

    @classmethod
    def init(cls, module: Any, x: Any, *, key: jax.Array) -> Self:
        """Initialise `module` for inputs like `x`.

        Raises:
            TypeError: If the module has variables other than parameters.
        """
        variables = dict(module.init(key, x))
        params = variables.pop("params", {})
        if variables:
            state = f"the collection {next(iter(variables))!r}"
            raise _stateful_error("Linen.init", module, state)
        return cls(module, params)

    def __call__(self, x: Any) -> Any:
        return self.module.apply({"params": self.params}, x)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        return [("module", type(self.module)), ("params", self.params)]


def to_nnx(layer: Layer) -> Any:
    """A Flax NNX module that calls `layer`, and whose parameters NNX trains.

    Its attribute `layer` gives the layer back, with the current parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Dense, to_nnx
        >>> to_nnx(Dense(jnp.ones((3, 2)))).layer
        Dense(weight=float32[3,2], bias=None)  # 6 parameters
    """
    from chainrax.layers._nnx import NnxLayer

    return NnxLayer(as_layer(layer, "to_nnx: the argument"))


def as_layer(entry: Any, where: str) -> Any:
    """Make `entry` a pytree whose leaves are its parameters and nothing else."""
    if isinstance(entry, Layer | Static):
        return entry
    if isinstance(entry, type) or not callable(entry):
        raise TypeError(
            f"{where} must be a layer or a function, but {_diagnose(entry)}"
        )
    if is_instance(entry, "flax.linen", "Module"):
        raise TypeError(
            f"{where} is a Flax Linen module, which does not carry its parameters as "
            "leaves, so they would not be trained. Use layers.Linen.init(module, x, "
            "key=key), or layers.Linen(module, params)."
        )
    if jax.tree_util.all_leaves([entry]):
        return Static(entry, where)
    if state := find_state(entry):
        raise _stateful_error(where, entry, state)
    if all(map(is_array, jax.tree.leaves(entry))):
        return entry
    return Module(
        jax.tree.map(
            lambda leaf: leaf if is_array(leaf) else Static(leaf, where), entry
        )
    )


def is_bare(entry: Any) -> bool:
    """Whether `entry` is a function, which JAX would take for a leaf."""
    if isinstance(entry, Layer) or not callable(entry):
        return False
    return jax.tree_util.all_leaves([entry])


def as_given(layer: Any) -> Any:
    """Undo `as_layer`."""
    if isinstance(layer, Static):
        return unwrap(layer.value)
    return layer.restored() if isinstance(layer, Module) else layer


def _diagnose(entry: Any) -> str:
    if isinstance(entry, type):
        return f"is the class {entry.__name__}. Make an instance of it."
    if isinstance(entry, list | tuple):
        return f"is a {type(entry).__name__}. Unpack it: Chain(*layers)."
    return f"is of type {type(entry).__name__}, which cannot be called."


def _stateful_error(where: str, module: Any, state: str) -> TypeError:
    return TypeError(
        f"{where}: {type(module).__name__} has state ({state}), which an immutable "
        "layer cannot update: statistics would stand still and random masks would "
        "repeat. Build the outer model with that library, and put chainrax layers "
        "inside it."
    )
