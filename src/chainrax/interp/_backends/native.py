"""Calling the C++ kernel. Only lowerings for a CPU come here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.typing import DTypeLike

from chainrax.interp._backends.loader import PREFILTER, PULLBACK, VALUE, backend_info
from chainrax.interp._backends.pieces import pieces
from chainrax.interp._core.basis import coefficient
from chainrax.interp._core.filters import Filter
from chainrax.interp._core.plan import Axis, NotFinite, Plan
from chainrax.interp._core.task import Operands, Task

_EXTRAPOLATIONS = ("fill", "flat", "periodic", "reflect", "wrap")
_ABSENT = Axis(1, 0, "edge", (0, 0), (0, 0), "flat")


def obstacle(plan: Plan) -> str:
    """Why the kernel cannot run `plan`, or ""."""
    if len(plan.axes) not in (2, 3):
        return f"it covers 2 and 3 interpolated axes, not {len(plan.axes)}"
    return "" if backend_info().name == "native" else backend_info().reason


def run(operands: Operands, task: Task) -> list[jax.Array]:
    """Gather or scatter. The numbers are what `Decoded` in kernel/decode.h reads."""
    plan, batch = task.plan, task.batch
    coords, _, values, weights, fill = operands
    numbers: list[float] = [batch, operands.channels, coords.shape[-1]]
    numbers += [weights is not None, fill is not None]
    for orders in (task.orders, task.probes):
        numbers.append(len(orders))
        for order in orders:
            numbers += [plan.vanishes(order), *_on_four_axes(plan, order, 0)]
    columns = _on_four_axes(plan, plan.columns, -1)
    for k, axis in enumerate(_on_four_axes(plan, plan.all_axes, _ABSENT)):
        numbers += [columns[k], *_encode(axis, coords.dtype)]
    target, arrays = VALUE if values is None else PULLBACK, operands.given().values()
    return _call(target, list(arrays), operands.result_shapes(task), numbers, batch)


def _on_four_axes(plan: Plan, items: Sequence[Any], absent: Any) -> list[Any]:
    """The kernel always has slices, planes, rows and taps."""
    first = items[0] if plan.slices else absent
    return [first, *[absent] * (3 - len(plan.axes)), *items[-len(plan.axes) :]]


@functools.lru_cache(maxsize=256)
def _encode(axis: Axis, dtype: DTypeLike) -> tuple[float, ...]:
    wraps, first, last, table = pieces(axis)
    ghosts = [*range(axis.reach.start, 0), *range(axis.size, axis.reach.stop)]
    numbers: list[float] = [axis.size, axis.width, axis.lead, *axis.anchors]
    numbers += [first, last, _EXTRAPOLATIONS.index(axis.extrapolate)]
    numbers += [get_args(NotFinite).index(axis.not_finite)]
    numbers += [axis.tie == "even", axis.tie == "level_ends", wraps, axis.is_convex]
    numbers += [*axis.ruler(dtype), len(ghosts), len(table)]
    for index in ghosts:
        sources = coefficient(axis.ends, axis.size, index)
        numbers += [len(sources), *(x for pair in sources.items() for x in pair)]
    return (*numbers, *np.moveaxis(table, 0, -1).flat)


def prefilter(
    data: jax.Array, filters: Mapping[int, Filter], batch: int
) -> list[jax.Array]:
    """Apply recursive filters, each along its negative axis."""
    numbers: list[float] = []
    for dim, (poles, _, read, write) in filters.items():
        rank = 2 * len(poles)  # A very short axis has less.
        factors = np.pad([read, write], [(0, 0), (0, 0), (0, rank - read.shape[1])])
        numbers += [-dim, len(read), rank, len(poles), *poles, *factors.flat]
    return _call(PREFILTER, [data], [data.shape], numbers, batch)


def _call(
    target: str,
    operands: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    numbers: Sequence[float],
    batch: int,
) -> list[jax.Array]:
    return _call_p.bind(
        *operands,
        target=target,
        shapes=tuple(shapes),
        numbers=tuple(map(float, numbers)),
        batch=batch,
    )


def _call_types(*avals: Any, shapes: Any, **_: Any) -> list[Any]:
    last = avals[-1]  # Never the coordinates, which may have another dtype.
    sharding = last.sharding.update(spec=jax.P())
    return [last.update(shape=shape, sharding=sharding) for shape in shapes]


def _may_be_divided(ctx: Any) -> bool:
    """Whether the compiler may share this part of a program among devices."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return not set(context.mesh.axis_names) <= context.manual_axes
    return bool(context.num_devices > 1)


def _lower_call(ctx: Any, *operands: Any, **params: Any) -> Any:
    target, batch = params["target"], params["batch"]
    shape, attributes = params["shapes"][0], {}
    is_shared = any(aval.shape[:batch] != shape[:batch] for aval in ctx.avals_in)
    if is_shared and _may_be_divided(ctx):
        # XLA would divide a batch axis of length 1 too.
        def unshared(*arrays: jax.Array) -> list[jax.Array]:
            full = [
                jnp.broadcast_to(x, shape[:batch] + x.shape[batch:]) for x in arrays
            ]
            return _call_p.bind(*full, **params)

        return mlir.lower_fun(unshared, multiple_results=True)(ctx, *operands)
    if batch and not is_shared and all(isinstance(size, int) for size in shape):
        # Without these, XLA gathers a sharded batch onto every device.
        count = ir.StringAttr.get(str(batch))
        attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
            {"num_batch_dims": count}
        )
        attributes["sdy.sharding_rule"] = _sharding_rule(
            ctx.avals_in, ctx.avals_out, batch
        )
    lowering = jax.ffi.ffi_lowering(target, extra_attributes=attributes)
    return lowering(ctx, *operands, plan=np.array(params["numbers"], np.float64))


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
