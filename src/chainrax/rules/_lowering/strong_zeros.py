"""Running a jaxpr so that the zero of an unused input makes no NaN of an infinity.

A value that is zero as a whole is never computed. One that is zero in parts, such as a
stack of a used and an unused cotangent, carries a mask, and what multiplies it is made
finite there. Masks never depend on the used inputs, so a linear program stays linear.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from chainrax._support.jax_internals.jaxprs import (
    Aval,
    Equation,
    Jaxpr,
    Variable,
    bind,
    called_jaxpr,
    interpret,
    scan_operands,
    while_parts,
)
from chainrax._support.jax_internals.traces import zeros_of
from chainrax._support.leaves import Leaf, is_inexact, replaced

# Which inputs a value comes from, as bits.
_FIXED, _UNUSED, _USED, _MIXED = 0, 1, 2, 3

_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_SUMS = {"add", "add_any", "sub"}
# These keep every element's place, or its being zero, whatever its sign or type.
_ELEMENTWISE = {"neg", "conj", "real", "imag", "convert_element_type", "copy"}
# These only move or sum their float operands, so they can be applied to masks.
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad"),
    *("stack", "unstack", "concatenate", "split", "select_n", "reduce_sum", "cumsum"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter"),
    *("scatter-add", "pvary", "reshard", "sharding_constraint"),
}


class _Value(NamedTuple):
    """An array, or None for a zero. `mask` is false where it is known to be zero."""

    array: Leaf
    source: int
    aval: Aval
    mask: Leaf = None

    def dense(self) -> jax.Array:
        return zeros_of(self.aval) if self.array is None else self.array

    def dense_mask(self) -> jax.Array:
        if self.mask is not None:
            return self.mask
        nowhere = zeros_of(self.aval).astype(bool)
        return nowhere if self.array is None else ~nowhere

    def has_zeros(self) -> bool:
        return self.array is None or self.mask is not None

    def cleaned(self) -> "_Value":
        """Without the NaNs that an operation unknown here has made of unused zeros."""
        if self.array is None or self.source != _UNUSED or not is_inexact(self.aval):
            return self
        return self._replace(array=jnp.where(jnp.isnan(self.array), 0, self.array))


def run_with_zeros(
    jaxpr: Jaxpr, captured: Sequence[Leaf], inputs: Sequence[Leaf]
) -> list[jax.Array]:
    """Evaluate a jaxpr of captured arrays and then inputs, of which some are None."""
    sources = [_FIXED] * len(captured) + [
        _UNUSED if x is None else _USED for x in inputs
    ]
    avals = [var.aval for var in jaxpr.invars]
    operands = list(map(_Value, [*captured, *inputs], sources, avals))
    return [value.cleaned().dense() for value in _run(jaxpr, operands)]


def _run(jaxpr: Jaxpr, operands: Sequence[_Value]) -> list[_Value]:
    return interpret(jaxpr, operands, _step, lambda x, aval: _Value(x, _FIXED, aval))


def _step(eqn: Equation, operands: list[_Value]) -> list[_Value]:
    name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
    source = _joint_source(operands)
    # A NaN that no unused input had a part in is true, and must stay.
    if not source & _UNUSED:
        return _results(bind(eqn, [x.array for x in operands]), source, avals)
    if _gives_zero(name, operands):
        return [_Value(None, _UNUSED, aval) for aval in avals]
    if (inner := called_jaxpr(eqn)) is not None:
        return _run(inner, operands)
    # Once it is mixed with used values, a false NaN cannot be told from a true one.
    if source == _MIXED:
        operands = [x.cleaned() for x in operands]
    arrays, mask = None, None
    if any(x.has_zeros() for x in operands):
        # A `switch` would also compile the branches that are for other platforms.
        if name in _CONTROL_FLOW and "branches_platforms" not in eqn.params:
            return _CONTROL_FLOW[name](eqn, operands, source)
        if name in _MOVES and all(map(is_inexact, avals)):
            return _move(eqn, operands, source)
        if name in _MASK_RULES and is_inexact(avals[0]):
            arrays, mask = _MASK_RULES[name](eqn, *operands)
    results = bind(eqn, arrays or [x.dense() for x in operands])
    return _results(results, source, avals, [mask] * len(avals))


def _joint_source(values: Sequence[_Value]) -> int:
    return functools.reduce(operator.or_, (x.source for x in values), _FIXED)


def _results(
    arrays: Sequence[Leaf],
    source: int,
    avals: Sequence[Aval],
    masks: Sequence[Leaf] = (),
) -> list[_Value]:
    parts = zip(arrays, avals, masks or [None] * len(avals), strict=True)
    return [_Value(array, source, aval, mask) for array, aval, mask in parts]


def _gives_zero(name: str, operands: list[_Value]) -> bool:
    zero = [x.array is None for x in operands if is_inexact(x.aval)]
    if name in _PRODUCTS:
        return any(zero)
    if name == "div":
        return operands[0].array is None
    return bool(zero) and all(zero) and name in _SUMS | _ELEMENTWISE | _MOVES


def _move(eqn: Equation, operands: list[_Value], source: int) -> list[_Value]:
    # Moving ones and zeros in the same way tells where the zeros end up.
    indicators = [
        x.dense_mask().astype(x.aval.dtype) if is_inexact(x.aval) else x.dense()
        for x in operands
    ]
    masks = [moved != 0 for moved in bind(eqn, indicators)]
    arrays = bind(eqn, [x.dense() for x in operands])
    return _results(arrays, source, [var.aval for var in eqn.outvars], masks)


# Each rule below gives new operands, or None for the same, and the result's mask.
_Masked = tuple[list[jax.Array] | None, Leaf]


def _shaped(mask: jax.Array, eqn: Equation) -> jax.Array:
    return jnp.broadcast_to(mask, eqn.outvars[0].aval.shape)


def _finite(factor: _Value, mask: Leaf) -> jax.Array:
    return factor.array if mask is None else jnp.where(mask, factor.dense(), 1)


def _add(eqn: Equation, a: _Value, b: _Value) -> _Masked:
    if not (a.has_zeros() and b.has_zeros()):
        return None, None
    return None, _shaped(a.dense_mask() | b.dense_mask(), eqn)


def _multiply(eqn: Equation, a: _Value, b: _Value) -> _Masked:
    if a.mask is not None:
        return [a.array, _finite(b, a.mask)], _shaped(a.mask, eqn)
    return [_finite(a, b.mask), b.array], _shaped(b.mask, eqn)


def _divide(eqn: Equation, a: _Value, b: _Value) -> _Masked:
    return (None, None) if a.mask is None else _multiply(eqn, a, b)


def _dot(eqn: Equation, *pair: _Value) -> _Masked:
    """Make finite the slices of one factor that meet only zeros of the other."""
    (summed, batch), side = eqn.params["dimension_numbers"], int(pair[0].mask is None)
    mask, other = pair[side].mask, pair[1 - side]
    # Which slices of `other` meet anything but zeros, in the order of its own axes.
    shared, theirs = ([*batch[i], *summed[i]] for i in (side, 1 - side))
    free = [axis for axis in range(mask.ndim) if axis not in shared]
    order = [shared[i] for i in sorted(range(len(shared)), key=theirs.__getitem__)]
    met = mask.transpose([*free, *order]).any(range(len(free)))
    met = _spread(met, other.aval, sorted(theirs))
    arrays = replaced([x.array for x in pair], [1 - side], [_finite(other, met)])
    # A result's axes are the batch, then the left's free ones, then the right's.
    kept = mask.transpose([*summed[side], *batch[side], *free])
    out, count = eqn.outvars[0].aval, len(batch[side])
    start = out.ndim - len(free) if side else count
    axes = [*range(count), *range(start, start + len(free))]
    return arrays, _spread(kept.any(range(len(summed[side]))), out, axes)


def _spread(mask: jax.Array, aval: Aval, axes: Sequence[int]) -> jax.Array:
    """A mask along some axes of a value, as one of its whole shape and sharding."""
    sharding = aval.sharding.update(spec=aval.sharding.spec.update(unreduced=set()))
    explicit = sharding if sharding.mesh.explicit_axes else None
    return lax.broadcast_in_dim(mask, aval.shape, axes, out_sharding=explicit)


_MASK_RULES: dict[str, Callable[..., _Masked]] = {
    **dict.fromkeys(_SUMS, _add),
    **dict.fromkeys(_ELEMENTWISE, lambda _, x: (None, x.mask)),
    "mul": _multiply,
    "div": _divide,
    "dot_general": _dot,
}


_Exported = tuple[Leaf, Leaf]
"""An array and its mask."""


def _cond(eqn: Equation, operands: list[_Value], source: int) -> list[_Value]:
    index, *inputs = operands
    # Only arrays can leave a branch. What else is known of them leaves this way.
    outcomes: list[list[_Value]] = []

    def branch(jaxpr: Jaxpr) -> list[_Exported]:
        outcomes.append(_run(jaxpr, inputs))
        return _exported(outcomes[-1])

    branches = [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]]
    return _imported(lax.switch(index.dense(), branches), outcomes, eqn.outvars)


def _scan(eqn: Equation, operands: list[_Value], source: int) -> list[_Value]:
    constants, carry, scanned = scan_operands(eqn, operands)
    body, count = eqn.params["jaxpr"], len(carry)
    outcomes: list[list[_Value]] = []

    def turn(
        arrays: list[Leaf], slices: list[_Exported]
    ) -> tuple[list[Leaf], list[_Exported]]:
        avals = scan_operands(eqn, body.in_avals)[2]
        inputs = [
            _Value(array, x.source, aval, mask)
            for x, aval, (array, mask) in zip(scanned, avals, slices, strict=True)
        ]
        results = _run(body, [*constants, *_carried(arrays, carry, source), *inputs])
        outcomes.append(results[count:])
        return [x.cleaned().dense() for x in results[:count]], _exported(outcomes[-1])

    final, stacked = lax.scan(
        turn,
        [x.dense() for x in carry],
        [(x.array, x.mask) for x in scanned],
        **{key: eqn.params[key] for key in ("length", "reverse", "unroll")},
    )
    ys = _imported(stacked, outcomes, eqn.outvars[count:])
    return _carried(final, carry, source) + ys


def _while(eqn: Equation, operands: list[_Value], source: int) -> list[_Value]:
    test, body, carry = while_parts(eqn, operands)

    def run(jaxpr: Jaxpr, constants: list[_Value], arrays: list[Leaf]) -> list[Leaf]:
        inputs = [*constants, *_carried(arrays, carry, source)]
        return [x.cleaned().dense() for x in _run(jaxpr, inputs)]

    if test[0].out_avals[0].shape:  # Only vmap can make such a loop.
        final = bind(eqn, [x.dense() for x in operands])
    else:
        final = lax.while_loop(
            lambda arrays: run(test[0], test[1], arrays)[0],
            functools.partial(run, *body),
            [x.dense() for x in carry],
        )
    return _results(final, source, [var.aval for var in eqn.outvars])


def _carried(arrays: list[Leaf], first: list[_Value], source: int) -> list[_Value]:
    """A carry has no mask, as in JAX's own autodiff: it would slow every turn."""
    return _results(arrays, source, [x.aval for x in first])


def _exported(values: list[_Value]) -> list[_Exported]:
    """The array and the mask with which each value leaves a branch or a turn."""
    return [
        (x.cleaned().dense(), x.dense_mask() if is_inexact(x.aval) else None)
        for x in values
    ]


def _imported(
    exported: list[_Exported],
    outcomes: list[list[_Value]],
    variables: Sequence[Variable],
) -> list[_Value]:
    """The values outside, given what they were in each trace of the inside."""
    parts = zip(exported, zip(*outcomes, strict=True), variables, strict=True)
    return [
        _Value(
            array,
            _joint_source(inside),
            var.aval,
            mask if any(x.has_zeros() for x in inside) else None,
        )
        for (array, mask), inside, var in parts
    ]


_CONTROL_FLOW = {"cond": _cond, "scan": _scan, "while": _while}
