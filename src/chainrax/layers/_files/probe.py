"""Comparing two functions by their values at fixed inputs.

Code cannot be compared across versions of Python, or after it has been tidied. Values
can. Only a function that evidently does nothing but arithmetic is ever called.
"""

import base64
import enum
import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import is_array, is_inexact
from chainrax.layers._constants.captures import is_library
from chainrax.layers._constants.fingerprint import is_native
from chainrax.layers._files.code import read_code
from chainrax.layers._files.parts import FRAMEWORKS, Part, is_own_code, origin

_ARITHMETIC = FRAMEWORKS | {"math", "cmath", "operator", "_operator"}
_EFFECTS = {"print", "open", "input", "exec", "eval", "exit", "breakpoint", "next"}
_EFFECTS |= {"setattr", "hook", "callback", "io_callback", "pure_callback", "tofile"}
_EFFECTS |= {"save", "savez", "savetxt", "load", "while_loop", "update", "show"}
_MODULES_WITH_EFFECTS = {"debug", "debugging", "debugger", "profiler", "callback", "io"}
_MODULES_WITH_EFFECTS |= {"config", "distributed"}
_INERT_BASES = ("object", "ABC", "Generic", "Protocol", "Namespace", "_AttributeHolder")
# The sizes differ, so that a wrong axis shows, and are even, so that they can be split.
_SHAPES = ((2, 2, 4, 6), (6, 8), (48,))
_MAX_INPUT, _MAX_KEPT = 2**17, 96


class Probe(NamedTuple):
    """What a function gave for the moderate and the large input of one shape."""

    shape: Sequence[int]
    output_shapes: Sequence[Sequence[int]]
    epsilon: float
    values: str

    def agrees_with(self, other: "Probe") -> bool:
        """Whether both differ by no more than rounding."""
        shapes = ([list(shape) for shape in x.output_shapes] for x in (self, other))
        ours, theirs = (
            np.frombuffer(base64.b64decode(x.values), "<f4").reshape(2, -1).astype("f8")
            for x in (self, other)
        )
        if next(shapes) != next(shapes) or ours.shape != theirs.shape:
            return False
        finite = np.isfinite(ours) & np.isfinite(theirs)
        # Of two right formulas, one may overflow for the large input.
        if not np.array_equal(ours[0, ~finite[0]], theirs[0, ~finite[0]], True):
            return False
        ours, theirs = (np.where(finite, x, 0) for x in (ours, theirs))
        typical = np.mean(np.abs(ours), axis=1, keepdims=True)
        tolerance = max(1e-5, 2 * self.epsilon, 2 * other.epsilon)
        return bool(np.all(abs(ours - theirs) <= tolerance * (abs(ours) + typical)))


def is_harmless(parts: Iterable[Part]) -> bool:
    """Whether calling something that consists of `parts` changes nothing."""
    return all(map(_only_computes, parts))


def _only_computes(part: Part) -> bool:
    value = part.value
    if is_own_code(value):
        code = read_code(value.__code__)
        return code.imports <= _ARITHMETIC and not (
            code.changed or code.may_not_end or code.words & _EFFECTS
        )
    if part.kind in ("value", "array", "length") or part.is_wrapper:
        return True
    if isinstance(value, types.ModuleType) and not is_library(value):
        return True  # What the code takes from it is among the parts.
    if isinstance(value, type):
        return issubclass(value, enum.Enum) or _is_arithmetic(value)
    if isinstance(value, types.SimpleNamespace):
        return True
    if is_library(type(value)) and callable(value):
        return _is_arithmetic(value)
    # The methods of the user's own classes are among the parts too.
    return (not is_native(type(value)) or _is_arithmetic(type(value))) and all(
        not is_library(base) or _is_arithmetic(base) or base.__name__ in _INERT_BASES
        for base in type(value).__mro__
    )


def _is_arithmetic(value: object) -> bool:
    package, *modules = origin(value).split(".")
    return (
        package in _ARITHMETIC
        and getattr(value, "__name__", "") not in _EFFECTS
        and _MODULES_WITH_EFFECTS.isdisjoint(modules)
        and (package, *modules[:1]) != ("numpy", "random")
    )


def first_probe(function: Callable[..., object], parts: Sequence[Part]) -> Probe | None:
    """Try a few shapes, and those that suit the arrays which `function` holds."""
    held = [part.value.shape for part in parts if is_array(part.value)][:4]
    suited = [(4, *sizes) for shape in held for sizes in (shape, shape[:1])]
    shapes = [shape for shape in (*_SHAPES, *suited) if math.prod(shape) <= _MAX_INPUT]
    return next(filter(None, (probe(function, shape) for shape in shapes)), None)


def probe(function: Callable[..., object], shape: Sequence[int]) -> Probe | None:
    """None if `function` does not take one float array of this shape."""
    # Evenly spread and in no order, and unlike a random stream the same for ever.
    spread = 2 * (np.arange(1, math.prod(shape) + 1) * (math.sqrt(5) - 1) / 2 % 1) - 1
    inputs = np.array([4 * spread, 60 * spread**3], "f4").reshape(2, *shape)
    try:
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.default_matmul_precision("highest"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            np.errstate(all="ignore"),
        ):
            outputs = [
                list(map(np.asarray, jax.tree.leaves(function(jax.device_put(x)))))
                for x in inputs
            ]
            values = np.array(list(map(_sample, outputs)), "<f4")
    except Exception:
        return None
    if not np.isfinite(values[0]).any():
        return None
    epsilons = [float(jnp.finfo(y.dtype).eps) for y in outputs[0] if is_inexact(y)]
    return Probe(
        list(shape),
        [list(y.shape) for y in outputs[0]],
        max(epsilons, default=0.0),
        base64.b64encode(values.tobytes()).decode(),
    )


def _sample(outputs: list[np.ndarray]) -> np.ndarray:
    halves = [(y.real, y.imag) if np.iscomplexobj(y) else (y,) for y in outputs]
    flat = np.concatenate([y.astype("f8").ravel() for ys in halves for y in ys])
    return flat[np.linspace(0, flat.size - 1, min(flat.size, _MAX_KEPT)).astype(int)]
