"""The base class of layers, and its constant fields."""

import dataclasses
import functools
import weakref
from typing import Any, cast, dataclass_transform

import jax
import numpy as np
from flax import struct

from chainrax.layers._foreign import holds_foreign_parameters
from chainrax.layers._repr import is_array, layer_repr
from chainrax.layers._static import (
    StaticFunction,
    comparable,
    find_captured,
    function_name,
)


def constant(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """Mark a field of a `Layer` as configuration.

    A constant is part of the tree's structure and not one of its leaves, so it is
    never traced, trained, regularized, perturbed by the checker or saved. It must be
    hashable: a number, a string, a tuple or a function.

    Args:
        default: The value when the constructor is given none.
        kw_only: Whether the constructor takes it by keyword only.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Layer, constant
        >>> class Power(Layer):
        ...     scale: jax.Array
        ...     exponent: int = constant(2)
        ...     def __call__(self, x):
        ...         return self.scale * x**self.exponent
        >>> len(jax.tree.leaves(Power(jnp.ones(3))))
        1
    """
    return struct.field(
        pytree_node=False, default=default, **({"kw_only": True} if kw_only else {})
    )


@dataclass_transform(field_specifiers=(constant, struct.field))
class Layer(struct.PyTreeNode, eq=False, repr=False):
    """An immutable pytree that can be called: the base class of all layers.

    A subclass lists its arrays and inner layers as annotated fields, marks its
    configuration with `constant`, and defines `__call__`. It then works under plain
    `jax.jit`, `jax.grad`, `jax.vmap` and Optax, and `layer.replace(field=value)` gives
    a changed copy. JAX calls the constructor with placeholders for the arrays, so
    put checks and initialisation in a classmethod, by convention `init`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Layer
        >>> class Scale(Layer):
        ...     weight: jax.Array
        ...     def __call__(self, x):
        ...         return self.weight * x
        >>> Scale(jnp.ones(3))
        Scale(weight=float32[3])  # 3 parameters
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # The generated __eq__ and __hash__ would look at arrays and break jit(model).
        super().__init_subclass__(**{"eq": False, "repr": False, **kwargs})

    def __post_init__(self) -> None:
        for name in _constant_names(cast(Any, type(self))):
            value = getattr(self, name)
            settled = as_static(value, f"{type(self).__name__}.{name}")
            if settled is not value:
                object.__setattr__(self, name, settled)

    def __call__(self, x: Any) -> Any:
        """Apply the layer."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be called: define __call__(self, x) on it."
        )

    def __repr__(self) -> str:
        return layer_repr(self)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        """The constructor's arguments, less the constants left at their defaults."""
        return [
            (field.name, value)
            for field in dataclasses.fields(self)
            if not _is_default(field, value := getattr(self, field.name))
        ]


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    is_constant = not field.metadata.get("pytree_node", True)
    return is_constant and type(value) is type(field.default) and value == field.default


@functools.cache
def _constant_names(cls: Any) -> tuple[str, ...]:
    fields = dataclasses.fields(cls)
    return tuple(f.name for f in fields if not f.metadata.get("pytree_node", True))


# JAX calls the constructor whenever it rebuilds a layer, so each function that needs
# no wrapper is searched once.
_searched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def as_static(value: Any, where: str) -> Any:
    """Make `value` fit to be part of a tree's structure, or say why it cannot be."""
    if value is None or isinstance(value, str | int | float | StaticFunction):
        return value
    if _searched.get(id(value)) is value:
        return value
    if type(value) in (tuple, list):
        return tuple(as_static(item, where) for item in value)
    if isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{where} is a constant, but was given an array. Pass a Python number or a "
            "tuple; or make it an ordinary field, and read it through "
            "chainrax.ignore_derivatives if it should not be trained."
        )
    _refuse_hidden_parameters(value, where)
    settled = comparable(value) if callable(value) else value
    if settled is value and type(value).__weakrefoffset__:
        _searched[id(value)] = value
    return settled


def _holds_parameters(value: Any) -> bool:
    if isinstance(value, Layer):
        return any(map(is_array, jax.tree.leaves(value)))
    return holds_foreign_parameters(value)


def _refuse_hidden_parameters(value: Any, where: str) -> None:
    found = find_captured(value, _holds_parameters)
    if found is None:
        return
    name, captured = found
    kind = type(captured).__name__
    if captured is value:
        raise TypeError(
            f"{where} is a constant, but was given a {kind}, whose parameters would "
            "then be hidden from training. Keep it in an ordinary field, or as an "
            "entry of a Chain."
        )
    label = f" ({name!r})" if name else ""
    raise TypeError(
        f"{where}: the function {function_name(value)} captures a {kind}{label}, whose "
        "parameters would be hidden from training. Put the layer itself in the Chain, "
        "or subclass Layer and keep it in a field (a Flax Linen module goes in "
        "layers.Linen). To keep it fixed on purpose, use layers.freeze."
    )
