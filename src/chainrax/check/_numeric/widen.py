"""Running a traced function in double precision, whatever it casts to inside."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support import jax_internals as internals
from chainrax._support.jax_internals import Aval, Equation, Jaxpr
from chainrax._support.leaves import is_inexact
from chainrax.check._numeric.tolerances import DOUBLE, MAX_TURNS
from chainrax.check._vectors import epsilon, widest

# Operations with one of these words in their names work on the types they were given.
_TYPED = ("callback", "ffi", "custom_call", "bitcast", "nextafter", "rng", "fft")


@dataclasses.dataclass
class Traits:
    """What a function has inside.

    Attributes:
        eps: The spacing of the coarsest precision that could not be widened.
        narrowest: The narrowest type to which it casts a value down, if any.
        loops: Whether it has a while loop, and so may stop at a tolerance.
        opaque: Whether it runs code that JAX cannot see.
    """

    eps: float = DOUBLE
    narrowest: np.dtype | None = None
    loops: bool = False
    opaque: bool = False


def _wide(value: Any, aval: Aval) -> Any:
    return jnp.asarray(value).astype(widest(aval.dtype)) if is_inexact(aval) else value


def run_wide(jaxpr: Jaxpr, inputs: Sequence[Any], traits: Traits) -> list[Any]:
    """Evaluate a jaxpr on double-precision inputs, and fill in its `traits`.

    Hand-written rules are left out, so autodiff of this is a second opinion.
    """
    step = functools.partial(_step, traits=traits)
    return internals.interpret(jaxpr, inputs, step, _wide)


def _step(eqn: Equation, values: list[Any], traits: Traits) -> list[Any]:
    name, params = eqn.primitive.name, dict(eqn.params)
    if (body := internals.called_jaxpr(eqn, through_rules=True)) is not None:
        return run_wide(body, values, traits)
    if name == "while":
        return _bounded_loop(eqn, values, traits)
    if name == "reduce_precision":
        return values
    _note_cast(eqn, traits)
    if any(word in name for word in _TYPED) or internals.inner_jaxprs(eqn):
        _note_unwidened(eqn, traits)
        values = [
            value.astype(var.aval.dtype) if is_inexact(var.aval) else value
            for value, var in zip(values, eqn.invars, strict=True)
        ]
    else:
        for key in ("new_dtype", "preferred_element_type", "dtype"):
            if params.get(key) is not None and is_inexact(eqn.outvars[0].aval):
                params[key] = widest(params[key])
    if name == "pure_callback":
        results = _call_host(eqn, values)
    else:
        results = internals.bind(eqn, values, params)
    return [_wide(x, var.aval) for x, var in zip(results, eqn.outvars, strict=True)]


def _bounded_loop(eqn: Equation, values: list[Any], traits: Traits) -> list[Any]:
    """A while loop that gives NaN where a step has kept it from converging."""
    traits.loops = True
    cond, body, start = internals.while_parts(eqn, values)

    def goes_on(state: Any) -> Any:
        (flag,) = run_wide(cond[0], [*cond[1], *state[1]], traits)
        return jnp.any(flag) & (state[0] < MAX_TURNS)

    def turn(state: Any) -> Any:
        new = run_wide(body[0], [*body[1], *state[1]], traits)
        (flag,) = run_wide(cond[0], [*cond[1], *state[1]], traits)
        if jnp.ndim(flag):  # Under vmap, members that have finished stand still.
            new = [
                jnp.where(jnp.expand_dims(flag, range(flag.ndim, a.ndim)), a, b)
                for a, b in zip(new, state[1], strict=True)
            ]
        return state[0] + 1, new

    turns, results = jax.lax.while_loop(goes_on, turn, (0, start))
    return [
        jnp.where(turns < MAX_TURNS, x, jnp.nan) if is_inexact(x) else x
        for x in results
    ]


def _note_cast(eqn: Equation, traits: Traits) -> None:
    if eqn.primitive.name != "convert_element_type":
        return
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if is_inexact(before) and is_inexact(after) and not before.weak_type:
        known = epsilon(traits.narrowest or before.dtype)
        if epsilon(after.dtype) > max(epsilon(before.dtype), known):
            traits.narrowest = after.dtype


def _note_unwidened(eqn: Equation, traits: Traits) -> None:
    name = eqn.primitive.name
    traits.loops |= name == "while"
    traits.opaque |= "callback" in name or "ffi" in name
    # Floats made from integers alone, such as random draws, do not move with the point.
    if any(is_inexact(v.aval) and not internals.is_literal(v) for v in eqn.invars):
        spacings = [epsilon(v.aval.dtype) for v in eqn.outvars if is_inexact(v.aval)]
        traits.eps = max([traits.eps, *spacings])
    for inner in internals.inner_equations(eqn):
        _note_unwidened(inner, traits)


def _call_host(eqn: Equation, values: list[Any]) -> list[Any]:
    """Run a callback with 64-bit types on, as they are not on the thread it gets.

    Arrays cross as bytes, which JAX does not narrow.
    """
    ins, outs = ([var.aval for var in side] for side in (eqn.invars, eqn.outvars))

    def call(*buffers: Any) -> list[np.ndarray]:
        arrays = [
            np.array(buffer).reshape(-1).view(aval.dtype).reshape(aval.shape)
            for buffer, aval in zip(buffers, ins, strict=True)
        ]
        with jax.enable_x64(True), np.errstate(all="ignore"):
            try:
                results = eqn.params["callback"](*map(jnp.asarray, arrays))
            except Exception:
                # Host code often raises for a step outside its domain.
                results = [
                    np.full(a.shape, np.nan if is_inexact(a) else 0) for a in outs
                ]
        return [
            np.array(result, aval.dtype).reshape(-1).view(np.uint8)
            for result, aval in zip(results, outs, strict=True)
        ]

    shapes = [
        jax.ShapeDtypeStruct((a.size * a.dtype.itemsize,), np.uint8) for a in outs
    ]
    buffers = [jnp.ravel(jnp.asarray(value)).view(np.uint8) for value in values]
    # Without this guard, autodiff would see the bytes as constants and give zeros.
    buffers = _refuse_derivative(buffers, [x for x in values if is_inexact(x)])
    results = jax.pure_callback(call, shapes, *buffers)
    return [
        result.view(aval.dtype).reshape(aval.shape)
        for result, aval in zip(results, outs, strict=True)
    ]


@jax.custom_jvp
def _refuse_derivative(buffers: list[Any], floats: list[Any]) -> list[Any]:
    return buffers


@_refuse_derivative.defjvp
def _no_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("a callback has no derivative")
