"""Seeing each call of a rule, and each gradient, while a program runs."""

import contextlib
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from chainrax._audit.recording import sealed
from chainrax._audit.recording.gradient_site import GradientSite, definition_of
from chainrax._audit.recording.import_hook import once_imported
from chainrax._audit.recording.operands import Origin, Signature
from chainrax._audit.recording.sampling import Log
from chainrax._audit.recording.selection import Label, Role, Selection
from chainrax._audit.recording.site import Site
from chainrax._audit.recording.tap import tap, watch
from chainrax._support.jax_internals import differentiation
from chainrax._support.jax_internals.source import hide_from_source_info
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import PyTree, is_differentiable, split
from chainrax._support.messages import first_line
from chainrax._support.paths import leaf_paths
from chainrax.check import _kinds as kinds
from chainrax.check._kinds import Definition, Function, Rule
from chainrax.rules import CustomRule

# The gradients that these take are checks, and no part of the program.
_CHECKERS = ("chainrax.check.", "chainrax._audit.", "chainrax._explain.")
# Modules whose own `custom_jvp` and `custom_vjp` functions only carry another rule.
_CARRIERS = (
    *_CHECKERS,
    "chainrax.rules.",
    "chainrax._support.",
    "equinox._ad",
    "jax._src.export",
)
# A gradient with more inputs than this is not recorded: three calls are kept of each.
_LARGEST_BYTES = 2**29

# The recorder's number, or None. JAX keys its caches on it, so a function that was
# compiled before is traced again, and what is compiled with taps is not used later.
_active = jax.make_user_context(default_value=None)
_numbers = itertools.count()
_recorders: dict[int, "Recorder"] = {}
_patches = contextlib.ExitStack()
_lock = threading.RLock()
hide_from_source_info(__file__)


class Recorder:
    """The rules and gradients that ran inside `recording()`, with a few calls of each.

    Args:
        on_first: Told of each log when its first call arrives.

    Attributes:
        rules, gradients: For each that was met, what is known of it.
    """

    def __init__(
        self,
        selection: Selection,
        seed: int,
        on_first: Callable[[Log[Any]], object] = id,
    ) -> None:
        self.selection, self._seed, self.on_first = selection, seed, on_first
        self.rules: dict[Definition, Log[Site]] = {}
        self.gradients: dict[Definition, Log[GradientSite]] = {}
        self._is_derivative: dict[types.CodeType, bool] = {}
        self._known: set[Definition] = set()
        self.is_listening = False

    @contextlib.contextmanager
    def recording(self, *, this_thread: bool = True) -> Iterator[None]:
        """Record the threads that have no recorder of their own, and perhaps this."""
        with self.labelling(this_thread=this_thread):
            self.is_listening = True
            try:
                yield
            finally:
                # A computation that failed is the program's to report.
                with contextlib.suppress(Exception):
                    jax.effects_barrier()
                self.is_listening = False

    @contextlib.contextmanager
    def labelling(self, *, this_thread: bool = True) -> Iterator[None]:
        """Put a `Label` around each call of a rule."""
        number = next(_numbers)
        with _lock:
            if not _recorders:
                _intercept_all()
            _recorders[number] = self
            _active.set_global(number)
        try:
            with _active(number) if this_thread else contextlib.nullcontext():
                yield
        finally:
            with _lock:
                del _recorders[number]
                _active.set_global(max(_recorders, default=None))
                if not _recorders:
                    _patches.close()

    def forget(self) -> None:
        """Free the recorded arrays, which JAX's caches would keep alive."""
        for logs in (self.rules, self.gradients):
            for log in logs.values():
                log.forget()

    def see_rule(
        self, rule: Rule, args: Sequence[PyTree], kwargs: Mapping[str, Any]
    ) -> "tuple[Label | None, _RuleListener | None]":
        """Record one call. Nothing that goes wrong here may reach the program."""
        try:
            functions = kinds.functions_of(rule, args, kwargs)
            if len(functions) < 2 or _is_carrier(rule, functions):
                return None, None
            definition = Definition.of(rule, functions)
            role, reference = self.selection.choose(definition, rule)
            self._learn_code(definition, functions)
        except Exception:
            return None, None  # The call itself is faulty, and is about to say how.
        label = Label.of(definition, role)
        if not self.is_listening or not (role is Role.CHECKED or reference):
            return label, None
        log = self.rules.get(definition) or self.rules.setdefault(
            definition, Log(definition, self._seed, reference)
        )
        try:
            site = Site(rule)
            operands = site.take_apart(args, kwargs, functions)
            if site.paths and (place := sealed.place()):
                log.problems[site.signature().kind] = _hidden_by(place)
            elif site.paths:
                listener = _RuleListener(self, log, site, self._is_in_derivative())
                tap(listener, operands)
                return label, listener
        except Exception as error:
            log.problems[None] = _not_recorded(error)
        return label, None

    def see_gradient(
        self, function: Function, primals: Sequence[PyTree], reverse: bool
    ) -> "_Witness | None":
        """One that a rule takes is part of that rule, and is checked with it."""
        if not self.is_listening or differentiation.is_part_of_a_rule(sealed.frames()):
            return None
        definition = definition_of(function)
        is_ours = definition.module.startswith(_CHECKERS)
        if is_ours or self.selection.is_ignored_gradient(definition):
            return None
        log = self.gradients.get(definition) or self.gradients.setdefault(
            definition, Log(definition, self._seed)
        )
        try:
            return _Witness(self, log, GradientSite(primals, reverse=reverse))
        except Exception as error:
            log.problems[None] = _not_recorded(error)
            return None

    def _is_in_derivative(self) -> bool:
        """Whether the nearest code of a rule on the stack is a derivative."""
        roles = (self._is_derivative.get(frame.f_code) for frame in sealed.frames())
        return next((role for role in roles if role is not None), False)

    def _learn_code(
        self, definition: Definition, functions: Sequence[Function]
    ) -> None:
        if definition in self._known:
            return
        self._known.add(definition)
        for function in functions:
            if code := getattr(kinds.as_written(function), "__code__", None):
                self._is_derivative.setdefault(code, function is not functions[0])
        if kinds.module_of(functions[1]) == jax.custom_jvp.__module__:
            # The derivative that `defjvps` builds calls the rule again.
            self._is_derivative[functions[1].__code__] = True


