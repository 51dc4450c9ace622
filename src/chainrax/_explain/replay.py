"""Both passes of a traced function, run one operation at a time onto a tape.

Calls, branches and short scans are opened. Long loops and hand-written rules run in
one piece, unless an earlier replay has found a fault in them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from chainrax._explain.place import Place
from chainrax._explain.steps import Recorder
from chainrax._explain.subject import Subject
from chainrax._explain.tape import Node, Pull, Run, Segment, Tape
from chainrax._support.jax_internals.custom_rules import (
    body_of,
    custom_vjp,
    has_rule,
    keeping_pullback_lines,
)
from chainrax._support.jax_internals.jaxprs import (
    Equation,
    Jaxpr,
    bind,
    called_jaxpr,
    evaluate,
    inner_jaxprs,
    interpret,
    scan_operands,
    while_parts,
)
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import is_inexact, replaced, zeros_like

# A replayed operation takes a fraction of a millisecond, and its values are kept.
_SHORT_SCAN = 128
_MOST_OPERATIONS = 10_000

Compiled: TypeAlias = Callable[..., list[Any]]


@dataclasses.dataclass(frozen=True)
class _Alike:
    """An equation, equal to all that do the same, so that they share a compilation."""

    key: Hashable
    eqn: Equation = dataclasses.field(compare=False)

    @classmethod
    def of(cls, eqn: Equation) -> Self:
        return cls((eqn.primitive, eqn.ctx, *eqn.params.items()), eqn)


# Compiling is most of a replay's time, and one seldom explains a model only once.
@functools.lru_cache(maxsize=1024)
def _compiled_pull(alike: _Alike) -> Pull:
    run = functools.partial(bind, alike.eqn)
    return jax.jit(functools.partial(_pull, run), static_argnums=2)


class Replay:
    """One replay. Call `forward`, and then `backward`.

    Attributes:
        errors: The calls whose pullbacks raised, each with its error.
    """

    def __init__(
        self,
        opened: Collection[Place],
        compiled: dict[Hashable, Compiled],
        recorder: Recorder,
    ) -> None:
        self.tape = Tape()
        self.errors: list[tuple[Place, Exception]] = []
        self._opened, self._compiled = opened, compiled
        self._recorder = recorder
        self._handed_on: list[Node] = []

    def forward(self, subject: Subject) -> None:
        """Run the function."""
        give = self.tape.give
        inputs = [give(x, path, varies=True) for path, x in subject.point.items()]
        inputs += [give(x, path) for path, x in subject.data.items()]
        self.tape.results = self._run(subject.jaxpr, inputs, None)

    def _run(self, jaxpr: Jaxpr, inputs: list[Node], outer: Place | None) -> list[Node]:
        positions = itertools.count()
        return interpret(
            jaxpr,
            inputs,
            lambda eqn, nodes: self._step(Place(eqn, outer, next(positions)), nodes),
            lambda value, _: self.tape.give(value),
        )

    def _step(self, place: Place, inputs: list[Node]) -> list[Node]:
        eqn, primitive = place.eqn, place.eqn.primitive.name
        if not eqn.outvars:  # Only an effect, such as a print, which has happened.
            return []
        if (body := called_jaxpr(eqn)) is not None:
            return self._run(body, inputs, place)
        if primitive == "cond":
            # The values are concrete, so only the branch that is taken need run.
            branch = int(inputs[0].value)
            taken = dataclasses.replace(place, branch=branch)
            outputs = self._run(eqn.params["branches"][branch], inputs[1:], taken)
            self._handed_on += outputs
            return outputs
        is_asked_for = place in self._opened
        if primitive == "scan" and (is_asked_for or self._opens_unasked(place)):
            return self._scan(place, inputs)
        if primitive == "while" and is_asked_for:
            return self._while(place, inputs)

        run = functools.partial(bind, eqn)
        pull: Pull
        if has_rule(eqn):
            # A pullback may need concrete values, so it is not compiled.
            options = keeping_pullback_lines(eqn)
            pull = functools.partial(_pull, functools.partial(run, params=options))
            if is_asked_for:
                return self._inside_rule(place, pull, inputs)
        elif inner_jaxprs(eqn) or "callback" in primitive or "chainrax" in primitive:
            # These may run rules or hold arrays, so no later `explain` shares them.
            key = _Alike.of(eqn)
            pull = self._compile(key, functools.partial(_pull, run), static_argnums=2)
        else:
            pull = _compiled_pull(_Alike.of(eqn))
        is_closed = has_rule(eqn) or primitive in ("scan", "while")
        return self._apply(place, run, pull, inputs, is_closed)

    def _opens_unasked(self, loop: Place) -> bool:
        is_short = 0 < loop.eqn.params.get("length", 0) <= _SHORT_SCAN
        return is_short and len(self.tape.operations) < _MOST_OPERATIONS

    def _compile(self, key: Hashable, function: Compiled, **how: Any) -> Compiled:
        if key not in self._compiled:
            self._compiled[key] = jax.jit(self._recorder.watching(function), **how)
        return self._compiled[key]

    def _apply(
        self,
        place: Place,
        run: Run,
        pull: Pull,
        inputs: list[Node],
        is_closed: bool = False,
    ) -> list[Node]:
        outputs = self.tape.record(place, run, inputs, is_closed=is_closed)
        return self._differentiable(Segment(place, pull, inputs, outputs, is_closed))

    def _differentiable(self, call: Segment) -> list[Node]:
        if any(node.varies for node in call.inputs):
            # A cut is kept too, so that a zero gradient can be put down to it.
            self.tape.calls.append(call)
            for node in call.outputs:
                is_cut = call.place.name == "stop_gradient"
                node.varies = is_inexact(node.value) and not is_cut
        return call.outputs

    def _inside_rule(self, place: Place, pull: Pull, inputs: list[Node]) -> list[Node]:
        """Record the function's body, but differentiate it by its rule."""
        body = body_of(place.eqn)
        # Copies do not vary, so nothing in the body is differentiated.
        constants = self.tape.record(place, list, inputs)
        outputs = self.tape.record(place, list, self._run(body, constants, place))
        return self._differentiable(
            Segment(place, pull, inputs, outputs, is_closed=True)
        )

    def _turn(
        self, loop: Place, turn: int, body: Jaxpr, inputs: list[Node]
    ) -> list[Node]:
        place = dataclasses.replace(loop, turn=turn)
        if place in self._opened or self._opens_unasked(loop):
            return self._run(body, inputs, place)
        run = self._compile(body, functools.partial(evaluate, body))
        pull = self._compile(run, functools.partial(_pull, run), static_argnums=2)
        return self._apply(place, run, pull, inputs, is_closed=True)

    def _scan(self, place: Place, inputs: list[Node]) -> list[Node]:
        options = place.eqn.params
        constants, carry, scanned = scan_operands(place.eqn, inputs)
        # A node for each row lets a fault be traced to its turn.
        rows = [self._apply(place, _unstack, _pull_unstack, [x]) for x in scanned]
        turns, stacked = range(options["length"]), {}
        for turn in reversed(turns) if options["reverse"] else turns:
            operands = [*constants, *carry, *(row[turn] for row in rows)]
            outputs = self._turn(place, turn, options["jaxpr"], operands)
            carry, stacked[turn] = outputs[: len(carry)], outputs[len(carry) :]
            self._handed_on += carry
        columns = zip(*(stacked[turn] for turn in turns), strict=True)
        return carry + [
            self._apply(place, _stack, _pull_stack, list(column))[0]
            for column in columns
        ]

    def _while(self, place: Place, inputs: list[Node]) -> list[Node]:
        (test, of_test), (body, of_body), carry = while_parts(place.eqn, inputs)
        run_test = self._compile(test, functools.partial(evaluate, test))
        for turn in itertools.count():
            (goes_on,) = run_test([node.value for node in of_test + carry])
            if not goes_on.any():
                break
            moved = self._turn(place, turn, body, of_body + carry)
            if not goes_on.all():  # Under vmap, some have finished.
                keep = functools.partial(_keep_finished, goes_on)
                pairs = zip(moved, carry, strict=True)
                moved = [self.tape.record(place, keep, pair)[0] for pair in pairs]
            carry = moved
        return carry

    def backward(
        self, fill_zeros: bool, after_pullback: Callable[[Segment], None] | None
    ) -> None:
        """Pull a cotangent of ones back from each result.

        Args:
            fill_zeros: Give zeros to the unused outputs of turns and branches, as JAX
                may. Unlike no cotangent, a zero makes a NaN of an infinity.
            after_pullback: Is told of each call as soon as its pullback has run.
        """
        tape = self.tape
        tape.is_backward = True
        for node in filter(lambda node: node.varies, dict.fromkeys(tape.results)):
            # A value that is returned twice gets the cotangent twice.
            times = tape.results.count(node)
            node.cotangent = tape.give(jnp.full_like(node.value, times))
        for node in self._handed_on if fill_zeros else ():
            if node.varies and node.cotangent is None:
                node.cotangent = tape.give(zeros_like(node.value))
        for call in tape.calls[::-1]:
            call.received = [n.cotangent for n in call.outputs if n.cotangent]
            if not call.received:
                continue
            try:
                call.pulled = self._pull_back(call)
            except Exception as error:
                # Going on still finds the faults that lie elsewhere.
                self.errors.append((call.place, error))
                continue
            if after_pullback:
                after_pullback(call)
            for node, part in zip(call.inputs, call.pulled, strict=True):
                if part and node.cotangent:
                    (part,) = tape.record(call.place, _add, [node.cotangent, part])
                node.cotangent = part or node.cotangent

    def _pull_back(self, call: Segment) -> list[Node | None]:
        count, varying = len(call.inputs), tuple(n.varies for n in call.inputs)
        reached = [i for i, node in enumerate(call.outputs) if node.cotangent]

        def pull(values: Sequence[jax.Array]) -> Sequence[jax.Array | None]:
            cotangents = replaced([None] * len(call.outputs), reached, values[count:])
            return list(call.pull(list(values[:count]), cotangents, varying))

        inputs = call.inputs + call.received
        values = [node.value for node in inputs]
        place, is_closed = call.place, call.is_closed
        # Traced and replayed, a pullback can be blamed line by line.
        if has_rule(place.eqn) and place in self._opened:
            try:
                jaxpr, shapes = jax.make_jaxpr(pull, return_shape=True)(values)
            except NEEDS_VALUES:
                is_closed = False
            else:
                inside = dataclasses.replace(place, in_pullback=True)
                nodes = self._run(jaxpr, inputs, inside)
                return jax.tree.unflatten(jax.tree.structure(shapes), nodes)
        pulled, structure = jax.tree.flatten(pull(values))
        nodes = self.tape.record(
            place,
            lambda values: jax.tree.leaves(pull(values)),
            inputs,
            pulled,
            is_closed=is_closed,
            derivative_of=call,
        )
        return jax.tree.unflatten(structure, nodes)


