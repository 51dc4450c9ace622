"""Counting the cotangent of an output that all examples of a `vmap` share only once.

JAX would give that whole cotangent to each example's pullback, and sum the results. So
inside the call such an output is spread over the batch, and outside it the first
example is taken, whose pullback alone then gets the cotangent. A `vmap` may come long
after the call was traced, so two primitives do this. Without one they do nothing.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from chainrax._support.jax_internals.custom_rules import body_of
from chainrax._support.jax_internals.jaxprs import (
    Aval,
    AxisData,
    Equation,
    Jaxpr,
    inner_jaxprs,
    interpret,
)
from chainrax._support.jax_internals.traces import is_ref
from chainrax._support.leaves import Leaf, is_inexact

Arrays = Sequence[jax.Array]
Dims = Sequence[int | None]
"""For each array, the axis over which `vmap` maps, if any."""


def _sources(jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
    """For each output, the joined bits of the inputs that it surely depends on."""

    def step(eqn: Equation, operands: list[int]) -> list[int]:
        if (inner := body_of(eqn)) is not None:
            return _sources(inner, operands)
        if len(jaxpr.outvars) > 1 and inner_jaxprs(eqn):
            return [0] * len(eqn.outvars)  # A loop or a branch may keep them apart.
        return [functools.reduce(operator.or_, operands, 0)] * len(eqn.outvars)

    return interpret(jaxpr, inputs, step, lambda *_: 0)


def may_be_shared(jaxpr: Jaxpr, traced: Sequence[bool]) -> tuple[int, ...]:
    """The float outputs that may not depend on every traced input."""
    # With one traced input, any `vmap` that reaches the call maps over that one.
    if sum(traced) < 2:
        return ()
    bits = [int(flag) << index for index, flag in enumerate(traced)]
    every, found = sum(bits), _sources(jaxpr, bits)
    return tuple(
        index
        for index, var in enumerate(jaxpr.outvars)
        if is_inexact(var.aval) and found[index] != every
    )


def spread(
    arrays: Sequence[jax.Array], others: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """`arrays`, all batched if anything is, and for each a mark batched as it was."""
    count = len(arrays)
    results = _spread_p.bind(
        *arrays, *(x for x in others if not is_ref(x)), count=count
    )
    return list(results[:count]), list(results[count:])


def unspread(
    arrays: Sequence[jax.Array], marks: Sequence[jax.Array]
) -> list[jax.Array]:
    """Undo `spread`, given its marks."""
    return list(_unspread_p.bind(*arrays, *marks, count=len(arrays)))


def _in_front(axis: AxisData, value: jax.Array, dim: int | None) -> jax.Array:
    return batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis)


def _batch_spread(
    axis: AxisData, operands: Arrays, dims: Dims, *, count: int
) -> tuple[Arrays, Dims]:
    # Bound again, for any `vmap` further out.
    arrays, marks = spread(operands[:count], operands[count:])
    own = list(dims[:count])
    pairs = zip(marks, own, strict=True)
    # A mark is batched only if its array was, which is how `unspread` finds out.
    marks = [m if dim is None else _in_front(axis, m, None) for m, dim in pairs]
    mark_dims = [None if dim is None else 0 for dim in own]
    # An empty batch has no first example to take afterwards.
    if axis.size != 0 and any(dim is not None for dim in dims):
        arrays = list(map(functools.partial(_in_front, axis), arrays, own))
        own = [0] * count
    return arrays + marks, own + mark_dims


def _batch_unspread(
    axis: AxisData, operands: Arrays, dims: Dims, *, count: int
) -> tuple[Arrays, Dims]:
    arrays, own = unspread(operands[:count], operands[count:]), list(dims[:count])
    for index, dim in enumerate(dims[:count]):
        if dim is not None and dims[count + index] is None and axis.size != 0:
            arrays[index], own[index] = _first(axis, arrays[index], dim), None
    return arrays, own


def _first(axis: AxisData, value: jax.Array, dim: int) -> jax.Array:
    if not axis.explicit_mesh_axis:
        return jax.lax.index_in_dim(value, 0, dim, keepdims=False)
    # An axis that is divided among devices cannot be indexed.
    places = jax.lax.broadcasted_iota(
        "int32", value.shape, dim, out_sharding=jax.typeof(value).sharding
    )
    return jnp.where(places == 0, value, 0).sum(dim)


def _identity(name: str, batch: Callable[..., Any], *, marks: bool) -> core.Primitive:
    """A primitive that returns its first `count` operands, and perhaps their marks."""

    def evaluate(*operands: jax.Array, count: int) -> list[jax.Array]:
        return [*operands[:count], *[jnp.bool(False)] * (count * marks)]

    def types(*avals: Aval, count: int) -> list[Aval]:
        return [*avals[:count], *[jax.typeof(False)] * (count * marks)]

    # Tangents go past it: a vmap around the derivative has tangents that differ.
    def jvp(
        operands: Arrays, tangents: Sequence[Leaf], *, count: int
    ) -> tuple[Arrays, list[Leaf]]:
        results = primitive.bind(*operands, count=count)
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[count:]]
        return results, [*tangents[:count], *zeros]

    def transpose(
        cotangents: Sequence[Leaf], *operands: Leaf, count: int
    ) -> list[Leaf]:
        return [
            cotangents[index] if index < count and ad.is_undefined_primal(x) else None
            for index, x in enumerate(operands)
        ]

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


_spread_p = _identity("chainrax_spread", _batch_spread, marks=True)
_unspread_p = _identity("chainrax_unspread", _batch_unspread, marks=False)
