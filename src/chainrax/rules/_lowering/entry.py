"""Naming what JAX will call, and guarding a call on its way in."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer, spare_inspection
from chainrax._support.leaves import (
    Leaf,
    is_differentiable,
    split,
)
from chainrax._support.parameters import is_variable
from chainrax.rules._errors import closure_error
from chainrax.rules._signature import Arguments

F = TypeVar("F", bound=Callable[..., Any])


def named(name: str, function: F) -> F:
    """Give a function the name under which jaxprs and profiles show it."""
    function.__name__ = function.__qualname__ = name
    return function


def for_jax(name: str, function: F) -> F:
    """Name a function of positional arguments that only JAX will call."""
    spare_inspection(named(name, function))
    return function


def with_jax_arrays(arguments: Arguments) -> Arguments:
    """Make JAX arrays of NumPy's floats, so that eager and traced dtypes agree."""

    def is_numpy_float(leaf: Leaf) -> bool:
        return isinstance(leaf, np.ndarray) and is_differentiable(leaf)

    if not any(map(is_numpy_float, jax.tree.leaves(arguments.args))):
        return arguments
    # NNX variables stay the caller's own, so that their updates are not lost.
    args = jax.tree.map(
        lambda x: jnp.asarray(x) if is_numpy_float(x) else x,
        arguments.args,
        is_leaf=is_variable,
    )
    return arguments._replace(args=args)


def guard_closure(name: str, value: Any) -> Any:
    """Refuse to differentiate a value that depends on none of the arguments."""
    tracers, skeleton = split(value, lambda x: is_tracer(x) and is_differentiable(x))
    if not tracers:
        return value
    guarded = jax.custom_jvp(lambda *values: values)

    def refuse(primals: Any, tangents: Any) -> Any:
        if not all(
            isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents
        ):
            raise closure_error(name)
        return primals, tangents

    guarded.defjvp(refuse, symbolic_zeros=True)
    return skeleton.fill(guarded(*tracers))
