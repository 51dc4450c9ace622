"""Lowering a function that has only an rrule to `jax.custom_vjp`."""

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.tree_util import Partial

from chainrax._support.jax_internals.custom_rules import (
    custom_vjp,
    custom_vjp_is_exact,
)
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

    With thunks, the residuals depend on which operands are differentiated. Where a
    `custom_vjp` would not be told, or could not keep those cases apart, a `custom_jvp`
    that refuses forward mode takes its place.
    """
    # With symbolic zeros, a traced custom_vjp cannot keep a Ref among its residuals.
    has_ref = not is_eager() and any(map(is_ref, operands))
    if has_ref or not custom_vjp_is_exact(operands):
        return as_custom_jvp(call, rule, None, operands, derive=False)

    def forward(*primals: CustomVJPPrimal) -> tuple[Output, Partial]:
        values, perturbed = [p.value for p in primals], [p.perturbed for p in primals]
        output, pull, residuals = forward_pass(call, rule, values, perturbed)
        return call.spread(output, values), Partial(pull, residuals)

    function = custom_vjp(call.plain())
    function.defvjp(
        for_jax(f"{call.name}_rrule", forward), _backward, symbolic_zeros=True
    )
    return function(*operands)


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
