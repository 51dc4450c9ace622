"""Turning a closure into a program and the arrays that it captured."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util
from jax.interpreters import ad, partial_eval

from chainrax._support.jax_internals import is_tracer
from chainrax._support.leaves import Skeleton, is_numeric, split
from chainrax.rules._strong_zeros import run_with_zeros

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What tracing raises for code that runs only on concrete arrays."""


_DEBUG_INFO = jax.api_util.debug_info("a rule", lambda: None, (), {})._replace(
    func_src_info="chainrax", arg_names=None, result_paths=None
)


class Program:
    """A traced function of captured arrays and then inputs. It holds no tracer."""

    def __init__(self, jaxpr: Any, outputs: Skeleton) -> None:
        self.jaxpr, self._outputs = jaxpr, outputs

    def __call__(self, captured: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """Run it. An input of None is a strong zero: it makes no NaN of an infinity."""
        if any(value is None for value in inputs):
            outputs = run_with_zeros(self.jaxpr, captured, inputs)
        else:
            outputs = jax.core.eval_jaxpr(self.jaxpr, (), *captured, *inputs)
        return self._outputs.fill(outputs)


def stage(
    function: Callable[..., Any], avals: Sequence[Any]
) -> tuple[Program, list[Any]]:
    """Trace `function`, and return its program and what it captured."""
    skeletons = []

    def flat(*inputs: Any) -> list[Any]:
        leaves, outputs = split(function(*inputs), is_numeric)
        skeletons.append(outputs)
        return leaves

    # Unlike make_jaxpr, this skips jit's machinery and its caches, which take as long
    # as tracing a small rule.
    wrapped = linear_util.wrap_init(flat, debug_info=_DEBUG_INFO)
    jaxpr, _, constants = partial_eval.trace_to_jaxpr_dynamic(wrapped, avals)
    return Program(_open(jaxpr), skeletons[0]), list(constants)


def with_strong_zeros(
    function: Callable[..., Any], avals: Sequence[Any], inputs: Sequence[Any]
) -> Any:
    """Call `function` with zeros for the inputs that are None, strong if it traces."""
    if any(value is None for value in inputs):
        try:
            program, captured = stage(function, avals)
        except NEEDS_VALUES:
            pass
        else:
            return program(captured, inputs)
    return function(
        *(
            ad.zeros_like_aval(aval) if value is None else jnp.asarray(value)
            for value, aval in zip(inputs, avals, strict=True)
        )
    )


def _open(jaxpr: Any) -> Any:
    """A jaxpr that takes its constants as leading inputs, and so lets go of them."""
    return core.Jaxpr(
        [],
        [*jaxpr.constvars, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        jaxpr.debug_info._replace(arg_names=None),
        jaxpr.is_high,
    )


def is_staging() -> bool:
    """Whether operations on concrete arrays are being traced, as under `jit`."""
    return is_tracer(jax.lax.neg(np.float32(0)))