def _pull(
    run: Run,
    inputs: Sequence[jax.Array],
    cotangents: Sequence[jax.Array | None],
    varying: tuple[bool, ...],
) -> list[jax.Array | None]:
    """JAX's pullback of `run`, with None where `jax.vjp` would make up zeros."""
    moving = [index for index, varies in enumerate(varying) if varies]
    is_reached = [False] * len(moving)

    def note_zeros(_: None, parts: Sequence[Any]) -> tuple[Any, ...]:
        is_reached[:] = [not isinstance(part, SymbolicZero) for part in parts]
        return tuple(p if r else None for p, r in zip(parts, is_reached, strict=True))

    # Only a rule is told which of its cotangents are symbolic zeros.
    probe = custom_vjp(lambda *values: values)
    probe.defvjp(
        lambda *values: (tuple(x.value for x in values), None),
        note_zeros,
        symbolic_zeros=True,
    )

    def used_outputs(*values: jax.Array) -> list[jax.Array]:
        outputs = run(replaced(inputs, moving, probe(*values)))
        return [y for y, ct in zip(outputs, cotangents, strict=True) if ct is not None]

    _, pull = jax.vjp(used_outputs, *(inputs[index] for index in moving))
    pulled = zip(pull(jax.tree.leaves(cotangents)), is_reached, strict=True)
    parts = [part if reached else None for part, reached in pulled]
    return replaced([None] * len(inputs), moving, parts)


