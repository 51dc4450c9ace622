"""Walking a jaxpr, for the three interpreters that run one in their own way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core


def bind(
    eqn: Any, values: Sequence[Any], params: Mapping[str, Any] | None = None
) -> list[Any]:
    """Apply one equation, with its own parameters unless others are given."""
    primitive = eqn.primitive
    options = primitive.get_bind_params(eqn.params if params is None else params)
    with eqn.ctx.manager:
        out = primitive.bind(*values, **options)
    return out if primitive.multiple_results else [out]


def interpret(
    jaxpr: Any,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    step: Callable[[Any, list[Any]], Sequence[Any]],
    lift: Callable[[Any, Any], Any],
) -> list[Any]:
    """Run `step(eqn, operands)` on each equation, and return the outputs.

    `lift(value, aval)` makes an operand of a constant or a literal.
    """
    pairs = zip(jaxpr.constvars, constants, strict=True)
    known = {var: lift(value, var.aval) for var, value in pairs}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        return (
            lift(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]
        )

    for eqn in jaxpr.eqns:
        results = step(eqn, list(map(read, eqn.invars)))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
