"""Two primitives that report on a rule's call, and change no value.

One hands the inputs to Python whenever it runs. `jax.debug.callback` alone would be
unrolled by `vmap`, would not say which inputs are differentiated, and costs many times
as much for each call. The other tells which outputs are differentiated.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from chainrax._support.jax_internals.jaxprs import (
    Equation,
    Jaxpr,
    inner_equations,
    with_effects_rewritten,
)
from chainrax._support.leaves import replaced


class Listener(Protocol):
    """What a tap reports to."""

    alarm: int | None
    """The number of a flag among the operands, at which no call may be missed."""

    @property
    def counts(self) -> bool:
        """Whether it wants the arrays. If not, compiled code need not compute them."""

    def receive(self, arrays: Sequence[np.ndarray], depth: int) -> None:
        """Take arrays that last only until it returns.

        Each has one leading axis for each of `depth` enclosing `vmap`s, of size 1 where
        it is not mapped.
        """

    def differentiate(self, flags: Sequence[bool]) -> None:
        """Learn which of the operands have a tangent."""


class Watcher(Protocol):
    """What is told how a rule's outputs are differentiated."""

    def push(self, outputs: Sequence[str]) -> None:
        """Learn that the rule gave a tangent for the outputs at these paths."""

    def pull(self, outputs: Sequence[str]) -> None:
        """Learn that the outputs at these paths got a cotangent."""


def tap(listener: Listener, operands: Sequence[Any]) -> None:
    """Report the operands' values to `listener`, under any transform."""
    _tap_p.bind(*operands, listener=listener, depth=0, is_thin=False)


def watch(listener: Watcher, outputs: Sequence[Any], paths: Sequence[str]) -> list[Any]:
    """The outputs as they are, but `listener` learns how they are differentiated."""
    return _watch_p.bind(*outputs, listener=listener, paths=tuple(paths))


def tapped_bytes(jaxpr: Jaxpr) -> int:
    """How much a program hands to Python, with each loop counted as one turn."""
    return sum(
        atom.aval.size * atom.aval.dtype.itemsize
        for eqn in _sources_of_effects(jaxpr.eqns)
        if eqn.primitive is _tap_p and eqn.params["listener"].counts
        for atom in eqn.invars
    )


def thinned(jaxpr: Jaxpr) -> Jaxpr | None:
    """The program with only its alarms recorded, or None if it has effects of its own.

    What is left is no effect to JAX, since any effect costs it its quick dispatch.
    """
    if any(eqn.primitive is not _tap_p for eqn in _sources_of_effects(jaxpr.eqns)):
        return None

    def rewrite(eqn: Equation) -> Equation | None:
        if eqn.primitive is not _tap_p:
            return eqn
        has_alarm = _alarm(eqn) is not None
        return eqn.replace(params=eqn.params | {"is_thin": True}) if has_alarm else None

    return with_effects_rewritten(jaxpr, rewrite, disarms=True)


def unalarmed(jaxpr: Jaxpr) -> Jaxpr | None:
    """The program with no alarm ever set, so that its taps need no backward pass.

    None if that saves nothing: it takes no gradient, or a later turn of a loop uses it.
    """
    if set(_alarms_in_loops(jaxpr.eqns, False)) != {False}:
        return None
    (unset,) = jax.make_jaxpr(lambda: np.False_)().jaxpr.outvars

    def rewrite(eqn: Equation) -> Equation:
        if (place := _alarm(eqn)) is None:
            return eqn
        return eqn.replace(invars=replaced(eqn.invars, [place], [unset]))

    return with_effects_rewritten(jaxpr, rewrite, disarms=False)


def _alarm(eqn: Equation) -> int | None:
    return eqn.params["listener"].alarm if eqn.primitive is _tap_p else None


def _alarms_in_loops(eqns: Iterable[Equation], is_in_loop: bool) -> Iterator[bool]:
    for eqn in (eqn for eqn in eqns if eqn.effects):
        if _alarm(eqn) is not None:
            yield is_in_loop
        is_loop = eqn.primitive.name in ("scan", "while")
        yield from _alarms_in_loops(inner_equations(eqn), is_in_loop or is_loop)


def _sources_of_effects(eqns: Iterable[Equation]) -> Iterator[Equation]:
    for eqn in (eqn for eqn in eqns if eqn.effects):
        inner = list(_sources_of_effects(inner_equations(eqn)))
        yield from inner or [eqn]


def _run(
    *operands: Any, listener: Listener, depth: int, is_thin: bool = False
) -> list[Any]:
    with jax.transfer_guard("allow"):
        arrays = (np.array(x, copy=None, ndmin=depth) for x in operands)
        listener.receive(list(arrays), depth)
    return []


