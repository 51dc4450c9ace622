"""Letting most steps of a long run go unrecorded.

Recording can treble the time of a compiled step, even if nothing is kept: XLA has to
store arrays that it would have fused away, and JAX loses its quick dispatch. So a
function with large recorded inputs gets a second executable, without recording. That is
made from the same trace, since tracing again might compute something else.
"""

import contextlib
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from chainrax._audit.tap import tapped_bytes, without_taps
from chainrax._support.jax_internals.jaxprs import Jaxpr, evaluate
from chainrax._support.jax_internals.traces import is_top_level, is_tracer

# A trace is recorded in this many calls, and from then on at this stride, which is a
# prime so that it does not fall in step with a schedule of the program's.
_EARLY_CALLS, _STRIDE = 128, 17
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

    __slots__ = ("__dict__", "__weakref__", "_choose", "_jitted")

    def __init__(
        self, jitted: Any, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._jitted, self.__dict__ = jitted, jitted.__dict__
        self._choose = _Chooser(jitted, function, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._choose(args, kwargs)(*args, **kwargs)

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


class _Chooser:
    """Counts the calls of one jitted function, for each of its traces."""

    def __init__(
        self, jitted: Any, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._jitted, self._function, self._options = jitted, function, options
        self._calls = itertools.count(1)
        self._turns: weakref.WeakKeyDictionary[Jaxpr, Iterator[Callable[..., Any]]]
        self._turns = weakref.WeakKeyDictionary()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Finding the trace would slow a small function, so until one is worth it that
        # is done only in calls 2, 4, 8 and so on.
        calls = next(self._calls)
        is_due = self._turns or (calls > 1 and calls.bit_count() == 1)
        if not is_due or not is_top_level() or _may_run_as_python():
            return self._jitted
        traced = self._jitted.trace(*args, **kwargs)
        if traced.jaxpr not in self._turns:
            if not (unrecorded := self._unrecorded(traced)):
                return self._jitted
            self._turns[traced.jaxpr] = itertools.chain(
                itertools.repeat(self._jitted, _EARLY_CALLS),
                itertools.cycle([*[unrecorded] * (_STRIDE - 1), self._jitted]),
            )
        return next(self._turns[traced.jaxpr])

    def _unrecorded(self, traced: Any) -> Callable[..., Any] | None:
        if tapped_bytes(traced.jaxpr) < _LEAST_BYTES:
            return None
        jaxpr, out_tree = without_taps(traced.jaxpr), traced.out_tree
        if jaxpr is None:
            return None

        # JAX reads the signature, to match static and donated arguments by name.
        @functools.wraps(self._function, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            tracers = filter(is_tracer, jax.tree.leaves((args, kwargs)))
            return out_tree.unflatten(evaluate(jaxpr, list(tracers)))

        return _jit(run, **self._options)


def _may_run_as_python() -> bool:
    """Whether JAX may call the function with arrays, and not with tracers."""
    config: Any = jax.config
    return bool(
        config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    )
