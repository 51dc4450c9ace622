"""Faults that lowering forgives, and that only the rule as written shows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from chainrax._support.leaves import is_differentiable
from chainrax.check._problem import Problem
from chainrax.check._report import Finding
from chainrax.rules import ZeroTangent, zero_tangent

# A rule may take its arguments otherwise than the function does, or need more from its
# caller. It has run through the proper call by now, so an error here only ends a check.


def check_constants(problem: Problem, rrule: Any) -> Iterator[Finding | str]:
    """An argument without floats must get `NoTangent()`."""
    constants = [
        index
        for index, arg in enumerate(problem.rule_args)
        if jax.tree_util.all_leaves([arg]) and not is_differentiable(arg)
    ]
    if not constants:
        return
    try:
        value, pullback = rrule(*problem.rule_args, **problem.kwargs)
        ones = jax.tree.map(lambda zero: zero + 1, zero_tangent(value))
        tangents = pullback(ones)
    except Exception:
        return
    shift = len(problem.rule_args) - len(problem.args)
    for index in constants if type(tangents) is tuple else ():
        tangent, path = (*tangents, *[None] * index)[index], f"args[{index - shift}]"
        if isinstance(tangent, ZeroTangent):
            yield f"{path} has no derivative, so NoTangent() fits it better than zero."
        elif is_differentiable(tangent) and np.any(tangent):
            message = (
                "the pullback gives it a tangent, but it is no float. Return "
                "NoTangent() for it, or check the rule with a float there."
            )
            yield Finding("fail", "constant", path, message)


def frule_value(problem: Problem, frule: Any) -> list[Any] | None:
    """The frule's own value, which goes unused where there is an rrule too."""
    args = problem.rule_args
    try:
        value, _ = frule(args, zero_tangent(args), **problem.kwargs)
    except Exception:
        return None
    return list(filter(is_differentiable, jax.tree.leaves(value)))