@functools.cache
def effects() -> Any:
    """Those of a debug callback, which every transform allows and none removes."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    flags = [type(tangent) is not ad.Zero for tangent in tangents]
    params["listener"].differentiate(flags)
    return _tap_p.bind(*primals, **params), []


def _batch(operands: Any, axes: Any, *, depth: int, **params: Any) -> Any:
    leading = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return _tap_p.bind(*leading, depth=depth + 1, **params), []


def _lower(ctx: Any, *operands: Any, listener: Any, depth: int, is_thin: bool) -> Any:
    # An exported program cannot call Python, and may reuse a trace that has taps.
    if not listener.counts or ctx.module_context.lowering_parameters.for_export:
        return []
    run: Callable[..., Any] = functools.partial(_run, listener=listener, depth=depth)

    def if_alarmed(*arrays: jax.Array) -> list[Any]:
        params = {"listener": listener, "depth": depth, "is_thin": False}
        send = functools.partial(_tap_p.bind, *arrays, **params)
        return jax.lax.cond(arrays[listener.alarm].any(), send, list)

    if is_thin:
        return mlir.lower_fun(if_alarmed)(ctx, *operands)
    devices = ctx.module_context.axis_context
    if isinstance(devices, mlir.ShardingContext) and devices.num_devices == 1:
        results, _, _ = mlir.emit_python_callback(
            ctx, run, None, list(operands), ctx.avals_in, [], has_side_effect=True
        )
        return results
    return mlir.lower_fun(functools.partial(_gather, run))(ctx, *operands)


def _gather(run: Callable[..., Any], *arrays: jax.Array) -> list[Any]:
    """Only JAX's own callback knows how to gather from a mesh.

    It runs on threads where 64-bit types may be off, so those travel as their bits.
    """
    dtypes = [array.dtype for array in arrays]

    def is_wide(dtype: np.dtype) -> bool:
        return dtype.itemsize > (8 if dtype.kind == "c" else 4)

    def packed(x: jax.Array) -> jax.Array:
        x = jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x[..., None]
        return jax.lax.bitcast_convert_type(x, np.uint32)

    def unpacked(x: jax.Array, dtype: np.dtype) -> np.ndarray:
        words = np.ascontiguousarray(x).reshape(*x.shape[:-2], dtype.itemsize // 4)
        return words.view(dtype)[..., 0]

    def receive(*parts: jax.Array) -> None:
        pairs = zip(parts, dtypes, strict=True)
        run(*(unpacked(x, dtype) if is_wide(dtype) else x for x, dtype in pairs))

    with jax.enable_x64(any(map(is_wide, dtypes))):
        jax.debug.callback(
            receive, *(packed(x) if is_wide(x.dtype) else x for x in arrays)
        )
    return []


_tap_p = core.Primitive("chainrax_record")
_tap_p.multiple_results = True
_tap_p.def_impl(_run)
_tap_p.def_effectful_abstract_eval(
    lambda *avals, is_thin, **params: ([], core.no_effects if is_thin else effects())
)
# A thin tap has no effect to keep it alive. The equation comes last on every JAX.
partial_eval.dce_rules[_tap_p] = lambda *args: ([True] * len(args[-1].invars), args[-1])
ad.primitive_jvps[_tap_p] = _jvp
ad.primitive_transposes[_tap_p] = lambda _, *operands, **params: [None] * len(operands)
batching.primitive_batchers[_tap_p] = _batch
mlir.register_lowering(_tap_p, _lower, cacheable=False)


def _watch_jvp(primals: Any, tangents: Any, *, listener: Watcher, paths: Any) -> Any:
    live = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    listener.push([paths[n] for n in live])
    watched = watch(listener, [tangents[n] for n in live], [paths[n] for n in live])
    return primals, replaced(tangents, live, watched)


def _watch_transpose(cts: Any, *operands: Any, listener: Watcher, paths: Any) -> Any:
    pairs = zip(paths, cts, strict=True)
    listener.pull([path for path, ct in pairs if type(ct) is not ad.Zero])
    return [
        ct if ad.is_undefined_primal(operand) else None
        for ct, operand in zip(cts, operands, strict=True)
    ]


def _watch_pruned(used: Sequence[bool], *rest: Any) -> tuple[Any, Equation | None]:
    """Keep no array alive for the sake of the others."""
    eqn = rest[-1]
    inputs, outputs, paths = (
        list(itertools.compress(each, used))
        for each in (eqn.invars, eqn.outvars, eqn.params["paths"])
    )
    params = eqn.params | {"paths": tuple(paths)}
    pruned = eqn.replace(invars=inputs, outvars=outputs, params=params)
    return list(used), pruned if outputs else None


_watch_p = core.Primitive("chainrax_watch")
_watch_p.multiple_results = True
_watch_p.def_impl(lambda *operands, **params: operands)
_watch_p.def_abstract_eval(lambda *avals, **params: avals)
partial_eval.dce_rules[_watch_p] = _watch_pruned
ad.primitive_jvps[_watch_p] = _watch_jvp
ad.primitive_transposes[_watch_p] = _watch_transpose
batching.primitive_batchers[_watch_p] = lambda operands, axes, **params: (
    _watch_p.bind(*operands, **params),
    axes,
)
mlir.register_lowering(_watch_p, lambda ctx, *operands, **params: operands)
