"""The core of every sampling function, and its hand-written rules.

The rules hang on a primitive, so that `vmap` is resolved before they run. Mapped over
points, a bare rule would make one gradient of the whole image for each point.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from chainrax.interp._backends import native, xla
from chainrax.interp._bspline import BSpline, make_axis
from chainrax.interp._core.dispatch import alike, as_arrays, automatic, define, jvp_of
from chainrax.interp._core.plan import Plan
from chainrax.rules import ZeroTangent, custom_rule


def sample_coefficients(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> jax.Array:
    """Sample coefficients `(*B, *spatial, C)` at `(*B, *P, D)`, with a scalar fill."""
    fill = jnp.broadcast_to(fill, data.shape[:batch])
    return _value_p.bind(*alike([data, coords, fill], batch), plan=plan, batch=batch)[0]


@custom_rule
def sample(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> jax.Array:
    """`sample_coefficients`, with one fill for each image."""
    return _value_p.bind(data, coords, fill, plan=plan, batch=batch)[0]


@sample.def_rrule(selective=True)
def _sample_rrule(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> Any:
    def pullback(dy: jax.Array, wanted: tuple[bool, bool, bool]) -> Any:
        pulled: list[Any] = []
        if any(wanted[:2]):
            pulled = _pullback_p.bind(
                data, coords, dy, plan=plan, batch=batch, wanted=wanted[:2]
            )
        if wanted[2]:
            filled = xla.filled_points(plan, coords)[..., None]
            pulled = [
                *pulled,
                jnp.where(filled, dy, 0).sum(tuple(range(batch, dy.ndim))),
            ]
        remaining = iter(pulled)
        return tuple(next(remaining) if flag else ZeroTangent() for flag in wanted)

    return sample.primal(data, coords, fill, plan=plan, batch=batch), pullback


@sample.def_frule(markers=True)
def _sample_frule(primals: Any, tangents: Any, **params: Any) -> Any:
    types = _value_types(*map(jax.typeof, primals), **params)
    (y,), (dy,) = jvp_of(automatic(xla.value, types, params), primals, tangents)
    return y, dy


def _define_example(degree: int, extrapolate: str, sizes: tuple[int, ...]) -> None:
    def make_args() -> tuple[Any, ...]:
        rng = np.random.default_rng(degree)
        data = rng.standard_normal((2, *sizes, 2), np.float32)
        coords = rng.uniform(-1.5, 5.5, (2, 6, len(sizes))).astype(np.float32)
        return data, coords, np.array([0.5, -1], np.float32)

    axes = tuple(make_axis("sample", BSpline(degree), n, extrapolate) for n in sizes)
    sample.def_example(make_args, kwargs={"plan": Plan(axes, "auto"), "batch": 1})


_define_example(1, "reflect", (4, 5, 3))
_define_example(2, "fill", (5, 6))
_define_example(3, "line", (6, 5))


def _value_types(data: Any, coords: Any, fill: Any, **_: Any) -> list[Any]:
    return [coords.update(shape=(*coords.shape[:-1], data.shape[-1]), weak_type=False)]


def _pullback_types(
    data: Any, coords: Any, _: Any, *, wanted: Any, **__: Any
) -> list[Any]:
    pairs = zip((data, coords), wanted, strict=True)
    return [aval.update(weak_type=False) for aval, flag in pairs if flag]


def _value_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    y, dy = jvp_of(functools.partial(sample, **params), primals, as_arrays(tangents))
    return [y], [dy]


def _value_transpose(
    cotangents: Sequence[Any], data: Any, coords: Any, fill: Any, **params: Any
) -> list[Any]:
    """Sampling is linear in the data, so a user's linear rule may contain it."""
    if ad.is_undefined_primal(coords) or ad.is_undefined_primal(fill):
        raise NotImplementedError("sample can be transposed only in its data.")
    operands = (
        ad.zeros_like_aval(data.aval),
        coords,
        ad.instantiate_zeros(cotangents[0]),
    )
    return [*_pullback_p.bind(*operands, **params, wanted=(True, False)), None, None]


def _pullback_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    results = _pullback_p.bind(*primals, **params)
    params["plan"] = dataclasses.replace(params["plan"], compact=True)
    by_xla = automatic(xla.pullback, list(map(jax.typeof, results)), params)
    return results, jvp_of(by_xla, primals, as_arrays(tangents))[1]


def _batch(
    primitive: Any,
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[Any],
    **params: Any,
) -> tuple[list[Any], list[Any]]:
    """One call for the whole mapped axis: more points, or else more images."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    batch, is_value = params["batch"], primitive is _value_p

    def mapped(index: int, place: int) -> jax.Array:
        front = batching.bdim_at_front(operands[index], dims[index], axis.size)
        return jnp.moveaxis(front, 0, place)

    if dims[0] is None and (dims[2] is None if is_value else not params["wanted"][0]):
        place, third = batch, operands[2] if is_value else mapped(2, batch)
        operands = [operands[0], mapped(1, batch), third]
    else:
        place, params["batch"] = 0, batch + 1
        operands = [mapped(index, 0) for index in range(3)]
    results = primitive.bind(*alike(operands, params["batch"]), **params)
    if axis.explicit_mesh_axis and place:
        results = [
            _divide(result, place, axis.explicit_mesh_axis) for result in results
        ]
    return results, [place] * len(results)


def _divide(array: jax.Array, dim: int, mesh_axis: Any) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(
        array, sharding.update(spec=jax.P(*sharding.spec[:dim], mesh_axis))
    )


_value_p = define("chainrax_sample", xla.value, native.value, _value_types)
_pullback_p = define(
    "chainrax_sample_pullback", xla.pullback, native.pullback, _pullback_types
)
ad.primitive_jvps[_value_p] = _value_jvp
ad.primitive_transposes[_value_p] = _value_transpose
ad.primitive_jvps[_pullback_p] = _pullback_jvp
for _primitive in (_value_p, _pullback_p):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(
        _batch, _primitive
    )
