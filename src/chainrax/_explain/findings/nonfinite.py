"""The findings about NaNs and infinities."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._explain.findings import sampler
from chainrax._explain.findings.search import Source, first_source, is_not_finite
from chainrax._explain.report import Remark
from chainrax._explain.tape import Node, Operation, Tape
from chainrax._support.jax_internals.custom_rules import has_rule
from chainrax._support.leaves import is_inexact


@dataclasses.dataclass(frozen=True)
class Fault:
    """Why a value or a gradient is not finite.

    Attributes:
        source: Where the NaN comes from or, if there is none, the infinity.
        infinity: Where the infinity comes from of which the NaN was made, if it was.
    """

    source: Source
    is_nan: bool
    infinity: Source | None

    def makers(self) -> list[Operation]:
        """The operations that are blamed."""
        return [s.maker for s in (self.source, self.infinity) if s and s.maker]


def find_fault(
    tape: Tape, replayed: Sequence[Node | None], real: Sequence[jax.Array]
) -> Fault | None:
    """The cause of what is bad both in the real run's arrays and in the replay's."""
    pairs = [(n, np.asarray(x)) for n, x in zip(replayed, real, strict=True) if n]
    for is_bad in (np.isnan, is_not_finite):
        masks = {node: is_bad(node.floats) & is_bad(array) for node, array in pairs}
        targets = {node: mask for node, mask in masks.items() if mask.any()}
        if source := first_source(tape, targets, is_bad):
            is_nan = is_bad is np.isnan
            return Fault(source, is_nan, _infinity(tape, source) if is_nan else None)
    return None


def _infinity(tape: Tape, nan: Source) -> Source | None:
    if not nan.maker or not any(np.isinf(n.floats).any() for n in nan.maker.inputs):
        return None
    source = first_source(tape, nan.as_elements(), is_not_finite)
    if source and source.maker is not nan.maker:
        return source
    # A sum may overflow by itself too, which hides the infinities among its terms.
    terms = [n for n in nan.maker.inputs if n.floats.shape != nan.node.floats.shape]
    masks = {n: mask for n in terms if (mask := np.isinf(n.floats)).any()}
    return first_source(tape, masks, is_not_finite)


def remarks(
    tape: Tape, of_value: Fault | None, of_gradient: Fault | None
) -> Iterator[Remark]:
    """One finding for the value, and one for the gradient if it has its own cause."""
    if of_value:
        yield Remark("nonfinite", _tell(tape, of_value))
    if not of_gradient:
        return
    if of_value and _root(of_gradient.source) == _root(of_value.source):
        return
    message, maker = _tell(tape, of_gradient), of_gradient.source.maker
    leaks = [op for op in of_gradient.source.route if op.is_backward]
    if leaks and not (maker and maker.is_backward):
        start = "It" if of_value else "The value is finite all the same, but it"
        message += (
            f" {start} reaches the gradient through the derivative of "
            f"{leaks[0].place.describe()}."
        )
    yield Remark("nonfinite", message)


def _root(source: Source) -> object:
    """An operation and its derivative have one root, as have a rule and its body."""
    if source.maker is None:
        return source.node
    place = source.maker.place
    rules = [level for level in place.levels() if has_rule(level.eqn)]
    return dataclasses.replace(rules[-1], in_pullback=False) if rules else place


def _tell(tape: Tape, fault: Fault) -> str:
    kind, maker = "NaN" if fault.is_nan else "infinity", fault.source.maker
    # A fill of NaN is a constant, but the cause is the point that reads it.
    first = maker or next(iter(fault.source.route), None)
    if first and (words := sampler.why_not_finite(tape, first)):
        place = first.place.describe()
        return f"The forward pass gets its first {kind} from {place}. {words}"
    if maker is None:
        article = "a" if fault.is_nan else "an"
        node, index = fault.source.node, fault.source.index
        holder = node.path or f"A constant{_user(fault.source)}"
        return f"{holder} holds {article} {kind} from the start{_at(index)}."
    opening = (
        f"The first {kind} of the backward pass comes"
        if maker.is_backward
        else f"The forward pass gets its first {kind}"
    )
    text = f"{opening} from {maker.place.describe()}.{_numbers(fault.source)}"
    return text + (_tell_infinity(fault.infinity, maker) if fault.infinity else "")


def _tell_infinity(source: Source, nan_maker: Operation) -> str:
    if source.maker is None:
        node = source.node
        origin = f"in {node.path}" if node.path else f"a constant{_user(source)}"
        return f" The infinity in its input is {origin}."
    place = source.maker.place.describe()
    if source.maker.derivative_of:
        place = f"the derivative of {place}"
    elif nan_maker.is_backward and not source.maker.is_backward:
        place = f"the forward pass of {place}"
    return f" The infinity in its input comes from {place}.{_numbers(source)}"


def _user(constant: Source) -> str:
    return constant.route[0].place.location() if constant.route else ""


def _at(index: tuple[int, ...]) -> str:
    return f", at element {list(index)}" if index else ""


def _numbers(source: Source) -> str:
    """What went into the first bad element, if the operation works on each alone."""
    maker, output, index = source.maker, source.node, source.index
    assert maker is not None
    if maker.place.sampler_function():
        return ""
    if maker.is_closed or has_rule(maker.place.eqn):
        return ""
    which = maker.outputs.index(output)

    def result(values: Sequence[jax.Array]) -> np.ndarray:
        return np.asarray(maker.run(values)[which])

    try:
        shape = output.value.shape
        values = [jnp.broadcast_to(node.value, shape)[index] for node in maker.inputs]
        np.testing.assert_array_equal(result(values), output.floats[index], strict=True)
    except Exception:  # It does not work on each element alone.
        return ""
    start = f" At element {list(index)}," if index else " There,"
    place, call = maker.place, maker.derivative_of
    operands = values[: len(call.inputs)] if call else values
    formula = f"{place.name}({', '.join(map(_number, operands))})"
    if not call:
        if maker.is_backward and not any(p.in_pullback for p in place.levels()):
            terms = " and ".join(map(_number, values))
            return f"{start} it adds the cotangents {terms} of two uses of a value."
        is_row = formula == "sub(-inf, -inf)" and "softmax" in (
            place.library_function() or ""
        )
        row = ": that whole row is -inf, as when all of it is masked" * is_row
        return f"{start} it computes {formula}{row}."
    cotangent = values[-1]
    slope = result([*operands, jnp.ones_like(cotangent)])
    text = (
        f"{start} the derivative of {formula} is {_number(slope)}, and the cotangent "
        f"is {_number(cotangent)}."
    )
    if cotangent == 0 and not np.isfinite(slope):
        text += (
            " Their product is NaN, so masking the result does not help. Change what "
            "goes into the operation, with an epsilon or a jnp.where."
        )
    elif np.isfinite(slope) and np.isfinite(cotangent):
        text += f" Their product overflows {output.value.dtype}. Scale the loss down."
    return text


def _number(value: jax.Array | np.ndarray) -> str:
    number = np.asarray(value).item()
    return f"{number + 0:.4g}" if is_inexact(value) else str(number)
