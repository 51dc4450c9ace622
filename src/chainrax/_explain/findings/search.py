"""Finding the first NaN or infinity that matters, by experiment.

An operation made a bad element if the element is still there after the bad elements
of its inputs are replaced by ones. The element matters if, followed in the same way
from operation to operation, it arrives at the value or the gradient. So a mask's
infinity, or a NaN that `where` discards, is passed over.
"""

import bisect
import dataclasses
import heapq
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._explain.tape import Node, Operation, Tape

Elements: TypeAlias = dict[Node, np.ndarray]
"""Some elements of some values, as a boolean array for each value."""
IsBad: TypeAlias = Callable[[np.ndarray], np.ndarray]


def is_not_finite(values: np.ndarray) -> np.ndarray:
    """The test that follows an infinity, which may turn into a NaN on its way."""
    return ~np.isfinite(values)


@dataclasses.dataclass(frozen=True)
class Source:
    """A bad element that reaches its target, and where it comes from.

    Attributes:
        maker: The operation that made it. None for an argument or a constant.
        route: The operations through which it reaches its target, in order.
    """

    node: Node
    index: tuple[int, ...]
    maker: Operation | None
    route: list[Operation]

    def as_elements(self) -> Elements:
        """The element, as the target of another search."""
        return _select(self.node, np.array([self.index], int))


def first_source(tape: Tape, targets: Elements, is_bad: IsBad) -> Source | None:
    """The earliest source of any of the bad elements `targets`."""
    if not targets:
        return None
    # Nothing that runs after the last target can be a cause of one.
    makers = (op for op in reversed(tape.operations) if targets.keys() & op.outputs)
    end = next((op.number + 1 for op in makers), 0)
    search = _Search(is_bad, end)
    for maker, elements in search.candidates(tape):
        for node, mask in elements.items():
            if found := search.first_to_arrive(node, np.argwhere(mask), targets):
                return Source(node, found[0], maker, found[1])
    return None


class _Search:
    """Experiments on the first `end` operations of a tape."""

    def __init__(self, is_bad: IsBad, end: int) -> None:
        self._is_bad, self._end = is_bad, end

    def _bad(self, nodes: list[Node]) -> Elements:
        masks = {n: self._is_bad(n.floats) for n in nodes if not n.is_finite}
        return _nonempty(masks)

    def _bad_without(self, operation: Operation, removed: Elements) -> Elements | None:
        """The bad outputs that remain with ones for `removed`; None if that raises."""
        bad = self._bad(operation.outputs)
        if not removed or not bad:
            return bad
        # One is harmless to a root, a logarithm and a division, as zero is not.
        values = [
            _with_ones(removed[n], n.value) if n in removed else n.value
            for n in operation.inputs
        ]
        try:
            again = dict(zip(operation.outputs, operation.run(values), strict=True))
            return {n: bad[n] & self._is_bad(np.asarray(again[n])) for n in bad}
        except Exception:  # A callback may refuse what it is given.
            return None

    def candidates(self, tape: Tape) -> Iterator[tuple[Operation | None, Elements]]:
        """Each source of bad elements, in order. A constant counts at its first use."""
        unused = set(tape.given)
        for node, mask in self._bad(tape.arguments).items():
            unused.remove(node)
            yield None, {node: mask}
        for operation in tape.operations[: self._end]:
            bad_inputs = self._bad(operation.inputs)
            for node in filter(unused.__contains__, bad_inputs):
                unused.remove(node)
                yield None, {node: bad_inputs[node]}
            if made := _nonempty(self._bad_without(operation, bad_inputs) or {}):
                yield operation, made

    def first_to_arrive(
        self, node: Node, indices: np.ndarray, targets: Elements
    ) -> tuple[tuple[int, ...], list[Operation]] | None:
        """The first of these elements that reaches a target, and its route."""

        def route(count: int) -> list[Operation] | None:
            return self._follow(_select(node, indices[:count]), targets)

        # Most often the first one arrives. Else a bisection, since each try reruns
        # all the later operations.
        count, found = 1, route(1)
        if found is None:
            if len(indices) == 1 or route(len(indices)) is None:
                return None
            counts = range(len(indices))
            count = bisect.bisect_left(
                counts, True, 2, key=lambda n: route(n) is not None
            )
            found = route(count)
        return tuple(map(int, indices[count - 1])), found or []

    def _follow(self, start: Elements, targets: Elements) -> list[Operation] | None:
        """The operations that carry `start` to a target, or None if it dies out."""
        tainted: Elements = {}
        carrier: dict[Node, Operation] = {}
        # In the tape's order, so that an operation sees all its tainted inputs at once.
        queue: list[tuple[int, Operation]] = []
        queued: set[Operation] = set()
        reached = start
        while True:
            tainted.update(reached)
            for node, mask in reached.items():
                if node in targets and (mask & targets[node]).any():
                    return _route(node, carrier, tainted)
                for user in set(node.users) - queued:
                    queued.add(user)
                    heapq.heappush(queue, (user.number, user))
            if not queue or queue[0][0] >= self._end:
                return None
            _, operation = heapq.heappop(queue)
            reached = self._carried(operation, tainted)
            carrier.update(dict.fromkeys(reached, operation))

    def _carried(self, operation: Operation, tainted: Elements) -> Elements:
        """The outputs that the tainted inputs spoil, and that are good without them."""
        bad = self._bad(operation.inputs)
        others = {n: bad[n] & ~tainted[n] if n in tainted else bad[n] for n in bad}
        alone = self._bad_without(operation, _nonempty(others))
        anyway = self._bad_without(operation, bad)
        # Without the experiment, assume that it carries all: better than no cause.
        if alone is None or anyway is None:
            return self._bad(operation.outputs)
        carried = {}
        for output, mask in alone.items():
            # An element that is spoilt twice over is put down to the earlier cause.
            earlier = [
                tainted[node]
                for node in bad
                if node in tainted and tainted[node].shape == mask.shape
            ]
            carried[output] = mask & (~anyway[output] | np.any(earlier, axis=0))
        return _nonempty(carried)


@jax.jit
def _with_ones(mask: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(mask, 1, value)


def _select(node: Node, indices: np.ndarray) -> Elements:
    mask = np.zeros(node.floats.shape, bool)
    mask[tuple(indices.T)] = True
    return {node: mask}


def _nonempty(elements: Elements) -> Elements:
    return {node: mask for node, mask in elements.items() if mask.any()}


def _route(
    node: Node, carrier: dict[Node, Operation], tainted: Elements
) -> list[Operation]:
    route = []
    while node in carrier:
        route.append(carrier[node])
        node = next(filter(tainted.__contains__, route[-1].inputs))
    return route[::-1]
