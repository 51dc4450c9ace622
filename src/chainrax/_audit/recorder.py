"""Seeing each call of a rule while a program runs."""

import contextlib
import fnmatch
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from chainrax._audit import sealed
from chainrax._audit.import_hook import once_imported
from chainrax._audit.sampling import Log
from chainrax._audit.site import Site
from chainrax._audit.tap import tap, watch
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import PyTree, is_differentiable, split
from chainrax._support.messages import first_line
from chainrax._support.paths import leaf_paths
from chainrax.check import _kinds as kinds
from chainrax.check._kinds import Definition, Function, Rule
from chainrax.rules import CustomRule

# Libraries' rules that are there to change, watch or refuse a gradient.
_SURROGATES = (
    "equinox._errors",
    "equinox.debug",
    "equinox.internal._nontraceable",
    # Autodiff of the loop's body, whose own rules are recorded. It is right only for
    # the entries of its buffers that the caller reads.
    "equinox.internal._loop.checkpointed",
    "flax.linen.fp8_ops",
    "jax._src.ad_checkpoint",
    "jax._src.numpy.ufuncs:_sinc_maclaurin",
    "lineax._norm:_zero_grad_at_zero",
    "optax._src.utils:_scale_gradient",
)
# Modules whose own `custom_jvp` and `custom_vjp` functions only carry another rule.
_CARRIERS = (
    "chainrax.rules.",
    "chainrax.check.",
    "chainrax._audit.",
    "chainrax._explain.",
    "equinox._ad",
    "jax._src.export",
)

# The recorder's number, or None. JAX keys its caches on it, so a function that was
# compiled before is traced again, and what is compiled with taps is not used later.
_active = jax.make_user_context(default_value=None)
_numbers = itertools.count()
_recorders: dict[int, "Recorder"] = {}
_patches = contextlib.ExitStack()
_lock = threading.RLock()


class Recorder:
    """The rules that ran inside `recording()`, with a few calls of each.

    Attributes:
        logs: For each rule that was met, what is known of it.
        ignored: The names of the rules that were left out.
        unused: What `ignore` names that was not met.
    """

    def __init__(self, ignore: Sequence[str | Rule], seed: int) -> None:
        self.logs: dict[Definition, Log] = {}
        self.ignored: set[str] = set()
        self.unused = list(ignore)
        self._ignore, self._seed = ignore, seed
        self._skipped: set[Definition] = set()
        self._is_derivative: dict[types.CodeType, bool] = {}
        self.is_listening = False

    @contextlib.contextmanager
    def recording(self, *, this_thread: bool = True) -> Iterator[None]:
        """Record the threads that have no recorder of their own, and perhaps this."""
        number = next(_numbers)
        with _lock:
            if not _recorders:
                _intercept_all()
            _recorders[number], self.is_listening = self, True
            _active.set_global(number)
        try:
            with _active(number) if this_thread else contextlib.nullcontext():
                yield
        finally:
            # A computation that failed is the program's to report.
            with contextlib.suppress(Exception):
                jax.effects_barrier()
            with _lock:
                del _recorders[number]
                self.is_listening = False
                _active.set_global(max(_recorders, default=None))
                if not _recorders:
                    _patches.close()

    def see(
        self, rule: Rule, args: Sequence[PyTree], kwargs: Mapping[str, Any]
    ) -> "_Listener | None":
        """Record one call. Nothing that goes wrong here may reach the program."""
        try:
            functions = kinds.functions_of(rule, args, kwargs)
            log = self._log_for(rule, functions) if len(functions) > 1 else None
        except Exception:
            return None  # The call itself is faulty, and is about to say how.
        if log is None:
            return None
        try:
            site = Site(rule)
            operands = site.take_apart(args, kwargs, functions)
            if site.paths and (place := sealed.place()):
                log.problem = f"it is called inside {place}, which hides its inputs."
            elif site.paths:
                listener = _Listener(self, log, site, self._is_in_derivative())
                tap(listener, operands)
                return listener
        except Exception as error:
            log.problem = f"its inputs could not be recorded: {first_line(error)}"
        return None

    def _is_in_derivative(self) -> bool:
        """Whether the nearest code of a rule on the stack is a derivative."""
        roles = (self._is_derivative.get(frame.f_code) for frame in sealed.frames())
        return next((role for role in roles if role is not None), False)

    def _log_for(self, rule: Rule, functions: Sequence[Function]) -> Log | None:
        if _is_carrier(rule, functions):
            return None
        definition = Definition.of(rule, functions)
        matches = [entry for entry in self._ignore if entry is rule]
        if definition not in self.logs and definition not in self._skipped:
            is_named = functools.partial(_names, definition, definition.variable(rule))
            named = [x for x in self._ignore if isinstance(x, str) and is_named(x)]
            for function in functions:
                if code := getattr(kinds.as_written(function), "__code__", None):
                    self._is_derivative.setdefault(code, function is not functions[0])
            if kinds.module_of(functions[1]) == jax.custom_jvp.__module__:
                # The derivative that `defjvps` builds calls the rule again.
                self._is_derivative[functions[1].__code__] = True
            is_hook = kinds.module_of(functions[0]).startswith("chainrax.rules")
            if named or is_hook or any(map(is_named, _SURROGATES)):
                self._skipped.add(definition)
            matches += named
        if matches or definition in self._skipped:
            self.unused = [x for x in self.unused if not any(x is y for y in matches)]
            self.ignored.add(definition.name)
            return None
        return self.logs.get(definition) or self.logs.setdefault(
            definition, Log(self._seed)
        )


