"""Running a jaxpr so that the zero of an unused input makes no NaN of an infinity."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals import (
    Equation,
    Jaxpr,
    bind,
    called_jaxpr,
    interpret,
    zeros_of,
)
from chainrax._support.leaves import is_differentiable

# Which inputs a value comes from, as bits.
_FIXED, _UNUSED, _USED = 0, 1, 2
_ZERO: Any = object()

_ZERO_IF_ANY = {"mul", "dot_general", "conv_general_dilated"}
_ZERO_IF_FIRST = {
    *("div", "neg", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze"),
    *("transpose", "reduce_sum", "slice", "rev", "real", "imag", "conj", "pvary"),
}


class _Traced(NamedTuple):
    """An array or `_ZERO`, and which inputs it comes from."""

    value: Any
    source: int


def run_with_zeros(
    jaxpr: Jaxpr, captured: Sequence[jax.Array], inputs: Sequence[Any]
) -> list[Any]:
    """Evaluate a jaxpr of captured arrays and then inputs, of which some are None."""
    operands = list(map(_fixed, captured))
    operands += [
        _Traced(_ZERO, _UNUSED) if x is None else _Traced(x, _USED) for x in inputs
    ]
    results = interpret(jaxpr, operands, _step, _fixed)
    pairs = zip(results, jaxpr.outvars, strict=True)
    return [_as_array(value, source, var) for (value, source), var in pairs]


def _fixed(value: Any, aval: Any = None) -> _Traced:
    return _Traced(value, _FIXED)


def _as_array(value: Any, source: int, var: Any) -> Any:
    """A plain array, without the NaNs that zero times infinity has made."""
    if value is _ZERO:
        return zeros_of(var.aval)
    if source == _UNUSED and is_differentiable(value):
        return jax.lax.select(jnp.isnan(value), jnp.zeros_like(value), value)
    return value


def _step(eqn: Equation, operands: list[_Traced]) -> list[_Traced]:
    name, zero = eqn.primitive.name, [x.value is _ZERO for x in operands]
    if (
        (name in _ZERO_IF_ANY and any(zero))
        or (name in _ZERO_IF_FIRST and zero[0])
        or (name in ("add", "add_any", "sub") and all(zero))
    ):
        return [_Traced(_ZERO, _UNUSED)]
    sources = [operand.source for operand in operands]
    if _UNUSED in sources and (inner := called_jaxpr(eqn)) is not None:
        return interpret(inner, operands, _step, _fixed)
    joint = functools.reduce(operator.or_, sources, _FIXED)
    values = [
        _as_array(value, source if joint & _USED else _FIXED, var)
        for (value, source), var in zip(operands, eqn.invars, strict=True)
    ]
    return [_Traced(value, joint) for value in bind(eqn, values)]
