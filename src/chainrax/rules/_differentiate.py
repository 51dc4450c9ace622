"""`rrule`, `frule` and `gradient`: JAX's transforms, for arguments with any leaves."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals.traces import zeros_of
from chainrax._support.leaves import (
    FloatFunction,
    Leaf,
    PyTree,
    is_differentiable,
    is_numeric,
    replaced,
    split,
)
from chainrax._support.messages import describe, name_of
from chainrax._support.validation import require_function
from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._errors import RuleError
from chainrax.rules._lowering.program import with_strong_zeros
from chainrax.rules._lowering.run_rrule import run_rrule
from chainrax.rules._state import Updates, Watcher, holds_state, write_back
from chainrax.rules._tangents.markers import NoTangent, NotImplementedTangent
from chainrax.rules._tangents.projection import project_leaves

Pullback = Callable[[Any], tuple[Any, ...]]


def _is_used(part: Any) -> bool:
    if isinstance(part, NotImplementedTangent):
        part.refuse()
    return is_numeric(part)


def _cotangents(value: Any, dy: PyTree) -> list[Any]:
    """For each float of `value` its cotangent, or None for a zero."""
    parts = project_leaves("pullback", value, dy, "output")
    return [p if _is_used(p) else None for p in parts if not isinstance(p, NoTangent)]


def rrule_via_ad(
    f: Callable[..., Any], /, *args: PyTree, **kwargs: Any
) -> tuple[Any, Pullback]:
    """`jax.vjp` in the form of an rrule, for rules of higher-order functions.

    Rules inside `f` apply. In the rule of `f` itself, pass `f.primal`.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> y, pullback = cr.rrule_via_ad(lambda g, x: g(x), jnp.sin, 0.0)
        >>> dg, dx = pullback(1.0)
        >>> dg, float(dx)
        (NoTangent(), 1.0)
    """
    value, pullback, _ = _vjp(f, args, kwargs)
    return value, pullback


def _watched(flat: FloatFunction, floats: Sequence[Leaf]) -> tuple[list[Leaf], Any]:
    """The floats of the value; for `has_aux`, its rest and the updates of NNX state."""
    args = flat.inputs.fill(floats)
    watcher = Watcher(args) if holds_state(args) else None
    outputs, rest = split(flat.function(*args), is_differentiable)
    return outputs, (rest, watcher.updates(writable=True) if watcher else {})


def _vjp(
    f: Callable[..., Any], args: tuple[PyTree, ...], kwargs: dict[str, Any]
) -> tuple[PyTree, Pullback, Updates]:
    require_function("rrule", f, "rrule(f, *args)")
    flat = FloatFunction(functools.partial(f, **kwargs), args)
    outputs, pull, (rest, updates) = jax.vjp(
        functools.partial(_watched, flat), flat.point, has_aux=True
    )
    value, inputs = rest.fill(outputs), flat.inputs
    avals = [jax.typeof(output).to_ct_aval() for output in outputs]

    def pullback(dy: PyTree) -> tuple[PyTree, ...]:
        cotangents = _cotangents(value, dy)
        pulled = with_strong_zeros(lambda *cts: pull(list(cts))[0], avals, cotangents)
        return inputs.fill(pulled, rest=NoTangent())

    return value, pullback, updates


def rrule(
    f: Callable[..., Any], /, *args: PyTree, **kwargs: Any
) -> tuple[Any, Pullback]:
    """The value of any function and its pullback, by its rule or else by autodiff.

    The pullback takes a tangent of the value in any form. It returns one tangent per
    positional argument, in that argument's structure, with dense zeros and with
    `NoTangent()` for leaves that are not floats.

    Examples:
        >>> import chainrax as cr
        >>> y, pullback = cr.rrule(lambda x, n: x**n, 3.0, 2)
        >>> dx, dn = pullback(1.0)
        >>> float(y), float(dx), dn
        (9.0, 6.0, NoTangent())
    """
    if isinstance(f, CustomRule) and f.rrule_for(*args, **kwargs):
        return _own_rrule(f, args, kwargs)
    value, pullback, updates = _vjp(f, args, kwargs)
    write_back(name_of(f), updates, args)
    return value, pullback


def _own_rrule(
    f: CustomRule[..., Any], args: tuple[PyTree, ...], kwargs: dict[str, Any]
) -> tuple[PyTree, Pullback]:
    """Run the rule itself, so that a `not_implemented` tangent is handed on."""
    arguments = f._sort(args, kwargs)
    rule = f._rrules.find(arguments.args)
    assert rule is not None
    count, places = len(jax.tree.leaves(args)), itertools.count()
    call, operands = f._call(
        arguments, [rule], lambda leaf: next(places) < count and is_differentiable(leaf)
    )
    call, _ = call.traced(operands)
    output, own = run_rrule(call, rule, operands, [True] * len(operands))
    pull = dataclasses.replace(own, keeps_missing=True).untraced()
    value, (_, inputs) = output.value(), split(args, is_differentiable)
    write_back(call.name, call.updates(operands), arguments.args, arguments.options)

    def pullback(dy: PyTree) -> tuple[PyTree, ...]:
        pulled = zip(pull((), _cotangents(value, dy)), own.operand_avals, strict=True)
        parts = [zeros_of(aval) if part is None else part for part, aval in pulled]
        return inputs.fill(parts, rest=NoTangent())

    return value, pullback


def frule_via_ad(
    f: Callable[..., Any],
    primals: Sequence[PyTree],
    tangents: Sequence[Any],
    /,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """`jax.jvp` in the form of an frule, for rules of higher-order functions.

    Rules inside `f` apply. In the rule of `f` itself, pass `f.primal`.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> apply = lambda g, x: g(x)
        >>> float(cr.frule_via_ad(apply, (jnp.sin, 0.0), (cr.NoTangent(), 2.0))[1])
        2.0
    """
    return _jvp(f, primals, tangents, kwargs)[:2]


def _jvp(
    f: Callable[..., Any],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    kwargs: dict[str, Any],
) -> tuple[PyTree, PyTree, Updates]:
    require_function("frule", f, "frule(f, primals, tangents)")
    sequences = tuple | list
    if not (
        isinstance(primals, sequences)
        and isinstance(tangents, sequences)
        and len(primals) == len(tangents)
    ):
        raise RuleError(
            "frule expects a tuple of primals and a tuple with one tangent for each, "
            f"but got {describe(primals)} and {describe(tangents)}. Write "
            "frule(f, (x, y), (dx, dy)): unlike in Julia, the function itself has no "
            "slot among the tangents."
        )
    parts = project_leaves("frule", tuple(primals), tuple(tangents), "args")
    moving = list(map(_is_used, parts))
    flat = FloatFunction(functools.partial(f, **kwargs), primals, moving)
    outputs, changes, (rest, updates) = jax.jvp(
        functools.partial(_watched, flat),
        [flat.point],
        [flat.inputs.pick(parts)],
        has_aux=True,
    )
    return rest.fill(outputs), rest.fill(changes, rest=NoTangent()), updates


def frule(
    f: Callable[..., Any],
    primals: Sequence[PyTree],
    tangents: Sequence[Any],
    /,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """The value of any function and its tangent, by its rule or else by autodiff.

    Each tangent may be an array, a pytree, a `Tangent` or a marker.

    Examples:
        >>> import chainrax as cr
        >>> y, dy = cr.frule(lambda x, y: x * y, (2.0, 3.0), (1.0, cr.ZeroTangent()))
        >>> float(y), float(dy)
        (6.0, 3.0)
    """
    value, tangent, updates = _jvp(f, primals, tangents, kwargs)
    write_back(name_of(f), updates, tuple(primals))
    return value, tangent


def gradient(
    f: Callable[..., Any],
    /,
    *args: PyTree,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    **kwargs: Any,
) -> Any:
    """The gradient of a real scalar function, as one tangent per argument.

    Unlike `jax.grad` it takes any leaves: those that are not floats get `NoTangent()`.

    Args:
        f: Returns a real scalar, or with `has_aux` that and anything else.
        *args: Any pytrees.
        argnums: Differentiate only these arguments. For one integer, the result is
            its bare tangent.
        has_aux: Return `(tangents, aux)`.
        **kwargs: Passed on to `f`.

    Raises:
        RuleError: If a chosen argument, or the whole call, has no float leaf.

    Examples:
        >>> import chainrax as cr
        >>> dx, dn = cr.gradient(lambda x, n: x**n, 3.0, 2)
        >>> float(dx), dn
        (6.0, NoTangent())
    """
    require_function("gradient", f, "gradient(f, *args)")
    name = f"gradient of {name_of(f)}"
    chosen, has_state = _chosen(name, args, argnums), holds_state(args)

    def of_chosen(*values: Any) -> Any:
        full = replaced(args, chosen, values)
        full = jax.tree.map(lambda leaf: leaf, full) if has_state else full
        watcher = Watcher(full) if has_state else None
        result = f(*full, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise RuleError(
                f"{name}: with has_aux the function must return (value, aux), but it "
                f"returned {describe(result)}."
            )
        value, aux = result if has_aux else (result, None)
        if not is_differentiable(value) or jnp.ndim(value) or jnp.iscomplexobj(value):
            raise RuleError(
                f"{name}: the function must return a real scalar, but it returned "
                f"{describe(value)}. Reduce it to one, or use chainrax.rrule."
            )
        updates = watcher.updates(writable=True) if watcher else {}
        return value, (split(aux, lambda _: False)[1], updates)

    flat = FloatFunction(of_chosen, [args[index] for index in chosen])
    parts, (aux, updates) = jax.grad(flat.value, has_aux=True)(flat.point)
    write_back(name, updates, args)
    tangents = flat.inputs.fill(parts, rest=NoTangent())
    tangents = tangents[0] if isinstance(argnums, int) else tangents
    return (tangents, aux.fill([])) if has_aux else tangents


def _chosen(
    name: str, args: tuple[PyTree, ...], argnums: int | Sequence[int] | None
) -> list[int]:
    if argnums is None:
        require_floats(name, args, "args")
        return list(range(len(args)))
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    chosen = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if len(set(chosen)) != len(numbers):
        raise RuleError(
            f"{name}: argnums={argnums} must name different ones of the {len(args)} "
            "positional arguments."
        )
    for index in chosen:
        require_floats(name, args[index], f"args[{index}]")
    return chosen


def require_floats(name: str, tree: PyTree, root: str) -> None:
    """Refuse to differentiate with respect to nothing."""
    leaves = jax.tree.leaves_with_path(tree)
    if any(is_differentiable(leaf) for _, leaf in leaves):
        return
    numeric = [pair for pair in leaves if is_numeric(pair[1])] or leaves
    path, leaf = numeric[0] if numeric else ((), tree)
    where = root + jax.tree_util.keystr(path)
    raise RuleError(
        f"{name}: expected a float leaf in {root}, but there is none: {where} is "
        f"{describe(leaf)}, and integers have no gradient. Convert it, for example "
        "with jnp.asarray(x, jnp.float32).",
        path=where,
    )
