"""Tangents that hold no numbers: zeros, delayed work and missing derivatives.

Their arithmetic is that of ChainRules. Zeros are strong, so that a zero times NaN is
still a zero, and a missing derivative absorbs whatever is added to it.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax

from chainrax._support.leaves import PyTree
from chainrax._support.validation import require_function
from chainrax.rules._errors import MissingDerivativeError
from chainrax.rules._late_binding import Bindings


class Symbolic:
    """A tangent whose own operators must win over those of an array."""

    __array_ufunc__ = None
    __array_priority__ = 1000


class AbstractZero(Symbolic):
    """What `ZeroTangent` and `NoTangent` share. Both are pytrees without leaves."""

    def __add__(self, other: PyTree) -> Any:
        return self if isinstance(other, ZeroTangent) else other

    def __sub__(self, other: PyTree) -> Any:
        if isinstance(other, NotImplementedTangent):
            other.refuse()
        return self + -other

    def __rsub__(self, other: PyTree) -> Any:
        return other

    def __mul__(self, other: PyTree) -> "AbstractZero":
        return other if isinstance(other, ZeroTangent) else self

    def __truediv__(self, other: PyTree) -> Self:
        return self

    def __neg__(self) -> Self:
        return self

    __radd__ = __add__
    __rmul__ = __matmul__ = __rmatmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ZeroTangent(AbstractZero):
    """A derivative that is zero, of any shape or structure.

    Examples:
        >>> import chainrax as cr
        >>> cr.ZeroTangent() * float("nan"), cr.ZeroTangent() + 2.0
        (ZeroTangent(), 2.0)
    """


class NoTangent(AbstractZero):
    """The tangent of what has no derivative: an index, a flag, a function.

    Examples:
        >>> import chainrax as cr
        >>> cr.gradient(lambda x, n: x**n, 3.0, 2)[1]
        NoTangent()
    """


def _register_empty(kind: type[AbstractZero]) -> None:
    jax.tree_util.register_pytree_node(kind, lambda _: ((), None), lambda *_: kind())


_register_empty(ZeroTangent)
_register_empty(NoTangent)


class NotImplementedTangent(Symbolic):
    """What `not_implemented` returns."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Raise, since the value is needed."""
        raise MissingDerivativeError(f"This tangent is not implemented: {self.reason}")

    def __add__(self, other: PyTree) -> Self:
        return self

    def __mul__(self, other: PyTree) -> Any:
        return other if isinstance(other, AbstractZero) else self

    def __neg__(self) -> Self:
        return self

    __radd__ = __add__
    __rmul__ = __mul__
    __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __array__ = refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return not_implemented, (self.reason,)

    def __repr__(self) -> str:
        return f"not_implemented({self.reason!r})"


def not_implemented(reason: str = "no reason was given") -> Any:
    """A tangent that raises `NotImplementedError` only if it is needed.

    Return it for an argument whose derivative exists but has not been written. `None`
    or a zero in its place would be a silently wrong gradient.

    Examples:
        >>> import jax, chainrax as cr
        >>> power = cr.custom_rule(lambda x, p: x**p)
        >>> @power.def_rrule
        ... def power_rrule(x, p):
        ...     def pullback(dy):
        ...         return dy * p * x ** (p - 1), cr.not_implemented("needs log(x)")
        ...     return x**p, pullback
        >>> float(jax.grad(power)(3.0, 2.0))
        6.0
    """
    return NotImplementedTangent(reason)


class Thunk(Symbolic):
    """A tangent that is computed only if its argument is differentiated.

    Calling it gives the tangent. The result is not remembered. The function sees the
    variables that it captured as they were when the thunk was made.

    Examples:
        >>> import chainrax as cr
        >>> delayed = cr.Thunk(lambda: 2.0)
        >>> delayed(), delayed + 1.0
        (2.0, 3.0)
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        require_function("Thunk", compute, "Thunk(lambda: ...)")
        self._compute, self._bindings = compute, Bindings([compute])

    def __call__(self) -> Any:
        (compute,) = self._bindings.restore([self._compute])
        return unthunk(compute())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._bindings.restore([self._compute]))

    def __add__(self, other: PyTree) -> Any:
        if isinstance(other, AbstractZero | NotImplementedTangent):
            return other + self
        return self() + unthunk(other)

    def __mul__(self, other: PyTree) -> Any:
        if isinstance(other, AbstractZero | NotImplementedTangent):
            return other * self
        return self() * unthunk(other)

    def __neg__(self) -> "Thunk":
        return Thunk(lambda: -self())

    def __sub__(self, other: PyTree) -> Any:
        return self if isinstance(other, AbstractZero) else self() - unthunk(other)

    def __rsub__(self, other: PyTree) -> Any:
        return other - self()

    def __truediv__(self, other: PyTree) -> Any:
        return self() / other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Thunk({getattr(self._compute, '__name__', '...')})"


def unthunk(tangent: PyTree) -> Any:
    """Run `tangent` if it is a thunk."""
    return tangent() if isinstance(tangent, Thunk) else tangent


def is_zero(tangent: PyTree) -> bool:
    """Whether `tangent` is zero by its type alone."""
    return (
        tangent is None
        or isinstance(tangent, AbstractZero)
        or getattr(tangent, "dtype", None) is jax.dtypes.float0
    )
