"""Calling the C++ kernel. Only lowerings for a CPU come here."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

from chainrax.interp._backends.custom_call import custom_call
from chainrax.interp._backends.loader import PREFILTER, PULLBACK, VALUE, backend_info
from chainrax.interp._backends.pieces import pieces
from chainrax.interp._core.basis import coefficient
from chainrax.interp._core.filters import Filter
from chainrax.interp._core.plan import Axis, NotFinite, Plan
from chainrax.interp._core.task import Operands, Task

_T = TypeVar("_T")

_EXTRAPOLATIONS = ("fill", "flat", "periodic", "reflect", "wrap")
_MAX_RANK = 16  # With the slices, `kMaxAxes` in kernel/kernel.h.
_ABSENT = Axis(1, 0, "edge", (0, 0), (0, 0), "flat")


def obstacle(plan: Plan) -> str:
    """Why the kernel cannot run `plan`, or ""."""
    if len(plan.axes) > _MAX_RANK:
        return f"it covers up to {_MAX_RANK} interpolated axes, not {len(plan.axes)}"
    return "" if backend_info().name == "native" else backend_info().reason


def run(operands: Operands, task: Task) -> list[jax.Array]:
    """Gather or scatter. The numbers are what `Decoded` in kernel/decode.h reads."""
    plan, batch = task.plan, task.batch
    coords, _, values, weights, fill = operands
    numbers: list[float] = [batch, operands.channels, coords.shape[-1]]
    columns = _in_kernel_order(plan, plan.columns, -1)
    numbers += [weights is not None, fill is not None, len(columns)]
    for orders in (task.orders, task.probes):
        numbers.append(len(orders))
        for order in orders:
            numbers += [plan.vanishes(order), *_in_kernel_order(plan, order, 0)]
    for k, axis in enumerate(_in_kernel_order(plan, plan.all_axes, _ABSENT)):
        numbers += [columns[k], *_encode(axis, coords.dtype)]
    target, arrays = VALUE if values is None else PULLBACK, operands.given().values()
    return _call(target, list(arrays), operands.result_shapes(task), numbers, batch)


def _in_kernel_order(plan: Plan, items: Sequence[_T], absent: _T) -> list[_T]:
    """The kernel always has slices, planes, rows and taps, and then further axes."""
    slices = items[0] if plan.slices else absent
    planes, *further, rows, taps = [
        *[absent] * (3 - len(plan.axes)),
        *items[-len(plan.axes) :],
    ]
    return [slices, planes, rows, taps, *further]


@functools.lru_cache(maxsize=256)
def _encode(axis: Axis, dtype: DTypeLike) -> tuple[float, ...]:
    wraps, first, last, table = pieces(axis)
    ghosts = [*range(axis.reach.start, 0), *range(axis.size, axis.reach.stop)]
    numbers: list[float] = [axis.size, axis.width, axis.lead, *axis.anchors]
    numbers += [first, last, _EXTRAPOLATIONS.index(axis.extrapolate)]
    numbers += [get_args(NotFinite).index(axis.not_finite)]
    numbers += [axis.tie == "even", axis.tie == "level_ends", axis.last_from_left]
    numbers += [wraps, axis.is_convex]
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
    plan = np.array(numbers, np.float64)
    return custom_call(target, operands, shapes, batch, lambda _: {"plan": plan})
