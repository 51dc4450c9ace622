"""`interpolate`: a spline that is fitted once and evaluated often."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chainrax._support.jax_internals import is_tracer
from chainrax._support.messages import describe
from chainrax._support.validation import per_axis
from chainrax.interp._arguments import (
    as_array,
    as_coordinates,
    checked_extrapolations,
    checked_fill,
    result_dtype,
)
from chainrax.interp._bspline import BSpline, NoInterp
from chainrax.interp._core.pipeline import Pipeline, make_pipeline

Spec = tuple[BSpline | NoInterp, ...]
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options that `interpolate` was given, as plain values that can be stored."""

    extrapolate: tuple[str, ...]
    prefilter: bool
    backend: str
    fixed_fill: str  # A fill that is not finite, or "". See `Plan`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if plan := state.get("plan"):  # Version 0.1 stored the whole pipeline.
            modes = tuple(
                "blend" if padding == "constant" else axis.extrapolate
                for axis, (*_, padding) in zip(plan.axes, state["margins"], strict=True)
            )
            filtered = state["filtering"] is not None
            state = vars(Recipe(modes, filtered, plan.backend, plan.fixed_fill))
        vars(self).update(state)


class Stored:
    """The fields of a `Plan` or an `Axis` in a pickle of version 0.1."""


@functools.lru_cache(maxsize=256)
def _pipeline(recipe: Recipe, spec: Spec, shape: tuple[int, ...]) -> Pipeline:
    smooth = [
        (s, n) for s, n in zip(spec, shape, strict=True) if isinstance(s, BSpline)
    ]
    indexed = [n for s, n in zip(spec, shape, strict=True) if isinstance(s, NoInterp)]
    return make_pipeline(
        "interpolate",
        [spline for spline, _ in smooth],
        [size for _, size in smooth],
        recipe.extrapolate,
        filtered=recipe.prefilter,
        backend=recipe.backend,
        slices=math.prod(indexed) if indexed else 0,
        fixed_fill=recipe.fixed_fill,
    )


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
    spec: Spec = dataclasses.field(metadata=_STATIC)
    _recipe: Recipe = dataclasses.field(metadata=_STATIC)
    _dtype: jnp.dtype = dataclasses.field(metadata=_STATIC)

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
        count, units = len(self._recipe.extrapolate), {}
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
        if not is_tracer(spacing) and not jnp.all(abs(spacing) > 0):
            raise ValueError(
                f"Interpolant.scale: spacing is {spacing}, but must not be 0."
            )
        return dataclasses.replace(self, origin=units["origin"], spacing=spacing)

    def __repr__(self) -> str:
        return f"Interpolant({self._dtype}{list(self.shape)}, {self.spec})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recipe": vars(self._recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_recipe"], dict):
            vars(self)["_recipe"] = Recipe(**state["_recipe"])

    def _checked(self, coords: Sequence[ArrayLike]) -> list[jax.Array]:
        if len(coords) != len(self.shape):
            raise ValueError(
                f"Interpolant: data of shape {self.shape} takes {len(self.shape)} "
                f"coordinates, one argument for each axis, but got {len(coords)}."
            )
        return as_coordinates("Interpolant", coords)

    def _values(self, points: jax.Array, which: jax.Array | None) -> jax.Array:
        if self.origin is not None and self.spacing is not None:
            leading = range(points.ndim - 1)
            origin, spacing = (
                jnp.expand_dims(x, leading) for x in (self.origin, self.spacing)
            )
            finite = jnp.isfinite(points)
            scaled = (jnp.where(finite, points, 0) - origin) / spacing
            points = jnp.where(finite, scaled, points * jnp.sign(spacing))
        if which is not None:
            points = jnp.concatenate([which[..., None], points], axis=-1)
        fill = jnp.zeros((), self._dtype) if self.fill is None else self.fill
        pipeline = _pipeline(self._recipe, self.spec, self.shape)
        return pipeline.evaluate(self.coefficients, points, fill, 0, self._dtype)[
            ..., 0
        ]


def _merged_index(
    indices: list[tuple[jax.Array, int]], dtype: jnp.dtype
) -> jax.Array | None:
    """The `NoInterp` indices as one, which is -1 if any is out of range."""
    if not indices:
        return None
    which, valid = jnp.zeros((), dtype), jnp.array(True)
    for index, size in indices:
        index = jnp.round(jax.lax.stop_gradient(index.astype(dtype)))
        which, valid = which * size + index, valid & (index >= 0) & (index < size)
    return jnp.where(valid, which, -1)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _derivative(spline: Interpolant, coords: list[jax.Array], order: int) -> jax.Array:
    dtype = spline.coefficients.dtype
    coords = jnp.broadcast_arrays(*coords)
    axes = list(zip(coords, spline.spec, spline.shape, strict=True))
    which = _merged_index(
        [(x, size) for x, kind, size in axes if isinstance(kind, NoInterp)], dtype
    )
    points = jnp.stack(
        [x.astype(dtype) for x, kind, _ in axes if isinstance(kind, BSpline)], -1
    )

    def value(points: jax.Array) -> jax.Array:
        return spline._values(points, which)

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
    slices = [math.prod(data.shape[dim] for dim in indexed)] if indexed else []
    modes = per_axis(where, "extrapolate", extrapolate, len(smooth))
    # As a leaf, a fill that is not finite would spoil optimizers and checks.
    fixed = str(fill) if isinstance(fill, float) and not math.isfinite(fill) else ""
    recipe = Recipe(
        checked_extrapolations(where, modes), bool(prefilter), backend, fixed
    )
    pipeline, dtype = _pipeline(recipe, spec, data.shape), result_dtype(data)
    checked = checked_fill(where, 0.0 if fixed else fill, dtype)
    arranged = data.transpose(*indexed, *smooth).reshape(*slices, *sizes, 1)
    coefficients = pipeline.fit(arranged, checked)
    recipe = dataclasses.replace(recipe, fixed_fill=pipeline.plan.fixed_fill)
    kept = None if recipe.fixed_fill else checked
    return Interpolant(coefficients, kept, None, None, data.shape, spec, recipe, dtype)
