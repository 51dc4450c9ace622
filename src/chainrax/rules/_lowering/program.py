"""Turning a closure into a program and the arrays that it captured."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from chainrax._support.jax_internals.jaxprs import Aval, Jaxpr, evaluate, trace
from chainrax._support.jax_internals.traces import NEEDS_VALUES, zeros_of
from chainrax._support.leaves import Leaf, PyTree, Skeleton, is_numeric, split
from chainrax.rules._lowering.strong_zeros import run_with_zeros


class Program:
    """A traced function of captured arrays and then inputs. It holds no tracer."""

    def __init__(self, jaxpr: Jaxpr, outputs: Skeleton) -> None:
        self.jaxpr, self.outputs = jaxpr, outputs
        self.out_avals = [var.aval for var in jaxpr.outvars]

    def run(self, captured: Sequence[Leaf], inputs: Sequence[Leaf]) -> list[Leaf]:
        """Its arrays. An input of None is a zero that makes no NaN of an infinity."""
        if any(value is None for value in inputs):
            return run_with_zeros(self.jaxpr, captured, inputs)
        return evaluate(self.jaxpr, [*captured, *inputs])

    def __call__(self, captured: Sequence[Leaf], inputs: Sequence[Leaf]) -> PyTree:
        return self.outputs.fill(self.run(captured, inputs))


def stage(
    function: Callable[..., Any], avals: Sequence[Aval]
) -> tuple[Program, list[Any]]:
    """Trace `function`, and return its program and what it captured."""
    skeletons = []

    def flat(*inputs: Any) -> list[Any]:
        leaves, outputs = split(function(*inputs), is_numeric)
        skeletons.append(outputs)
        return leaves

    jaxpr, captured = trace(flat, avals)
    return Program(jaxpr, skeletons[0]), captured


def with_strong_zeros(
    function: Callable[..., Any], avals: Sequence[Aval], inputs: Sequence[Any]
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
            zeros_of(aval) if value is None else jnp.asarray(value)
            for value, aval in zip(inputs, avals, strict=True)
        )
    )
