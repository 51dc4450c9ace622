"""One call of a function with rules, reduced to flat lists of arrays for JAX."""

import contextlib
import contextvars
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals import (
    is_tracer,
)
from chainrax._support.leaves import (
    Leaf,
    PyTree,
    Skeleton,
    is_differentiable,
    is_inexact,
    is_numeric,
    split,
)
from chainrax._support.messages import describe
from chainrax._support.paths import leaf_paths
from chainrax.rules import _settings
from chainrax.rules._errors import RuleError, closure_error
from chainrax.rules._lowering.program import Program, stage
from chainrax.rules._signature import Arguments, Signature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """A function's value, as the arrays that JAX sees and the rest of it."""

    arrays: list[Leaf]
    rest: Skeleton = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: PyTree) -> "Output":
        """Take a value apart."""
        arrays, rest = split(value, is_numeric)
        return cls(_as_arrays(arrays), rest)

    def value(self) -> PyTree:
        """The value as the user wrote it."""
        return self.rest.fill(self.arrays)


def _as_arrays(values: Sequence[Leaf]) -> list[jax.Array]:
    return [x if is_tracer(x) else jnp.asarray(x) for x in values]


class _Body(NamedTuple):
    """The function's own trace. `constants` has a hole for each captured tracer."""

    program: Program
    constants: Skeleton


_rule_in_progress: contextvars.ContextVar[tuple["Call", Sequence[jax.Array]] | None]
_rule_in_progress = contextvars.ContextVar("rule_in_progress", default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """All that is static about a call. JAX may keep it, so it holds no tracer.

    The operands that JAX sees are the tracers among the arguments, and after them
    the tracers that the function closes over. Every other leaf reaches the rule as it
    is.

    Attributes:
        inputs: The positional arguments and the options, with holes for the operands.
        given: How many arguments came by position.
        body: None if the function cannot be traced.
        strict, observer: The settings when the function was called.
    """

    name: str
    primal: Callable[..., PyTree]
    signature: Signature
    inputs: Skeleton
    given: int
    body: _Body | None = None
    strict: str | None = dataclasses.field(
        default_factory=lambda: _settings.strict_place.value
    )
    observer: Any = dataclasses.field(default_factory=lambda: _settings.observer.value)

    def traced(self, tracers: list[jax.Array]) -> tuple["Call", list[jax.Array]]:
        """This call with its body, and the operands, which include what it captures."""
        outer = _rule_in_progress.get()
        if outer and self._repeats(tracers, *outer):
            return dataclasses.replace(self, body=outer[0].body), tracers
        try:
            program, constants = stage(self._value, list(map(jax.typeof, tracers)))
        except RecursionError:
            raise
        except Exception:
            # The body may need concrete values, which eager differentiation gives the
            # rule. If it is broken, running it later raises the same error.
            return self, tracers
        captured, rest = split(constants, is_tracer)
        return dataclasses.replace(self, body=_Body(program, rest)), tracers + captured

    def _repeats(
        self, tracers: Sequence[jax.Array], other: "Call", operands: Sequence[jax.Array]
    ) -> bool:
        mine, theirs = self.inputs, other.inputs
        return (
            self.primal is other.primal
            and other.body is not None
            and list(map(jax.typeof, tracers)) == list(map(jax.typeof, operands))
            and (mine.holes, mine.treedef) == (theirs.holes, theirs.treedef)
            and all(map(operator.is_, mine.leaves, theirs.leaves))
        )

    @contextlib.contextmanager
    def running(self, operands: Sequence[jax.Array]) -> Iterator[None]:
        """Let a rule's own call of the function reuse this call's trace."""
        token = _rule_in_progress.set((self, operands))
        try:
            yield
        finally:
            _rule_in_progress.reset(token)

    def arguments(self, operands: Sequence[jax.Array]) -> Arguments:
        """The user's arguments, with `operands` in place of the tracers."""
        args, options = self.inputs.fill(_as_arrays(operands[: len(self.inputs.holes)]))
        return Arguments(args, options, self.given)

    def _value(self, *operands: jax.Array) -> PyTree:
        args, options, _ = self.arguments(operands)
        return self.primal(*args, **options)

    def plain(self) -> Callable[..., Output]:
        """The function on operands, under its own name, which jaxprs then show."""

        def function(*operands: jax.Array) -> Output:
            if self.body is None:
                return Output.of(self._value(*operands))
            count, (program, constants) = len(self.inputs.holes), self.body
            arrays = program.run(constants.fill(operands[count:]), operands[:count])
            return Output(_as_arrays(arrays), program.outputs)

        function.__name__ = function.__qualname__ = self.name
        return function

    def checked_output(self, value: PyTree, kind: str) -> Output:
        """The value that a rule gave, which must look like the function's own."""
        output = Output.of(value)
        if self.body is None:
            return output
        arrays, own = output.arrays, self.body.program.outputs
        fix = f"Return the same value, for example {self.name}.primal(...)."
        if (output.rest.treedef, output.rest.holes) != (own.treedef, own.holes):
            raise RuleError(
                f"{self.name}: the {kind}'s value has the structure "
                f"{output.rest.treedef}, but the function returns {own.treedef}. {fix}",
                path="output",
            )
        for index, aval in enumerate(self.body.program.out_avals):
            found = jax.typeof(arrays[index])
            is_loose = found.weak_type or aval.weak_type
            fits = found.dtype == aval.dtype or (
                is_loose and is_inexact(found) == is_inexact(aval)
            )
            if found.shape != aval.shape or not fits:
                path = leaf_paths(value, "output")[own.holes[index]]
                raise RuleError(
                    f"{self.name}: the {kind}'s value is {describe(found)} at {path}, "
                    f"but the function returns {describe(aval)} there (shape "
                    f"{found.shape} against {aval.shape}). {fix}",
                    path=path,
                )
            if found.dtype != aval.dtype:
                arrays[index] = arrays[index].astype(aval.dtype)
        return Output(arrays, own)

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
        if self.strict is not None:
            place = f" ({self.strict})" if self.strict else ""
            raise RuleError(
                f"{self.name}{place}: the tangent for {path} is {found}, but the "
                f"primal is {expected}, and strict mode refuses the cast. Find what "
                f"changes the precision in the rule, or convert with .astype.",
                path=path,
            )
        if self.observer is not None:
            self.observer.cast(self.name, path, found, expected)


def with_jax_arrays(arguments: Arguments) -> tuple[Any, Any]:
    """Make JAX arrays of NumPy's floats, so that eager and traced dtypes agree."""

    def is_numpy_float(leaf: Leaf) -> bool:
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
