"""Gather and scatter: two primitives that are closed under differentiation.

Let s_a be the spline's partial derivative of order a at a point. Then

    gather = sum over the orders a of weights_a * s_a, or the fill
    sums   = the transpose of that in the data, applied to `values`
    slopes = for each probe a, the sum over the channels of values * s_a

A scatter gives the sums, the slopes or both. Each of the three is linear in the data,
the values and the weights, and is the transpose of the other two. Moving a point by dx
along axis k turns s_a into dx * s_(a + k), which only makes new orders and weights. So
both modes work, to any order, and a back end is never differentiated.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.leaves import total
from chainrax.interp._backends import native, xla
from chainrax.interp._backends.cuda import calls as cuda
from chainrax.interp._core.dispatch import alike, define
from chainrax.interp._core.plan import Order, Plan
from chainrax.interp._core.task import Operands, Task
from chainrax.rules import ZeroTangent, custom_rule

Terms = tuple[tuple[Order, ...], jax.Array | None]
"""Orders, and their weights."""

_Parts: TypeAlias = list[jax.Array]
"""Arrays to be added up. An empty list is a zero that nobody has to compute."""
_Tangent: TypeAlias = jax.Array | ad.Zero
_RuleTangent: TypeAlias = jax.Array | ZeroTangent

_PER_IMAGE = ("data", "fill")


class _Params(TypedDict):
    """A `Task`, and the `names` of the operands, since a primitive takes no None."""

    names: tuple[str, ...]
    plan: Plan
    batch: int
    orders: tuple[Order, ...]
    probes: tuple[Order, ...]


class _MappedAxis(Protocol):
    """What `vmap` tells a batching rule."""

    size: int
    explicit_mesh_axis: Hashable


def gather(operands: Operands, task: Task) -> jax.Array:
    """Takes the coordinates, the data if there are orders, and any weights or fill."""
    return _bind(_gather_p, operands, task)[0]


def scatter(operands: Operands, task: Task) -> list[jax.Array]:
    """The sums if there are orders, and then the slopes if there are probes.

    Takes the coordinates, the values, maybe weights, and the data if there are probes.
    """
    return _bind(_scatter_p, operands, task)


def _bind(primitive: core.Primitive, operands: Operands, task: Task) -> list[jax.Array]:
    given = operands.given()
    arrays = alike(list(given.values()), task.batch)
    return primitive.bind(*arrays, names=tuple(given), **task._asdict())


def _unpacked(
    arrays: Sequence[jax.Array | Aval | None], params: _Params
) -> tuple[Operands, Task]:
    task = Task(params["plan"], params["batch"], params["orders"], params["probes"])
    return Operands.named(params["names"], arrays), task


def _types(*avals: Aval, **params: Unpack[_Params]) -> list[Aval]:
    operands, task = _unpacked(avals, params)
    # A batch axis is divided as in any operand, since a shared one is not divided.
    specs = [tuple(aval.sharding.spec)[: task.batch] for aval in avals]
    spec = [next(filter(None, names), None) for names in zip(*specs, strict=False)]
    sharding = avals[0].sharding.update(spec=jax.P(*spec))
    like = {"dtype": operands.dtype, "weak_type": False, "sharding": sharding}
    return [avals[0].update(shape=s, **like) for s in operands.result_shapes(task)]


def _run_on(
    backend: Callable[[Operands, Task], list[jax.Array]],
    *arrays: jax.Array,
    **params: Unpack[_Params],
) -> list[jax.Array]:
    operands, task = _unpacked(arrays, params)
    if jnp.issubdtype(operands.coords.dtype, jnp.integer):
        operands = operands._replace(coords=operands.coords.astype(jnp.float64))
    if operands.fill is not None:
        # A fixed fill is put in only now, where `jax_debug_nans` cannot see it.
        lead = operands.result_shapes(task)[0][: task.batch]
        fill = jnp.broadcast_to(operands.fill, (*lead, operands.channels))
        operands = operands._replace(fill=task.plan.fill(fill))
    return backend(operands, task)


def _by_order(
    orders: Sequence[Order], weights: jax.Array
) -> list[tuple[Order, jax.Array]]:
    return [(order, weights[..., j]) for j, order in enumerate(orders)]


def _merged(plan: Plan, pairs: Iterable[tuple[Order, jax.Array]]) -> Terms:
    """Add up the weights of equal orders, and drop the orders that vanish."""
    parts: dict[Order, list[jax.Array]] = {}
    for order, weight in pairs:
        if not plan.vanishes(order):
            parts.setdefault(order, []).append(weight)
    if not parts:
        return (), None
    return tuple(parts), jnp.stack(
        jnp.broadcast_arrays(*map(total, parts.values())), -1
    )


def _surviving(plan: Plan, orders: tuple[Order, ...], weights: jax.Array) -> Terms:
    """Drop the orders that vanish. If there are none, the weights are not copied."""
    if any(map(plan.vanishes, orders)):
        return _merged(plan, _by_order(orders, weights))
    return orders, weights


def _changed_terms(operands: Operands, changes: Operands, task: Task) -> Terms:
    """The terms that a change of the coordinates and of the weights adds."""
    plan, weights = task.plan, operands.weights
    if changes.coords is None:
        return ((), None) if changes.weights is None else (task.orders, changes.weights)
    moves = changes.coords.astype(operands.dtype)
    if weights is None:
        # The moves serve as they are, which the kernel has a quicker loop for.
        (order,) = task.orders
        return _surviving(plan, plan.next_orders(order), moves)
    pairs = [] if changes.weights is None else _by_order(task.orders, changes.weights)
    for order, weight in _by_order(task.orders, weights):
        pairs += _by_order(plan.next_orders(order), weight[..., None] * moves)
    return _merged(plan, pairs)


def _gathered(
    coords: jax.Array, data: jax.Array | None, terms: Terms, task: Task
) -> _Parts:
    """A gather without a fill."""
    orders, weights = terms
    if data is None or not orders:
        return []
    own = Task(task.plan, task.batch, orders)
    return [gather(Operands(coords, data, weights=weights), own)]


def _sums(
    coords: jax.Array, values: jax.Array | None, terms: Terms, task: Task
) -> _Parts:
    """The sums of a scatter."""
    orders, weights = terms
    if values is None or not orders:
        return []
    own = Task(task.plan, task.batch, orders)
    return scatter(Operands(coords, values=values, weights=weights), own)


def _slopes(
    coords: jax.Array,
    data: jax.Array | None,
    values: jax.Array | None,
    probes: Sequence[Order],
    task: Task,
) -> _Parts:
    """The slopes of a scatter."""
    if data is None or values is None or not probes:
        return []
    own = Task(task.plan, task.batch, probes=tuple(probes))
    return scatter(Operands(coords, data, values), own)


def _gather_change(operands: Operands, changes: Operands, task: Task) -> _Parts:
    """The parts of a gather's tangent. A change that is None is zero."""
    coords, data, _, weights, _ = operands
    parts = _gathered(coords, changes.data, (task.orders, weights), task)
    if data is not None:
        parts += _gathered(coords, data, _changed_terms(operands, changes, task), task)
    if changes.fill is not None and not task.plan.fixed_fill:
        # Without orders, a gather is the fill outside and zero inside.
        parts.append(gather(Operands(coords, fill=changes.fill), Task(*task[:2])))
    return parts


