"""`Interpolant`: a spline that is fitted once, evaluated often, trained and stored."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax.interp._arguments import (
    TOLERATED_SHIFT,
    as_array,
    as_coordinates,
    is_float,
    locating_dtype,
    saturated,
    stacked,
    warn_of_rounded_indices,
)
from chainrax.interp._bspline import BSpline, NoInterp
from chainrax.interp._core.channels import from_real_channels, real_fill
from chainrax.interp._core.edges import MAX_SLACK, rounding_error, snapped
from chainrax.interp._core.pipeline import Pipeline, make_pipeline
from chainrax.interp._uneven.pipeline import UnevenPipeline, make_uneven_pipeline
from chainrax.interp._uneven.points import Points

Spec = tuple[BSpline | NoInterp, ...]
_STATIC = {"static": True}
_AXES = ("origin", "spacing", "points")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options that an interpolant was given, as plain values that can be stored.

    Attributes:
        fixed_fill: A fill that is not finite, or "". See `Plan`.
        uneven: Which of the interpolated axes have points.
        axes: What origin, spacing and points are. "constant" ones are no leaves.
            Traced ones must stay leaves, so their gradient is "stopped" instead.
    """

    extrapolate: tuple[str, ...]
    prefilter: bool
    backend: str
    fixed_fill: str
    uneven: tuple[int, ...] = ()
    axes: Literal["trainable", "constant", "stopped"] = "trainable"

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
def pipeline_for(
    recipe: Recipe, spec: Spec, shape: tuple[int, ...]
) -> Pipeline | UnevenPipeline:
    """How to fit and evaluate data of `shape`."""
    axes = list(zip(spec, shape, strict=False))
    splines = [kind for kind in spec if isinstance(kind, BSpline)]
    sizes = [size for kind, size in axes if isinstance(kind, BSpline)]
    indexed = [size for kind, size in axes if isinstance(kind, NoInterp)]
    options: dict[str, Any] = {
        "filtered": recipe.prefilter,
        "backend": recipe.backend,
        "channels": math.prod(shape[len(spec) :]),
        "slices": math.prod(indexed) if indexed else 0,
        "fixed_fill": recipe.fixed_fill,
    }
    if recipe.uneven:
        return make_uneven_pipeline(
            splines, sizes, recipe.extrapolate, recipe.uneven, **options
        )
    return make_pipeline("interpolate", splines, sizes, recipe.extrapolate, **options)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interpolant:
    """A fitted spline: a pytree that is called with one coordinate for each axis.

    `interpolate` makes one. Coordinates broadcast against each other.

    Attributes:
        coefficients: The spline's coefficients. The `NoInterp` axes are merged into
            the first axis, and the axes of a value into the last.
        fill: The value outside, or None if that is not finite or not used.
        origin: The coordinate of each interpolated axis's first sample, or None.
        spacing: The distance between its samples, or None.
        shape: The shape of the data.
        spec: How each axis is interpolated.
        points: The samples' positions along each interpolated axis, with None for an
            even one, or None if all are even.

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
    points: Points | None = None

    def __call__(self, *coords: ArrayLike) -> jax.Array:
        """The values: the shape that the coordinates broadcast to, then a value's."""
        return _derivative(self, self._checked(coords), 0)

    def gradient(self, *coords: ArrayLike) -> jax.Array:
        """The first derivatives, with a last axis over the interpolated dimensions."""
        return _derivative(self, self._checked(coords), 1)

    def hessian(self, *coords: ArrayLike) -> jax.Array:
        """The second derivatives, with two last axes over the interpolated ones."""
        return _derivative(self, self._checked(coords), 2)

    def scale(
        self,
        *,
        origin: ArrayLike | Sequence[ArrayLike] = 0.0,
        spacing: ArrayLike | Sequence[ArrayLike] = 1.0,
        trainable: bool = True,
    ) -> Self:
        """The same spline, with sample k of an axis at `origin + k * spacing`.

        Derivatives are then in those units too. On an uneven axis, the sample's point
        stands for k.

        Args:
            origin: One number, or one for each interpolated axis.
            spacing: Likewise.
            trainable: If false, origin, spacing and points are constants and no leaves,
                so no optimizer moves them and no checkpoint holds them. Use it to fit
                the coefficients.
        """
        count, units = len(self._recipe.extrapolate), {}
        # Under `jit`, numbers that are constants must stay so.
        with jax.ensure_compile_time_eval():
            for name, value in (("origin", origin), ("spacing", spacing)):
                array = as_array("Interpolant.scale", name, value, real=True)
                if array.shape not in ((), (count,)):
                    raise ValueError(
                        f"Interpolant.scale: {name} must be one number, or one for "
                        f"each of the {count} interpolated axes, but has shape "
                        f"{array.shape}."
                    )
                dtype = locating_dtype(array, self.coefficients)
                units[name] = jnp.broadcast_to(array.astype(dtype), (count,))
        _check_units(**units)
        is_traced = any(map(is_tracer, jax.tree.leaves((units, self.points))))
        axes: Any = "trainable" if trainable else "stopped" if is_traced else "constant"
        recipe = dataclasses.replace(self._recipe, axes=axes)
        return dataclasses.replace(
            self, origin=units["origin"], spacing=units["spacing"], _recipe=recipe
        )

    def __repr__(self) -> str:
        return f"Interpolant({self._dtype}{list(self.shape)}, {self.spec})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recipe": vars(self._recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_recipe"], dict):
            vars(self)["_recipe"] = Recipe(**state["_recipe"])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Take the pytree apart, for JAX."""
        names = _leaf_fields(self._recipe)
        constants = None
        if self._recipe.axes == "constant":
            arrays, structure = jax.tree.flatten([getattr(self, n) for n in _AXES])
            contents = tuple((x.dtype, np.asarray(x).tobytes()) for x in arrays)
            constants = structure, contents
        children = [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names]
        return children, (self.shape, self.spec, self._recipe, self._dtype, constants)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Any]) -> Self:
        """Put the pytree together, for JAX."""
        shape, spec, recipe, dtype, constants = static
        fields = dict(zip(_leaf_fields(recipe), children, strict=True))
        if constants:
            structure, contents = constants
            arrays = [np.frombuffer(content, kind) for kind, content in contents]
            fields.update(zip(_AXES, structure.unflatten(arrays), strict=True))
        return cls(**fields, shape=shape, spec=spec, _recipe=recipe, _dtype=dtype)

    def _axes(self) -> dict[str, Any]:
        """The origin, the spacing and the points, by the end of their paths."""
        named = {".origin": self.origin, ".spacing": self.spacing}
        named |= {f".points[{k}]": x for k, x in enumerate(self.points or ())}
        return {name: x for name, x in named.items() if x is not None}

    def _without_axes(self) -> Self:
        """What is left to store beside `_axes`."""
        return dataclasses.replace(self, origin=None, spacing=None, points=None)

    def _options(self) -> dict[str, str]:
        """The constants that decide what the coefficients mean."""
        return {"shape": str(self.shape), "spec": str(self.spec)}

    def _with_first_defaults(self, has_fill: bool) -> Self:
        """Read the options that were left open as the first releases did."""
        return self

    def _restored(
        self, where: str, bare: Self, axes: dict[str, np.ndarray], complete: bool
    ) -> Self:
        """This spline with what was stored of `_without_axes` and of `_axes`."""
        own = self._axes()
        if extra := axes.keys() - own.keys():
            raise ValueError(f"{where} has {min(extra)}, which the model lacks.")
        own |= {name: x.astype(own[name].dtype) for name, x in axes.items()}
        points = self.points and tuple(
            own.get(f".points[{k}]") for k in range(len(self.points))
        )
        origin, spacing = own.get(".origin"), own.get(".spacing")
        return dataclasses.replace(bare, origin=origin, spacing=spacing, points=points)

    def _checked(self, coords: Sequence[ArrayLike]) -> list[jax.Array]:
        if len(coords) != len(self.spec):
            raise ValueError(
                f"Interpolant: data of shape {self.shape} takes {len(self.spec)} "
                f"coordinates, one argument for each axis of its spec, but got "
                f"{len(coords)}."
            )
        arrays = as_coordinates("Interpolant", coords)
        axes = zip(arrays, self.shape, self.spec, strict=False)
        smooth = [(x, size) for x, size, kind in axes if isinstance(kind, BSpline)]
        warn_of_rounded_indices("Interpolant", *zip(*smooth, strict=True))
        return arrays


def _leaf_fields(recipe: Recipe) -> tuple[str, ...]:
    if recipe.axes == "constant":
        return "coefficients", "fill"
    # Orbax notes even a None, so an even spline with `points` would fit no old file.
    return "coefficients", "fill", *(_AXES if recipe.uneven else _AXES[:2])


def _check_units(origin: jax.Array, spacing: jax.Array) -> None:
    if is_tracer(spacing):
        return
    steps = np.abs(np.asarray(spacing))
    if not np.all(steps > 0):
        raise ValueError(f"Interpolant.scale: spacing is {spacing}, but must not be 0.")
    if not is_tracer(origin) and np.any(
        np.spacing(np.abs(np.asarray(origin))) / 2 > TOLERATED_SHIFT * steps
    ):
        warnings.warn(
            f"Interpolant.scale: near the origin {origin}, {origin.dtype} rounds "
            f"coordinates by more than {TOLERATED_SHIFT:.0%} of the spacing {spacing}. "
            "Subtract the origin from your coordinates first, or turn on "
            "jax_enable_x64.",
            stacklevel=3,
        )


def _merged_index(indices: list[tuple[jax.Array, int]], like: jax.Array) -> jax.Array:
    """The `NoInterp` indices as one, which is -1 if any is out of range."""
    which, is_valid = jnp.zeros_like(like, jnp.int32), jnp.array(True)
    for index, size in indices:
        if is_float(index):
            index = jnp.round(jnp.nan_to_num(index, nan=-1)).astype(jnp.int32)
        index = saturated(index, jnp.int32)
        which, is_valid = which * size + index, is_valid & (index >= 0) & (index < size)
    return jnp.where(is_valid, which, -1)


def _unscaled(
    x: jax.Array,
    units: tuple[jax.Array, jax.Array] | None,
    ends: tuple[ArrayLike, ...],
    points: jax.Array | None,
) -> jax.Array:
    """One axis's coordinates as indices or points, with rounding at its ends undone."""
    operands = [x, *(units or ()), *([] if points is None else [points])]
    floats = list(filter(is_float, operands))
    if not floats:
        return x
    dtype = locating_dtype(*operands)
    x, magnitude = x.astype(dtype), jnp.zeros((), dtype)
    if units:
        origin, spacing = (unit.astype(dtype) for unit in units)
        is_finite = jnp.isfinite(x)
        scaled = (jnp.where(is_finite, x, 0) - origin) / spacing
        x = jnp.where(is_finite, scaled, x * jax.lax.stop_gradient(jnp.sign(spacing)))
        magnitude = abs(origin / spacing)
    first, last = (jnp.asarray(end, dtype) for end in ends)
    error = max(rounding_error(array.dtype) for array in floats)
    slack = error * (magnitude + jnp.maximum(abs(first), abs(last)))
    steps = (
        (-1, 1) if points is None else (points[0] - points[1], points[-1] - points[-2])
    )
    for end, step in zip((first, last), steps, strict=True):
        outward = jnp.asarray(step, dtype)
        x = snapped(
            x, end, jnp.sign(outward) * jnp.minimum(slack, MAX_SLACK * abs(outward))
        )
    return x


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _derivative(spline: Interpolant, coords: list[jax.Array], order: int) -> jax.Array:
    pipeline = pipeline_for(spline._recipe, spline.spec, spline.shape)
    count, coefficients = len(spline._recipe.extrapolate), spline.coefficients
    units = None if spline.origin is None else (spline.origin, spline.spacing)
    units, points = jax.tree.map(jnp.asarray, (units, spline.points or (None,) * count))
    if spline._recipe.axes == "stopped":
        units, points = jax.lax.stop_gradient((units, points))
    fill = jnp.zeros((), coefficients.dtype) if spline.fill is None else spline.fill
    fill = real_fill(fill, spline._dtype, coefficients.shape[-1])

    coords = jnp.broadcast_arrays(*coords)
    axes = list(zip(coords, spline.spec, spline.shape, strict=False))
    indices = [(x, size) for x, kind, size in axes if isinstance(kind, NoInterp)]
    which = _merged_index(indices, coords[0])
    columns = [x for x, kind, _ in axes if isinstance(kind, BSpline)]
    domains = (
        pipeline.domains if isinstance(pipeline, Pipeline) else pipeline.ends(points)
    )
    columns = [
        _unscaled(x, units and (units[0][k], units[1][k]), domains[k], points[k])
        for k, x in enumerate(columns)
    ]
    if isinstance(pipeline, Pipeline):
        places = stacked(columns)
        if indices:  # float32 holds every index of a slice.
            places = jnp.concatenate(
                [which[..., None].astype(places.dtype), places], -1
            )
        values = pipeline.evaluate(coefficients, places, fill, 0, order)
    else:
        columns = [x.astype(locating_dtype(x, coefficients)) for x in columns]
        values = pipeline.evaluate(coefficients, points, which, columns, fill, order)

    for dim in range(values.ndim - order, values.ndim) if units else ():
        others = [k for k in range(values.ndim) if k != dim]
        values /= jnp.expand_dims(units[1], others).astype(values.dtype)
    values = from_real_channels(values, spline._dtype, -1 - order)
    value_shape = spline.shape[len(spline.spec) :]
    return values.reshape(which.shape + value_shape + (count,) * order)
