"""A backward pass run one operation at a time, to blame the one at fault."""

import os
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals import (
    Equation,
    Jaxpr,
    bind,
    hide_from_source_lines,
    inner_equations,
    interpret,
    operation_name,
    source_line,
)
from chainrax._support.leaves import is_differentiable, replaced
from chainrax._support.messages import describe
from chainrax.rules._explain.report import Remark

# An operation inside a layer is then blamed on the user's line that called it.
hide_from_source_lines(f"{resources.files('chainrax')}{os.sep}")


class Node:
    """A value of the forward pass, and what has been pulled back to it."""

    def __init__(self, value: Any, *, active: bool = False) -> None:
        self.value, self.active = value, active
        self.cotangent: Any = None

    def receive(self, cotangent: Any) -> None:
        """Add to the cotangent."""
        old = self.cotangent
        self.cotangent = cotangent if old is None else old + cotangent


class Operation(NamedTuple):
    """An equation that has run. `label` names it and its line in the user's code."""

    eqn: Equation
    label: str
    inputs: list[Node]
    outputs: list[Node]


def run_forward(
    closed: Jaxpr, inputs: Sequence[Node], tape: list[Operation], caller: Any = None
) -> list[Node]:
    """Evaluate a jaxpr, opening up jitted calls, and record every operation."""

    def step(eqn: Equation, operands: list[Node]) -> list[Node]:
        if eqn.primitive.name == "jit":
            return run_forward(eqn.params["jaxpr"], operands, tape, caller or eqn)
        active = any(node.active for node in operands)
        results = [
            Node(value, active=active and is_differentiable(value))
            for value in bind(eqn, [node.value for node in operands])
        ]
        tape.append(Operation(eqn, _label(eqn, caller), operands, results))
        return results

    return interpret(closed, inputs, step, lambda value, _: Node(value))


def _label(eqn: Equation, caller: Any) -> str:
    name = operation_name(eqn)
    if caller is not None and caller.params["name"] != name:
        name += f" in {caller.params['name']}"
    eqn = caller or eqn
    places = [str(eqn.source_info.name_stack), source_line(eqn)]
    return f"{name} at {', '.join(filter(None, places))}"


def pull_back(operation: Operation) -> list[tuple[Node, Any]]:
    """The cotangent that one operation gives to each of its active inputs."""
    moving = [i for i, node in enumerate(operation.inputs) if node.active]
    reached = [
        i for i, node in enumerate(operation.outputs) if node.cotangent is not None
    ]
    if not moving or not reached:
        return []

    def apply(*values: Any) -> list[Any]:
        inputs = [node.value for node in operation.inputs]
        results = bind(operation.eqn, replaced(inputs, moving, values))
        return [results[index] for index in reached]

    nodes = [operation.inputs[index] for index in moving]
    _, pull = jax.vjp(apply, *(node.value for node in nodes))
    cotangents = pull([operation.outputs[index].cotangent for index in reached])
    return list(zip(nodes, cotangents, strict=True))


def is_finite(values: Sequence[Any]) -> bool:
    """Whether the floats among `values` hold no NaN and no infinity."""
    return all(bool(jnp.isfinite(x).all()) for x in values if is_differentiable(x))


def _nonfinite_kind(values: Sequence[Any]) -> str:
    has_nan = any(jnp.isnan(x).any() for x in values if is_differentiable(x))
    return "NaN" if has_nan else "infinity"


def first_forward_fault(tape: Sequence[Operation]) -> Remark | None:
    """The first operation that makes a NaN or an infinity of finite inputs."""
    for operation in tape:
        outputs = [node.value for node in operation.outputs]
        inputs = [node.value for node in operation.inputs]
        if not is_finite(outputs) and is_finite(inputs):
            return Remark(
                "nonfinite",
                f"The forward pass gets its first {_nonfinite_kind(outputs)} from "
                f"{operation.label}.",
            )
    return None


def judge(operation: Operation, pulled: Sequence[Any]) -> Iterator[Remark]:
    """What is wrong with the cotangents that one operation gave."""
    received = [n.cotangent for n in operation.outputs if n.cotangent is not None]
    if not is_finite(pulled) and is_finite(received):
        yield Remark(
            "nonfinite",
            f"The first {_nonfinite_kind(pulled)} of the backward pass comes from "
            f"{operation.label}: its cotangent was finite, but its derivative is not.",
        )
    elif operation.eqn.primitive.name == "stop_gradient":
        yield Remark(
            "zero",
            f"The gradient is cut on purpose by {operation.label}: a frozen layer, or "
            "ignore_derivatives.",
        )
    elif any(map(np.any, received)) and not any(map(np.any, pulled)):
        is_relu = operation_name(operation.eqn) in ("relu", "max")
        inputs = ", ".join(describe(np.asarray(ct)) for ct in pulled)
        cause = "It is a dead relu: no input is positive" if is_relu else "It is flat"
        yield Remark(
            "zero",
            f"The gradient becomes all zeros at {operation.label}. {cause} here, so "
            f"nothing reaches its input ({inputs}).",
            is_dead_relu=is_relu,
        )


def precision_changes(eqn: Equation, label: str) -> Iterator[Remark]:
    """Conversions between float types in an equation, or in a loop or branch of it."""
    if eqn.primitive.name == "convert_element_type":
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        floats = all(jnp.issubdtype(a.dtype, jnp.inexact) for a in (before, after))
        is_weak = before.weak_type and not before.shape
        if floats and not is_weak and _precision(before) != _precision(after):
            yield Remark(
                "precision",
                f"The precision changes from {before.dtype} to {after.dtype} "
                f"({label}), and the cotangent is cast back there. Give data, targets "
                "and parameters one dtype.",
            )
    elif not eqn.primitive.name.startswith("custom_"):
        for inner in inner_equations(eqn):
            yield from precision_changes(inner, _label(inner, None))


def _precision(aval: Any) -> Any:
    return jnp.finfo(aval.dtype).dtype
