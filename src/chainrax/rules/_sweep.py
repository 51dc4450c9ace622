"""A backward pass run one operation at a time, to blame the one that spoils it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend.source_info_util as source_info
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from chainrax._support.jax_internals import bind, interpret
from chainrax._support.leaves import is_differentiable, replaced
from chainrax._support.messages import describe
from chainrax.rules._explanation import Remark

# An operation inside a layer is then blamed on the user's line that called it.
source_info.register_exclusion(f"{Path(__file__).parents[1]}{os.sep}")

DEAD_RELU = "It is a dead relu: no input is positive"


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

    eqn: Any
    label: str
    inputs: list[Node]
    outputs: list[Node]


def run_forward(
    closed: Any, inputs: Sequence[Node], tape: list[Operation], caller: Any = None
) -> list[Node]:
    """Evaluate a jaxpr, opening up jitted calls, and record every operation."""

    def step(eqn: Any, operands: list[Node]) -> list[Node]:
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


def operation_name(eqn: Any) -> str:
    """The primitive's name, or for a function with a rule the function's."""
    if "call_jaxpr" in eqn.params:
        return str(eqn.params["call_jaxpr"].jaxpr.debug_info.func_name)
    return str(eqn.primitive.name)


def _label(eqn: Any, caller: Any) -> str:
    name = operation_name(eqn)
    if caller is not None and caller.params["name"] != name:
        name += f" in {caller.params['name']}"
    info = (caller or eqn).source_info
    places = [str(info.name_stack), source_info.summarize(info)]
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
        cause = DEAD_RELU if is_relu else "It is flat"
        yield Remark(
            "zero",
            f"The gradient becomes all zeros at {operation.label}. {cause} here, so "
            f"nothing reaches its input ({inputs}).",
        )


def precision_changes(eqn: Any, label: str) -> Iterator[Remark]:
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
        for jaxpr in core.jaxprs_in_params(eqn.params):
            for inner in jaxpr.eqns:
                yield from precision_changes(inner, _label(inner, None))


def _precision(aval: Any) -> Any:
    return jnp.finfo(aval.dtype).dtype
