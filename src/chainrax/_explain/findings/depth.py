"""The size of the cotangent at each layer of a model, or at each turn of a loop.

Nothing marks a layer in a trace. But its operations are made by the same chain of
Python calls as those of the other layers, and each depends on the one before. Such a
run of operations cuts the computation into layers, and so do the turns of a loop.

All that crosses a cut is measured, and not one value alone. So the gradient does not
count as vanishing on a weak branch beside a residual path, or with a loss at each turn.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._explain.place import Place
from chainrax._explain.tape import MATRIX_PRODUCTS, Node, Segment, Tape
from chainrax._support.jax_internals.jaxprs import (
    Equation,
    Jaxpr,
    evaluate,
    interpret,
    scan_operands,
)
from chainrax._support.leaves import is_inexact, norm, replaced, total

_FEWEST_LAYERS = 3
# Values closer than this, relative to their size, have stopped changing.
_SETTLED = 1e-2


@dataclasses.dataclass(frozen=True)
class Profile:
    """The cotangent along one run of layers or turns, in the forward pass's order.

    Attributes:
        places: Gives the place of each, by its number.
        norms: The norm of all that the backward pass carries there. NaN if unknown.
        has_settled: Whether the last two give the same value, as a solver's do.
    """

    places: Callable[[int], Place]
    norms: np.ndarray
    has_settled: bool


def profiles(tape: Tape, least_change: float) -> Iterator[Profile]:
    """Those in which the cotangent may change by this factor, the clearest first."""
    calls = [call for call in tape.calls if call.received]
    for call in calls:
        if call.is_closed and call.place.name == "scan" and call.place.turn is None:
            yield from _of_scan(call)
    for group in _repeated(calls):
        sizes = [size for call in group if 0 < (size := _size(call)) < np.inf]
        # Measuring all the cuts takes a pass over the tape, so most groups stop here.
        if sizes and max(sizes) >= least_change**0.5 * min(sizes):
            chain = _longest_chain(calls, set(group))
            if len(chain) >= _FEWEST_LAYERS:
                members = [calls[index] for index in chain]
                before, after = (call.outputs[0].floats for call in members[-2:])
                yield Profile(
                    [call.place for call in members].__getitem__,
                    _across_cuts(tape, calls, chain),
                    before.shape == after.shape and _is_near(before, after),
                )


def _size(call: Segment) -> float:
    return max(node.norm for node in call.received)


def _is_near(before: np.ndarray, after: np.ndarray) -> bool:
    if not np.isfinite(after).all():
        return False
    change = after.astype(np.complex128) - before.astype(np.complex128)
    return norm(change) < _SETTLED * norm(after)


def _repeated(calls: Sequence[Segment]) -> list[list[Segment]]:
    """The calls that one piece of code made. Products with weights come first."""
    by_code: dict[Hashable, list[Segment]] = collections.defaultdict(list)
    for call in calls:
        if not call.place.is_plumbing():
            by_code[call.place.code].append(call)
    groups = sorted(
        by_code.values(),
        key=lambda group: (group[0].place.name not in MATRIX_PRODUCTS, -len(group)),
    )
    # For layers that are written out, each on a line of its own.
    groups.append([call for call in calls if call.place.name in MATRIX_PRODUCTS])
    return [group for group in groups if len(group) >= _FEWEST_LAYERS]


class _Link(NamedTuple):
    """The end of a chain of calls."""

    length: int
    position: int
    previous: "_Link | None"


def _longest_chain(calls: Sequence[Segment], members: set[Segment]) -> list[int]:
    """The positions of the most members of which each depends on the one before.

    That leaves out repeats that stand side by side, as attention heads do.
    """
    ends: dict[Node, _Link] = {}
    longest = None
    for position, call in enumerate(calls):
        links = [ends[node] for node in call.inputs if node in ends]
        link = max(links, key=lambda link: link.length, default=None)
        if call in members:
            link = _Link(link.length + 1 if link else 1, position, link)
            longest = link if not longest or link.length > longest.length else longest
        if link:
            ends.update((node, link) for node in call.outputs if node.varies)
    chain = []
    while longest:
        chain.append(longest.position)
        longest = longest.previous
    return chain[::-1]


def _across_cuts(tape: Tape, calls: Sequence[Segment], chain: list[int]) -> np.ndarray:
    """The norm of the cotangents that cross a cut behind each call of the chain.

    Only what derives from the chain's first call counts, which leaves out weights.
    """
    norms, first = np.zeros(len(chain)), calls[chain[0]]
    # For each value, the first cut that lies behind the call that made it.
    starts = dict.fromkeys(first.outputs, 0)
    kin, unknown = _kin(tape, first), 0

    def cross(start: int, stop: int, size: float) -> None:
        norms[start:stop] = np.hypot(norms[start:stop], size)

    cuts = np.searchsorted(chain, range(len(calls)))
    for call, cut in list(zip(calls, cuts, strict=True))[chain[0] + 1 :]:
        if not any(node in starts for node in call.inputs):
            continue
        for node, part in zip(call.inputs, call.pulled, strict=False):
            if part and starts.get(node, cut) < cut:
                cross(starts[node], cut, part.norm)
        starts.update((node, cut) for node in call.outputs if node.varies)
        # The first call lies on a branch, and the path beside it has gone unmeasured.
        if not unknown and call.place.name == "add":
            shape = call.outputs[0].value.shape
            beside = (n for n in call.inputs if n in kin and n not in starts)
            if any(np.shape(node.value) == shape for node in beside):
                unknown = cut
    for node in filter(starts.__contains__, tape.results):
        cross(starts[node], len(chain), np.sqrt(np.size(node.value)))
    norms[:unknown] = np.nan
    return norms


def _kin(tape: Tape, call: Segment) -> set[Node]:
    """The values that have a source in common with the inputs of `call`."""
    found = set(call.inputs)
    for operation in reversed(tape.operations):
        if not found.isdisjoint(operation.outputs):
            found.update(operation.inputs)
    for operation in tape.operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


def _of_scan(call: Segment) -> Iterator[Profile]:
    """The profile of a scan that is too long to replay, from one compiled pass."""
    eqn = call.place.eqn
    constants, carry, scanned = scan_operands(eqn, call.inputs)
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    watched = _varying_carry(eqn, [node.varies for node in call.inputs])
    if not watched or length < _FEWEST_LAYERS or not call.pulled:
        return
    reached = [i for i, node in enumerate(call.outputs) if node.cotangent]

    def run(
        marks: jax.Array, operands: list[list[jax.Array]]
    ) -> tuple[list[jax.Array], jax.Array]:
        fixed, start, rows = operands

        def turn(
            old: list[jax.Array], row: list[jax.Array]
        ) -> tuple[list[jax.Array], tuple[list[jax.Array], jax.Array]]:
            results = evaluate(eqn.params["jaxpr"], [*fixed, *old, *row[1:]])
            new, ys = results[: len(old)], results[len(old) :]
            floats = [new[i] for i in watched]
            change = _joint_norm([new[i] - old[i] for i in watched])
            is_near = change < _SETTLED * _joint_norm(floats)
            return replaced(new, watched, _measured(floats, row[0])), (ys, is_near)

        final, emitted = jax.lax.scan(turn, start, [marks, *rows], reverse=reverse)
        ys, is_near = emitted
        return [[*final, *ys][i] for i in reached], is_near

    @jax.jit
    def measure(
        operands: list[list[jax.Array]], cotangents: list[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        # Only their gradients matter: each is the norm of one turn's cotangent.
        marks = jnp.zeros(length, float)
        function = functools.partial(run, operands=operands)
        _, pull, is_near = jax.vjp(function, marks, has_aux=True)
        return pull(cotangents)[0], is_near

    values = [[node.value for node in part] for part in (constants, carry, scanned)]
    carried, is_near = measure(values, [node.value for node in call.received])
    emitted = np.zeros(length)
    for node in call.outputs[len(carry) :]:
        if node.cotangent:
            rows = np.abs(node.cotangent.floats).astype(float).reshape(length, -1)
            emitted += np.square(rows).sum(1)
    turns = np.arange(length)[:: -1 if reverse else 1]
    # What an earlier turn put out crosses every later cut.
    norms = np.hypot(
        np.asarray(carried, float)[turns], np.cumsum(emitted[turns]) ** 0.5
    )
    yield Profile(
        lambda n: dataclasses.replace(call.place, turn=int(turns[n])),
        norms,
        bool(is_near[turns[-1]]),
    )


def _varying_carry(eqn: Equation, varies: list[bool]) -> list[int]:
    """Which parts of a scan's carry come to depend on what is differentiated."""
    body: Jaxpr = eqn.params["jaxpr"]
    constants, carry, scanned = scan_operands(eqn, varies)

    def step(inner: Equation, flags: list[bool]) -> list[bool]:
        passes = any(flags) and inner.primitive.name != "stop_gradient"
        return [passes and is_inexact(var.aval) for var in inner.outvars]

    while True:
        new = interpret(body, [*constants, *carry, *scanned], step, lambda *_: False)
        grown = [a or b for a, b in zip(carry, new, strict=False)]
        if grown == carry:
            return [index for index, flag in enumerate(carry) if flag]
        carry = grown


def _joint_norm(arrays: Sequence[jax.Array]) -> jax.Array:
    sizes = [jnp.abs(x).astype(float) for x in arrays]
    # Squares would overflow, or vanish, long before the cotangent does.
    largest = functools.reduce(jnp.maximum, (x.max(initial=0) for x in sizes))
    unit = jnp.where(largest > 0, largest, 1)
    return unit * jnp.sqrt(total(jnp.square(x / unit).sum() for x in sizes))


@jax.custom_vjp
def _measured(values: list[jax.Array], mark: jax.Array) -> list[jax.Array]:
    """`values`, whose cotangents' norm becomes the cotangent of `mark`."""
    return values


_measured.defvjp(
    lambda values, mark: (values, None),
    lambda _, cotangents: (cotangents, _joint_norm(cotangents)),
)
