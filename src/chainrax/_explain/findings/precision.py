"""The findings about changes of precision."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from chainrax._explain.place import Place
from chainrax._explain.report import Remark, likewise
from chainrax._explain.tape import Tape
from chainrax._support.jax_internals.custom_rules import has_rule
from chainrax._support.jax_internals.jaxprs import inner_equations
from chainrax._support.leaves import is_inexact


class Cast(NamedTuple):
    """A tangent that a rule gave in another dtype than its primal's."""

    rule: str
    path: str
    found: np.dtype
    expected: np.dtype


def remarks(tape: Tape | None, casts: Sequence[Cast]) -> Iterator[Remark]:
    """One finding for all casts in rules, and one for each pair of float types.

    A mixed-precision model converts in every layer, and that would bury all else.
    """
    if casts:
        first = casts[0]
        others = dict.fromkeys(f"the rule of {cast.rule}" for cast in casts)
        yield Remark(
            "precision",
            f"The precision changes in the rule of {first.rule}: its tangent for "
            f"{first.path} is {first.found}, and was cast to {first.expected}."
            + likewise(list(others)[1:]),
        )
    by_types: dict[tuple[np.dtype, np.dtype], dict[str, Place]] = {}
    for before, after, place in reversed(_changes(tape)) if tape else ():
        by_types.setdefault((before, after), {}).setdefault(place.briefly(), place)
    for (before, after), places in by_types.items():
        line, *earlier = places
        last = places[line].describe(turns=False)
        yield Remark(
            "precision",
            f"The precision changes from {before} to {after} in {last}, and the "
            f"cotangent is cast back there.{likewise(earlier)} If that is not meant, "
            "give data, targets and parameters one dtype.",
        )


def _changes(tape: Tape) -> list[tuple[np.dtype, np.dtype, Place]]:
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
    return [(before, after, place) for (_, before, after), place in found]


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