class _Listener:
    """Passes what one site's primitives report on to its rule's log.

    A call from a derivative is part of that derivative, and is checked with it. It
    counts by itself only if it is differentiated in turn.
    """

    def __init__(
        self, recorder: Recorder, log: Log, site: Site, is_inner: bool
    ) -> None:
        self._recorder, self._log, self._site = recorder, log, site
        self._signature, self.counts = hash(site.signature()), not is_inner

    def receive(self, arrays: Sequence[np.ndarray], depth: int) -> None:
        if self.counts and self._recorder.is_listening:
            with _lock, np.errstate(all="ignore"):
                self._log.offer(self._site, self._signature, arrays, depth)

    def differentiate(self, flags: Sequence[bool]) -> None:
        paths = self._site.paths.items()
        self._log.usage.inputs |= {path for number, path in paths if flags[number]}
        self.counts = True

    def push(self, outputs: Sequence[str]) -> None:
        self._log.usage.pushed.update(outputs)

    def pull(self, outputs: Sequence[str]) -> None:
        self._log.usage.pulled.update(outputs)

    def watched(self, value: PyTree) -> PyTree:
        """The rule's value. If it has several floats, some may be only for show."""
        with contextlib.suppress(Exception):
            floats, rest = split(value, is_differentiable)
            self._site.outputs = rest.pick(leaf_paths(value, "output"))
            are_arrays = all(isinstance(x, jax.Array) for x in floats)
            if len(floats) > 1 and are_arrays and any(map(is_tracer, floats)):
                return rest.fill(watch(self, floats, self._site.outputs))
        return value

    def __repr__(self) -> str:
        return "<audit>"


def _is_carrier(rule: Rule, functions: Sequence[Function]) -> bool:
    """Whether a library made this only to run a derivative from elsewhere."""
    if isinstance(rule, CustomRule) or not isinstance(rule, kinds.CLASSES):
        return False
    return any(kinds.module_of(f).startswith(_CARRIERS) for f in functions[1:])


def _names(definition: Definition, variable: str, pattern: str) -> bool:
    """Whether a pattern names a rule, or the module or package that defines it."""
    own = {definition.name, definition.qualified_name, variable} - {""}
    module = definition.module
    spellings = [*own, *(f"{module}{dot}{name}" for name in own for dot in ".:")]
    spellings += itertools.accumulate(module.split("."), "{}.{}".format)
    return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings)


def _intercept_all() -> None:
    def intercept_equinox() -> None:
        for name in kinds.EQUINOX_CLASSES:
            _intercept(getattr(sys.modules["equinox"], name))

    for kind in kinds.CLASSES:
        _intercept(kind)
    _patches.enter_context(once_imported("equinox", intercept_equinox))
    sealed.separate_caches(_patches)


def _intercept(kind: Any) -> None:
    original: Callable[..., Any] = vars(kind)["__call__"]

    @functools.wraps(original)
    def call(rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        recorder = _recorders.get(_active.value)
        listener = recorder.see(rule, args, kwargs) if recorder else None
        value = original(rule, *args, **kwargs)
        return listener.watched(value) if listener else value

    kind.__call__ = call
    _patches.callback(setattr, kind, "__call__", original)


def paused() -> contextlib.AbstractContextManager[Any]:
    """Keep an audit's own checks out of an audit that encloses it."""
    return _active(None)
