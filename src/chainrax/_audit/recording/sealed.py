"""Places where traced code cannot call back into Python, so nothing is recorded."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from chainrax._audit.recording.import_hook import once_imported
from chainrax._audit.recording.tap import effects

# Each is known by a function on the stack, as the start of `module:function`.
_PLACES = {
    "jax._src.export": "jax.export",
    "jax._src.lax.lax:_reduction_jaxpr": "a reduction",
    "jax._src.lax.lax:_variadic_reduction_jaxpr": "a reduction",
    "jax._src.pallas": "a Pallas kernel",
    "jax.experimental.jet": "jet",
    "jax.experimental.sparse.transform": "sparsify",
}
# The ways into them. JAX would reuse there what it traced outside, taps and all.
_ENTRANCES = {
    "jax.export": ["export"],
    "jax.lax": ["reduce", "reduce_window"],
    "jax.experimental.jet": ["jet"],
    "jax.experimental.pallas": ["pallas_call"],
}
_is_inside = jax.make_user_context(default_value=False)


def frames() -> Iterator[types.FrameType]:
    """The stack, from the caller outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def place() -> str:
    """The sealed place that the caller is in, or ""."""
    starts = tuple(_PLACES)
    for frame in frames():
        name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
        if name.startswith(starts):
            return next(x for start, x in _PLACES.items() if name.startswith(start))
    return ""


def separate_caches(patches: contextlib.ExitStack) -> None:
    """Until `patches` is closed, JAX shares no trace between inside and outside."""

    def patch(module: str) -> None:
        for name in _ENTRANCES[module]:
            original = getattr(sys.modules[module], name)
            setattr(sys.modules[module], name, _inside(original))
            patches.callback(setattr, sys.modules[module], name, original)

    for module in _ENTRANCES:
        patches.enter_context(once_imported(module, functools.partial(patch, module)))
    # A program may hold `export` from before we began, and so go in unseen.
    kind: Any = jax.export.Exported
    patches.callback(setattr, kind, "__init__", kind.__init__)
    kind.__init__ = _without_taps(kind.__init__)


def _without_taps(initialise: Callable[..., None]) -> Callable[..., None]:
    """An export compiles no tap, but would list its effect, and could not be saved."""

    @functools.wraps(initialise)
    def call(*args: Any, **fields: Any) -> None:
        if listed := fields.get("unordered_effects"):
            fields["unordered_effects"] = tuple(x for x in listed if x not in effects())
        initialise(*args, **fields)

    return call


def _inside(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _is_inside(True):
            result = function(*args, **kwargs)
        # `export` and `pallas_call` return the function that does the tracing.
        return _inside(result) if callable(result) else result

    return call