def _add(terms: Sequence[jax.Array]) -> list[jax.Array]:
    return [terms[0] + terms[1]]


def _stack(rows: Sequence[jax.Array]) -> list[jax.Array]:
    # XLA takes seconds to compile one operation with thousands of operands.
    starts = range(0, len(rows), _SHORT_SCAN)
    return [jnp.concatenate([jnp.stack(rows[i : i + _SHORT_SCAN]) for i in starts])]


def _unstack(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return list(arrays[0])


# Autodiff would pad the cotangent of each row to the whole array.
def _pull_stack(
    rows: Sequence[jax.Array], cotangents: Any, varying: Sequence[bool]
) -> list[jax.Array | None]:
    pairs = zip(_unstack(cotangents), varying, strict=True)
    return [row if varies else None for row, varies in pairs]


def _pull_unstack(
    arrays: Sequence[jax.Array],
    cotangents: Sequence[jax.Array | None],
    varying: Sequence[bool],
) -> list[jax.Array]:
    zeros = zeros_like(arrays[0][0])
    return _stack([zeros if row is None else row for row in cotangents])


def _keep_finished(goes_on: jax.Array, pair: Sequence[jax.Array]) -> list[jax.Array]:
    axes = range(goes_on.ndim, pair[0].ndim)
    return [jnp.where(jnp.expand_dims(goes_on, tuple(axes)), pair[0], pair[1])]