def _moved_slopes(operands: Operands, moves: jax.Array, task: Task) -> _Parts:
    """What moving the points adds to the slopes."""
    # Mixed derivatives serve several probes, and are found once.
    by_probe = [task.plan.next_orders(probe) for probe in task.probes]
    orders = sorted({a for row in by_probe for a in row if not task.plan.vanishes(a)})
    if not orders:
        return []
    (found,) = _slopes(*operands[:3], orders, task)
    higher, moves = dict(_by_order(orders, found)), moves.astype(found.dtype)
    columns = [
        total(
            [higher[a] * move for a, move in _by_order(row, moves) if a in higher]
            or [jnp.zeros_like(found[..., 0])]
        )
        for row in by_probe
    ]
    return [jnp.stack(columns, axis=-1)]


def _scatter_change(operands: Operands, changes: Operands, task: Task) -> list[_Parts]:
    """The parts of each tangent of a scatter."""
    coords, _, values, _, _ = operands
    by_result = []
    if task.orders:
        terms = _changed_terms(operands, changes, task)
        by_result.append(_sums(coords, values, terms, task))
    if task.probes:
        by_result.append(_slopes(coords, changes.data, values, task.probes, task))
        if changes.coords is not None:
            by_result[-1] += _moved_slopes(operands, changes.coords, task)
    if changes.values is not None:
        results = scatter(operands._replace(values=changes.values), task)
        for parts, result in zip(by_result, results, strict=True):
            parts.append(result)
    return by_result


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[_Tangent],
    **params: Unpack[_Params],
) -> tuple[list[jax.Array], list[_Tangent]]:
    operands, task = _unpacked(primals, params)
    moving = [None if isinstance(t, ad.Zero) else jnp.asarray(t) for t in tangents]
    changes = Operands.named(params["names"], moving)
    if params["names"] == ("coords", "data", "fill"):
        # Transposing the parts one by one would locate each point once per gradient.
        y, dy = _through_rule(operands, changes, task)
        return [y], [dy]
    if operands.values is None:
        results = [gather(operands, task)]
        by_result = [_gather_change(operands, changes, task)]
    else:
        results = scatter(operands, task)
        by_result = _scatter_change(operands, changes, task)
    return results, [
        total(parts) if parts else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, parts in zip(results, by_result, strict=True)
    ]


