"""The structural tangent, and arithmetic on tangents of any form."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_pairing_leaves
from chainrax._support.leaves import Leaf, PyTree, is_differentiable, is_numeric
from chainrax._support.messages import describe
from chainrax.rules._errors import RuleError
from chainrax.rules._tangents.markers import (
    NotImplementedTangent,
    Symbolic,
    Thunk,
    ZeroTangent,
    is_zero,
    unthunk,
)
from chainrax.rules._tangents.matching import TangentFields, entries_of
from chainrax.rules._tangents.projection import add_to_primal


class _Names(tuple[Any, ...]):
    """The sorted names of a Tangent's fields, and the order in which they were given.

    Unpacking shows the order, so `jit` must not reuse a program that saw another one.
    But `tree.map` pairs fields by name, and may join tangents in any order.
    """

    given: tuple[Any, ...] = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return not self._differs(other)

    def __ne__(self, other: object) -> bool:
        return self._differs(other)

    def _differs(self, other: object) -> bool:
        if not isinstance(other, _Names) or tuple(self) != tuple(other):
            return True
        return self.given != other.given and not is_pairing_leaves(depth=2)

    def __repr__(self) -> str:
        return repr(self.given)


@jax.tree_util.register_pytree_with_keys_class
class Tangent(TangentFields):
    """A sparse mirror of a structure: a field that is left out is zero.

    `Tangent(weight=dw)` mirrors a dataclass, a module, a dict or a NamedTuple by
    name. `Tangent(da, db)` mirrors a tuple or a list by position. A name that the
    primal lacks is an error once the two meet.

    Tangents add, subtract, scale and compare, and `primal + tangent` is a new primal.

    Examples:
        >>> import chainrax as cr
        >>> step = 0.5 * (cr.Tangent(w=2.0) + cr.Tangent(w=4.0, b=1.0))
        >>> step
        Tangent(w=3.0, b=0.5)
        >>> float(({"w": 1.0, "b": 0.0} + step)["w"])
        4.0
    """

    def __init__(self, /, *positional: Any, **named: Any) -> None:
        if positional and named:
            raise RuleError(
                "Tangent takes its fields by position or by name, but got both. Name "
                "all of them."
            )
        by_position: dict[Any, Any] = dict(enumerate(positional))
        self._entries = named or by_position

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Flatten, as JAX asks of a pytree."""
        names = _Names(sorted(self._entries))
        names.given = tuple(self._entries)
        keys = jax.tree_util
        return [
            (
                keys.GetAttrKey(n) if isinstance(n, str) else keys.SequenceKey(n),
                self._entries[n],
            )
            for n in names
        ], names

    @classmethod
    def tree_unflatten(cls, names: _Names, values: Any) -> "Tangent":
        """Rebuild, as JAX asks of a pytree."""
        entries = dict(zip(names, values, strict=True))
        return _from_entries({name: entries[name] for name in names.given})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_entries" or name not in self._entries:
            known = [] if name == "_entries" else list(self._entries)
            raise AttributeError(f"Tangent has no field {name!r}; it has {known}.")
        return unthunk(self._entries[name])

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, int) and 0 in self._entries:
            return unthunk(list(self._entries.values())[key])
        return unthunk(self._entries[key])

    def __iter__(self) -> Iterator[Any]:
        return map(unthunk, self._entries.values())

    def __add__(self, other: PyTree) -> Any:
        if isinstance(other, Symbolic):
            return _add(self, other)
        if type(other) is int and other == 0:  # how `sum` starts
            return self
        return add_to_primal(other, self)

    def __mul__(self, factor: Any) -> Any:
        factor = unthunk(factor)
        if isinstance(factor, Symbolic) and not isinstance(factor, Tangent):
            return factor * self
        if not is_numeric(factor) or jnp.ndim(factor):
            raise RuleError(
                f"A Tangent can be scaled by a scalar, but got {describe(factor)}. For "
                "an inner product, use chainrax.dot."
            )
        return _map(lambda leaf: leaf * factor, self)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def __neg__(self) -> Any:
        return _map(operator.neg, self)

    def __sub__(self, other: PyTree) -> Any:
        if isinstance(other, NotImplementedTangent):
            other.refuse()
        return _add(self, _map(operator.neg, other))

    def __rsub__(self, other: PyTree) -> Any:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbolic):
            return NotImplemented
        return _equal(self, other)

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            return describe(value) if getattr(value, "size", 0) > 6 else repr(value)

        parts = (
            f"{name}={show(value)}" if isinstance(name, str) else show(value)
            for name, value in self._entries.items()
        )
        return f"Tangent({', '.join(parts)})"


