"""The findings about gradients that are all zeros."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from chainrax._explain.findings import sampler
from chainrax._explain.report import Remark, likewise, listed
from chainrax._explain.steps import TAP
from chainrax._explain.tape import MATRIX_PRODUCTS, Node, Segment, Tape

_CUT, _SPOILT = "cut", "spoilt"


@dataclasses.dataclass
class _Cause:
    """Like calls that stop the gradient, and the leaves that they starve.

    Attributes:
        first: The call that is described in full.
        lines: Each place, in brief.
    """

    first: Segment
    lines: dict[str, None] = dataclasses.field(default_factory=dict)
    paths: dict[str, None] = dataclasses.field(default_factory=dict)


def remarks(
    tape: Tape | None, dead: Sequence[str], settings: Collection[str]
) -> Iterator[Remark]:
    """Dead relus, and what stops the gradient on its way to each `dead` leaf."""
    explained: set[str] = set()
    if tape:
        used = _sources(tape, tape.results)
        for (_, reason), cause in _causes(tape, dead, used).items():
            explained.update(cause.paths)
            if reason != _SPOILT:
                yield Remark("zero", _tell(cause, reason))
        idle = {node.path for node in tape.arguments if node.path and node not in used}
        explained |= idle
        # A batch norm's statistics are rightly unused in training.
        if unused := [p for p in dead if p in idle and p not in settings]:
            message = (
                f"The gradient is all zeros for {listed(unused)}: nothing uses it."
            )
            yield Remark("zero", message)
    if rest := [path for path in dead if path not in explained]:
        yield Remark("zero", f"The gradient is all zeros for {listed(rest)}.")


def _causes(
    tape: Tape, dead: Sequence[str], used: set[Node]
) -> dict[tuple[str, str], _Cause]:
    """The guilty calls, by their operation and their reason."""
    found: dict[tuple[str, str], _Cause] = {}
    lines: dict[object, str] = {}

    def cause_of(call: Segment, starved: Node) -> _Cause:
        key = call.place.name, _reason(call, starved)
        cause, equation = found.setdefault(key, _Cause(call)), call.place.in_any_turn()
        if equation not in lines:
            lines[equation] = call.place.briefly()
        cause.lines[lines[equation]] = None
        return cause

    # A penalty or a residual path can hide a dead relu from the leaves.
    for call in filter(_is_dead_relu, tape.calls):
        cause_of(call, call.inputs[0])
    callers = collections.defaultdict(list)
    for call in tape.calls:
        for node in call.inputs:
            callers[node].append(call)
    for leaf in tape.arguments:
        if leaf.path and leaf.path in dead:
            for call, starved in _blockers(tape, leaf, callers, used):
                cause_of(call, starved).paths[leaf.path] = None
    return found


def _sources(tape: Tape, nodes: Collection[Node]) -> set[Node]:
    """These values, and all on which they depend."""
    used = set(nodes)
    for operation in reversed(tape.operations):
        if not used.isdisjoint(operation.outputs):
            used.update(operation.inputs)
    return used


def _blockers(
    tape: Tape, leaf: Node, callers: dict[Node, list[Segment]], used: set[Node]
) -> Iterator[tuple[Segment, Node]]:
    """From `leaf` onwards, the first calls that get a cotangent, with their inputs."""
    waiting, seen, cuts = collections.deque([leaf]), {leaf}, []
    while waiting:
        node = waiting.popleft()
        for call in callers[node]:
            index = call.inputs.index(node)
            if call.place.name == "stop_gradient":
                if leaf.cotangent is None and call.outputs[0] in used:
                    cuts.append(call)
            elif call.place.name != TAP and _gets_cotangent(call):
                if _gives_zeros(call, index):
                    yield call, node
            else:
                outputs = call.outputs
                onward = [outputs[index]] if call.place.name == TAP else outputs
                waiting += [output for output in onward if output not in seen]
                seen.update(onward)
    # The gradient would go around a cut that rejoins its path, as softmax's own does.
    rejoining = _sources(tape, seen & used) if len(cuts) > 1 else ()
    yield from ((x, x.inputs[0]) for x in cuts if x.outputs[0] not in rejoining)


def _gets_cotangent(call: Segment) -> bool:
    return bool(call.pulled) and not all(node.is_zero for node in call.received)


def _gives_zeros(call: Segment, index: int) -> bool:
    pulled = call.pulled[index]
    return pulled is None or pulled.is_zero


def _is_dead_relu(call: Segment) -> bool:
    if call.place.name not in ("relu", "max") or not _gets_cotangent(call):
        return False
    if call.place.sampler_function():  # It clamps coordinates.
        return False
    is_relu = all(node.is_zero for node in call.inputs if not node.varies)
    varying = [index for index, node in enumerate(call.inputs) if node.varies]
    return (
        is_relu
        and len(varying) == 1
        and _gives_zeros(call, varying[0])
        and bool((call.inputs[varying[0]].floats <= 0).all())
    )


def _underflows(call: Segment) -> np.dtype | None:
    """The cotangent's dtype, if that had all but run out of exponent on arriving."""
    for node in call.received:
        limits = jnp.finfo(node.value.dtype)
        if not (np.abs(node.floats) <= 16 * limits.smallest_normal).all():
            return None
    return call.received[0].value.dtype


def _reason(call: Segment, starved: Node) -> str:
    # A relu gives a NaN no gradient. That follows from a fault with its own finding.
    if np.isnan(starved.floats).any():
        return _SPOILT
    if words := sampler.why_zero(call, starved):
        return words
    if call.place.name == "stop_gradient":
        return _CUT
    if _is_dead_relu(call):
        return "It is a dead relu: no input is positive."
    is_product = call.place.name in ("mul", *MATRIX_PRODUCTS)
    if is_product and any(node.is_zero for node in call.inputs):
        return "One of its factors is all zeros."
    is_cast = call.place.name == "convert_element_type" and any(call.pulled)
    if (dtype := starved.value.dtype if is_cast else _underflows(call)) is not None:
        advice = " Scale the loss up, or use bfloat16." * (dtype == np.float16)
        return f"The cotangent underflows: it is too small for {dtype}.{advice}"
    return "It gets a cotangent that is not zero, and passes on zeros."


def _tell(cause: _Cause, reason: str) -> str:
    place, others = cause.first.place.describe(), list(cause.lines)[1:]
    if reason == _CUT:
        text = f"The gradient is cut on purpose by {place}."
    else:
        text = f"The gradient becomes all zeros at {place}. {reason}"
    text += likewise(others)
    if cause.paths:
        through = "them" if others else "it"
        text += f" No gradient reaches {listed(list(cause.paths))} through {through}."
    return text
