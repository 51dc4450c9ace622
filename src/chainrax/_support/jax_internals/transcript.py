"""Writing down the operations of a function while JAX differentiates it.

Tracing the function a second time would be simpler. But that repeats its side effects,
such as a draw from NumPy's generator, and fails where an eager `grad` lets it branch
on values. So it runs once, as it would anyway, and we listen to JAX's own trace.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, linear_util, source_info_util

from chainrax._support import closures
from chainrax._support.jax_internals import jaxprs
from chainrax._support.jax_internals.jaxprs import Aval, Jaxpr
from chainrax._support.jax_internals.traces import is_tracer, running_transforms

# How many objects are searched for the tracers that a rule closes over.
_SEARCHED = 2000
source_info_util.register_exclusion(__file__)


class _Entry(NamedTuple):
    """One call of a method of the trace. Numbers stand for its arrays.

    Attributes:
        before, after, options: The method's other arguments, such as the primitive.
    """

    method: str
    before: tuple[Any, ...]
    operands: list[int]
    after: tuple[Any, ...]
    options: dict[str, Any]
    results: list[int]
    source: source_info_util.SourceInfo


class Transcript:
    """The operations that depend on what is differentiated. All else is a constant.

    Attributes:
        given: The arrays that a replay takes: first the differentiated ones, and then
            the constants. Empty it once they are recorded, as they may be tracers.
        moving: For each differentiated array, its place among the primals' leaves.
        values: The differentiated results, to be emptied likewise.
        obstacle: Why it cannot be replayed, if it cannot.
    """

    def __init__(self) -> None:
        self.given: list[Any] = []
        self.moving: list[int] = []
        self.values: list[Any] = []
        self.obstacle = ""
        self._entries: list[_Entry] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._literals: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._tracers: weakref.WeakValueDictionary[int, Any]
        self._tracers = weakref.WeakValueDictionary()
        # By id, with the value itself so that the id stays its own.
        self._derived: dict[int, tuple[int, Any]] = {}
        self._constants: dict[int, tuple[int, Any]] = {}
        self._stripped: dict[int, Any] = {}
        self._trace: Any = None
        self._is_busy = False

    def around(self, function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        """`function`, for JAX to call under its differentiating trace."""

        @functools.wraps(function, updated=())
        def transcribed(*args: Any) -> Any:
            with self._listening(jax.tree.leaves(args)):
                result = function(*args)
                is_pair = has_aux and isinstance(result, tuple | list) and result
                for leaf in jax.tree.leaves(result[0] if is_pair else result):
                    if self._is_own(leaf):
                        self._outputs.append(self._read(leaf))
                        self.values.append(leaf.primal)
            return result

        return transcribed

    @contextlib.contextmanager
    def _listening(self, leaves: Sequence[Any]) -> Iterator[None]:
        trace = self._trace = core.find_top_trace(())
        for place, leaf in enumerate(leaves):
            if self._is_own(leaf):
                self.moving.append(place)
                self.given.append(leaf.primal)
                self._inputs.append(self._write(leaf))
        # On this one instance, so that the stack of traces stays as JAX made it.
        methods = [x for x in dir(trace) if x.startswith(("process_", "stage_value"))]
        for method in methods:
            original = getattr(trace, method)
            setattr(trace, method, functools.partial(self._process, method, original))
        try:
            yield
        finally:
            for method in methods:
                delattr(trace, method)
            self._trace, self._derived, self._constants = None, {}, {}
            self._stripped = {}

    def _is_own(self, value: object) -> bool:
        return is_tracer(value) and value._trace is self._trace  # type: ignore[attr-defined]

    def _process(
        self, method: str, original: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        if self._is_busy:  # The trace is working on an operation that we already have.
            return original(*args, **options)
        self._is_busy = True
        try:
            result = original(*args, **options)
        finally:
            self._is_busy = False
        try:
            self._note(method, args, options, result)
        except Exception as error:
            self.obstacle = f"its operations could not be recorded: {error!r}"
        return result

    def _note(
        self, method: str, args: tuple[Any, ...], options: dict[str, Any], result: Any
    ) -> None:
        if method == "stage_value":  # The same array, as another object.
            if id(args[0]) in self._derived:
                self._write(result, self._derived[id(args[0])][0])
            return
        place = next(n for n, x in enumerate(args) if type(x) in (list, tuple))
        operands, results = args[place], _as_list(args[0], result)
        if any(isinstance(x, jax.Ref) for x in operands):
            if any(id(x) in self._derived for x in operands):
                self.obstacle = "it writes to a mutable jax.Ref."
            return
        if args[0].name == "stop_gradient":
            operands = [self._stripped.get(id(x), x) for x in operands]
        is_derived = any(map(self._is_own, results)) or any(
            id(x) in self._derived for x in operands
        )
        if not (is_derived and results):
            return
        self._take_captured(args[1:place])
        numbers = list(map(self._read, operands))
        before, after = args[:place], args[place + 1 :]
        written, source = list(map(self._write, results)), source_info_util.current()
        self._entries.append(
            _Entry(method, before, numbers, after, options, written, source)
        )

    def _write(self, value: Any, number: int | None = None) -> int:
        number = next(self._numbers) if number is None else number
        self._derived[id(value)] = number, value
        if is_tracer(value):
            self._tracers[number] = value
        # In forward mode, stop_gradient takes the primal out of a tracer unseen.
        if self._is_own(value) and type(value).__name__ == "JVPTracer":
            self._stripped[id(value.primal)] = value
        return number

    def _read(self, value: Any) -> int:
        if known := self._derived.get(id(value)) or self._constants.get(id(value)):
            return known[0]
        if self._is_own(value):
            self.obstacle = "JAX differentiates a part of it out of the audit's sight."
        number = next(self._numbers)
        self._constants[id(value)] = number, value
        aval = jax.typeof(value)
        if is_tracer(value):
            self._tracers[number] = value
        elif aval.dtype == jax.dtypes.float0 or not (
            isinstance(value, jax.Array) or aval.size > 1
        ):
            self._literals[number] = value
            return number
        self._inputs.append(number)
        self.given.append(value)
        return number

    def _take_captured(self, functions: Sequence[object]) -> None:
        """A replay runs a rule's Python code, and must fill in the tracers it holds."""
        found = closures.reachable(functions, _is_opaque)
        for value in filter(is_tracer, itertools.islice(found, _SEARCHED)):
            outer = list(running_transforms(self._trace.parent_trace))
            while is_tracer(value) and not self._is_own(value):
                if any(value._trace is trace for trace in outer):  # type: ignore[attr-defined]
                    self._read(value)
                    break
                value = getattr(value, "val", getattr(value, "primal", None))

    def operations(self) -> frozenset[str]:
        """The names of the primitives, at any depth."""
        names = {entry.before[0].name for entry in self._entries}
        for entry in self._entries:
            for params in entry.after:
                names = names.union(*map(_operations, core.jaxprs_in_params(params)))
        return frozenset(names)

    def replay(self, given: Sequence[Any], *, staged: bool = True) -> list[Any]:
        """Run the operations again. Each keeps the line on which the program made it.

        Unless `staged`, a rule gets the arrays themselves, as in an eager program.
        """
        known = {**self._literals, **dict(zip(self._inputs, given, strict=True))}
        numbers = {id(tracer): number for number, tracer in self._tracers.items()}
        for entry in self._entries:
            operands = [known[number] for number in entry.operands]
            line = source_info_util.user_context(
                entry.source.traceback, name_stack=entry.source.name_stack
            )
            if entry.method == "process_primitive":
                primitive, (params,) = entry.before[0], entry.after
                with line:
                    results = _as_list(primitive, primitive.bind(*operands, **params))
            elif staged:
                # Not under `line`, so that the operations inside keep their own.
                jaxpr, captured = _staged(entry, list(map(jax.typeof, operands)))
                captured = [known.get(numbers.get(id(x), -1), x) for x in captured]
                with line:
                    inputs = [*captured, *operands]
                    results = jaxprs.interpret(
                        jaxpr, inputs, jaxprs.bind, lambda x, _: x
                    )
            else:
                results = _call(entry, entry.before[1], *operands)
            known.update(zip(entry.results, results, strict=True))
        return [known[number] for number in self._outputs]

    def closed(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Any]
    ) -> Jaxpr:
        """The jaxpr of a function that differentiates a replay, of `given` and more.

        A rule's derivative may hold tracers of the program. Their values are filled in.
        """
        avals = list(map(jax.typeof, inputs))
        jaxpr, captured = jaxprs.trace(function, avals)
        places = {
            id(self._tracers[number]): place
            for place, number in enumerate(self._inputs)
            if number in self._tracers
        }
        if any(is_tracer(x) and id(x) not in places for x in captured):
            raise jax.errors.UnexpectedTracerError("a rule holds a traced value")

        def filled(*values: Any) -> list[Any]:
            constants = [values[places[id(x)]] if is_tracer(x) else x for x in captured]
            return jaxprs.evaluate(jaxpr, [*constants, *values])

        return jax.make_jaxpr(filled)(*avals)


