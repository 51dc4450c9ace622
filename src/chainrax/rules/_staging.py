"""Turning a closure into a program and the arrays that it captured."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util
from jax.interpreters import ad, partial_eval

from chainrax.rules._leaves import (
    Skeleton,
    is_differentiable,
    is_numeric,
    is_tracer,
    split,
)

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
            values = [*captured, *(_ZERO if x is None else x for x in inputs)]
            sources = [_FIXED] * len(captured)
            sources += [_UNUSED if x is None else _USED for x in inputs]
            results = zip(*_run(self.jaxpr, values, sources), strict=True)
            outputs = [
                _settled(value, source, var)
                for (value, source), var in zip(
                    results, self.jaxpr.outvars, strict=True
                )
            ]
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


def bind(eqn: Any, values: Sequence[Any]) -> list[Any]:
    """Apply one equation of a jaxpr."""
    primitive = eqn.primitive
    with eqn.ctx.manager:
        out = primitive.bind(*values, **primitive.get_bind_params(eqn.params))
    return out if primitive.multiple_results else [out]


# Which inputs a value comes from, as bits.
_FIXED, _UNUSED, _USED = 0, 1, 2
_ZERO: Any = object()

_ZERO_IF_ANY = {"mul", "dot_general", "conv_general_dilated"}
_ZERO_IF_FIRST = {
    *("div", "neg", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze"),
    *("transpose", "reduce_sum", "slice", "rev", "real", "imag", "conj", "pvary"),
}


def _settled(value: Any, source: int, var: Any) -> Any:
    """A plain array, without the NaNs that zero times infinity has made."""
    if value is _ZERO:
        return ad.zeros_like_aval(var.aval)
    if source == _UNUSED and is_differentiable(value):
        return jax.lax.select(jnp.isnan(value), jnp.zeros_like(value), value)
    return value


def _run(
    jaxpr: Any, values: Sequence[Any], sources: Sequence[int]
) -> tuple[list[Any], list[int]]:
    known = dict(zip(jaxpr.invars, zip(values, sources, strict=True), strict=True))

    def read(atoms: Sequence[Any]) -> tuple[list[Any], list[int]]:
        pairs = [
            (atom.val, _FIXED) if isinstance(atom, core.Literal) else known[atom]
            for atom in atoms
        ]
        return [value for value, _ in pairs], [source for _, source in pairs]

    for eqn in jaxpr.eqns:
        results = zip(*_step(eqn, *read(eqn.invars)), strict=True)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _step(
    eqn: Any, values: list[Any], sources: list[int]
) -> tuple[list[Any], list[int]]:
    name, zero = eqn.primitive.name, [value is _ZERO for value in values]
    if (
        (name in _ZERO_IF_ANY and any(zero))
        or (name in _ZERO_IF_FIRST and zero[0])
        or (name in ("add", "add_any", "sub") and all(zero))
    ):
        return [_ZERO], [_UNUSED]
    if name == "jit" and _UNUSED in sources:
        inner = eqn.params["jaxpr"]
        fixed = [_FIXED] * len(inner.consts)
        return _run(_open(inner.jaxpr), [*inner.consts, *values], fixed + sources)
    joint = _FIXED
    for source in sources:
        joint |= source
    values = [
        _settled(value, source if joint & _USED else _FIXED, var)
        for value, source, var in zip(values, sources, eqn.invars, strict=True)
    ]
    return bind(eqn, values), [joint] * len(eqn.outvars)
