"""Learning of each derivative that a program takes.

A program may hold `jax.grad(f)`, or `vjp` by name, from before we began. So we stand
where all of JAX's public transforms end up: at the `jvp` and `linearize` below them.
"""

import atexit
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from chainrax._support.jax_internals.jaxprs import Equation, hijax_operator
from chainrax._support.jax_internals.transcript import Transcript

_API = sys.modules[jax.jvp.__module__]
_AD = sys.modules[ad.JVPTracer.__module__]
_TRANSCRIBED = Transcript().around(lambda: None, False).__code__


class Witness(Protocol):
    """What is told of one derivative."""

    transcript: Transcript

    def finish(self, gradient: Any = None) -> None:
        """The function has run. Only for `grad` is the result known, and given."""


Observer = Callable[[Callable[..., Any], tuple[Any, ...], bool], Witness | None]
"""Takes the function, its differentiated arguments, and whether the mode is reverse."""


@dataclasses.dataclass
class _OfGrad:
    """Stands for the function on its way from `grad`, and brings the witness back."""

    function: Callable[..., Any]
    witness: Witness | None = None

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class _Pullback:
    """That of `grad`, which calls it once and at once."""

    def __init__(self, pullback: Any, witness: Witness) -> None:
        self._pullback, self._witness = pullback, witness

    def __call__(self, cotangent: jax.Array) -> Any:
        self._witness.finish(gradient := self._pullback(cotangent))
        return gradient

    def __getattr__(self, name: str) -> Any:
        self._witness.finish()
        return getattr(self._pullback, name)


def observe(observer: Observer, patches: contextlib.ExitStack) -> None:
    """Tell `observer` of each derivative, until `patches` is closed."""

    def differentiate(
        original: Any, function: Any, primals: Any, **options: Any
    ) -> Any:
        of_grad = function if isinstance(function, _OfGrad) else None
        function = of_grad.function if of_grad else function
        witness = observer(function, primals.unflatten(), options.get("is_vjp", False))
        if witness is None:
            return original(function, primals, **options)
        around = witness.transcript.around(function, options.get("has_aux", False))
        result = original(around, primals, **options)
        if of_grad:
            of_grad.witness = witness
        else:
            witness.finish()
        return result

    def linearize(original: Any, *args: Any, **options: Any) -> Any:
        if sys._getframe(1).f_globals is not vars(_API):
            return original(*args, **options)
        return differentiate(original, *args, **options)

    def jvp(
        original: Any, function: Any, primals: Any, *rest: Any, **options: Any
    ) -> Any:
        if sys._getframe(1).f_globals is not vars(_API):
            return original(function, primals, *rest, **options)
        along = lambda f, x, **options: original(f, x, *rest, **options)  # noqa: E731
        return differentiate(along, function, primals, **options)

    def vjp(original: Any, function: Any, *args: Any, **options: Any) -> Any:
        if sys._getframe(1).f_code.co_name != "value_and_grad_f":
            return original(function, *args, **options)
        value, pullback, *aux = original(marked := _OfGrad(function), *args, **options)
        if marked.witness:
            pullback = _Pullback(pullback, marked.witness)
        return value, pullback, *aux

    for module, wrapper in ((_AD, linearize), (_AD, jvp), (_API, vjp)):
        original = getattr(module, wrapper.__name__)
        setattr(module, wrapper.__name__, functools.partial(wrapper, original))
        patches.callback(setattr, module, wrapper.__name__, original)


def is_part_of_a_rule(frames: Iterable[FrameType]) -> bool:
    """Whether JAX is running a derivative's own code, or compiling a primitive's."""
    for frame in frames:
        if frame.f_code is _TRANSCRIBED:
            return False
        if frame.f_globals.get("__name__") in (_AD.__name__, mlir.lower_fun.__module__):
            return True
    return False


def is_jaxs_own(eqn: Equation) -> bool:
    """Whether JAX defines the operation, and not a user or another library."""
    if (operator := hijax_operator(eqn)) is not None:
        return type(operator).__module__.startswith("jax.")
    return eqn.primitive in _own_primitives(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _own_primitives(modules_loaded: int) -> set[core.Primitive]:
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("jax.")]
    values = (value for x in modules for value in list(vars(x).values()))
    return {x for x in values if issubclass(type(x), core.Primitive)}


def postpone_shutdown() -> Callable[[], None]:
    """Take away the exit handler that closes JAX's back ends, and return it."""
    atexit.unregister(_API.clean_up)
    return _API.clean_up
