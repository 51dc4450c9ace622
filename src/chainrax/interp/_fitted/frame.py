"""Where an interpolant's samples lie, and bringing coordinates there with their digits.

float32 tells Unix times apart only to two minutes. So while an axis and its coordinates
still have their digits, both are measured from the axis's start, and only then rounded.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer
from chainrax.interp._arguments import (
    as_array,
    is_float,
    locating_dtype,
    on_host,
    with_digits,
)
from chainrax.interp._core.edges import rounding_error
from chainrax.interp._digits import distance, is_coarse
from chainrax.interp._fitted.held import Constant, Held
from chainrax.interp._fitted.recipe import Layout
from chainrax.interp._uneven.points import far_start


class Frame(NamedTuple):
    """An interpolant's `origin`, `spacing` and `points`, as it holds them."""

    origin: Held | None
    spacing: Held | None
    points: tuple[Held | None, ...] | None

    def named(self) -> dict[str, Any]:
        """Those that there are, by the end of their paths."""
        named = {".origin": self.origin, ".spacing": self.spacing}
        named |= {f".points[{k}]": x for k, x in enumerate(self.points or ())}
        return {name: x for name, x in named.items() if x is not None}

    def map(self, function: Callable[[Any], Any]) -> "Frame":
        """Apply `function` to each that there is."""

        def each(x: Any) -> Any:
            return None if x is None else function(x)

        points = self.points and tuple(map(each, self.points))
        return Frame(each(self.origin), each(self.spacing), points)


class Placement(NamedTuple):
    """A frame for one lookup: arrays, measured from the same zero as the coordinates.

    Attributes:
        errors: For each axis, how far rounding before that subtraction may have moved
            a coordinate, and how far the axis's ends.
    """

    frame: Frame
    errors: np.ndarray


def checked_unit(name: str, value: object, count: int) -> np.ndarray | jax.Array:
    """An origin or a spacing for each of `count` axes, with all its digits."""
    where = "Interpolant.scale"
    array = with_digits(where, name, value)
    if array.shape not in ((), (count,)):
        raise ValueError(
            f"{where}: {name} must be one number, or one for each of the {count} "
            f"interpolated axes, but has shape {array.shape}."
        )
    if is_tracer(array):
        array = jnp.asarray(array)
        return jnp.broadcast_to(array.astype(locating_dtype(array)), (count,))
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return np.broadcast_to(array.astype(dtype), (count,))


def check_units(where: str, origin: Any, spacing: Any) -> None:
    """Refuse a known origin or spacing that no lookup could use."""
    limits = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    for name, x in (("origin", origin), ("spacing", spacing)):
        if is_tracer(x):
            continue
        least = limits.tiny if name == "spacing" else 0
        if least and not np.all(x):
            raise ValueError(f"{where}: spacing is {x}, but must not be 0.")
        if not np.all((np.abs(x) >= least) & (np.abs(x) <= limits.max)):
            raise ValueError(
                f"{where}: {name} must be finite, and within the range of "
                f"{limits.dtype}, but is {x}. Rescale the axis."
            )
    is_known = not (is_tracer(origin) or is_tracer(spacing))
    if is_known and is_coarse(origin, spacing, np.float64).any():
        raise ValueError(
            f"{where}: near the origin {origin}, even float64 has too few digits for "
            f"the spacing {spacing}. Subtract the origin from your coordinates first."
        )


def as_leaves(frame: Frame, coefficients: jax.Array) -> Frame:
    """A frame of arrays as trainable leaves, which have only JAX's digits."""

    def leaf(x: np.ndarray | jax.Array) -> jax.Array:
        array = jnp.asarray(x)
        return array.astype(locating_dtype(array, coefficients.real))

    leaves = frame.map(leaf)
    pairs: list[Any] = [] if frame.origin is None else [(frame.origin, frame.spacing)]
    points: tuple[Any, ...] = frame.points or ()
    pairs += [
        (far_start(x), (x[-1] - x[0]) / (len(x) - 1))
        for x in points
        if isinstance(x, np.ndarray)
    ]
    dtype = jax.dtypes.canonicalize_dtype(float)
    for position, step in pairs:
        is_known = not (is_tracer(position) or is_tracer(step))
        if is_known and is_coarse(position, step, dtype).any():
            warnings.warn(
                f"Interpolant.scale: trainable axes are {dtype}, which near {position} "
                f"rounds coordinates by more than 1% of the step {step}. Subtract the "
                "origin from your coordinates first, or turn on jax_enable_x64.",
                stacklevel=3,
            )
    return leaves


