"""Calling the C++ kernel. Only lowerings for a CPU come here."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from chainrax.interp._backends.loader import PREFILTER, PULLBACK, VALUE, backend_info
from chainrax.interp._core.basis import coefficient, polynomials
from chainrax.interp._core.filters import Filter
from chainrax.interp._core.plan import Axis, Plan

_EXTRAPOLATIONS = ("fill", "flat", "line", "periodic", "reflect", "wrap")


class Pieces(NamedTuple):
    """The polynomial weights of an axis.

    Attributes:
        wraps: Whether a window may run off the end and go on at index 0.
        first_inner: The first anchor whose window needs no folding.
        last_inner: The last such anchor.
        table: `table[piece, tap, power]`. Piece 0 serves all inner anchors; the
            other anchors follow in ascending order.
    """

    wraps: bool
    first_inner: int
    last_inner: int
    table: np.ndarray


@functools.lru_cache(maxsize=1024)
def pieces(axis: Axis, width: int) -> Pieces:
    """Fold the ends of `axis` into the weights of the pieces that reach past them.

    The kernel has one `width` for all axes, and gets a shorter axis padded with zeros.
    """
    wraps = axis.ends == "periodic" and axis.size >= width
    low, high = axis.anchors
    first, last = axis.lead, axis.size - width + axis.lead
    if wraps:
        first, last = low, high
    elif last < first or last < low:
        first, last = high + 1, high
    first, last = max(first, low), min(last, high)

    basis = polynomials(axis.basis)
    outer = [*range(low, first), *range(last + 1, high + 1)]
    table = np.zeros((1 + len(outer), width, width))
    table[0, : len(basis), : len(basis)] = basis
    for piece, anchor in enumerate(outer, start=1):
        start = min(max(anchor - axis.lead, 0), max(axis.size - width, 0))
        for index, weight in enumerate(basis, start=anchor - axis.lead):
            for source, factor in coefficient(axis.ends, axis.size, index).items():
                table[piece, source - start, : len(basis)] += factor * weight
    return Pieces(wraps, first, last, table)


def obstacle(plan: Plan) -> str:
    """Why the kernel cannot run `plan`, or ""."""
    if len(plan.axes) not in (2, 3):
        return f"it covers 2 and 3 interpolated axes, not {len(plan.axes)}"
    if not all(2 <= axis.width <= 4 for axis in plan.axes):
        return "it covers degrees 1 to 3 only"
    return "" if backend_info().name == "native" else backend_info().reason


def _width(plan: Plan) -> int:
    return max(axis.width for axis in plan.axes)


@functools.lru_cache(maxsize=256)
def _encode(plan: Plan) -> tuple[float, ...]:
    """The layout that `Decode` in handlers.cc reads."""
    width = _width(plan)
    numbers: list[Any] = [len(plan.axes), width, plan.slices, plan.reverse]
    for axis in plan.axes:
        wraps, first, last, table = pieces(axis, width)
        numbers += [max(axis.size, width), axis.lead, *axis.anchors, first, last]
        numbers += [_EXTRAPOLATIONS.index(axis.extrapolate), axis.rounds, wraps]
        numbers += [axis.tie == "level_ends", *axis.domain, *axis.affine]
        numbers += [len(table), *table.ravel()]
    return tuple(map(float, numbers))


def _padded(plan: Plan, data: jax.Array) -> jax.Array:
    """Make each axis as long as a window."""
    spare = [(0, max(_width(plan) - axis.size, 0)) for axis in plan.axes]
    if not any(high for _, high in spare):
        return data
    return jnp.pad(data, [(0, 0)] * (data.ndim - len(spare) - 1) + spare + [(0, 0)])


def value(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> list[jax.Array]:
    """See `xla.value`."""
    shape = (*coords.shape[:-1], data.shape[-1])
    operands = _padded(plan, data), coords, plan.fill(fill)
    return _call(VALUE, operands, [shape], _encode(plan), batch)


def pullback(
    data: jax.Array,
    coords: jax.Array,
    cotangent: jax.Array,
    *,
    plan: Plan,
    batch: int,
    wanted: tuple[bool, bool],
) -> list[jax.Array]:
    """See `xla.pullback`."""
    operands = _padded(plan, data), coords, cotangent
    shapes = [
        operand.shape if flag else (*data.shape[:batch], 0)
        for operand, flag in zip(operands, wanted, strict=False)
    ]
    results = _call(PULLBACK, operands, shapes, _encode(plan), batch)
    if wanted[0]:
        results[0] = jax.lax.slice(results[0], (0,) * data.ndim, data.shape)
    return [result for result, flag in zip(results, wanted, strict=True) if flag]


def prefilter(data: jax.Array, factors: Filter, axis: int, batch: int) -> jax.Array:
    """Apply a `Filter` along a negative `axis`."""
    (pole,), read, write = factors.poles, factors.read, factors.write
    numbers = (-axis, *read.shape, pole, (1 - pole) ** 2, *read.flat, *write.flat)
    return _call(PREFILTER, [data], [data.shape], numbers, batch)[0]


def _call(
    target: str,
    operands: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    numbers: tuple[float, ...],
    batch: int,
) -> list[jax.Array]:
    return _call_p.bind(
        *operands, target=target, shapes=tuple(shapes), numbers=numbers, batch=batch
    )


def _call_types(*avals: Any, shapes: Any, **_: Any) -> list[Any]:
    first = avals[0]
    sharding = first.sharding.update(spec=jax.P())
    return [first.update(shape=shape, sharding=sharding) for shape in shapes]


def _lower_call(
    ctx: Any, *operands: Any, target: str, shapes: Any, numbers: Any, batch: int
) -> Any:
    attributes = {}
    if batch and all(isinstance(size, int) for size in shapes[0]):
        # Without these, XLA gathers a sharded batch onto every device.
        count = ir.StringAttr.get(str(batch))
        attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
            {"num_batch_dims": count}
        )
        attributes["sdy.sharding_rule"] = _sharding_rule(
            ctx.avals_in, ctx.avals_out, batch
        )
    lowering = jax.ffi.ffi_lowering(
        target,
        extra_attributes=attributes,
        operand_output_aliases={0: 0} if target == PREFILTER else None,
    )
    return lowering(ctx, *operands, plan=np.array(numbers, np.float64))


def _sharding_rule(inputs: Sequence[Any], outputs: Sequence[Any], batch: int) -> Any:
    """Shardy's way to say that only the leading axes may be divided."""
    sizes = list(inputs[0].shape[:batch])

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch)
        sizes.extend(aval.shape[batch:])
        return f"[{', '.join(map(name, [*range(batch), *own]))}]"

    left, right = (", ".join(map(factors, side)) for side in (inputs, outputs))
    lengths = ", ".join(f"{name(k)}={size}" for k, size in enumerate(sizes))
    whole = ", ".join(map(name, range(batch, len(sizes))))
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({left})->({right}) {{{lengths}}} "
        f"need_replication={{{whole}}}, custom>"
    )


_call_p = core.Primitive("chainrax_kernel")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_call_types)
mlir.register_lowering(_call_p, _lower_call, platform="cpu")
