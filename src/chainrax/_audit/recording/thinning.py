"""Letting most steps of a long run go unrecorded.

Recording can treble the time of a compiled step, even if nothing is kept: XLA has to
store arrays that it would have fused away, and JAX loses its quick dispatch. So a
function with large recorded inputs gets an executable that records only a gradient
that is NaN. That is made from the same trace, since tracing again might compute
something else. A training step always runs so. To record it, its forward pass runs
first by itself, which spares compiling the backward pass twice.
"""

import contextlib
import dataclasses
import functools
import operator
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from chainrax._audit.recording.tap import tapped_bytes, thinned, unalarmed
from chainrax._support.jax_internals.jaxprs import Jaxpr, evaluate, expanded
from chainrax._support.jax_internals.traces import is_top_level, is_tracer
from chainrax._support.leaves import TreeDef

# A trace is recorded in this many calls. Then the gaps grow with the length of the run,
# at random so that they do not fall in step with a schedule of the program's.
_EARLY_CALLS, _GAP = 32, (1 / 16, 3 / 16)
# A trace that has not come again for so many calls forfeits its early ones.
_PATIENCE = 256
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
        self._chooser.clear_cache()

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


class _NotSplit(Exception):
    """No executable has yet been made for these arguments."""


@dataclasses.dataclass
class _Split:
    """The parts of one trace, and how often it has been recorded.

    Attributes:
        recording: None if the function itself is to record.
    """

    computing: Jaxpr
    recording: Jaxpr | None
    out_tree: TreeDef
    calls: int = 0


class _Chooser:
    """Counts the calls of one jitted function, and runs most without recording."""

    def __init__(
        self, jitted: Any, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._jitted, self._function, self._options = jitted, function, options
        self._calls = self._watchful_until = self._next_recorded = 0
        self._splits: weakref.WeakKeyDictionary[Jaxpr, _Split]
        self._splits = weakref.WeakKeyDictionary()
        self._random, self._offered = random.Random(0), threading.local()

    @functools.cached_property
    def _parts(self) -> tuple[Any, Any]:
        """To compute and to record. JAX's own cache finds each trace's executable."""
        offered = self._offered

        # JAX reads the signature, to match static and donated arguments by name.
        @functools.wraps(self._function, updated=())
        def compute(*args: Any, **kwargs: Any) -> Any:
            if not (split := getattr(offered, "split", None)):
                raise _NotSplit
            outputs = evaluate(split.computing, _tracers(args, kwargs))
            return split.out_tree.unflatten(outputs)

        @functools.wraps(self._function, updated=())
        def record(*args: Any, **kwargs: Any) -> None:
            evaluate(offered.split.recording, _tracers(args, kwargs))

        options = self._options.items()
        of_inputs = {k: x for k, x in options if not k.startswith(("donate", "out_"))}
        return _jit(compute, **self._options), _jit(record, **of_inputs)

    def clear_cache(self) -> None:
        """Forget the executables."""
        vars(self).pop("_parts", None)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function's result."""
        self._calls += 1
        # Finding the trace would slow a small function, so until one is worth it that
        # is done only in calls 1, 2, 4 and so on.
        is_due = self._splits or self._calls.bit_count() == 1
        if not is_due or not is_top_level() or _may_run_as_python():
            return self._jitted(*args, **kwargs)
        if self._watchful_until < self._calls < self._next_recorded:
            with contextlib.suppress(_NotSplit):
                return self._parts[0](*args, **kwargs)
        if (split := self._split(self._jitted.trace(*args, **kwargs))) is None:
            return self._jitted(*args, **kwargs)
        is_recorded, (compute, record) = self._is_recorded(split), self._parts
        if is_recorded and split.recording is None:
            return self._jitted(*args, **kwargs)
        self._offered.split = split
        try:
            if is_recorded:
                record(*args, **kwargs)
            return compute(*args, **kwargs)
        finally:
            self._offered.split = None

    def _is_recorded(self, split: _Split) -> bool:
        """Also says when to look again."""
        if split.calls >= _EARLY_CALLS and self._calls < self._next_recorded:
            return False
        split.calls += 1
        if split.calls <= _EARLY_CALLS:
            is_early = any(x.calls < _EARLY_CALLS for x in self._splits.values())
            self._watchful_until = self._calls + _PATIENCE * is_early
        if self._calls >= self._next_recorded:
            gap = self._calls * self._random.uniform(*_GAP)
            self._next_recorded = self._calls + 1 + int(gap)
        return True

    def _split(self, traced: Any) -> _Split | None:
        """None for a trace that is not worth it, or has effects of its own."""
        if traced.jaxpr not in self._splits:
            is_large = tapped_bytes(traced.jaxpr) >= _LEAST_BYTES
            if not (is_large and (bare := thinned(jaxpr := expanded(traced)))):
                return None
            self._splits[traced.jaxpr] = _Split(bare, unalarmed(jaxpr), traced.out_tree)
        return self._splits[traced.jaxpr]


def _tracers(*arguments: Any) -> list[Any]:
    return list(filter(is_tracer, jax.tree.leaves(arguments)))


def _may_run_as_python() -> bool:
    """Whether JAX may call the function with arrays, and not with tracers."""
    config: Any = jax.config
    return bool(
        config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    )
