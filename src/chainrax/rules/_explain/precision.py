"""The findings about changes of precision."""

from collections.abc import Iterator

import jax.numpy as jnp

from chainrax._support.jax_internals import has_rule, inner_equations
from chainrax._support.leaves import is_inexact
from chainrax.rules._explain.place import Place
from chainrax.rules._explain.report import Remark
from chainrax.rules._explain.tape import Tape


def remarks(tape: Tape) -> Iterator[Remark]:
    """Each conversion between float types through which a cotangent passes."""
    reached = [call.place for call in reversed(tape.calls) if any(call.pulled)]
    for place in {place.in_any_turn(): place for place in reached}.values():
        yield from _conversions(place)


def _conversions(place: Place) -> Iterator[Remark]:
    eqn = place.eqn
    if eqn.primitive.name == "convert_element_type":
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        is_number = before.weak_type and not before.shape
        if is_number or not (is_inexact(before) and is_inexact(after)):
            return
        if jnp.finfo(before.dtype).dtype != jnp.finfo(after.dtype).dtype:
            yield Remark(
                "precision",
                f"The precision changes from {before.dtype} to {after.dtype} in "
                f"{place.describe(turns=False)}, and the cotangent is cast back there. "
                "If that is not meant, give data, targets and parameters one dtype.",
            )
    elif not has_rule(eqn):
        for position, inner in enumerate(inner_equations(eqn)):
            yield from _conversions(Place(inner, place, position))
