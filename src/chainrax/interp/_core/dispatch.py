"""Primitives that lower to the CPU kernel, to CUDA kernels or to XLA operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from chainrax._support.jax_internals.meshes import auto_sharded, vary, varying_axes
from chainrax.interp._backends import native
from chainrax.interp._backends.cuda import launcher
from chainrax.interp._core.plan import Plan

Implementation = Callable[..., list[jax.Array]]
Choice = Literal["kernel", "cuda", "xla"]


def obstacle(plan: Plan) -> str:
    """Why `backend="native"` can run `plan` on no device, or "".

    Which device a program is for is not known until it is lowered.
    """
    on_cpu = native.obstacle(plan)
    return on_cpu if on_cpu and launcher.obstacle() else ""


def _choose(plan: Plan, platform: str | None, is_export: bool) -> Choice:
    """An exported program may run where chainrax is absent, or on another card."""
    if plan.backend != "native":
        # The CUDA kernels have never run on a card, so only "native" gets them.
        is_open = plan.backend == "auto" and platform == "cpu" and not is_export
        return "kernel" if is_open and not native.obstacle(plan) else "xla"
    if platform == "cuda":
        return "xla" if is_export else "cuda"
    if platform != "cpu":
        raise ValueError(
            'backend="native" runs only on CPUs and NVIDIA GPUs, but this program is '
            'for another device. Use backend="auto".'
        )
    if reason := native.obstacle(plan):
        raise ValueError(
            f'backend="native" cannot run on a CPU: {reason}. Use backend="auto".'
        )
    return "kernel"


def define(
    name: str,
    by_xla: Implementation,
    by_kernel: Implementation,
    by_cuda: Implementation,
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

    def lower(
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        platform: str | None,
        **params: Any,
    ) -> Any:
        is_export = ctx.module_context.lowering_parameters.for_export
        choice = _choose(params["plan"], platform, is_export)
        avals: Sequence[Any] = ctx.avals_in
        if choice == "xla" or any(aval.size == 0 for aval in avals):
            run = by_xla_on_cpu if platform == "cpu" and by_xla_on_cpu else by_xla
        else:
            run = by_cuda if choice == "cuda" else by_kernel
        function = auto_sharded(
            functools.partial(run, **params),
            [aval.sharding for aval in ctx.avals_out],
        )
        # Integer coordinates are located in float64, which holds them exactly.
        is_wide = any(aval.dtype != jnp.float32 for aval in avals)
        with jax.enable_x64(is_wide):
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

    primitive.def_impl(evaluate)
    for platform in (None, "cpu", "cuda"):
        rule = functools.partial(lower, platform=platform)
        mlir.register_lowering(primitive, rule, platform=platform)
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
