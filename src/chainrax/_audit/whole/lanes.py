"""Running a function at a point and at two neighbours at once, with probes.

The three runs go in step, through every turn of every loop. That is how a neighbour
can be given the value that a `stop_gradient` has at the point itself.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from chainrax._audit.recording.selection import Selection
from chainrax._audit.whole.operations import (
    Operation,
    equations_in,
    is_hand_written,
    is_watched,
    operation_at,
)
from chainrax._audit.whole.probe import Knobs, Lanes, Probe
from chainrax._audit.whole.readings import Station, Tally
from chainrax._explain.place import Place
from chainrax._support.jax_internals import custom_rules, jaxprs
from chainrax._support.jax_internals.jaxprs import Equation, Jaxpr
from chainrax._support.leaves import is_inexact
from chainrax.check._kinds import Definition


class Probed:
    """A jaxpr as a function of `Lanes`.

    Args:
        everything: Whether to watch plain JAX too, and not only what is hand-written.

    Attributes:
        owners: The hand-written derivatives, each with its number for `Knobs.focus`.
        has_holds: Whether a moving value meets a `stop_gradient`.
    """

    def __init__(
        self, jaxpr: Jaxpr, selection: Selection, tally: Tally, *, everything: bool
    ) -> None:
        self._jaxpr, self._selection, self._tally = jaxpr, selection, tally
        self._is_watched = functools.partial(is_watched, everything=everything)
        self._operations: dict[Place, Operation] = {}
        self.owners: dict[Definition, int] = {}
        self.has_holds = False

    def __call__(self, inputs: Sequence[Lanes], knobs: Knobs) -> list[Lanes]:
        self._knobs, self._in_rule = knobs, False
        results = self._run(None, self._jaxpr, *self._probe(None, False, inputs))
        return self._probe(None, True, results)

    def _probe(
        self, operation: Operation | None, is_after: bool, values: Sequence[Lanes]
    ) -> list[Lanes]:
        number = -1
        if operation and operation.owner and operation.is_judged:
            number = self.owners.setdefault(operation.owner, len(self.owners))
        return Probe(Station(operation, is_after), number, self._tally)(
            values, self._knobs
        )

    def _operation(self, place: Place) -> Operation:
        """JAX may trace a loop's body twice, which must not make two of each."""
        if place not in self._operations:
            self._operations[place] = operation_at(place, self._selection)
        return self._operations[place]

    def _run(self, outer: Place | None, jaxpr: Jaxpr, *inputs: Lanes) -> list[Lanes]:
        positions = itertools.count()

        def step(eqn: Equation, values: list[Lanes]) -> list[Lanes]:
            return self._step(Place(eqn, outer, next(positions)), values)

        return jaxprs.interpret(jaxpr, inputs, step, lambda value, _: Lanes(value))

    def _step(self, place: Place, values: list[Lanes]) -> list[Lanes]:
        eqn = place.eqn
        if not eqn.outvars:
            return []  # The program's prints, and our own taps.
        if all(value.up is None for value in values):
            return list(map(Lanes, jaxprs.bind(eqn, [x.base for x in values])))
        if eqn.primitive.name == "stop_gradient":
            self.has_holds = True
            return [x.held(self._knobs.holds) for x in _apart(eqn, values)]
        if not is_hand_written(eqn):
            if (body := jaxprs.called_jaxpr(eqn)) is not None:
                return self._run(place, body, *values)
            if eqn.primitive.name == "while" or jaxprs.is_control_flow(eqn):
                return self._control_flow(place, values)
        if self._in_rule or not self._is_watched(eqn):
            return _apart(eqn, values)
        operation = self._operation(place)
        values = self._probe(operation, False, values)
        has_rule = custom_rules.has_rule(eqn)
        results = self._rule(place, values) if has_rule else _apart(eqn, values)
        return self._probe(operation, True, results)

    def _rule(self, place: Place, values: list[Lanes]) -> list[Lanes]:
        """The base runs the rule. The neighbours run the function, with its holds."""
        results = jaxprs.bind(place.eqn, [value.base for value in values])
        plain = [x._replace(base=jax.lax.stop_gradient(x.base)) for x in values]
        self._in_rule = True
        try:
            references = self._run(place, custom_rules.body_of(place.eqn), *plain)
        finally:
            self._in_rule = False

        def aligned(result: Any, reference: Lanes) -> Lanes:
            """A rule's own value may differ a little from that of its function."""
            reference = reference.filled()
            if not is_inexact(jax.typeof(result)):
                return reference._replace(base=result)
            offset = jax.lax.stop_gradient(result) - reference.base
            offset = jnp.where(jnp.isfinite(offset), offset, 0)
            return Lanes(result, reference.up + offset, reference.down + offset)

        return list(map(aligned, results, references))

    def _control_flow(self, place: Place, values: list[Lanes]) -> list[Lanes]:
        eqn, name = place.eqn, place.eqn.primitive.name
        is_plain = not any(
            inner.primitive.name == "stop_gradient"
            or (not self._in_rule and self._is_watched(inner))
            for inner in (eqn, *equations_in(eqn))
        )
        if is_plain:
            return _apart(eqn, values)
        if name == "while":
            return self._while(place, values)
        branches = itertools.count()

        def run(body: Jaxpr, *inputs: Lanes) -> list[Lanes]:
            branch = next(branches) if name == "cond" else None
            inner = Place(eqn, place.outer, place.position, branch=branch)
            return [x.filled() for x in self._run(inner, body, *inputs)]

        if name == "cond":
            results = jaxprs.rerun_control_flow(eqn, [values[0].base, *values[1:]], run)
            return self._own_branches(place, values, results)
        if name == "scan":
            constants, carry, scanned = jaxprs.scan_operands(eqn, values)
            values = [*constants, *(x.filled() for x in carry), *scanned]
        return jaxprs.rerun_control_flow(eqn, values, run)

    def _own_branches(
        self, place: Place, values: list[Lanes], results: list[Lanes]
    ) -> list[Lanes]:
        """A neighbour may take another branch, which is how a special case shows."""
        index = values[0]
        if index.up is None:
            return results
        is_watched = not self._in_rule and self._is_watched(place.eqn)
        if is_watched:
            results = self._probe(self._operation(place), False, results)
        for lane in ("up", "down"):
            own = jaxprs.bind(place.eqn, [getattr(x.filled(), lane) for x in values])
            agrees = getattr(index, lane) == index.base
            results = [
                x._replace(**{lane: jax.lax.select(agrees, getattr(x, lane), other)})
                for x, other in zip(results, own, strict=True)
            ]
        return (
            self._probe(self._operation(place), True, results)
            if is_watched
            else results
        )

    def _while(self, place: Place, values: list[Lanes]) -> list[Lanes]:
        """The neighbours take as many turns as the point does."""
        (test, tested), (body, constants), start = jaxprs.while_parts(place.eqn, values)

        def flag(state: list[Lanes]) -> jax.Array:
            return jaxprs.evaluate(test, [x.base for x in (*tested, *state)])[0]

        def turn(state: list[Lanes]) -> list[Lanes]:
            new = [x.filled() for x in self._run(place, body, *constants, *state)]
            if not jnp.ndim(goes_on := flag(state)):
                return new

            def advance(new: jax.Array, old: jax.Array) -> jax.Array:
                """Under vmap, members that have finished stand still."""
                axes = range(goes_on.ndim, new.ndim)
                return jnp.where(jnp.expand_dims(goes_on, axes), new, old)

            return jax.tree.map(advance, new, state)

        start = [value.filled() for value in start]
        return jax.lax.while_loop(lambda state: jnp.any(flag(state)), turn, start)


def _apart(eqn: Equation, values: Sequence[Lanes]) -> list[Lanes]:
    """Apply an equation to each lane."""
    lanes = zip(*(value.filled() for value in values), strict=True)
    results = [jaxprs.bind(eqn, operands) for operands in lanes]
    return [Lanes(*result) for result in zip(*results, strict=True)]
