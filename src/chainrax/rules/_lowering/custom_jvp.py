"""Lowering a function that has forward mode to `jax.custom_jvp`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from chainrax._support.jax_internals.custom_rules import call_with_jvp
from chainrax._support.jax_internals.traces import zeros_of
from chainrax._support.leaves import Leaf, is_differentiable
from chainrax.rules._errors import no_forward_mode_error
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.entry import for_jax
from chainrax.rules._lowering.linear_primitive import LinearMap, Map
from chainrax.rules._lowering.output import Output
from chainrax.rules._lowering.run_frule import run_frule, transposed
from chainrax.rules._lowering.run_rrule import forward_pass
from chainrax.rules._signature import Rule


def as_custom_jvp(
    call: Call,
    rrule: Rule | None,
    frule: Rule | None,
    operands: list[jax.Array],
    *,
    derive: bool = True,
) -> Output:
    """Call the function so that each mode uses its own rule, or else the other one.

    Without `derive`, forward mode needs an frule.
    """

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        given = [
            None if isinstance(t, SymbolicZero) or not is_differentiable(t) else t
            for t in tangents
        ]
        if all(tangent is None for tangent in given):
            output: Output = as_custom_jvp(
                call, rrule, frule, list(primals), derive=derive
            )
            changes: list[Any] = [None] * len(output.arrays)
        elif rrule is not None:
            output, changes = _by_rrule(
                call, rrule, frule, primals, given, derive=derive
            )
            output = call.spread(output, primals)
        else:
            assert frule is not None
            output, changes = run_frule(call, frule, primals, given)
        changes = [
            zero_from_primal(value, symbolic_zeros=True) if change is None else change
            for value, change in zip(output.arrays, changes, strict=True)
        ]
        marks = [zero_from_primal(mark, symbolic_zeros=True) for mark in output.marks]
        return output, Output(changes, output.rest, marks)

    return call_with_jvp(call.plain(), for_jax(f"{call.name}_rule", jvp), operands)


def _by_rrule(
    call: Call,
    rrule: Rule,
    frule: Rule | None,
    operands: Sequence[jax.Array],
    tangents: Sequence[Leaf],
    *,
    derive: bool,
) -> tuple[Output, list[Leaf]]:
    """The value, and tangents whose transpose is the pullback."""
    perturbed = [tangent is not None for tangent in tangents]
    output, pull_all, residuals = forward_pass(call, rrule, operands, perturbed)
    floats = list(map(is_differentiable, output.arrays))
    avals = tuple(jax.typeof(y).to_tangent_aval() for y in _kept(output.arrays, floats))
    name, count = call.name, len(residuals)

    def pull(stored: Sequence[jax.Array], cotangents: Sequence[Leaf]) -> list[Leaf]:
        return _kept(pull_all(stored[:count], cotangents), perturbed)

    def refuse(*_: object) -> NoReturn:
        raise no_forward_mode_error(name)

    def by_frule(stored: Sequence[jax.Array], parts: Sequence[Leaf]) -> list[Leaf]:
        assert frule is not None
        _, changes = run_frule(call, frule, stored[count:], _spread(parts, perturbed))
        return [
            zeros_of(aval) if change is None else change
            for change, aval in zip(_kept(changes, floats), avals, strict=True)
        ]

    push: Map
    if frule is not None:
        push, residuals = by_frule, [*residuals, *operands]
    else:
        push = transposed(name, pull, avals) if derive else refuse
    linear = LinearMap(name, push, pull, len(residuals), avals)
    return output, _spread(linear(*residuals, *_kept(tangents, perturbed)), floats)


def _kept(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def _spread(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]
