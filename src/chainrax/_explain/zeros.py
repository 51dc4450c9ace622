"""The findings about gradients that are all zeros."""

import collections
from collections.abc import Iterator, Sequence

from chainrax._explain.report import Remark
from chainrax._explain.steps import TAP
from chainrax._explain.tape import Node, Segment, Tape

_MOST_PATHS = 3
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


def remarks(tape: Tape | None, dead: Sequence[str]) -> Iterator[Remark]:
    """Dead relus, and what stops the gradient on its way to each `dead` leaf."""
    explained: set[str] = set()
    if tape:
        for call, paths in _causes(tape, dead):
            explained.update(paths)
            yield Remark("zero", _tell(call, paths))
    unused = [
        node.path
        for node in (tape.arguments if tape else ())
        if node.path in dead and not node.users
    ]
    if unused:
        message = f"The gradient is all zeros for {_list(unused)}: nothing uses it."
        yield Remark("zero", message)
    if rest := [path for path in dead if path not in explained and path not in unused]:
        yield Remark("zero", f"The gradient is all zeros for {_list(rest)}.")


def _causes(tape: Tape, dead: Sequence[str]) -> list[tuple[Segment, list[str]]]:
    """Each guilty call with the leaves that it starves, once for each line."""
    found: dict[str, tuple[Segment, list[str]]] = {}
    lines: dict[object, str] = {}

    def paths_of(call: Segment) -> list[str]:
        equation = call.place.in_any_turn()
        if equation not in lines:
            lines[equation] = call.place.describe(turns=False)
        return found.setdefault(lines[equation], (call, []))[1]

    # A penalty or a residual path can hide a dead relu from the leaves.
    for call in filter(_is_dead_relu, tape.calls):
        paths_of(call)
    callers = collections.defaultdict(list)
    for call in tape.calls:
        for node in call.inputs:
            callers[node].append(call)
    used = _used(tape)
    for leaf in tape.arguments:
        if leaf.path and leaf.path in dead:
            for call in _blockers(leaf, callers, used):
                if leaf.path not in paths_of(call):
                    paths_of(call).append(leaf.path)
    return list(found.values())


def _used(tape: Tape) -> set[Node]:
    """The values on which the function's value depends."""
    used = set(tape.results)
    for operation in reversed(tape.operations):
        if not used.isdisjoint(operation.outputs):
            used.update(operation.inputs)
    return used


def _blockers(
    leaf: Node, callers: dict[Node, list[Segment]], used: set[Node]
) -> Iterator[Segment]:
    """Going from `leaf` towards the value, the first calls that get a cotangent."""
    waiting, seen = collections.deque([leaf]), {leaf}
    while waiting:
        node = waiting.popleft()
        for call in callers[node]:
            index = call.inputs.index(node)
            if call.place.name == "stop_gradient":
                if leaf.cotangent is None and call.outputs[0] in used:
                    yield call
            elif call.place.name != TAP and _gets_cotangent(call):
                if _gives_zeros(call, index):
                    yield call
            else:
                outputs = call.outputs
                onward = [outputs[index]] if call.place.name == TAP else outputs
                waiting += [output for output in onward if output not in seen]
                seen.update(onward)


def _gets_cotangent(call: Segment) -> bool:
    return bool(call.pulled) and not all(node.is_zero for node in call.received)


def _gives_zeros(call: Segment, index: int) -> bool:
    pulled = call.pulled[index]
    return pulled is None or pulled.is_zero


def _is_dead_relu(call: Segment) -> bool:
    if call.place.name not in ("relu", "max") or not _gets_cotangent(call):
        return False
    is_relu = all(node.is_zero for node in call.inputs if not node.varies)
    varying = [index for index, node in enumerate(call.inputs) if node.varies]
    return (
        is_relu
        and len(varying) == 1
        and _gives_zeros(call, varying[0])
        and bool((call.inputs[varying[0]].floats <= 0).all())
    )


def _tell(call: Segment, paths: list[str]) -> str:
    place = call.place.describe()
    starved = f" No gradient reaches {_list(paths)} through it." if paths else ""
    if call.place.name == "stop_gradient":
        return f"The gradient is cut on purpose by {place}.{starved}"
    if _is_dead_relu(call):
        cause = "It is a dead relu: no input is positive."
    elif any(node.is_zero for node in call.inputs) and call.place.name in _PRODUCTS:
        cause = "One of its factors is all zeros."
    else:
        cause = "It gets a cotangent that is not zero, and passes on zeros."
    return f"The gradient becomes all zeros at {place}. {cause}{starved}"


def _list(paths: Sequence[str | None]) -> str:
    more = len(paths) - _MOST_PATHS
    return ", ".join(map(str, paths[:_MOST_PATHS])) + f" and {more} more" * (more > 0)
