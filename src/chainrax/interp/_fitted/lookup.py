"""Reading an interpolant: from its coordinates to its pipeline's, and back."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from chainrax.interp._arguments import (
    is_float,
    locating_dtype,
    saturated,
    stacked,
    working_dtype,
)
from chainrax.interp._core.channels import from_real_channels, real_fill
from chainrax.interp._core.edges import MAX_SLACK, ratio, rounding_error, snapped
from chainrax.interp._core.pipeline import Pipeline
from chainrax.interp._digits import TOLERATED_SHIFT
from chainrax.interp._fitted.frame import Placement
from chainrax.interp._fitted.held import Sealed, plain
from chainrax.interp._fitted.recipe import Layout, Recipe, Spec, layout_for
from chainrax.interp._uneven.points import Ticks, ordered_or_nan, take

_STATIC = {"static": True}
_opaque = lax.optimization_barrier


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """An interpolant with all its axes as arrays, so that new ones compile nothing.

    Its "own" coordinates are indices along an even axis, and points along another.
    """

    coefficients: jax.Array
    fill: jax.Array | None
    placement: Placement
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    spec: Spec = dataclasses.field(metadata=_STATIC)
    recipe: Recipe = dataclasses.field(metadata=_STATIC)
    dtype: jnp.dtype = dataclasses.field(metadata=_STATIC)

    @property
    def layout(self) -> Layout:
        """See `Layout`."""
        return layout_for(self.recipe, self.spec, self.shape)

    @functools.cached_property
    def units(self) -> tuple[jax.Array, jax.Array] | None:
        """The origins and the spacings, if it is scaled."""
        origin, spacing, _ = self.placement.frame
        # XLA would divide by a constant as by multiplying, which rounds differently.
        return None if origin is None else _opaque(plain((origin, spacing)))

    @functools.cached_property
    def ticks(self) -> list[Ticks | None]:
        """The points of each interpolated axis that is read as an uneven one."""
        found: list[Ticks | None] = []
        for k, points in enumerate(self.placement.frame.points or ()):
            size = self.shape[self.layout.dims[k]]
            if points is None:
                found.append(Ticks(size) if self.layout.splines[k].monotone else None)
            elif isinstance(points, Sealed):
                found.append(Ticks(size, points, Sealed.read))
            elif self.recipe.axes == "trainable":  # They may have been moved anywhere.
                found.append(Ticks(size, ordered_or_nan(jnp.asarray(points)), take))
            else:  # XLA takes long to fold constants, and there may be millions.
                found.append(Ticks(size, _opaque(points), take))
        return found

    def ends(self, k: int) -> tuple[jax.Array | float, ...]:
        """The first and the last end of an axis, in its own coordinates."""
        ticks = self.ticks[k]
        return ticks.ends() if ticks else self.layout.pipeline.domains[k]

    def own(self, k: int, x: jax.Array) -> jax.Array:
        """A coordinate as an own one, with rounding at ends and samples undone."""
        ticks, units = self.ticks[k], self.units and [unit[k] for unit in self.units]
        operands = [x, *(units or ())]
        if ticks and ticks.source is not None:
            operands.append(ticks.at(0))
        floats = list(filter(is_float, operands))
        if not floats:
            return x
        dtype = locating_dtype(*operands)
        error = max(rounding_error(array.dtype) for array in floats)
        x, magnitude = x.astype(dtype), jnp.zeros((), dtype)
        blur, doubt = jnp.asarray(self.placement.errors[k], dtype)
        if units:
            origin, spacing = (unit.astype(dtype) for unit in units)
            is_finite = jnp.isfinite(x)
            scaled = ratio(jnp.where(is_finite, x, 0) - origin, spacing)
            x = jnp.where(is_finite, scaled, x * lax.stop_gradient(jnp.sign(spacing)))
            magnitude, blur, doubt = (abs(y / spacing) for y in (origin, blur, doubt))
        if units and not ticks and self.layout.splines[k].degree == 1:
            # Or else a sample would take in a little of its neighbour, maybe a NaN.
            reach = blur + error / 4 * (magnitude + 2 * abs(x))
            reach, sample = jnp.minimum(reach, TOLERATED_SHIFT), jnp.round(x)
            x = snapped(x, sample, jnp.where(x < sample, -reach, reach))
        first, last = (jnp.asarray(end, dtype) for end in self.ends(k))
        slack = doubt + error * (magnitude + jnp.maximum(abs(first), abs(last)))
        inner = ticks.outer()[1:3] if ticks else (first + 1, last - 1)
        for end, neighbour in zip((first, last), inner, strict=True):
            step = end - neighbour.astype(dtype)
            reach = jnp.sign(step) * jnp.minimum(slack, MAX_SLACK * abs(step))
            x = snapped(x, end, reach)
        return x

    def slice_index(self, indices: Sequence[jax.Array], like: jax.Array) -> jax.Array:
        """The `NoInterp` indices as one, which is -1 if any is out of range."""
        dims = [dim for dim in range(len(self.spec)) if dim not in self.layout.dims]
        which, is_valid = jnp.zeros_like(like, jnp.int32), jnp.array(True)
        for index, dim in zip(indices, dims, strict=True):
            if is_float(index):
                index = jnp.round(jnp.nan_to_num(index, nan=-1)).astype(jnp.int32)
            index, size = saturated(index, jnp.int32), self.shape[dim]
            which = which * size + index
            is_valid &= (index >= 0) & (index < size)
        return jnp.where(is_valid, which, -1)

    def read(self, which: jax.Array, columns: list[jax.Array], order: int) -> jax.Array:
        """Real channels, or their derivatives, at own coordinates of one shape."""
        # `layers.astype` may have made them half precision, too coarse to locate in.
        pipeline, dtype = self.layout.pipeline, working_dtype(self.coefficients.dtype)
        coefficients = self.coefficients.astype(dtype)
        fill = jnp.zeros((), dtype) if self.fill is None else self.fill
        fill = real_fill(fill, self.dtype, coefficients.shape[-1]).astype(dtype)
        if not isinstance(pipeline, Pipeline):
            columns = [x.astype(locating_dtype(x, coefficients)) for x in columns]
            ticks = self.ticks
            return pipeline.evaluate(coefficients, ticks, which, columns, fill, order)
        places = stacked(columns)
        if pipeline.plan.slices:  # float32 holds every index of a slice.
            places = jnp.concatenate(
                [which[..., None].astype(places.dtype), places], -1
            )
        return pipeline.evaluate(coefficients, places, fill, 0, order)

    def finished(self, values: jax.Array, order: int) -> jax.Array:
        """Real channels in the data's dtype and the shape of a value."""
        if self.units and any(type(x) is Sealed for x in self.placement.frame):
            # Traced units could not be refused, and must not pass for "outside".
            is_valid = jnp.isfinite(self.units[0] / self.units[1]).all()
            values *= jnp.where(is_valid, 1, jnp.nan)
        values = from_real_channels(values, self.dtype, -1 - order)
        points, derivatives = values.shape[: -1 - order], values.shape[-order:]
        value = self.shape[len(self.spec) :]
        return values.reshape(points + value + (derivatives if order else ()))


@functools.partial(jax.jit, static_argnums=3, inline=True)
def derivative(
    lookup: Lookup, indices: list[jax.Array], columns: list[jax.Array], order: int
) -> jax.Array:
    """The values or their derivatives, at `NoInterp` indices and other coordinates."""
    columns = jnp.broadcast_arrays(*columns, *indices)
    columns, indices = columns[: len(lookup.ticks)], columns[len(lookup.ticks) :]
    own = [lookup.own(k, x) for k, x in enumerate(columns)]
    values = lookup.read(lookup.slice_index(indices, columns[0]), own, order)
    if lookup.units is None:
        return lookup.finished(values, order)
    for dim in range(values.ndim - order, values.ndim):
        others = [k for k in range(values.ndim) if k != dim]
        spacing = jnp.expand_dims(lookup.units[1], others).astype(values.dtype)
        # XLA would divide a second derivative by the square, which may not be a float.
        values = _opaque(ratio(values, spacing))
    return lookup.finished(values, order)
