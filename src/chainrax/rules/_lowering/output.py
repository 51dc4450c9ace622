"""A value, as the flat arrays that JAX sees, and the check of what a rule returns."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals.traces import is_ref, is_tracer
from chainrax._support.leaves import (
    Leaf,
    PyTree,
    Skeleton,
    is_inexact,
    is_numeric,
    split,
)
from chainrax._support.messages import describe
from chainrax._support.paths import leaf_paths
from chainrax.rules._errors import RuleError
from chainrax.rules._lowering.program import Program


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """A function's value, as the arrays that JAX sees and the rest of it.

    Attributes:
        marks: Inside a call, how its shared outputs were batched.
    """

    arrays: list[Leaf]
    rest: Skeleton = dataclasses.field(metadata={"static": True})
    marks: list[Leaf] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, value: PyTree) -> "Output":
        """Take a value apart."""
        arrays, rest = split(value, is_numeric)
        return cls(as_arrays(arrays), rest)

    def value(self) -> PyTree:
        """The value as the user wrote it."""
        return self.rest.fill(self.arrays)


def as_arrays(values: Sequence[Leaf]) -> list[jax.Array]:
    """Numbers and NumPy arrays as JAX arrays, which is what a trace would give."""
    return [x if is_tracer(x) or is_ref(x) else jnp.asarray(x) for x in values]


def checked_output(name: str, body: Program | None, value: PyTree, kind: str) -> Output:
    """The value that a rule gave, which must look like the function's own."""
    output = Output.of(value)
    if body is None:
        return output
    arrays, own = output.arrays, body.outputs
    fix = f"Return the same value, for example {name}.primal(...)."
    if (output.rest.treedef, output.rest.holes) != (own.treedef, own.holes):
        raise RuleError(
            f"{name}: the {kind}'s value has the structure "
            f"{output.rest.treedef}, but the function returns {own.treedef}. {fix}",
            path="output",
        )
    for index, aval in enumerate(body.out_avals):
        found = jax.typeof(arrays[index])
        is_loose = found.weak_type or aval.weak_type
        fits = found.dtype == aval.dtype or (
            is_loose and is_inexact(found) == is_inexact(aval)
        )
        if found.shape != aval.shape or not fits:
            path = leaf_paths(value, "output")[own.holes[index]]
            raise RuleError(
                f"{name}: the {kind}'s value is {describe(found)} at {path}, "
                f"but the function returns {describe(aval)} there (shape "
                f"{found.shape} against {aval.shape}). {fix}",
                path=path,
            )
        if found.dtype != aval.dtype:
            arrays[index] = arrays[index].astype(aval.dtype)
    return Output(arrays, own)
