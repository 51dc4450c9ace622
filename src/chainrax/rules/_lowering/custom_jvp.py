"""Lowering a function that has forward mode to `jax.custom_jvp`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from chainrax._support.jax_internals import zeros_of
from chainrax._support.leaves import Leaf, is_differentiable
from chainrax.rules._errors import MissingDerivativeError
from chainrax.rules._lowering.call import Call, Output
from chainrax.rules._lowering.linear_primitive import LinearMap
from chainrax.rules._lowering.run_frule import run_frule, transposed
from chainrax.rules._lowering.run_rrule import Pull, RruleRun
from chainrax.rules._signature import Rule


def as_custom_jvp(
    call: Call, rrule: Rule | None, frule: Rule | None, operands: list[jax.Array]
) -> Output:
    """Call the function so that each mode uses its own rule, or else the other one."""

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        given = [
            None if isinstance(t, SymbolicZero) or not is_differentiable(t) else t
            for t in tangents
        ]
        if all(tangent is None for tangent in given):
            output: Output = as_custom_jvp(call, rrule, frule, list(primals))
            changes: list[Any] = [None] * len(output.arrays)
        elif rrule is not None:
            output, changes = _both_modes(call, rrule, frule, primals, given)
        else:
            assert frule is not None
            output, changes = run_frule(call, frule, primals, given)
        changes = [
            zero_from_primal(value, symbolic_zeros=True) if change is None else change
            for value, change in zip(output.arrays, changes, strict=True)
        ]
        return output, Output(changes, output.rest)

    function: Any = jax.custom_jvp(call.plain())
    jvp.__name__ = jvp.__qualname__ = f"{call.name}_rule"
    function.defjvp(jvp, symbolic_zeros=True)
    return function(*operands)


def _both_modes(
    call: Call,
    rrule: Rule,
    frule: Rule | None,
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
) -> tuple[Output, list[Leaf]]:
    perturbed = [tangent is not None for tangent in tangents]
    run = RruleRun(call, rrule, operands, perturbed)
    try:
        pull_all, residuals = run.capture()
    except MissingDerivativeError as error:
        # The frule may have this derivative.
        pull_all, residuals = _raising(str(error), error.path), []
    floats = [is_differentiable(value) for value in run.output.arrays]
    avals = tuple(
        jax.typeof(y).to_tangent_aval() for y in _kept(run.output.arrays, floats)
    )
    count = len(residuals)

    def pull(stored: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[Any]:
        return _kept(pull_all(stored[:count], cotangents), perturbed)

    def push(stored: Sequence[jax.Array], parts: Sequence[Any]) -> list[Any]:
        assert frule is not None
        _, changes = run_frule(call, frule, stored[count:], _spread(parts, perturbed))
        return [
            zeros_of(aval) if change is None else change
            for change, aval in zip(_kept(changes, floats), avals, strict=True)
        ]

    if frule is None:
        linear = LinearMap(
            call.name, transposed(call.name, pull, avals), pull, count, avals
        )
    else:
        residuals = [*residuals, *operands]
        linear = LinearMap(call.name, push, pull, len(residuals), avals)
    return run.output, _spread(linear(*residuals, *_kept(tangents, perturbed)), floats)


def _raising(message: str, path: str) -> Pull:
    def pull(residuals: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[Any]:
        raise MissingDerivativeError(message, path=path)

    return pull


def _kept(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def _spread(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]
