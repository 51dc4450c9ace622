"""`closure`: a function as a pytree of the arrays that it captures."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.meshes import vary, varying_axes
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import (
    Leaf,
    PyTree,
    Skeleton,
    is_array,
    is_numeric,
    split,
)
from chainrax._support.messages import describe, name_of
from chainrax._support.paths import leaf_paths
from chainrax._support.validation import require_function
from chainrax.rules._errors import RuleError
from chainrax.rules._lowering.program import Program, stage

R = TypeVar("R")


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    """A function's program, and the arguments for which it holds."""

    name: str
    program: Program
    inputs: Skeleton
    avals: list[Aval]

    def arrays_of(self, args: Sequence[PyTree]) -> list[jax.Array]:
        """The arrays in a call's arguments, which must be like the examples."""
        leaves, treedef = jax.tree.flatten(args)
        fix = "Make the closure with examples like the arguments that it will get."
        if treedef != self.inputs.treedef:
            raise RuleError(
                f"The closure of {self.name} was made for arguments with the structure "
                f"{self.inputs.treedef}, but got {treedef}. {fix}"
            )
        avals = dict(zip(self.inputs.holes, self.avals, strict=True))
        for index, leaf in enumerate(leaves):
            example = avals.get(index, self.inputs.leaves[index])
            if not (_fits(leaf, example) if index in avals else _equal(leaf, example)):
                path = leaf_paths(args, "args")[index]
                raise RuleError(
                    f"The closure of {self.name} was made for {describe(example)} at "
                    f"{path}, but got {describe(leaf)}. {fix}",
                    path=path,
                )
        return [_as_type(leaves[index], aval) for index, aval in avals.items()]


def _fits(leaf: Leaf, aval: Aval) -> bool:
    if not is_numeric(leaf) or (found := jax.typeof(leaf)).shape != aval.shape:
        return False
    if found.weak_type and found.dtype != aval.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return bool(jnp.result_type(leaf, aval.dtype) == aval.dtype)
    return bool(found.dtype == aval.dtype)


def _equal(leaf: Leaf, example: Leaf) -> bool:
    return not is_numeric(leaf) and (leaf is example or leaf == example)


def _as_type(leaf: Leaf, aval: Aval) -> jax.Array:
    array = jnp.asarray(leaf)
    array = array if array.dtype == aval.dtype else array.astype(aval.dtype)
    return vary(array, varying_axes([aval]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Closure:
    """What `closure` returns. Its leaves are the arrays in `captured`."""

    captured: list[Leaf]
    traced: _Traced = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: PyTree) -> PyTree:
        return self.traced.program(self.captured, self.traced.arrays_of(args))

    def __repr__(self) -> str:
        return (
            f"closure({self.traced.name}, [{', '.join(map(describe, self.captured))}])"
        )


def closure(f: Callable[..., R], /, *example_args: PyTree) -> Callable[..., R]:
    """Turn a function into a pytree whose leaves are the arrays that it captures.

    A rule gives tangents only to arguments. Pass a function to a solver in this form,
    and the solver's rule can return a tangent for it, which reaches what it captured.
    `rrule_via_ad(lambda f, x: f(x), f, x)` computes such a tangent.

    Args:
        f: It is traced once, now, so it cannot branch in Python on array values.
        *example_args: Arguments with the structure, shapes and dtypes of those that
            the result will be called with. A `jax.ShapeDtypeStruct` will do.

    Returns:
        A callable pytree. Its field `captured` is the list of arrays.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> w = jnp.array([1.0, 2.0])
        >>> f = cr.closure(lambda x: w @ x, jnp.zeros(2))
        >>> df, _ = cr.gradient(lambda f, x: f(x), f, jnp.array([3.0, 4.0]))
        >>> df.captured
        [Array([3., 4.], dtype=float32)]
    """
    require_function("closure", f, "closure(f, *example_args)")
    examples, inputs = split(example_args, lambda x: is_array(x) or is_numeric(x))
    avals = list(map(jax.typeof, examples))

    def flat(*arrays: Any) -> PyTree:
        return f(*inputs.fill(arrays))

    try:
        program, captured = stage(flat, avals)
    except NEEDS_VALUES as error:
        error.add_note(
            f"closure traces {name_of(f)}, so it cannot use a Python `if` or NumPy on "
            "its arguments. Let it capture the values that must stay concrete."
        )
        raise
    return Closure(captured, _Traced(name_of(f), program, inputs, avals))
