"""`interpolate`: a spline that is fitted once and evaluated often."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chainrax._support.messages import describe
from chainrax._support.validation import per_axis
from chainrax.interp._spec import BSpline, NoInterp
from chainrax.interp._spline import (
    Recipe,
    as_array,
    as_coordinates,
    checked_extrapolations,
    checked_fill,
    make_recipe,
    result_dtype,
)

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interpolant:
    """A fitted spline: a pytree that is called with one coordinate for each axis.

    `interpolate` makes one. Coordinates broadcast against each other.

    Attributes:
        coefficients: The spline's coefficients. The `NoInterp` axes are merged into
            the first axis, and a channel axis comes last.
        fill: The value outside, or None if that is not finite or not used.
        origin: The coordinate of each interpolated axis's first sample, or None.
        spacing: The distance between its samples, or None.
        shape: The shape of the data.
        spec: How each axis is interpolated.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.interp import BSpline, interpolate
        >>> plane = interpolate(jnp.arange(6.0).reshape(2, 3), BSpline(1))
        >>> float(plane(0.5, 1.5)), plane.gradient(0.5, 1.5).tolist()
        (3.0, [3.0, 1.0])
    """

    coefficients: jax.Array
    fill: jax.Array | None
    origin: jax.Array | None
    spacing: jax.Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    spec: tuple[BSpline | NoInterp, ...] = dataclasses.field(metadata=_STATIC)
    _recipe: Recipe = dataclasses.field(metadata=_STATIC)
    _dtype: Any = dataclasses.field(metadata=_STATIC)

    def __call__(self, *coords: ArrayLike) -> jax.Array:
        """The values, in the shape that the coordinates broadcast to."""
        return _derivative(self, self._checked(coords), 0)

    def gradient(self, *coords: ArrayLike) -> jax.Array:
        """The first derivatives, with a last axis over the interpolated dimensions."""
        return _derivative(self, self._checked(coords), 1)

    def hessian(self, *coords: ArrayLike) -> jax.Array:
        """The second derivatives, with two last axes over the interpolated ones."""
        return _derivative(self, self._checked(coords), 2)

    def scale(self, *, origin: Any = 0.0, spacing: Any = 1.0) -> Self:
        """The same spline, with sample k of an axis at `origin + k * spacing`.

        Each is one number, or one for each interpolated axis. Derivatives are then in
        those units too.
        """
        count, units = len(self._recipe.plan.axes), {}
        for name, value in (("origin", origin), ("spacing", spacing)):
            array = as_array("Interpolant.scale", name, value, real=True)
            if array.shape not in ((), (count,)):
                raise ValueError(
                    f"Interpolant.scale: {name} must be one number, or one for each of "
                    f"the {count} interpolated axes, but has shape {array.shape}."
                )
            units[name] = jnp.broadcast_to(
                array.astype(self.coefficients.dtype), (count,)
            )
        spacing = units["spacing"]
        if not isinstance(spacing, jax.core.Tracer) and not jnp.all(abs(spacing) > 0):
            raise ValueError(
                f"Interpolant.scale: spacing is {spacing}, but must not be 0."
            )
        return dataclasses.replace(self, origin=units["origin"], spacing=spacing)

    def __repr__(self) -> str:
        return f"Interpolant({self._dtype}{list(self.shape)}, {self.spec})"

    def _checked(self, coords: Sequence[ArrayLike]) -> list[jax.Array]:
        if len(coords) != len(self.shape):
            raise ValueError(
                f"Interpolant: data of shape {self.shape} takes {len(self.shape)} "
                f"coordinates, one argument for each axis, but got {len(coords)}."
            )
        return as_coordinates("Interpolant", coords)

    def _values(self, points: jax.Array, slab: jax.Array | None) -> jax.Array:
        if self.origin is not None and self.spacing is not None:
            leading = range(points.ndim - 1)
            origin, spacing = (
                jnp.expand_dims(x, leading) for x in (self.origin, self.spacing)
            )
            finite = jnp.isfinite(points)
            scaled = (jnp.where(finite, points, 0) - origin) / spacing
            points = jnp.where(finite, scaled, points * jnp.sign(spacing))
        if slab is not None:
            points = jnp.concatenate([slab[..., None], points], axis=-1)
        fill = jnp.zeros((), self._dtype) if self.fill is None else self.fill
        values = self._recipe.evaluate(self.coefficients, points, fill, 0, self._dtype)
        return values[..., 0]


def _slab(indices: list[tuple[jax.Array, int]], dtype: Any) -> jax.Array | None:
    """The `NoInterp` indices as one, which is -1 if any is out of range."""
    if not indices:
        return None
    slab, valid = jnp.zeros((), dtype), jnp.array(True)
    for index, size in indices:
        index = jnp.round(jax.lax.stop_gradient(index.astype(dtype)))
        slab, valid = slab * size + index, valid & (index >= 0) & (index < size)
    return jnp.where(valid, slab, -1)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _derivative(spline: Interpolant, coords: list[jax.Array], order: int) -> jax.Array:
    dtype = spline.coefficients.dtype
    coords = jnp.broadcast_arrays(*coords)
    axes = list(zip(coords, spline.spec, spline.shape, strict=True))
    slab = _slab(
        [(x, size) for x, kind, size in axes if isinstance(kind, NoInterp)], dtype
    )
    points = jnp.stack(
        [x.astype(dtype) for x, kind, _ in axes if isinstance(kind, BSpline)], -1
    )

    def value(points: jax.Array) -> jax.Array:
        return spline._values(points, slab)

    def gradient(points: jax.Array) -> jax.Array:
        values, pullback = jax.vjp(value, points)
        (real,) = pullback(jnp.ones_like(values))
        if not jnp.iscomplexobj(values):
            return real.astype(values.dtype)
        return jax.lax.complex(real, pullback(jnp.full_like(values, -1j))[0])

    def hessian(points: jax.Array) -> jax.Array:
        def along(direction: jax.Array) -> jax.Array:
            return jax.jvp(
                gradient, (points,), (jnp.broadcast_to(direction, points.shape),)
            )[1]

        return jax.vmap(along, out_axes=-1)(jnp.eye(points.shape[-1], dtype=dtype))

    return (value, gradient, hessian)[order](points)


def interpolate(
    data: ArrayLike,
    spec: BSpline | Sequence[BSpline | NoInterp] = BSpline(),  # noqa: B008 (immutable)
    *,
    extrapolate: str | Sequence[str] = "fill",
    fill: ArrayLike = math.nan,
    prefilter: bool = True,
    backend: str = "auto",
) -> Interpolant:
    """Fit a B-spline through samples at the integers, along any number of axes.

    Args:
        data: The samples.
        spec: One `BSpline` for all axes, or one entry for each, which may be
            `NoInterp()`.
        extrapolate: As for `sample`; one value, or one for each interpolated axis.
        fill: The value outside, and for a `NoInterp` index that is out of range.
        prefilter: If false, `data` holds the coefficients.
        backend: As for `sample`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax import interp
        >>> squares = interp.interpolate(
        ...     jnp.arange(5.0) ** 2, interp.BSpline(2, boundary="free")
        ... )
        >>> print(f"{squares(1.5):.3f} {squares.gradient(1.5)[0]:.3f}")
        2.250 3.000
        >>> print(f"{squares.scale(origin=10.0, spacing=0.1)(10.15):.3f}")
        2.250
    """
    where = "interpolate"
    data = as_array(where, "data", data)
    spec = per_axis(where, "spec", spec, data.ndim)
    for entry in spec:
        if not isinstance(entry, BSpline | NoInterp):
            raise TypeError(
                f"{where}: spec must hold BSplines or NoInterps, but got "
                f"{describe(entry)}. Write, for example, BSpline(3)."
            )
    smooth = [dim for dim, entry in enumerate(spec) if isinstance(entry, BSpline)]
    indexed = [dim for dim in range(data.ndim) if dim not in smooth]
    if not smooth or not data.size:
        raise ValueError(
            f"{where} needs samples along at least one BSpline axis, but got data of "
            f"shape {data.shape} with {spec}."
        )
    if isinstance(extrapolate, tuple | list) and len(extrapolate) == data.ndim:
        extrapolate = [extrapolate[dim] for dim in smooth]
    sizes = [data.shape[dim] for dim in smooth]
    slabs = [math.prod(data.shape[dim] for dim in indexed)] if indexed else []
    modes = per_axis(where, "extrapolate", extrapolate, len(smooth))
    recipe = make_recipe(
        where,
        [spec[dim] for dim in smooth],
        sizes,
        checked_extrapolations(where, modes),
        filtered=bool(prefilter),
        backend=backend,
        slabs=sum(slabs),
    )
    dtype = result_dtype(data)
    if isinstance(fill, float) and not math.isfinite(fill):
        # As a leaf, it would also spoil optimizers and checks.
        plan = dataclasses.replace(
            recipe.plan, fixed_fill=recipe.plan.fixed_fill or str(fill)
        )
        recipe, fill = dataclasses.replace(recipe, plan=plan), 0.0
    checked = checked_fill(where, fill, dtype)
    arranged = data.transpose(*indexed, *smooth).reshape(*slabs, *sizes, 1)
    coefficients = _fit(recipe, arranged, checked)
    kept = None if recipe.plan.fixed_fill else checked
    return Interpolant(coefficients, kept, None, None, data.shape, spec, recipe, dtype)


_fit = jax.jit(Recipe.fit, static_argnums=0, inline=True)
