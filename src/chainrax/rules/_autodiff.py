"""Values with pullbacks and pushforwards, for any function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from chainrax._support.leaves import (
    FloatFunction,
    is_differentiable,
    is_numeric,
    split,
    zeros_like,
)
from chainrax._support.messages import describe
from chainrax._support.validation import require_function
from chainrax.rules._call import Call
from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._errors import RuleError
from chainrax.rules._markers import NoTangent, NotImplementedTangent
from chainrax.rules._projection import project_leaves
from chainrax.rules._pullback import Forward
from chainrax.rules._staging import with_strong_zeros

Pullback = Callable[[Any], tuple[Any, ...]]


def _is_used(part: Any) -> bool:
    if isinstance(part, NotImplementedTangent):
        part.refuse()
    return is_numeric(part)


def _cotangents(value: Any, dy: Any) -> list[Any]:
    """For each float of `value` its cotangent, or None for a zero."""
    parts = project_leaves("pullback", value, dy, "output")
    return [p if _is_used(p) else None for p in parts if not isinstance(p, NoTangent)]


def rrule_via_ad(
    f: Callable[..., Any], /, *args: Any, **kwargs: Any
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
    require_function("rrule", f, "rrule(f, *args)")
    flat = FloatFunction(functools.partial(f, **kwargs), args)
    outputs, pull, rest = jax.vjp(flat.with_rest, flat.point, has_aux=True)
    value = rest.fill(outputs)

    def pullback(dy: Any) -> tuple[Any, ...]:
        cotangents = _cotangents(value, dy)
        avals = [jax.typeof(output).to_ct_aval() for output in outputs]
        pulled = with_strong_zeros(lambda *cts: pull(list(cts))[0], avals, cotangents)
        return flat.inputs.fill(pulled, rest=NoTangent())

    return value, pullback


def rrule(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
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
    return rrule_via_ad(f, *args, **kwargs)


def _own_rrule(
    f: CustomRule[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Pullback]:
    """Run the rule itself, so that a `not_implemented` tangent is handed on."""
    name, arguments = f.__name__, f._sort(args, kwargs)
    rule = f._rrules.find(arguments.args)
    assert rule is not None
    count = len(jax.tree.leaves(args))
    places = itertools.count()
    operands, inputs = split(
        (arguments.args, arguments.options),
        lambda leaf: next(places) < count and is_differentiable(leaf),
    )
    call = Call(name, f.primal, f._signature, inputs, arguments.given)
    call.prepare(operands)
    run = Forward(call, rule, operands, [True] * len(operands), keep_missing=True)
    assert call.outputs is not None
    value = call.outputs.fill(run.values)
    _, shape = split(args, is_differentiable)

    def pullback(dy: Any) -> tuple[Any, ...]:
        pulled = zip(
            run.pull_directly((), _cotangents(value, dy)), operands, strict=True
        )
        parts = [zeros_like(x) if part is None else part for part, x in pulled]
        return shape.fill(parts, rest=NoTangent())

    return value, pullback


def frule_via_ad(
    f: Callable[..., Any],
    primals: Sequence[Any],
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
    require_function("frule", f, "frule(f, primals, tangents)")
    sequences = tuple | list
    if not (
        isinstance(primals, sequences)
        and isinstance(tangents, sequences)
        and len(primals) == len(tangents)
    ):
        raise RuleError(
            "frule expects a tuple of primals and a tuple with one tangent for each, "
            f"but got {describe(primals)} and {describe(tangents)}. The function "
            "itself has no slot."
        )
    parts = project_leaves("frule", tuple(primals), tuple(tangents), "args")
    moving = list(map(_is_used, parts))
    flat = FloatFunction(functools.partial(f, **kwargs), primals, moving)
    outputs, changes, rest = jax.jvp(
        flat.with_rest, [flat.point], [flat.inputs.pick(parts)], has_aux=True
    )
    return rest.fill(outputs), rest.fill(changes, rest=NoTangent())


def frule(
    f: Callable[..., Any],
    primals: Sequence[Any],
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
    return frule_via_ad(f, primals, tangents, **kwargs)