def _fill_cotangent(coords: jax.Array, values: jax.Array, task: Task) -> _Parts:
    if task.plan.fixed_fill:
        return []
    # The back end says which points are filled, so that the two agree at an edge.
    one = jnp.ones((1,) * (task.batch + 1), values.dtype)
    filled = gather(Operands(coords, fill=one), Task(*task[:2])) != 0
    return [jnp.where(filled, values, 0).sum(range(task.batch, values.ndim - 1))]


def _summed_to(shape: Sequence[int], parts: Sequence[jax.Array]) -> jax.Array | None:
    """The cotangent of an operand, which may have served a whole batch."""
    if not parts:
        return None
    cotangent = total(parts)
    shared = [k for k, length in enumerate(shape) if length != cotangent.shape[k]]
    return cotangent.sum(shared, keepdims=True) if shared else cotangent


def _transpose(
    cotangents: Sequence[_Tangent], *arrays: jax.Array, **params: Unpack[_Params]
) -> list[jax.Array | None]:
    (coords, data, values, weights, _), task = _unpacked(arrays, params)
    if ad.is_undefined_primal(coords):
        raise NotImplementedError("sample can be transposed only in its data.")
    given = [None if isinstance(ct, ad.Zero) else jnp.asarray(ct) for ct in cotangents]
    summed: Terms = task.orders, weights
    probed: Terms = (), None
    if task.probes and given[-1] is not None:
        probed = _surviving(task.plan, task.probes, given[-1])
    first = given[0]
    # Lazy, because each reads operands that are unknown when another is asked for.
    pulls: dict[str, Callable[[], _Parts]]
    if values is None:
        pulls = {
            "data": lambda: _sums(coords, first, summed, task),
            "weights": lambda: _slopes(coords, data, first, task.orders, task),
            "fill": lambda: (
                [] if first is None else _fill_cotangent(coords, first, task)
            ),
        }
    else:
        pulls = {
            "data": lambda: _sums(coords, values, probed, task),
            "weights": lambda: _slopes(coords, first, values, task.orders, task),
            "values": lambda: (
                _gathered(coords, first, summed, task)
                + _gathered(coords, data, probed, task)
            ),
        }
    return [
        _summed_to(x.aval.shape, pulls[name]()) if ad.is_undefined_primal(x) else None
        for name, x in zip(params["names"], arrays, strict=True)
    ]


