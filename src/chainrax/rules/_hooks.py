"""Seeing, changing and stopping a cotangent on its way back."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.meshes import vary, varying_axes
from chainrax._support.jax_internals.traces import is_eager, is_ref, is_tracer
from chainrax._support.leaves import Leaf, PyTree, is_differentiable, norm, split
from chainrax._support.messages import describe, name_of
from chainrax._support.paths import leaf_paths
from chainrax._support.validation import require_function
from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._late_binding import reaches_tracer
from chainrax.rules._lowering.entry import named
from chainrax.rules._lowering.program import stage
from chainrax.rules._lowering.shared_outputs import spread
from chainrax.rules._tangents.markers import NoTangent, Thunk, ZeroTangent

Tree = TypeVar("Tree")
P = ParamSpec("P")
R = TypeVar("R")


def _identity(name: str, backward: Callable[..., PyTree]) -> Callable[..., Any]:
    """Returns `x`. Its pullback is `backward(dx, *captured)`."""

    def rrule(x: PyTree, *captured: jax.Array) -> Any:
        zeros = [ZeroTangent()] * len(captured)
        return x, lambda dx: (backward(dx, *captured), *zeros)

    function = CustomRule(named(name, lambda x, *captured: x))
    function.def_rrule(rrule)
    function.def_frule(
        lambda primals, tangents: (primals[0], tangents[0]), markers=True
    )

    def apply(x: PyTree, *captured: jax.Array) -> PyTree:
        # Under vmap `backward` runs for each example, so each needs its own cotangents.
        tracers = [*filter(is_tracer, jax.tree.leaves(x)), *captured]
        floats, rest = split(
            x, lambda leaf: is_tracer(leaf) and is_differentiable(leaf)
        )
        if floats and len(tracers) > 1 and not is_eager():
            x = rest.fill(spread(floats, tracers)[0])
        return function(x, *captured)

    return apply


def hook(fn: Callable[[Any], Any], x: Tree) -> Tree:
    """Return `x`, and apply `fn` to its cotangent in the backward pass.

    `fn` need not be linear. If it returns None, the cotangent goes on unchanged.
    Forward mode does not apply it.

    `fn` sees its variables as they are now, and they may be traced arrays. Under `jit`
    or `vmap`, or if it captures a differentiated array, it is traced now. Otherwise it
    runs in the backward pass, on concrete arrays.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> clip = lambda dx: jnp.clip(dx, -1, 1)
        >>> float(jax.grad(lambda x: 5 * cr.hook(clip, x))(2.0))
        1.0
    """
    require_function("hook", fn, "hook(fn, x)")
    name = f"hook_{name_of(fn)}" if name_of(fn).isidentifier() else "hook"

    def backward(dx: PyTree) -> PyTree:
        changed = fn(dx)
        return dx if changed is None else changed

    run: Callable[..., PyTree] = backward
    captured: list[jax.Array] = []
    is_traced = any(map(is_tracer, jax.tree.leaves(x)))
    if is_traced and (not is_eager() or reaches_tracer(fn)):
        # If it cannot be traced, it may yet run eagerly, or never be needed.
        with contextlib.suppress(Exception):
            run, x, captured = _traced(backward, x)
    return _identity(name, run)(x, *captured)


def _traced(
    backward: Callable[[PyTree], PyTree], x: PyTree
) -> tuple[Callable[..., PyTree], PyTree, list[jax.Array]]:
    """`backward` as a program, `x` on the devices that run it, and its captures."""
    floats, rest = split(x, is_differentiable)

    def flat(*cotangents: jax.Array) -> PyTree:
        return _forced(backward(rest.fill(cotangents, rest=NoTangent())))

    def types() -> list[Aval]:
        return [jax.typeof(leaf).to_ct_aval() for leaf in floats]

    avals = types()
    program, constants = stage(flat, avals)
    floats = _varying(floats, [c for c in constants if is_tracer(c) and not is_ref(c)])
    if varying_axes(types()) and types() != avals:
        program, constants = stage(flat, types())
    tracers, fixed = split(constants, is_tracer)

    def run(dx: PyTree, *captured: jax.Array) -> PyTree:
        return program(fixed.fill(captured), jax.tree.leaves(dx))

    return run, rest.fill(floats), tracers


def _forced(tangent: PyTree) -> PyTree:
    return jax.tree.map(lambda t: _forced(t()) if isinstance(t, Thunk) else t, tangent)


def _varying(floats: list[Leaf], captured: list[jax.Array]) -> list[Leaf]:
    """The same values, as one for each device on which any array here differs."""
    axes = varying_axes(map(jax.typeof, [*floats, *captured]))
    return [vary(leaf, axes) for leaf in floats]


def show_gradient(x: Tree, label: str = "gradient") -> Tree:
    """Return `x`, and print the cotangent of this use of it in the backward pass.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> _ = jax.grad(lambda x: 3 * cr.show_gradient(x, "x").sum())(jnp.ones(1))
        x: float32[1], norm 3: [3.]
    """

    if not isinstance(label, str):
        raise TypeError(
            f"show_gradient expects a string as the label, but got {describe(label)}. "
            "Write show_gradient(x, label)."
        )

    def backward(dx: Any) -> Any:
        for name, leaf in zip(leaf_paths(dx, label), jax.tree.leaves(dx), strict=True):
            if is_differentiable(leaf):
                jax.debug.callback(functools.partial(_show, name), leaf)
        return dx

    return _identity("show_gradient", backward)(x)


def _show(name: str, cotangent: Any) -> None:
    values = np.array2string(np.asarray(cotangent), threshold=12, edgeitems=2)
    print(f"{name}: {describe(cotangent)}, norm {norm(cotangent):.4g}: {values}")


def ignore_derivatives(x: Tree) -> Tree:
    """`stop_gradient` for any pytree, leaving leaves that are not traced as they are.

    Examples:
        >>> import jax, chainrax as cr
        >>> float(jax.grad(lambda x: x * cr.ignore_derivatives(x))(3.0))
        3.0
    """
    tracers, skeleton = split(x, is_tracer)
    return skeleton.fill(jax.lax.stop_gradient(tracers)) if tracers else x


def non_differentiable(function: Callable[P, R]) -> Callable[P, R]:
    """Give a function a zero derivative without ever differentiating its body.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> scale = cr.non_differentiable(jnp.abs)
        >>> float(jax.grad(lambda x: x / scale(x))(4.0))
        0.25
    """
    require_function(
        "non_differentiable", function, "ignore_derivatives(x) for a value"
    )

    @functools.wraps(function)
    def stopped(*args: PyTree, **kwargs: Any) -> R:
        args, kwargs = ignore_derivatives((args, kwargs))
        return ignore_derivatives(function(*args, **kwargs))

    return stopped
