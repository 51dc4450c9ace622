"""The base class of layers, and its constant fields."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self, cast, dataclass_transform

import jax
from flax import struct

from chainrax._support.leaves import PyTree
from chainrax._support.messages import describe
from chainrax._support.parameters import holds_parameters
from chainrax.layers._base.layer_path import locate
from chainrax.layers._base.repr import layer_repr
from chainrax.layers._base.state import holding, traced_state
from chainrax.layers._base.ties import refuse_ties
from chainrax.layers._constants.by_name import picklable
from chainrax.layers._constants.captures import package_of
from chainrax.layers._constants.hashable import as_static
from chainrax.layers._constants.static_function import unwrap
from chainrax.layers._constants.watched import watch

_SCALARS = {type(None), bool, int, float, str}
_JITTED = type(jax.jit(abs))


def constant(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """Mark a field of a `Layer` as configuration.

    A constant is part of the tree's structure and not one of its leaves, so it is
    never traced, trained, regularized or perturbed by the checker, and `load` compares
    it with the saved one. It is a number, a string, a function, an object of settings
    or a container of those. List constants after the fields that have no default,
    since a type checker takes each for optional.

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


# Were `constant` listed here, type checkers would not see the default in `constant(2)`.
@dataclass_transform(field_specifiers=(struct.field,))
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

    _is_users: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        cls._is_users = package_of(cls) != "chainrax"
        for name, member in list(vars(cls).items()):
            is_public = name == "__call__" or not name.startswith("_")
            if name in ("__init__", "__post_init__"):
                setattr(cls, name, _then_check_fields(member))
            elif cls._is_users and is_public and _is_method(cls, name):
                setattr(cls, name, _holding_state(member))
        # The generated __eq__ and __hash__ would look at arrays and break jit(model).
        super().__init_subclass__(**{"eq": False, "repr": False, **kwargs})
        cls.__setattr__ = _refuse_assignment  # type: ignore[assignment]
        _check_definition(cls)

    def __post_init__(self) -> None:
        self._fix_constants()
        if self._is_users:
            _, others = _field_names(cast(Any, type(self)))
            refuse_ties(
                {name: getattr(self, name) for name in others}, type(self).__name__
            )

    def _fix_constants(self) -> None:
        kind = type(self)
        for name in _field_names(cast(Any, kind))[0]:
            value = getattr(self, name)
            # JAX comes here whenever it rebuilds a layer, as after each training step.
            items = value if type(value) is tuple else (value,)
            if _SCALARS.issuperset(map(type, items)):
                continue
            hashable = as_static(value, f"{kind.__name__}.{name}")
            if hashable is not value:
                object.__setattr__(self, name, hashable)
            if not callable(hashable):
                watch(kind, name, hashable)

    def _call_holding_state(
        self, method: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        where = locate(self)
        if not (states := traced_state(self, where)):
            return method(self, *args, **options)
        with holding(states, self, where):
            return method(self, *args, **options)

    def _settings(self) -> dict[str, object]:
        """The constants that decide what it computes, each in one spelling."""
        names, _ = _field_names(cast(Any, type(self)))
        return {name: getattr(self, name) for name in names}

    def __call__(self, x: PyTree) -> PyTree:
        """Apply the layer."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be called: define __call__(self, x) on it."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: picklable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._fix_constants()

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copies of the constants might not compare equal to them.
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def __repr__(self) -> str:
        return layer_repr(self)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        """The constructor's arguments, less the constants left at their defaults."""
        return [
            (field.name, value)
            for field in dataclasses.fields(self)
            if not _is_default(field, value := getattr(self, field.name))
        ]


def _then_check_fields(own: Callable[..., None]) -> Callable[..., None]:
    """A subclass's own constructor must not skip the check of its fields."""

    @functools.wraps(own)
    def construct(self: Layer, /, *args: Any, **kwargs: Any) -> None:
        own(self, *args, **kwargs)
        Layer.__post_init__(self)

    return construct


def _is_method(cls: type, name: str) -> bool:
    """A function that is the default of a field is none."""
    is_function = isinstance(vars(cls)[name], (types.FunctionType, _JITTED))
    return is_function and name not in inspect.get_annotations(cls)


def _holding_state(method: Callable[..., Any]) -> Callable[..., Any]:
    """Under a transform, a module in a field is a copy, whose updates would be lost."""

    # cloudpickle stores this function with its class, so it names nothing private.
    @functools.wraps(method)
    def call(self: Layer, /, *args: Any, **options: Any) -> Any:
        return self._call_holding_state(method, args, options)

    return call


def _refuse_assignment(layer: Layer, name: str, value: Any) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"{type(layer).__name__} is immutable, so {name!r} cannot be assigned. "
        f"layer.replace({name}=...) gives a changed copy."
    )


def _check_definition(cls: type[Layer]) -> None:
    """Refuse a class that would fail, or not train, only under a transform."""
    fields = [field.name for field in dataclasses.fields(cls) if field.init]
    try:
        inspect.signature(cls.__init__).bind(None, **dict.fromkeys(fields))
    except TypeError:
        raise TypeError(
            f"{cls.__name__}.__init__ must take just the fields {fields}, because JAX "
            "rebuilds a layer by calling it with them. Make it a classmethod `init` "
            "that returns cls(...)."
        ) from None
    for name, value in vars(cls).items():
        if name not in fields and holds_parameters(value):
            raise TypeError(
                f"{cls.__name__}.{name} is {describe(value)}, not a field, so it "
                f"would not be trained. Annotate it, as `{name}: Layer`, and give it "
                "to the constructor."
            )


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    is_constant = not field.metadata.get("pytree_node", True)
    value = unwrap(value)
    return is_constant and type(value) is type(field.default) and value == field.default


@functools.cache
def _field_names(cls: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of the constants, and those of the other fields."""
    is_data = {
        f.name: f.metadata.get("pytree_node", True) for f in dataclasses.fields(cls)
    }
    return tuple(n for n in is_data if not is_data[n]), tuple(
        filter(is_data.get, is_data)
    )
