"""What all sampling functions share: dtypes, checks, blending and fitting."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from chainrax._support.validation import choice
from chainrax.interp import _native
from chainrax.interp._axis import Axis, Plan
from chainrax.interp._prefilter import prefilter
from chainrax.interp._sampler import evaluate
from chainrax.interp._spec import BACKENDS, EXTRAPOLATIONS, BSpline, make_axis

# SciPy continues the samples by this many before it filters them.
_MARGIN = 12
_MAX_INDEX = 2**31 - 2**8
_MAX_SLABS = 2**24


def as_array(where: str, name: str, value: Any, *, real: bool = False) -> jax.Array:
    """Check an array that a user gives."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where}: {name} must be an array, but {error}") from None
    if real and jnp.iscomplexobj(array):
        raise TypeError(f"{where}: {name} must be real, but is {array.dtype}.")
    return array


def as_coordinates(where: str, coords: Iterable[Any]) -> list[jax.Array]:
    """Check one array of coordinates for each axis."""
    arrays = [as_array(where, "a coordinate", x, real=True) for x in coords]
    shapes = [array.shape for array in arrays]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{where}: the coordinates have the shapes {shapes}, which do not "
            "broadcast."
        ) from None
    return arrays


def result_dtype(data: jax.Array, *coords: jax.Array) -> Any:
    """The data's own dtype. Integers become float32, or follow float64 coordinates."""
    if jnp.issubdtype(data.dtype, jnp.inexact):
        return data.dtype
    is_wide = any(x.dtype == jnp.float64 and not x.weak_type for x in coords)
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def working_dtype(dtype: Any) -> Any:
    """The real dtype for the arithmetic: half precision could not tell pixels apart."""
    return jnp.float64 if jnp.finfo(dtype).bits == 64 else jnp.float32


def make_plan(
    where: str, axes: Sequence[Axis], backend: str, channels: int, slabs: int = 0
) -> Plan:
    """Check that the back end and the index type can do what is asked."""
    plan = Plan(tuple(axes), choice(where, "backend", backend, BACKENDS), slabs)
    if not slabs and all(axis.extrapolate != "fill" for axis in axes):
        plan = dataclasses.replace(plan, fixed_fill="nan")
    if backend == "native" and (obstacle := _native.obstacle(plan)):
        raise ValueError(
            f'{where}: backend="native" cannot run: {obstacle}. Use backend="auto".'
        )
    extents = [a.anchors[1] - a.anchors[0] + a.width for a in axes]
    size = math.prod(extents) * max(channels, 1) * max(slabs, 1)
    if size > _MAX_INDEX or slabs > _MAX_SLABS:
        raise ValueError(
            f"{where}: one image has {size:,} elements with its margins, and {slabs:,} "
            f"NoInterp slices, but int32 indices reach {_MAX_INDEX:,} and "
            f"{_MAX_SLABS:,}. Sample it in parts."
        )
    return plan