def _hidden_by(place: str) -> str:
    return f"it is called inside {place}, which hides its inputs."


def _not_recorded(error: Exception) -> str:
    return f"its inputs could not be recorded: {first_line(error)}"


class _Listener:
    """Passes the arrays of one site on to its log."""

    def __init__(
        self, recorder: Recorder, log: Log[Any], site: Origin, signature: Signature
    ) -> None:
        self._recorder, self._log, self._origin = recorder, log, site
        self._signature, self._counts = signature, True
        self.alarm = site.alarm

    @property
    def counts(self) -> bool:
        return self._counts and self._recorder.is_listening

    def receive(self, arrays: Sequence[np.ndarray], depth: int) -> None:
        if self.counts:
            with _lock, np.errstate(all="ignore"):
                if not self._log.count:
                    self._recorder.on_first(self._log)
                self._log.offer(self._origin, self._signature, arrays, depth)

    def differentiate(self, flags: Sequence[bool]) -> None:
        pass

    def __repr__(self) -> str:
        return "<audit>"


class _RuleListener(_Listener):
    """Also notes which parts of a rule the program differentiates.

    A call from a derivative is part of that derivative, and is checked with it. It
    counts by itself only if it is differentiated in turn.
    """

    def __init__(
        self, recorder: Recorder, log: Log[Site], site: Site, is_inner: bool
    ) -> None:
        super().__init__(recorder, log, site, site.signature())
        self._site, self._counts = site, not is_inner

    def differentiate(self, flags: Sequence[bool]) -> None:
        paths = self._site.paths.items()
        self._log.usage.inputs |= {path for number, path in paths if flags[number]}
        self._counts = True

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


class _Witness:
    """Taps one gradient, once its function has run."""

    def __init__(
        self, recorder: Recorder, log: Log[GradientSite], site: GradientSite
    ) -> None:
        self._recorder, self._log, self._site = recorder, log, site
        self.transcript = site.transcript

    def finish(self, gradient: PyTree = None) -> None:
        log, site, transcript = self._log, self._site, self.transcript
        if not (transcript.values or transcript.obstacle):
            return  # Its value does not depend on what is differentiated.
        try:
            if problem := self._problem():
                log.problems[transcript.operations(), site.reverse] = problem
                return
            operands = site.take_operands(gradient)
            tap(_Listener(self._recorder, log, site, site.signature()), operands)
        except Exception as error:
            log.problems[None] = _not_recorded(error)

    def _problem(self) -> str:
        if self.transcript.obstacle:
            return self.transcript.obstacle
        if place := sealed.place():
            return _hidden_by(place)
        avals = map(jax.typeof, self.transcript.given)
        if (size := sum(x.size * x.dtype.itemsize for x in avals)) > _LARGEST_BYTES:
            return (
                f"it is too large to check whole, with {size / 1e9:.1f} GB of inputs. "
                "Audit a smaller model."
            )
        return ""


def _is_carrier(rule: Rule, functions: Sequence[Function]) -> bool:
    """Whether a library made this only to run a derivative from elsewhere."""
    if isinstance(rule, CustomRule) or not isinstance(rule, kinds.CLASSES):
        return False
    return any(kinds.module_of(f).startswith(_CARRIERS) for f in functions[1:])


def _intercept_all() -> None:
    def intercept_equinox() -> None:
        for name in kinds.EQUINOX_CLASSES:
            _intercept(getattr(sys.modules["equinox"], name))

    def see_gradient(*derivative: Any) -> _Witness | None:
        recorder = _recorders.get(_active.value)
        return recorder.see_gradient(*derivative) if recorder else None

    for kind in kinds.CLASSES:
        _intercept(kind)
    _patches.enter_context(once_imported("equinox", intercept_equinox))
    differentiation.observe(see_gradient, _patches)
    sealed.separate_caches(_patches)


def _intercept(kind: Any) -> None:
    original: Callable[..., Any] = vars(kind)["__call__"]

    @functools.wraps(original)
    def call(rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        recorder = _recorders.get(_active.value)
        label, listener = (
            recorder.see_rule(rule, args, kwargs) if recorder else (None, None)
        )
        with jax.named_scope(label) if label else contextlib.nullcontext():
            value = original(rule, *args, **kwargs)
        return listener.watched(value) if listener else value

    kind.__call__ = call
    _patches.callback(setattr, kind, "__call__", original)


def paused() -> contextlib.AbstractContextManager[Any]:
    """Keep an audit's own checks out of an audit that encloses it."""
    return _active(None)