def _from_entries(entries: dict[Any, Any]) -> Tangent:
    tangent = Tangent()
    tangent._entries = entries
    return tangent


def _map(function: Callable[[Any], Any], tangent: PyTree) -> Any:
    def apply(leaf: Leaf) -> Any:
        if isinstance(leaf, Thunk):
            return Thunk(lambda: _map(function, leaf()))
        is_tangent = is_numeric(leaf) or isinstance(leaf, Symbolic)
        return function(leaf) if is_tangent and not is_zero(leaf) else leaf

    return jax.tree.map(apply, tangent)


def _paired(a: PyTree, b: PyTree, action: str) -> dict[Any, tuple[Any, Any]] | None:
    """The fields of two tangents side by side, or None if both are leaves."""
    left, right = entries_of(a), entries_of(b)
    if left is None and right is None and jnp.shape(a) == jnp.shape(b):
        return None
    if left is None or right is None or _styles_differ(left, right):
        raise RuleError(
            f"Cannot {action} {a if left else describe(a)} and "
            f"{b if right else describe(b)}, which mirror different primals. Bring "
            "both to one form with chainrax.canonicalize."
        )
    zero = ZeroTangent()
    return {n: (left.get(n, zero), right.get(n, zero)) for n in {**left, **right}}


def _styles_differ(left: Mapping[Any, Any], right: Mapping[Any, Any]) -> bool:
    return bool(left and right) and (0 in left) != (0 in right)


def _add(a: PyTree, b: PyTree) -> Any:
    if is_zero(a) or is_zero(b):
        return a if is_zero(b) and not isinstance(a, ZeroTangent) else b
    if isinstance(a, NotImplementedTangent) or isinstance(b, NotImplementedTangent):
        return a if isinstance(a, NotImplementedTangent) else b
    a, b = unthunk(a), unthunk(b)
    if is_zero(a) or is_zero(b):
        return _add(a, b)
    pairs = _paired(a, b, "add")
    if pairs is None:
        return a + b
    return _from_entries({name: _add(*pair) for name, pair in pairs.items()})


def _equal(a: PyTree, b: PyTree) -> bool:
    a, b = unthunk(a), unthunk(b)
    if is_zero(a) or is_zero(b):
        leaves = map(unthunk, jax.tree.leaves((a, b)))
        return all(is_zero(x) or (is_numeric(x) and not np.any(x)) for x in leaves)
    if isinstance(a, NotImplementedTangent) or isinstance(b, NotImplementedTangent):
        return a is b
    try:
        pairs = _paired(a, b, "compare")
    except RuleError:
        return False
    if pairs is None:
        return bool(np.array_equal(a, b))
    return all(_equal(*pair) for pair in pairs.values())


def dot(a: PyTree, b: PyTree) -> jax.Array:
    """The inner product of two tangents: the sum of `vdot` over their leaves.

    Either may be a `Tangent`, a pytree, an array or a marker. Zeros are strong.

    Examples:
        >>> import chainrax as cr
        >>> float(cr.dot(cr.Tangent(w=2.0), {"w": 3.0, "b": float("nan")}))
        6.0
    """
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(_dot(a, b))


def _dot(a: PyTree, b: PyTree) -> Any:
    if is_zero(a) or is_zero(b):
        return 0.0
    if isinstance(a, Thunk) or isinstance(b, Thunk):
        return _dot(unthunk(a), unthunk(b))
    for tangent in (a, b):
        if isinstance(tangent, NotImplementedTangent):
            tangent.refuse()
    pairs = _paired(a, b, "take the dot product of")
    if pairs is not None:
        return sum((_dot(*pair) for pair in pairs.values()), 0.0)
    return jnp.vdot(a, b) if is_differentiable(a) or is_differentiable(b) else 0.0
