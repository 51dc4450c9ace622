"""The findings about changes of precision."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from chainrax._explain.place import Place
from chainrax._explain.report import Remark
from chainrax._explain.tape import Tape
from chainrax._support.jax_internals.custom_rules import has_rule
from chainrax._support.jax_internals.jaxprs import inner_equations
from chainrax._support.leaves import is_inexact


def remarks(tape: Tape) -> Iterator[Remark]:
    """Each conversion between float types through which a cotangent passes.

    Left out is a line that widens and then narrows again, as `sum` does in bfloat16.
    """
    reached = {c.place.in_any_turn(): c.place for c in tape.calls if any(c.pulled)}
    found: list[tuple[tuple[str, np.dtype, np.dtype], Place]] = []
    for place in (inner for outer in reached.values() for inner in _conversions(outer)):
        before, after = place.eqn.invars[0].aval.dtype, place.eqn.outvars[0].aval.dtype
        line = place.location(turns=False)
        widened = [i for i, (c, _) in enumerate(found) if c == (line, after, before)]
        if widened and after.itemsize < before.itemsize:
            del found[widened[-1]]
        else:
            found.append(((line, before, after), place))
    for (_, before, after), place in reversed(found):
        yield Remark(
            "precision",
            f"The precision changes from {before} to {after} in "
            f"{place.describe(turns=False)}, and the cotangent is cast back there. "
            "If that is not meant, give data, targets and parameters one dtype.",
        )


def _conversions(place: Place) -> Iterator[Place]:
    eqn = place.eqn
    if eqn.primitive.name == "convert_element_type":
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        is_number = before.weak_type and not before.shape
        if is_number or not (is_inexact(before) and is_inexact(after)):
            return
        if jnp.finfo(before.dtype).dtype != jnp.finfo(after.dtype).dtype:
            yield place
    elif not has_rule(eqn):
        for position, inner in enumerate(inner_equations(eqn)):
            yield from _conversions(Place(inner, place, position))