def _batch(
    primitive: core.Primitive,
    axis: _MappedAxis,
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: Unpack[_Params],
) -> tuple[list[jax.Array], list[int | None]]:
    """One call for the whole mapped axis: more points, or else more images."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)
    _, task = _unpacked(arrays, params)
    named = list(zip(params["names"], arrays, dims, strict=True))
    # As more points, the mapped axis would be summed into one image.
    has_sums = primitive is _scatter_p and task.orders
    if has_sums or any(name in _PER_IMAGE and d is not None for name, _, d in named):
        place, task = 0, task._replace(batch=task.batch + 1)
        arrays = [
            jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0)
            for _, x, dim in named
        ]
    else:
        place = task.batch
        arrays = [
            x
            if name in _PER_IMAGE
            else jnp.moveaxis(batching.bdim_at_front(x, dim, axis.size), 0, place)
            for name, x, dim in named
        ]
    results = _bind(primitive, Operands.named(params["names"], arrays), task)
    # `alike` has gathered the points' axes, but `vmap` expects its own to be divided.
    if axis.explicit_mesh_axis and place == task.batch:
        results = [_divide(x, place, axis.explicit_mesh_axis) for x in results]
    return results, [place] * len(results)


def _divide(array: jax.Array, dim: int, mesh_axis: Hashable) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(
        array, sharding.update(spec=jax.P(*sharding.spec[:dim], mesh_axis))
    )


def _define(name: str) -> core.Primitive:
    runs = xla.run, native.run, cuda.run, functools.partial(xla.run, on_cpu=True)
    by_xla, by_kernel, by_cuda, by_xla_on_cpu = (
        functools.partial(_run_on, run) for run in runs
    )
    primitive = define(name, by_xla, by_kernel, by_cuda, _types, by_xla_on_cpu)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


_gather_p, _scatter_p = _define("chainrax_gather"), _define("chainrax_scatter")


@custom_rule
def sample(
    coords: jax.Array, data: jax.Array, fill: jax.Array, *, task: Task
) -> jax.Array:
    """A plain gather, whose pullback finds both gradients in one scatter.

    It is called from the primitive, so that `vmap` is resolved first. Mapped over
    points, a bare rule would make one gradient of the whole image for each point.
    """
    return gather(Operands(coords, data, fill=fill), task)


@sample.def_rrule(selective=True)
def _sample_rrule(
    coords: jax.Array, data: jax.Array, fill: jax.Array, *, task: Task
) -> tuple[jax.Array, Callable[..., tuple[_RuleTangent | None, ...]]]:
    def pullback(
        dy: jax.Array, wanted: tuple[bool, bool, bool]
    ) -> tuple[_RuleTangent | None, ...]:
        probes = task.plan.next_orders(*task.orders) if wanted[0] else ()
        own = task._replace(orders=task.orders if wanted[1] else (), probes=probes)
        operands = Operands(coords, data if probes else None, dy)
        results = scatter(operands, own) if any(wanted[:2]) else []
        by_operand = [
            [results[-1].astype(coords.dtype)] if wanted[0] else [],
            results[:1] if wanted[1] else [],
            _fill_cotangent(coords, dy, task) if wanted[2] else [],
        ]
        return tuple(
            _summed_to(x.shape, parts) if parts else ZeroTangent()
            for x, parts in zip((coords, data, fill), by_operand, strict=True)
        )

    return sample.primal(coords, data, fill, task=task), pullback


@sample.def_frule(markers=True)
def _sample_frule(
    primals: Sequence[jax.Array], tangents: Sequence[_RuleTangent], *, task: Task
) -> tuple[jax.Array, _RuleTangent]:
    names = ("coords", "data", "fill")
    moving = [t if isinstance(t, jax.Array) else None for t in tangents]
    operands, changes = (Operands.named(names, xs) for xs in (primals, moving))
    parts = _gather_change(operands, changes, task)
    return gather(operands, task), total(parts) if parts else ZeroTangent()


def _through_rule(
    operands: Operands, changes: Operands, task: Task
) -> tuple[jax.Array, jax.Array]:
    """The jvp of `sample` in only what moves, so that its pullback skips the rest."""

    def function(moving: dict[str, jax.Array]) -> jax.Array:
        return sample(*(operands.given() | moving).values(), task=task)

    at = {name: getattr(operands, name) for name in changes.given()}
    y, dy = jax.jvp(function, [at], [changes.given()])
    return y, dy
