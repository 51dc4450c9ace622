"""`Interpolant`: a spline that is fitted once, evaluated often, trained and stored."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.validation import choice
from chainrax.interp._arguments import as_coordinates
from chainrax.interp._bspline import BSpline
from chainrax.interp._digits import is_coarse, refuse_rounded_indices
from chainrax.interp._fitted import storage
from chainrax.interp._fitted.frame import (
    Frame,
    as_leaves,
    check_units,
    checked_unit,
    place,
)
from chainrax.interp._fitted.held import Constant, Sealed, hold, plain
from chainrax.interp._fitted.integral import integral
from chainrax.interp._fitted.lookup import Lookup, derivative
from chainrax.interp._fitted.recipe import Layout, Recipe, Spec, layout_for
from chainrax.interp._uneven.points import check_order

_STATIC = {"static": True}
_LEAVES = ("coefficients", "fill")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interpolant:
    """A fitted spline: a pytree that is called with one coordinate for each axis.

    `interpolate` makes one. Coordinates broadcast against each other. An optimizer
    moves origin, spacing and points only after `scale(trainable=True)`.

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
    points: tuple[jax.Array | None, ...] | None = None

    def __post_init__(self) -> None:
        if self._recipe.axes != "trainable":
            vars(self).update(self._frame.map(hold)._asdict())

    def __call__(self, *coords: ArrayLike) -> jax.Array:
        """The values: the shape that the coordinates broadcast to, then a value's."""
        return self._derivative(coords, 0)

    def gradient(self, *coords: ArrayLike) -> jax.Array:
        """The first derivatives, with a last axis over the interpolated dimensions."""
        return self._derivative(coords, 1)

    def hessian(self, *coords: ArrayLike) -> jax.Array:
        """The second derivatives, with two last axes over the interpolated ones."""
        return self._derivative(coords, 2)

    def integral(
        self, lower: ArrayLike, upper: ArrayLike, *others: ArrayLike, axis: int = 0
    ) -> jax.Array:
        """The definite integral along one axis, exact up to rounding.

        Beyond the domain it integrates the extrapolation, so by default it is NaN
        there. A call passes over the whole axis once for each point of `others`.

        Args:
            lower: Where it starts. The limits and `others` broadcast.
            upper: Where it ends. If that is below `lower`, the sign changes.
            others: A coordinate for each other axis of the spec, in order.
            axis: The interpolated axis of the data to integrate along.

        Examples:
            >>> from chainrax.interp import BSpline, interpolate
            >>> speed = interpolate([0.0, 4.0, 4.0], BSpline(1), points=[0, 1, 3])
            >>> speed.integral(0.0, [1.0, 3.0]).round(4).tolist()
            [2.0, 10.0]
        """
        where, dims, rank = "Interpolant.integral", self._layout.dims, len(self.spec)
        dim = choice(where, "axis", axis, [*dims, *(d - rank for d in dims)]) % rank
        monotone = [d for d in dims if getattr(self.spec[d], "monotone", False)]
        if monotone and monotone[0] != dim:
            raise ValueError(
                f"{where}: axis {monotone[0]} is monotone, so the spline is no "
                f"piecewise polynomial along axis {dim}. Integrate along axis "
                f"{monotone[0]}, or put the axis to integrate first and make it "
                "monotone too."
            )
        if len(others) != rank - 1:
            raise ValueError(
                f"{where}: after the two limits, data of shape {self.shape} takes "
                f"{rank - 1} coordinates, one for each other axis of its spec, but got "
                f"{len(others)}."
            )
        coords = [[x] for x in others]
        coords.insert(dim, [lower, upper])
        return integral(*self._lookup(where, coords), dims.index(dim))

    def scale(
        self,
        *,
        origin: ArrayLike | Sequence[ArrayLike] | None = None,
        spacing: ArrayLike | Sequence[ArrayLike] | None = None,
        trainable: bool = False,
    ) -> Self:
        """The same spline, with sample k of an axis at `origin + k * spacing`.

        Derivatives are then in those units too. On an uneven axis, the sample's point
        stands for k. Gradients by the values given here are true in either case.

        Args:
            origin: One number, or one for each interpolated axis. None keeps the
                spline's own, which is 0 at first.
            spacing: Likewise, and 1 at first.
            trainable: If true, origin, spacing and points are plain leaves, which an
                optimizer moves and Orbax stores, and which may differ between splines
                of one pytree structure.
        """
        frame, count = self._frame.map(plain), len(self._layout.dims)
        if origin is not None or spacing is not None:
            kept = (0.0, 1.0) if frame.origin is None else frame[:2]
            start = checked_unit("origin", kept[0] if origin is None else origin, count)
            step = checked_unit(
                "spacing", kept[1] if spacing is None else spacing, count
            )
            check_units("Interpolant.scale", start, step)
            if isinstance(start, jax.Array) and is_tracer(start) and not trainable:
                # It cannot be refused for a lack of digits.
                fixed = jax.lax.stop_gradient((start, jnp.asarray(step, start.dtype)))
                start = jnp.where(is_coarse(*fixed, start.dtype), jnp.nan, start)
            frame = Frame(start, step, frame.points)  # type: ignore[arg-type]
        axes_points: tuple[Any, ...] = frame.points or ()
        for dim, points in zip(self._layout.dims, axes_points, strict=False):
            if not trainable and not is_tracer(points) and np.ndim(points) == 1:
                # They may have been trained, and no lookup will check them again.
                name = f"the points of axis {dim}"
                check_order("Interpolant.scale", name, np.asarray(points))
        frame = as_leaves(frame, self.coefficients) if trainable else frame.map(hold)
        axes: Any = "trainable" if trainable else "constant"
        recipe = dataclasses.replace(self._recipe, axes=axes)
        return self._with(**frame._asdict(), _recipe=recipe)

    def __repr__(self) -> str:
        return f"Interpolant({self._dtype}{list(self.shape)}, {self.spec})"

    @property
    def _frame(self) -> Frame:
        return Frame(*map(vars(self).get, Frame._fields))

    @property
    def _layout(self) -> Layout:
        return layout_for(self._recipe, self.spec, self.shape)

    def _with(self, **changes: Any) -> Self:
        """A copy that looks at no leaf, since any may be a placeholder."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def _derivative(self, coords: Sequence[ArrayLike], order: int) -> jax.Array:
        if len(coords) != len(self.spec):
            raise ValueError(
                f"Interpolant: data of shape {self.shape} takes {len(self.spec)} "
                f"coordinates, one argument for each axis of its spec, but got "
                f"{len(coords)}."
            )
        lookup, indices, columns = self._lookup("Interpolant", [[x] for x in coords])
        return derivative(lookup, indices, [x for (x,) in columns], order)

    def _lookup(
        self, where: str, coords: Sequence[Sequence[ArrayLike]]
    ) -> tuple[Lookup, list[jax.Array], list[list[jax.Array]]]:
        """Check each axis's coordinates. Those of `NoInterp` axes come apart."""
        layout = self._layout
        flat = iter(as_coordinates(where, [x for entry in coords for x in entry]))
        arrays = [[next(flat) for _ in entry] for entry in coords]
        given = [coords[dim] for dim in layout.dims]
        columns = [arrays[dim] for dim in layout.dims]
        placement, placed = place(
            where, self._frame, layout, self.shape, given, columns
        )
        if self._frame.origin is None:
            sizes = [self.shape[dim] for dim in layout.dims]
            refuse_rounded_indices(where, [x[0] for x in placed], sizes)
        static = self.shape, self.spec, self._recipe, self._dtype
        indices = [x[0] for dim, x in enumerate(arrays) if dim not in layout.dims]
        return Lookup(self.coefficients, self.fill, placement, *static), indices, placed

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Take the pytree apart, for JAX."""
        frame = self._frame
        constants = frame.map(lambda x: x if isinstance(x, Constant) else None)
        leaves = frame.map(lambda x: None if isinstance(x, Constant) else x)
        # Orbax notes even a None, so these are the fields that its files have.
        names = Frame._fields[: 3 if self._recipe.uneven else 2]
        if self._recipe.axes != "trainable" and not leaves.named():
            names = ()
        fields = {name: vars(self)[name] for name in _LEAVES}
        fields |= {name: getattr(leaves, name) for name in names}
        children = [(jax.tree_util.GetAttrKey(n), x) for n, x in fields.items()]
        return children, (self.shape, self.spec, self._recipe, self._dtype, constants)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Any]) -> Self:
        """Put the pytree together, for JAX."""
        shape, spec, recipe, dtype, constants = static
        fields = dict(zip((*_LEAVES, *Frame._fields), children, strict=False))
        for name in ("origin", "spacing"):
            fields[name] = getattr(constants, name) or fields.get(name)
        leaves = fields.get("points", constants.points)
        fields["points"] = constants.points and tuple(
            constant or leaf
            for constant, leaf in zip(constants.points, leaves, strict=True)
        )
        spline = object.__new__(cls)
        vars(spline).update(
            fields, shape=shape, spec=spec, _recipe=recipe, _dtype=dtype
        )
        return spline

    def __getstate__(self) -> dict[str, Any]:
        frame = self._frame.map(lambda x: vars(x) if type(x) is Sealed else plain(x))
        return vars(self) | frame._asdict() | {"_recipe": vars(self._recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(recipe := state["_recipe"], dict):
            # Traced axes that were not trainable used to be called "stopped".
            if recipe["axes"] == "stopped":
                recipe["axes"] = "constant"
            vars(self)["_recipe"] = Recipe(**recipe)
        frame = self._frame.map(lambda x: Sealed(**x) if type(x) is dict else x)
        vars(self).update(frame._asdict())
        self.__post_init__()

    # `layers.save` and `layers.load` call these, since the axes may be no leaves.

    def _axes(self) -> dict[str, Any]:
        """The origin, the spacing and the points, by the end of their paths."""
        return storage.arrays_of(self._frame)

    def _without_axes(self) -> Self:
        """What is left to store beside `_axes`."""
        return self._with(origin=None, spacing=None, points=None)

    def _options(self) -> dict[str, str]:
        """The constants that decide the values, as strings that files hold."""
        layout, recipe = self._layout, self._recipe
        kinds = ["indexed"] * len(self.spec)
        for dim, spline in zip(layout.dims, layout.splines, strict=True):
            ends = "monotone" if spline.monotone else f"{spline.boundary} {spline.grid}"
            kinds[dim] = f"degree {spline.degree} {ends}"
        return {
            "shape": " x ".join(map(str, self.shape)),
            "dtype": self._dtype.name,
            "spec": ", ".join(kinds),
            "extrapolate": ", ".join(layout.modes),
            "prefilter": str(recipe.prefilter),
            "fill": layout.pipeline.fixed_fill or "finite",
        }

    def _with_first_defaults(self, has_fill: bool) -> Self:
        """Read the options that were left open as the first releases did."""
        spec = tuple(
            dataclasses.replace(kind, boundary="line")
            if isinstance(kind, BSpline) and (kind.degree, kind.boundary) == (1, None)
            else kind
            for kind in self.spec
        )
        modes, fill = self._recipe.extrapolate, self.fill
        recipe = dataclasses.replace(
            self._recipe, extrapolate=tuple(mode or "fill" for mode in modes)
        )
        if None in modes and has_fill and fill is None:  # Wrapping needs no fill.
            recipe = dataclasses.replace(recipe, fixed_fill="")
            fill = jnp.zeros((), self.coefficients.dtype)
        return self._with(spec=spec, _recipe=recipe, fill=fill)

    def _restored(
        self, where: str, bare: Self, axes: Mapping[str, np.ndarray], complete: bool
    ) -> Self:
        """This spline with what was stored of `_without_axes` and of `_axes`."""
        dims, recipe, like = self._layout.dims, self._recipe, self._frame
        lengths = dict.fromkeys((".origin", ".spacing"), len(dims))
        lengths |= {f".points[{k}]": self.shape[dims[k]] for k in recipe.uneven}
        if axes and not like.named():  # It was never scaled, so never made trainable.
            recipe = dataclasses.replace(recipe, axes="constant")
        is_trainable = recipe.axes == "trainable"
        frame = storage.restored(where, like, is_trainable, lengths, axes, complete)
        leaves = {name: getattr(bare, name) for name in _LEAVES}
        return self._with(**leaves, **frame._asdict(), _recipe=recipe)


def _held_field(name: str) -> property:
    """A field that shows plain arrays, however the interpolant holds them."""
    return property(
        lambda spline: plain(vars(spline)[name]),
        lambda spline, value: vars(spline).update({name: value}),
    )


for _name in Frame._fields:
    setattr(Interpolant, _name, _held_field(_name))


def _to_state_dict(spline: Interpolant) -> dict[str, Any]:
    state = {n: serialization.to_state_dict(getattr(spline, n)) for n in _LEAVES}
    axes = {name[1:]: x for name, x in spline._axes().items()}
    return state | axes | {"options": spline._options()}


def _from_state_dict(like: Interpolant, state: dict[str, Any]) -> Interpolant:
    where = f"Interpolant: {serialization.current_path()}"
    for name, option in like._options().items():
        if (saved := state["options"].get(name)) != option:
            raise ValueError(
                f"{where} was saved with the {name} {saved}, but the target has "
                f"{option}. Build it as it was saved."
            )
    leaves = {
        name: serialization.from_state_dict(getattr(like, name), state[name], name)
        for name in _LEAVES
    }
    axes = {f".{n}": x for n, x in state.items() if n not in (*_LEAVES, "options")}
    return like._restored(where, like._with(**leaves), axes, complete=True)


serialization.register_serialization_state(
    Interpolant, _to_state_dict, _from_state_dict
)