class _Known(NamedTuple):
    """What is known of one axis without tracing, in the units of its coordinates.

    Attributes:
        zero: What to subtract from coordinates. `start` is its part from the points.
        period: After which the spline repeats, or 0.
        too_coarse: Whether float32 coordinates cannot address the samples.
    """

    zero: float = 0.0
    start: float = 0.0
    period: float = 0.0
    too_coarse: bool = False


def _known(frame: Frame, layout: Layout, k: int, size: int) -> _Known:
    origin, spacing = (
        default if x is None else float(x.values[k]) if type(x) is Constant else None
        for x, default in ((frame.origin, 0.0), (frame.spacing, 1.0))
    )
    points = frame.points and frame.points[k]
    if origin is None or spacing is None or not isinstance(points, Constant | None):
        return _Known(origin or 0.0)
    if points is None:
        first, last = layout.pipeline.domains[k]
        start, step, merge = 0.0, spacing, False
    else:
        first, last = map(float, points.values[[0, -1]])
        start, step = far_start(points.values), spacing * (last - first) / (size - 1)
        merge = bool(start) and points.merge_in_float32
    zero = origin + spacing * start
    repeats = layout.modes[k] in ("periodic", "reflect")
    return _Known(
        zero,
        start,
        2 * abs(spacing * (last - first)) if repeats else 0.0,
        merge or bool(is_coarse(zero, step, np.float32)),
    )


def _measured(where: str, given: object, known: _Known) -> Any:
    """A coordinate's distance from `known.zero`. None if its digits are gone."""
    if (host := on_host(given, numbers=True)) is not None:
        if host.dtype.kind not in "iu" and host.dtype != np.float64:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            rest = host.astype(np.float64) - known.zero
            rest = np.fmod(rest, known.period) if known.period else rest
            return np.asarray(rest, np.float32)
    integers = as_array(where, "a coordinate", given, real=True)
    if is_float(integers):
        return None
    x = distance(integers, known.zero)
    if not (known.period.is_integer() and 0 < known.period < 2**31):
        return x
    turns = (x / known.period).astype(jnp.int32) * int(known.period)
    return distance(integers - turns.astype(integers.dtype), known.zero)


def place(
    where: str,
    frame: Frame,
    layout: Layout,
    shape: tuple[int, ...],
    given: Sequence[Sequence[object]],
    columns: Sequence[Sequence[jax.Array]],
) -> tuple[Placement, list[list[jax.Array]]]:
    """The frame and the coordinates for a lookup, measured from a common zero.

    For each interpolated axis, `given` has one coordinate or the two limits of an
    integral, and `columns` has the same as JAX arrays.
    """
    count = len(layout.dims)
    shifted, starts, zeros = np.zeros(count, bool), [0.0] * count, np.zeros(count)
    found = list(map(list, columns))
    is_single = jax.dtypes.canonicalize_dtype(float) == np.float32
    for k, dim in enumerate(layout.dims):
        known = _known(frame, layout, k, shape[dim])
        # An integral counts the periods, and an index is exact as it is.
        is_index = not frame.named() and not is_float(columns[k][0])
        if len(given[k]) > 1 or is_index:
            known = known._replace(period=0.0)
        narrow = [x for x in columns[k] if is_float(x) and x.dtype != jnp.float64]
        if (known.zero or known.period) and is_single:
            measured = [_measured(where, x, known) for x in given[k]]
            if all(x is not None for x in measured):
                found[k] = measured
                shifted[k], starts[k], zeros[k] = True, known.start, abs(known.zero)
                continue
        if narrow and known.too_coarse:
            raise ValueError(
                f"{where}: axis {dim} starts at {known.zero:.10g}, where a coordinate "
                f"in {narrow[0].dtype} has too few digits to tell its samples apart. "
                "Pass integers, or NumPy's float64 outside of jit. Or subtract the "
                "start from the axis and from the coordinates, or turn on "
                "jax_enable_x64."
            )

    origin, spacing, points = frame
    constants = [x for x in frame.named().values() if isinstance(x, Constant)]
    errors = [rounding_error(x.values.dtype) for x in constants if x is not spacing]
    arrays: Any = (
        np.where(shifted, 0, origin.values) if type(origin) is Constant else origin,
        spacing.values if type(spacing) is Constant else spacing,
        tuple(
            x.less(start) if type(x) is Constant else x
            for x, start in zip(points or (None,) * count, starts, strict=True)
        ),
    )
    relative = np.finfo(np.float64).eps, max(errors, default=0)
    return Placement(Frame(*arrays), np.outer(zeros, relative)), found
