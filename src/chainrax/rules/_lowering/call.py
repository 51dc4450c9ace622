"""One call of a function with rules, reduced to flat lists of arrays for JAX."""

import contextlib
import contextvars
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from chainrax._support.jax_internals.jaxprs import pruned
from chainrax._support.jax_internals.traces import (
    StagingTrace,
    is_eager,
    is_tracer,
)
from chainrax._support.leaves import (
    Leaf,
    PyTree,
    Skeleton,
    replaced,
    split,
)
from chainrax.rules import _settings
from chainrax.rules._errors import RuleError, closure_error
from chainrax.rules._late_binding import Bindings, own_tracers
from chainrax.rules._lowering.entry import for_jax
from chainrax.rules._lowering.output import Output, as_arrays
from chainrax.rules._lowering.program import Program, stage
from chainrax.rules._lowering.shared_outputs import may_be_shared, spread, unspread
from chainrax.rules._signature import Arguments, Rule, Signature
from chainrax.rules._state import Updates, Watcher, holds_state, state_error

T = TypeVar("T")


class Observer(Protocol):
    """Is shown each call of a rule, as the recorder of `explain` is."""

    def watch(
        self,
        call: "Call",
        run: Callable[[list[jax.Array]], Output],
        operands: list[jax.Array],
    ) -> Output:
        """Make the call, by `run(operands)`."""

    def cast(self, rule: str, path: str, found: np.dtype, expected: np.dtype) -> None:
        """Note that a rule's tangent was cast to its primal's dtype."""


