"""A call of compiled code, whose leading batch axes XLA may divide among devices."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

Attributes = Mapping[str, np.ndarray | np.generic | str | bool]


@dataclasses.dataclass(frozen=True)
class Site:
    """What is known of a call only when it is lowered."""

    _ctx: mlir.LoweringRuleContext

    @property
    def operands(self) -> Sequence[Any]:
        """Their shapes and dtypes. One that served a whole batch may be broadcast."""
        return self._ctx.avals_in

    def devices(self) -> Sequence[jax.Device]:
        """Those that the program may run on. They may be described, and not present."""
        backend = self._ctx.module_context.backend
        if backend is None:
            return jax.local_devices()
        return backend.local_devices() or backend.devices()


def custom_call(
    target: str,
    operands: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    batch: int,
    attributes: Callable[[Site], Attributes],
) -> list[jax.Array]:
    """Results of `shapes`, in the dtype of the last operand.

    No result may alias an operand: XLA forgets that when it divides the batch.
    """
    return _call_p.bind(
        *operands,
        target=target,
        shapes=tuple(shapes),
        batch=batch,
        attributes=attributes,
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
    return lowering(ctx, *operands, **params["attributes"](Site(ctx)))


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
mlir.register_lowering(_call_p, _lower_call)
