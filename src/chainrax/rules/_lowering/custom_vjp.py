"""Lowering a function that has only an rrule to `jax.custom_vjp`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from chainrax._support.jax_internals.custom_rules import shares_residual_layout
from chainrax._support.jax_internals.traces import is_eager, is_ref, is_tracer
from chainrax._support.leaves import Leaf
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.custom_jvp import as_custom_jvp
from chainrax.rules._lowering.entry import for_jax
from chainrax.rules._lowering.output import Output
from chainrax.rules._lowering.run_rrule import forward_pass
from chainrax.rules._signature import Rule


def as_custom_vjp(call: Call, rule: Rule, operands: list[jax.Array]) -> Output:
    """Call the function so that reverse mode uses `rule`.

    With thunks, the residuals depend on which operands are differentiated. Where JAX
    cannot keep those cases apart, a `custom_jvp` stands in front: each of its
    derivatives is a jaxpr of its own. Such a JAX drops a `custom_jvp` in a second
    derivative through `scan`, and then meets the `custom_vjp` behind it.
    """
    # With symbolic zeros, a traced custom_vjp cannot keep a Ref among its residuals.
    has_ref = not is_eager() and any(map(is_ref, operands))
    if not (has_ref or shares_residual_layout(operands)):
        return _custom_vjp(call, rule, serves_all=False)(*operands)
    behind = _custom_vjp(call, rule, serves_all=True)
    primal = for_jax(call.name, lambda *values: behind(*values))
    return as_custom_jvp(call, rule, None, operands, primal=primal)


def _custom_vjp(call: Call, rule: Rule, *, serves_all: bool) -> Callable[..., Output]:
    def forward(*primals: Any) -> tuple[Output, Partial]:
        values, perturbed = [p.value for p in primals], [p.perturbed for p in primals]
        output, pull, residuals = forward_pass(
            call, rule, values, perturbed, serves_all=serves_all
        )
        return call.spread(output, values), Partial(pull, residuals)

    function = jax.custom_vjp(call.plain())
    function.defvjp(
        for_jax(f"{call.name}_rrule", forward), _backward, symbolic_zeros=True
    )
    return function


def _backward(pull: Partial, cotangents: Output) -> tuple[Leaf, ...]:
    floats = [
        ct
        for ct in cotangents.arrays
        if jnp.issubdtype(getattr(ct, "dtype", type(ct)), jnp.inexact)
    ]
    return tuple(pull(list(map(_array_or_none, floats))))


for_jax("pullback", _backward)


def _array_or_none(cotangent: Leaf) -> jax.Array | None:
    if isinstance(cotangent, SymbolicZero):
        return None
    return cotangent if is_tracer(cotangent) else jnp.asarray(cotangent)
