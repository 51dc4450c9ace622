"""How JAX represents a `custom_jvp` or a `custom_vjp`. No other file knows."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import linear_util, source_info_util
from jax.interpreters import ad

from chainrax._support.jax_internals.jaxprs import (
    Equation,
    Jaxpr,
    called_jaxpr,
    closed_parts,
)
from chainrax._support.jax_internals.source import Frame
from chainrax._support.jax_internals.traces import (
    DIFFERENTIATING_TRACES,
    is_tracer,
    running_transforms,
)

_CALLS_WITH_RULES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def has_rule(eqn: Equation) -> bool:
    """Whether the equation calls a `custom_jvp` or `custom_vjp` function."""
    return eqn.primitive.name in _CALLS_WITH_RULES


def body_of(eqn: Equation) -> Jaxpr | None:
    """What a call runs, be it a plain one or that of a function with a rule."""
    key = _CALLS_WITH_RULES.get(eqn.primitive.name)
    return called_jaxpr(eqn) if key is None else eqn.params[key]


def operation_name(eqn: Equation) -> str:
    """The primitive's name, or for a function with a rule the function's."""
    if has_rule(eqn):
        return str(closed_parts(eqn.params["call_jaxpr"])[0].debug_info.func_name)
    return str(eqn.primitive.name)


def definition(eqn: Equation) -> Frame:
    """Where the function of an equation that has a rule is defined."""
    info = closed_parts(eqn.params["call_jaxpr"])[0].debug_info
    return Frame(info.func_filename or "", info.func_lineno or 0, info.func_name)


def keeping_pullback_lines(eqn: Equation) -> Mapping[str, Any]:
    """A rule's parameters, with which its pullback's equations name their own lines.

    Before JAX 0.12, those of a `custom_vjp` all name the line that called the function.
    """
    if "bwd" not in eqn.params or jax.__version_info__ >= (0, 12):
        return eqn.params
    original = eqn.params["bwd"]

    def backward(*operands: Any) -> Any:
        with source_info_util.user_context(None):  # This makes a copy to change.
            source_info_util.current().traceback = None
            return original.call_wrapped(*operands)

    wrapped = linear_util.wrap_init(backward, debug_info=original.debug_info)
    return {**eqn.params, "bwd": wrapped}


def shares_residual_layout(operands: Sequence[object]) -> bool:
    """Whether all derivatives of a `custom_vjp` call made now would share one layout.

    Before JAX 0.12.2, a call that is stored in a jaxpr has a single slot for the
    structure of its residuals. Each differentiation empties and overwrites it, on any
    thread and for any choice of operands.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return False
    # Those versions can no longer change, so their private attributes are safe to read.
    values: list[Any] = list(operands)
    for trace in running_transforms():
        own = [x for x in values if is_tracer(x) and x._trace is trace]
        if type(trace).__name__ in DIFFERENTIATING_TRACES:
            if any(not isinstance(x.tangent, ad.Zero) for x in own):
                return False
        elif type(trace).__name__ == "BatchTrace":
            values += [x.val for x in own]
        else:
            return type(trace).__name__ != "EvalTrace"
    return True


def refuses_forward_mode(error: Exception) -> bool:
    """Whether JAX raised this for `jvp` of a `custom_vjp` function."""
    return isinstance(error, TypeError) and "forward-mode autodiff" in str(error)