class _Body(NamedTuple):
    """The function's own trace.

    Attributes:
        constants: Has a hole for each tracer that the function closes over.
        captured: Those tracers, and then any others that function arguments capture.
        updated: The paths of the NNX variables that it updates.
    """

    program: Program
    constants: Skeleton
    captured: list[weakref.ref[jax.Array]]
    updated: frozenset[str]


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
        bindings: What the rules and function arguments captured when it was called.
        has_state: Whether the arguments hold NNX modules or variables.
        body: None if the function cannot be traced.
        shared: The outputs that all examples of a `vmap` may share.
        home: The trace in which it was made.
        strict, observer: The settings when the function was called.
    """

    name: str
    primal: Callable[..., PyTree]
    signature: Signature
    inputs: Skeleton
    given: int
    bindings: Bindings
    has_state: bool
    body: _Body | None = None
    shared: tuple[int, ...] = ()
    home: StagingTrace = dataclasses.field(default_factory=StagingTrace)
    strict: str | None = dataclasses.field(
        default_factory=lambda: _settings.strict_place.value
    )
    observer: "Observer | None" = dataclasses.field(
        default_factory=lambda: _settings.observer.value
    )

    @classmethod
    def of(
        cls,
        name: str,
        primal: Callable[..., PyTree],
        signature: Signature,
        rules: Sequence[Rule | None],
        arguments: Arguments,
        is_operand: Callable[[Leaf], bool],
    ) -> tuple["Call", list[jax.Array]]:
        """A call whose body is not traced yet, and the operands among its arguments."""
        operands, inputs = split((arguments.args, arguments.options), is_operand)
        functions = [primal, *(rule.function for rule in rules if rule)]
        bindings = Bindings([*functions, *inputs.leaves])
        has_state = holds_state(arguments)
        call = cls(
            name, primal, signature, inputs, arguments.given, bindings, has_state
        )
        return call, operands

    def traced(self, tracers: list[jax.Array]) -> tuple["Call", list[jax.Array]]:
        """This call with its body, and the operands, which include what it captures."""
        # Most rules call their own function first. Tracing it again would double the
        # cost at each level of nested rules.
        outer = _rule_in_progress.get()
        if outer and self._repeats(tracers, *outer):
            body, shared = outer[0].body, outer[0].shared
            return dataclasses.replace(self, body=body, shared=shared), tracers
        updated: list[str] = []

        def value(*operands: jax.Array) -> PyTree:
            result, updates = self._run(operands)
            updated.extend(updates)
            return result

        try:
            program, constants = stage(value, list(map(jax.typeof, tracers)))
        except RecursionError:
            raise
        except Exception:
            # The body may need concrete values, which eager differentiation gives the
            # rule. If it is broken, running it later raises the same error.
            return self, tracers
        captured, rest = split(constants, is_tracer)
        known = set(map(id, captured))
        # A function argument may capture tracers that only the rule goes on to use.
        spare = {id(x): x for leaf in self.inputs.leaves for x in own_tracers(leaf)}
        captured += [x for key, x in spare.items() if key not in known]
        # Weakly, since JAX keeps this call for longer than a tracer may live.
        references = list(map(weakref.ref, captured))
        body = _Body(program, rest, references, frozenset(updated))
        traced = [*(x is None for x in rest.leaves), *[True] * len(tracers)]
        shared = () if is_eager() else may_be_shared(program.jaxpr, traced)
        return dataclasses.replace(self, body=body, shared=shared), tracers + captured

    def _repeats(
        self, tracers: Sequence[jax.Array], other: "Call", operands: Sequence[jax.Array]
    ) -> bool:
        mine, theirs = self.inputs, other.inputs
        return (
            self.primal is other.primal
            and other.body is not None
            and list(map(jax.typeof, tracers)) == list(map(jax.typeof, operands))
            and (mine.holes, mine.treedef) == (theirs.holes, theirs.treedef)
            # By identity: a static leaf may be an array, or have no useful equality.
            and all(map(operator.is_, mine.leaves, theirs.leaves))
        )

    @contextlib.contextmanager
    def running(
        self, operands: Sequence[jax.Array], given: Arguments
    ) -> Iterator[None]:
        """Around a rule: let its own call of the function reuse this call's trace."""
        token = _rule_in_progress.set((self, operands))
        watcher = self._watch(given)
        try:
            yield
        finally:
            _rule_in_progress.reset(token)
        self._refuse_lost(watcher.updates() if watcher else {})

    def _watch(self, arguments: Arguments) -> Watcher | None:
        return Watcher(arguments.args, arguments.options) if self.has_state else None

    def _refuse_lost(self, updates: Updates) -> None:
        for path in updates:
            if self.body is None:
                raise state_error(
                    self.name, path, "is set by code that JAX cannot trace"
                )
            if path not in self.body.updated:
                raise state_error(self.name, path, "is set by the rule alone")

    def arguments(self, operands: Sequence[jax.Array]) -> Arguments:
        """The user's arguments, with `operands` in place of the tracers."""
        holes, leaves = self.inputs.holes, self.bindings.restore(self.inputs.leaves)
        leaves = replaced(leaves, holes, as_arrays(operands[: len(holes)]))
        args, options = self.inputs.treedef.unflatten(leaves)
        return Arguments(args, options, self.given)

    def _run(self, operands: Sequence[jax.Array]) -> tuple[PyTree, Updates]:
        arguments = self.arguments(operands)
        watcher = self._watch(arguments)
        value = self.primal(*arguments.args, **arguments.options)
        return value, watcher.updates() if watcher else {}

    def updates(self, operands: Sequence[jax.Array]) -> Updates:
        """The new values of NNX variables. They come from the body, not the rule."""
        if not (self.body and self.body.updated):
            return {}
        tracers = operands[: len(self.inputs.holes)]
        program, captured = stage(
            lambda *values: self._run(values)[1], list(map(jax.typeof, tracers))
        )
        # Pruned, or what the body prints would be printed twice.
        return Program(pruned(program.jaxpr), program.outputs)(captured, tracers)

    @property
    def program(self) -> Program | None:
        """The function's own trace, if it has one."""
        return self.body and self.body.program

    @property
    def _used_operands(self) -> int:
        """How many operands the value depends on."""
        captured = self.body.constants.holes if self.body else ()
        return len(self.inputs.holes) + len(captured)

    def with_captured(self, operands: Sequence[jax.Array], run: Callable[[], T]) -> T:
        """Run a rule, with the operands in place of the tracers that it closes over.

        JAX runs the rule of a jitted call when the trace of those tracers is over.
        """
        originals = [ref() for ref in self.body.captured] if self.body else []
        pairs = zip(originals, operands[len(self.inputs.holes) :], strict=False)
        current = {id(old): new for old, new in pairs if old is not new}
        if not current:
            return run()
        # The closure cannot be changed, but the constants of its trace can.
        program, constants = stage(run, [])
        constants = [current.get(id(x), x) for x in constants]
        self.refuse_leaked(constants)
        return program(constants, [])

    def evaluate(self, operands: Sequence[jax.Array]) -> Output:
        """The function's value, without its rules."""
        if self.body is None:
            value, updates = self._run(operands)
            self._refuse_lost(updates)
            return Output.of(value)
        # From the trace, so that the body's Python runs once for each call.
        count, program = len(self.inputs.holes), self.body.program
        constants = self.body.constants.fill(operands[count : self._used_operands])
        arrays = program.run(constants, operands[:count])
        return Output(as_arrays(arrays), program.outputs)

    def plain(self) -> Callable[..., Output]:
        """`evaluate` under the function's own name, which jaxprs then show."""
        # JAX runs it only during the call, but may keep it as long as the pullback.
        call = weakref.proxy(self)
        return for_jax(self.name, lambda *xs: call.spread(call.evaluate(xs), xs))

    def spread(self, output: Output, operands: Sequence[jax.Array]) -> Output:
        """The output in the form in which it leaves JAX's `custom_vjp`."""
        if not self.shared:
            return output
        arrays, marks = spread([output.arrays[i] for i in self.shared], operands)
        return Output(replaced(output.arrays, self.shared, arrays), output.rest, marks)

    def unspread(self, output: Output) -> Output:
        """Undo `spread`."""
        if not self.shared:
            return output
        arrays = unspread([output.arrays[i] for i in self.shared], output.marks)
        return Output(replaced(output.arrays, self.shared, arrays), output.rest)

    def refuse_leaked(self, values: Sequence[Leaf]) -> None:
        """Refuse tracers that a rule kept from the call's trace, if that is over."""
        if self.home.has_outlived(values):
            raise closure_error(self.name)

    def without_arrays(self) -> "Call":
        """This call's name, structure and settings, for a pullback to keep."""
        inputs = Skeleton([], self.inputs.treedef, self.inputs.holes)
        return dataclasses.replace(
            self, inputs=inputs, bindings=Bindings([]), body=None
        )

    def wanted_leaves(self, perturbed: Sequence[bool]) -> list[bool]:
        """For each leaf of the positional arguments, whether it is differentiated."""
        if any(perturbed[len(self.inputs.holes) : self._used_operands]):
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


def is_inside_rule_of(primal: Callable[..., PyTree]) -> bool:
    """Whether the rule that is running now belongs to this function."""
    outer = _rule_in_progress.get()
    return outer is not None and outer[0].primal is primal