def _as_list(primitive: core.Primitive, result: Any) -> list[Any]:
    return list(result) if primitive.multiple_results else [result]


def _is_opaque(value: object) -> bool:
    kind = type(value)
    is_jaxs = hasattr(kind, "eqns") or hasattr(kind, "process_primitive")
    return is_jaxs or isinstance(value, jax.Array | np.ndarray | core.Primitive)


_known_operations: weakref.WeakKeyDictionary[Jaxpr, frozenset[str]]
_known_operations = weakref.WeakKeyDictionary()


def _operations(jaxpr: Jaxpr) -> frozenset[str]:
    if jaxpr not in _known_operations:
        inner = [body for eqn in jaxpr.eqns for body in jaxprs.inner_jaxprs(eqn)]
        own = frozenset(eqn.primitive.name for eqn in jaxpr.eqns)
        _known_operations[jaxpr] = own.union(*map(_operations, inner))
    return _known_operations[jaxpr]


def _call(entry: _Entry, function: Any, *operands: Any) -> list[Any]:
    """Repeat a call that takes Python functions, such as a function and its rule."""
    primitive, own, *rules = entry.before
    # JAX lets each of these run once, and notes its result's structure in a store.
    for part in (own, *rules):
        for store in getattr(part, "stores", ()):
            if store is not None:
                store.reset()
    with core.take_current_trace() as trace:
        process = getattr(trace, entry.method)
        given = (primitive, function, *rules, operands, *entry.after)
        return list(process(*given, **entry.options))


def _staged(entry: _Entry, avals: Sequence[Aval]) -> tuple[Jaxpr, list[Any]]:
    _, function, *rules = entry.before
    call = functools.partial(_call, entry, function)
    try:
        return jaxprs.trace(call, avals)
    except Exception:
        if not rules:
            raise
    # NNX's rules have a function that runs only during the call. Its value is also that
    # of the rule's forward pass, which JAX may always run later.
    instead = linear_util.wrap_init(
        lambda *operands: jax.vjp(call, *operands)[0], debug_info=function.debug_info
    )
    return jaxprs.trace(functools.partial(_call, entry, instead), avals)