def checked_fill(where: str, fill: Any, dtype: Any) -> jax.Array:
    """The fill as a scalar of the working precision."""
    fill = as_array(
        where, "fill", fill, real=not jnp.issubdtype(dtype, jnp.complexfloating)
    )
    if fill.ndim:
        raise ValueError(f"{where}: fill must be a scalar, but has shape {fill.shape}.")
    return fill.astype(dtype if jnp.iscomplexobj(fill) else working_dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make coefficients of samples, and how to evaluate those.

    Attributes:
        plan: For the finished coefficients.
        filtering: For the prefilter, which runs before the second padding.
        margins: For each axis, how many samples are added before filtering, how many
            coefficients after it, and `jnp.pad`'s mode for both.
    """

    plan: Plan
    filtering: Plan | None
    margins: tuple[tuple[int, int, str], ...]

    def fit(self, data: jax.Array, fill: jax.Array) -> jax.Array:
        """Real coefficients for `(..., *spatial, C)`. Complex data doubles C."""
        if jnp.iscomplexobj(data):
            parts = [self.fit(part(data), part(fill)) for part in (jnp.real, jnp.imag)]
            return jnp.concatenate(parts, axis=-1)
        data = self._pad(data.astype(fill.dtype), fill, 0)
        if self.filtering is not None:
            data = prefilter(data, self.filtering)
        return self._pad(data, fill, 1)

    def _pad(self, data: jax.Array, fill: jax.Array, stage: int) -> jax.Array:
        for dim, (*widths, mode) in enumerate(self.margins, -len(self.margins) - 1):
            if widths[stage]:
                pads: list[Any] = [(0, 0)] * data.ndim
                pads[dim] = (widths[stage],) * 2
                # A NaN among the samples would spread to every coefficient.
                finite = jnp.where(jnp.isfinite(fill), fill, 0)
                options = {"constant_values": finite} if mode == "constant" else {}
                data = jnp.pad(data, pads, mode, **options)
        return data

    def evaluate(
        self,
        coefficients: jax.Array,
        coords: jax.Array,
        fill: jax.Array,
        batch: int,
        dtype: Any,
    ) -> jax.Array:
        """Values of `dtype` at `(*B, *P, D)`."""
        if jnp.issubdtype(dtype, jnp.complexfloating):
            halves = zip(
                jnp.split(coefficients, 2, -1), (fill.real, fill.imag), strict=True
            )
            real = working_dtype(dtype)
            return jax.lax.complex(
                *(self.evaluate(c, coords, f, batch, real) for c, f in halves)
            )
        coords = coords.astype(coefficients.dtype)
        if self.plan.fixed_fill:
            fill = jnp.zeros((), coefficients.dtype)
        if any(mode == "constant" for *_, mode in self.margins):
            coords = self._cut_at_the_samples(coords, fill)
        values = evaluate(coefficients, coords, fill, plan=self.plan, batch=batch)
        return values.astype(dtype)

    def _cut_at_the_samples(self, coords: jax.Array, fill: jax.Array) -> jax.Array:
        """Nothing blends with a fill that is not finite, so it starts at the edge."""
        bounds = [(-math.inf, math.inf)] * (self.plan.slabs > 0) + [
            (0, axis.size - 1 - 2 * (first + second))
            if mode == "constant"
            else (-math.inf, math.inf)
            for axis, (first, second, mode) in zip(
                self.plan.axes, self.margins, strict=True
            )
        ]
        low, high = jnp.expand_dims(
            jnp.array(bounds, coords.dtype).T, range(1, coords.ndim)
        )
        is_hard = bool(self.plan.fixed_fill) | ~jnp.isfinite(fill)
        is_cut = is_hard & ((coords < low) | (coords > high))
        return jnp.where(is_cut, jnp.finfo(coords.dtype).max, coords)


def make_recipe(
    where: str,
    splines: Sequence[BSpline],
    sizes: Sequence[int],
    extrapolations: Sequence[str],
    *,
    filtered: bool,
    backend: str,
    channels: int = 1,
    slabs: int = 0,
) -> Recipe:
    """Plan a spline. The extrapolations may include SciPy's "nearest" and "wrap"."""
    finished, filtering, margins = [], [], []
    for spline, size, mode in zip(splines, sizes, extrapolations, strict=True):
        if mode not in ("blend", "nearest"):
            finished.append(make_axis(where, spline, size, mode))
            filtering.append(finished[-1])
            margins.append((0, 0, "edge"))
            continue
        degree, blends = spline.degree, mode == "blend"
        first, second = _MARGIN * (filtered and degree > 1), degree + 1
        outer = BSpline(
            degree, boundary="reflect", grid="on_grid" if blends else "on_cell"
        )
        filtering.append(make_axis(where, outer, size + 2 * first, "flat"))
        outer = BSpline(degree, boundary="reflect", grid="on_grid")
        axis = make_axis(
            where, outer, size + 2 * (first + second), "fill" if blends else "flat"
        )
        finished.append(dataclasses.replace(axis, affine=(first + second, 1, 0)))
        margins.append((first, second, "constant" if blends else "edge"))
    plan = make_plan(where, finished, backend, channels, slabs)
    return Recipe(
        plan, Plan(tuple(filtering), backend) if filtered else None, tuple(margins)
    )


def checked_extrapolations(where: str, modes: Sequence[Any]) -> list[str]:
    """Check the extrapolations that a user gives."""
    return [choice(where, "extrapolate", mode, EXTRAPOLATIONS) for mode in modes]
