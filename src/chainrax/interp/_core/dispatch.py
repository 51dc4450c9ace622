"""Primitives that lower to the kernel on a CPU, and to XLA operations elsewhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from chainrax._support.jax_internals.meshes import auto_sharded, vary, varying_axes
from chainrax.interp._backends import native

Implementation = Callable[..., list[jax.Array]]


def define(
    name: str,
    by_xla: Implementation,
    by_kernel: Implementation,
    types: Callable[..., Any],
    by_xla_on_cpu: Implementation | None = None,
) -> core.Primitive:
    """A primitive with several results. Its parameter `plan` picks the back end."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)

    @functools.lru_cache(maxsize=256)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def evaluate(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def lower(ctx: Any, *operands: Any, on_cpu: bool, **params: Any) -> Any:
        plan = params["plan"]
        if plan.backend == "native" and not on_cpu:
            raise ValueError(
                'backend="native" runs only on a CPU, but this program is for another '
                'device. Use backend="auto".'
            )
        is_native = on_cpu and plan.backend != "xla" and not native.obstacle(plan)
        is_native &= all(aval.size != 0 for aval in ctx.avals_in)
        # An exported program may run where the kernel is not installed.
        is_export = ctx.module_context.lowering_parameters.for_export
        is_native &= plan.backend == "native" or not is_export
        fallback = by_xla_on_cpu if on_cpu and by_xla_on_cpu else by_xla
        function = auto_sharded(
            functools.partial(by_kernel if is_native else fallback, **params),
            [aval.sharding for aval in ctx.avals_out],
        )
        # Integer coordinates are located in float64, which holds them exactly.
        is_wide = any(aval.dtype != jnp.float32 for aval in ctx.avals_in)
        with jax.enable_x64(is_wide):
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, functools.partial(lower, on_cpu=False))
    mlir.register_lowering(
        primitive, functools.partial(lower, on_cpu=True), platform="cpu"
    )
    return primitive


def alike(arrays: Sequence[jax.Array], batch: int) -> list[jax.Array]:
    """Shard the first `batch` axes of all arrays alike, and no other axis."""
    avals = list(map(jax.typeof, arrays))
    varying = varying_axes(avals)
    arrays = [vary(array, varying) for array in arrays]
    shardings = [aval.sharding for aval in avals if aval.sharding.mesh.explicit_axes]
    if not shardings:
        return list(arrays)
    specs = [tuple(sharding.spec)[:batch] for sharding in shardings]
    spec = next((spec for spec in specs if any(spec)), ())
    lengths = jnp.broadcast_shapes(*(array.shape[:batch] for array in arrays))

    def reshard(array: jax.Array) -> jax.Array:
        axes = zip(spec, array.shape, lengths, strict=False)
        own = [name if length == full else None for name, length, full in axes]
        return jax.sharding.reshard(array, shardings[0].update(spec=jax.P(*own)))

    return list(map(reshard, arrays))
