"""One call of a function with rules, reduced to flat lists of arrays for JAX."""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals import is_tracer
from chainrax._support.leaves import (
    Skeleton,
    is_differentiable,
    is_inexact,
    is_numeric,
    split,
)
from chainrax._support.messages import describe
from chainrax._support.paths import leaf_paths
from chainrax.rules import _modes
from chainrax.rules._errors import RuleError, closure_error
from chainrax.rules._signature import Arguments, Signature
from chainrax.rules._staging import Program, stage


class _Running(NamedTuple):
    """A call whose rule is running, and may well call the function again."""

    call: "Call"
    operands: Sequence[Any]

    def is_same(self, other: "Call", tracers: Sequence[Any]) -> bool:
        mine, theirs = self.call.inputs, other.inputs
        return (
            self.call.primal is other.primal
            and self.call.out_avals is not None
            and list(map(jax.typeof, tracers)) == list(map(jax.typeof, self.operands))
            and (mine.holes, mine.treedef) == (theirs.holes, theirs.treedef)
            and all(map(operator.is_, mine.leaves, theirs.leaves))
        )


_running: contextvars.ContextVar[_Running | None] = contextvars.ContextVar(
    "running", default=None
)


class Call:
    """All that is static about a call. JAX may keep it, so it holds no tracer.

    The operands that JAX sees are the tracers among the arguments, and after them
    the tracers that the function closes over. Every other leaf reaches the rule as it
    is.
    """

    def __init__(
        self,
        name: str,
        primal: Callable[..., Any],
        signature: Signature,
        inputs: Skeleton,
        given: int,
    ) -> None:
        self.name, self.primal, self.signature = name, primal, signature
        self.inputs, self.given = inputs, given
        self.outputs: Skeleton | None = None
        self.returned = False
        self._program: Program | None = None
        self._constants: Skeleton
        self._strict = _modes.strict_place.value
        self._observer = _modes.observer.value

    def arguments(self, operands: Sequence[Any]) -> Arguments:
        """The user's arguments, with `operands` in place of the tracers."""
        values = [
            x if is_tracer(x) else jnp.asarray(x)
            for x in operands[: len(self.inputs.holes)]
        ]
        args, options = self.inputs.fill(values)
        return Arguments(args, options, self.given)

    def prepare(self, tracers: list[Any]) -> list[Any]:
        """Trace the function once, to learn its output and what it closes over."""
        if (outer := _running.get()) and outer.is_same(self, tracers):
            done = outer.call
            self._program, self._constants = done._program, done._constants
            self.outputs = done.outputs
            return tracers
        try:
            self._program, constants = stage(
                lambda *operands: self._run(operands), list(map(jax.typeof, tracers))
            )
        except RecursionError:
            raise
        except Exception:
            # The body may need concrete values, which eager differentiation gives the
            # rule. If it is broken, running it later raises the same error.
            return tracers
        captured, self._constants = split(constants, is_tracer)
        return tracers + captured

    @contextlib.contextmanager
    def running(self, operands: Sequence[Any]) -> Iterator[None]:
        """Let a rule's own call of the function reuse this call's trace."""
        token = _running.set(_Running(self, operands))
        try:
            yield
        finally:
            _running.reset(token)

    @property
    def out_avals(self) -> list[Any] | None:
        """The types of the function's outputs, if it could be traced."""
        if self._program is None:
            return None
        return [var.aval for var in self._program.jaxpr.outvars]

    def plain(self) -> Callable[..., list[Any]]:
        """The function on operands, under its own name, which jaxprs then show."""

        def function(*operands: Any) -> list[Any]:
            if self._program is None:
                return self._run(operands)
            count = len(self.inputs.holes)
            constants = self._constants.fill(operands[count:])
            return self._program(constants, operands[:count])

        function.__name__ = function.__qualname__ = self.name
        return function

    def _run(self, operands: Sequence[Any]) -> list[Any]:
        args, options, _ = self.arguments(operands)
        values, self.outputs = split(self.primal(*args, **options), is_numeric)
        return [x if is_tracer(x) else jnp.asarray(x) for x in values]

    def flatten_value(self, value: Any, kind: str) -> list[Any]:
        """The arrays in a rule's value, which must look like the function's own."""
        values, outputs = split(value, is_numeric)
        values = [x if is_tracer(x) else jnp.asarray(x) for x in values]
        if self.outputs is None or self.out_avals is None:
            self.outputs = outputs
            return values
        if (
            outputs.treedef != self.outputs.treedef
            or outputs.holes != self.outputs.holes
        ):
            raise RuleError(
                f"{self.name}: the {kind}'s value has the structure {outputs.treedef}, "
                f"but the function returns {self.outputs.treedef}. Return the same "
                f"value, for example {self.name}.primal(...).",
                path="output",
            )
        for index, aval in enumerate(self.out_avals):
            found = jax.typeof(values[index])
            is_loose = found.weak_type or aval.weak_type
            fits = found.dtype == aval.dtype or (
                is_loose and is_inexact(found) == is_inexact(aval)
            )
            if found.shape != aval.shape or not fits:
                path = leaf_paths(value, "output")[outputs.holes[index]]
                raise RuleError(
                    f"{self.name}: the {kind}'s value is {describe(found)} at {path}, "
                    f"but the function returns {describe(aval)} there (shape "
                    f"{found.shape} against {aval.shape}). Return the same value, for "
                    f"example {self.name}.primal(...).",
                    path=path,
                )
            if found.dtype != aval.dtype:
                values[index] = values[index].astype(aval.dtype)
        return values

    def wanted_leaves(self, perturbed: Sequence[bool]) -> list[bool]:
        """For each leaf of the positional arguments, whether it is differentiated."""
        if any(perturbed[len(self.inputs.holes) :]):
            raise closure_error(self.name)
        wanted = [False] * len(self.inputs.leaves)
        for hole, flag in zip(self.inputs.holes, perturbed, strict=False):
            wanted[hole] = flag
        args, options = self.inputs.treedef.children()
        if any(wanted[args.num_leaves :]):
            flags = options.unflatten(wanted[args.num_leaves :])
            name = next(name for name in flags if any(jax.tree.leaves(flags[name])))
            raise self.keyword_error(name)
        return wanted[: args.num_leaves]

    def keyword_error(self, name: str) -> RuleError:
        """The error for a differentiated argument that the rule gives no tangent."""
        return RuleError(
            f"{self.name}: the argument {name!r} is being differentiated, but the rule "
            "treats it as a keyword, and keywords get no tangent. Make it a positional "
            "argument with a tangent, or apply chainrax.ignore_derivatives to it.",
            path=name,
        )

    def on_cast(self, path: str, found: np.dtype, expected: np.dtype) -> None:
        """Refuse or record that a tangent is being cast."""
        if self._strict is not None:
            place = f" ({self._strict})" if self._strict else ""
            raise RuleError(
                f"{self.name}{place}: the tangent for {path} is {found}, but the "
                f"primal is {expected}, and strict mode refuses the cast. Find what "
                f"changes the precision in the rule, or convert with .astype.",
                path=path,
            )
        if self._observer is not None:
            self._observer.cast(self.name, path, found, expected)


def with_jax_arrays(arguments: Arguments) -> tuple[Any, Any]:
    """Make JAX arrays of NumPy's floats, so that eager and traced dtypes agree."""

    def is_numpy_float(leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray) and is_differentiable(leaf)

    args = arguments.args
    if any(map(is_numpy_float, jax.tree.leaves(args))):
        args = jax.tree.map(lambda x: jnp.asarray(x) if is_numpy_float(x) else x, args)
    return args, arguments.options


def guard_closure(name: str, value: Any) -> Any:
    """Refuse to differentiate a value that depends on none of the arguments."""
    tracers, skeleton = split(value, lambda x: is_tracer(x) and is_differentiable(x))
    if not tracers:
        return value
    guarded = jax.custom_jvp(lambda *values: values)

    def refuse(primals: Any, tangents: Any) -> Any:
        if not all(
            isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents
        ):
            raise closure_error(name)
        return primals, tangents

    guarded.defjvp(refuse, symbolic_zeros=True)
    return skeleton.fill(guarded(*tracers))
