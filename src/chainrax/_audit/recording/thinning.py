"""Letting most steps of a long run go unrecorded.

Recording can treble the time of a compiled step, even if nothing is kept: XLA has to
store arrays that it would have fused away, and JAX loses its quick dispatch. So a
function with large recorded inputs gets a second executable, which records only a
gradient that is NaN. That is made from the same trace, since tracing again might
compute something else.
"""

import contextlib
import functools
import operator
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from chainrax._audit.recording.tap import tapped_bytes, thinned
from chainrax._support.jax_internals.jaxprs import Jaxpr, evaluate, expanded
from chainrax._support.jax_internals.traces import is_top_level, is_tracer
from chainrax._support.leaves import TreeDef

# A trace is recorded in this many calls. Then the gaps grow with the length of the run,
# at random so that they do not fall in step with a schedule of the program's.
_EARLY_CALLS, _GAP = 32, (1 / 16, 3 / 16)
# Smaller inputs are cheap to record, and worth following in each call for extremes.
_LEAST_BYTES = 2**20

_jit = jax.jit


@contextlib.contextmanager
def thinning() -> Iterator[None]:
    """Apply to the functions that `jax.jit` makes inside the block."""

    @functools.wraps(_jit)
    def jit(*functions: Callable[..., Any], **options: Any) -> Any:
        jitted = _jit(*functions, **options)
        if not functions:
            return functools.partial(jit, **options)
        return _Jitted(jitted, functions[0], options)

    jax.jit = jit
    try:
        yield
    finally:
        jax.jit = _jit


class _Jitted:
    """Passes for a jitted function, and picks the executable for each call."""

    __slots__ = ("__dict__", "__weakref__", "_chooser", "_jitted")

    def __init__(
        self, jitted: Any, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._jitted, self.__dict__ = jitted, jitted.__dict__
        self._chooser = _Chooser(jitted, function, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chooser.call(args, kwargs)

    def clear_cache(self) -> None:
        self._jitted.clear_cache()
        self._chooser.thin.clear_cache()

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self._jitted], 0)

    def __repr__(self) -> str:
        return repr(self._jitted)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._jitted)


class _NotThinned(Exception):
    """The second executable has not yet been made for these arguments."""


class _Chooser:
    """Counts the calls of one jitted function, and runs most without recording."""

    def __init__(
        self, jitted: Any, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._jitted, self._calls, self._next_recorded = jitted, 0, 0
        self._counts: weakref.WeakKeyDictionary[Jaxpr, int] = (
            weakref.WeakKeyDictionary()
        )
        self._random, self._offered = random.Random(0), threading.local()

        # JAX reads the signature, to match static and donated arguments by name.
        @functools.wraps(function, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            if not getattr(offered, "program", None):
                raise _NotThinned
            jaxpr, out_tree = offered.program
            tracers = filter(is_tracer, jax.tree.leaves((args, kwargs)))
            return out_tree.unflatten(evaluate(jaxpr, list(tracers)))

        offered = self._offered
        self._make_thin = functools.partial(_jit, run, **options)

    @functools.cached_property
    def thin(self) -> Any:
        """The second jitted function. JAX's own cache finds each trace's executable."""
        return self._make_thin()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function's result."""
        self._calls += 1
        # Finding the trace would slow a small function, so until one is worth it that
        # is done only in calls 2, 4, 8 and so on.
        is_due = self._counts or (self._calls > 1 and self._calls.bit_count() == 1)
        if not is_due or not is_top_level() or _may_run_as_python():
            return self._jitted(*args, **kwargs)
        if self._next_recorded and self._calls >= self._next_recorded:
            self._schedule()
            return self._jitted(*args, **kwargs)
        if self._next_recorded:
            with contextlib.suppress(_NotThinned):
                return self.thin(*args, **kwargs)
        self._offered.program = self._thinned(self._jitted.trace(*args, **kwargs))
        try:
            return (self.thin if self._offered.program else self._jitted)(
                *args, **kwargs
            )
        finally:
            self._offered.program = None

    def _schedule(self) -> None:
        gap = self._calls * self._random.uniform(*_GAP)
        self._next_recorded = self._calls + 1 + int(gap)

    def _thinned(self, traced: Any) -> tuple[Jaxpr, TreeDef] | None:
        """A trace without its taps, if it is worth that and has had its early calls."""
        if traced.jaxpr not in self._counts:
            if tapped_bytes(traced.jaxpr) < _LEAST_BYTES or not thinned(traced.jaxpr):
                return None
            self._counts[traced.jaxpr] = 0
        self._counts[traced.jaxpr] += 1
        if self._counts[traced.jaxpr] < _EARLY_CALLS:
            return None
        self._schedule()
        bare = thinned(expanded(traced))
        return bare and (bare, traced.out_tree)


def _may_run_as_python() -> bool:
    """Whether JAX may call the function with arrays, and not with tracers."""
    config: Any = jax.config
    return bool(
        config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    )
