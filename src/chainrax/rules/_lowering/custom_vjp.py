"""Lowering a function that has only an rrule to `jax.custom_vjp`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from chainrax.rules._lowering.call import Call, Output
from chainrax.rules._lowering.run_rrule import Pull, RruleRun
from chainrax.rules._signature import Rule

_SPARE_SLOTS = 8


def as_custom_vjp(call: Call, rule: Rule, operands: list[jax.Array]) -> Output:
    """Call the function so that reverse mode uses `rule`."""
    variants, returned = _Variants(call, rule), False

    def forward(*primals: Any) -> tuple[Output, Partial]:
        values, perturbed = [p.value for p in primals], [p.perturbed for p in primals]
        run = RruleRun(call, rule, values, perturbed)
        pull, residuals = run.capture()
        if run.selects and returned:
            return run.output, variants.pack(pull, residuals, values, perturbed)
        return run.output, Partial(pull, residuals)

    function = jax.custom_vjp(call.plain())
    forward.__name__ = forward.__qualname__ = f"{call.name}_rrule"
    function.defvjp(forward, _backward, symbolic_zeros=True)
    output, returned = function(*operands), True
    return output


def _backward(pull: Partial, cotangents: Output) -> tuple[Any, ...]:
    floats = [
        None if isinstance(cotangent, SymbolicZero) else jnp.asarray(cotangent)
        for cotangent in cotangents.arrays
        if jnp.issubdtype(getattr(cotangent, "dtype", type(cotangent)), jnp.inexact)
    ]
    return tuple(pull(floats))


class _Variants:
    """Pullbacks of one call that differ by which operands are differentiated.

    A call inside `jit` or `scan` is differentiated after it has returned, perhaps for
    several sets of operands. JAX remembers the residuals' structure only for the last
    of them, so all must share one: the operands, a fixed number of slots, and an
    empty array whose shape says which pullback is meant.
    """

    def __init__(self, call: Call, rule: Rule) -> None:
        self._call, self._rule = call, rule
        self._pulls: list[tuple[Pull, list[int]]] = []
        self._slots: int | None = None

    def pack(
        self,
        pull: Pull,
        residuals: list[jax.Array],
        operands: list[jax.Array],
        perturbed: list[bool],
    ) -> Partial:
        is_operand = {id(operand) for operand in operands}
        own = [residual for residual in residuals if id(residual) not in is_operand]
        if self._slots is None:
            self._slots = len(own) + _SPARE_SLOTS
        if len(own) > self._slots:
            pull, residuals, own = self._recomputing(perturbed), operands, []
        stored = [*operands, *own]
        places = {id(value): index for index, value in enumerate(stored)}
        self._pulls.append((pull, [places[id(value)] for value in residuals]))
        stored += [jnp.zeros(0) for _ in range(self._slots - len(own))]
        return Partial(self._pull, jnp.zeros((0, len(self._pulls))), stored)

    def _pull(
        self, tag: Any, stored: list[jax.Array], cotangents: list[Any]
    ) -> list[Any]:
        pull, places = self._pulls[tag.shape[-1] - 1]
        return pull([stored[place] for place in places], cotangents)

    def _recomputing(self, perturbed: list[bool]) -> Pull:
        def pull(operands: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[Any]:
            run = RruleRun(self._call, self._rule, operands, perturbed)
            fresh, residuals = run.capture()
            return fresh(residuals, cotangents)

        return pull
