"""Fitting and evaluating a spline that has uneven axes, and maybe even ones too."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from chainrax._support.leaves import total
from chainrax._support.validation import choice
from chainrax.interp._arguments import stacked
from chainrax.interp._bspline import BSpline, make_axis
from chainrax.interp._core.pipeline import (
    BACKENDS,
    Pipeline,
    finite_part,
    make_pipeline,
)
from chainrax.interp._uneven.points import Points, into_domain, take
from chainrax.interp._uneven.splines import fit_cubics, read_curve, window, with_ghosts


def _jacobian(
    function: Callable[[list[jax.Array]], jax.Array], columns: list[jax.Array]
) -> jax.Array:
    """Each point's derivatives by its own coordinates, along a new last axis."""

    def along(k: int) -> jax.Array:
        def moved(x: jax.Array) -> jax.Array:
            return function([*columns[:k], x, *columns[k + 1 :]])

        return jax.jvp(moved, (columns[k],), (jnp.ones_like(columns[k]),))[1]

    return jnp.stack([along(k) for k in range(len(columns))], axis=-1)


def _along(
    dim: int, function: Callable[[jax.Array], jax.Array], array: jax.Array
) -> jax.Array:
    """Apply a function of a matrix's columns along one dimension."""
    array = jnp.moveaxis(array, dim, 0)
    columns = function(array.reshape(len(array), -1))
    return jnp.moveaxis(columns.reshape(len(columns), *array.shape[1:]), 0, dim)


@dataclasses.dataclass(frozen=True)
class UnevenPipeline:
    """As `Pipeline`, for `(slices, *sizes, C)` with some of the axes uneven.

    Attributes:
        splines: One for each interpolated axis, as are the extrapolations.
        uneven: Which of those axes are uneven.
        even: For the other axes, if there are any. To it, each place along the uneven
            ones is one more slice.
        fixed_fill: As for `Plan`.
    """

    splines: tuple[BSpline, ...]
    extrapolations: tuple[str, ...]
    uneven: tuple[int, ...]
    even: Pipeline | None
    filtered: bool
    fixed_fill: str

    def ends(self, points: Points) -> list[tuple[jax.Array | float, ...]]:
        """The first and the last end of each axis."""
        even = iter(self.even.domains if self.even else [])
        return [next(even) if x is None else (x[0], x[-1]) for x in points]

    def _cubics(self, points: Points) -> list[tuple[int, str | None, jax.Array]]:
        """The array dimension, the boundary and the points of each uneven cubic."""
        axes = enumerate(zip(self.splines, points, strict=True), -len(points) - 1)
        return [
            (dim, spline.boundary, x)
            for dim, (spline, x) in axes
            if x is not None and spline.degree == 3
        ]

    def _moves(self) -> tuple[list[int], list[int]]:
        """Where the uneven axes are, and their places in front of the even ones."""
        first = -len(self.splines) - 1
        return [first + k for k in self.uneven], [
            first + k for k in range(len(self.uneven))
        ]

    def fit(self, data: jax.Array, fill: jax.Array, points: Points) -> jax.Array:
        """The coefficients of real data, in the dtype of `fill`."""
        data = data.astype(fill.dtype)
        for dim, boundary, x in self._cubics(points) if self.filtered else []:
            data = _along(dim, functools.partial(fit_cubics, boundary, x), data)
        if self.even is None:
            return data
        here, front = self._moves()
        return jnp.moveaxis(
            self.even.fit(jnp.moveaxis(data, here, front), fill), front, here
        )

    def evaluate(
        self,
        coefficients: jax.Array,
        points: Points,
        which: jax.Array,
        columns: list[jax.Array],
        fill: jax.Array,
        order: int,
    ) -> jax.Array:
        """As `Pipeline.evaluate`, in the slices `which`. -1 stands for none."""
        if order:
            lower = functools.partial(
                self.evaluate, coefficients, points, which, fill=fill, order=order - 1
            )
            return _jacobian(lower, columns)
        shape = (*which.shape, coefficients.shape[-1])
        outside = jnp.full(
            shape, float(self.fixed_fill) if self.fixed_fill else fill, fill.dtype
        )
        inside, steps, is_filled = [], [], (which < 0)[..., None]
        axes = zip(self.extrapolations, columns, self.ends(points), strict=True)
        for mode, x, ends in axes:
            first, last = (jnp.asarray(end, x.dtype) for end in ends)
            y, takes_fill = into_domain(mode, x, first, last)
            is_filled |= takes_fill[..., None]
            inside.append(y)
            steps.append(jnp.where(takes_fill | (mode != "line"), 0, x - y))
        if self.even is not None and "blend" in self.extrapolations:
            places = stacked([x for k, x in enumerate(inside) if k not in self.uneven])
            is_beyond = self.even.reads_the_fill(places)[..., None]
            is_filled |= is_beyond & ~jnp.isfinite(outside)

        def read(*inside: jax.Array) -> jax.Array:
            return self._read(coefficients, points, jnp.maximum(which, 0), inside, fill)

        if "line" in self.extrapolations:
            values = operator.add(*jax.jvp(read, inside, steps))
        else:
            values = read(*inside)
        # Points that were traced could not be checked when the spline was made.
        gaps = [jnp.diff(x) * jnp.sign(x[-1] - x[0]) for x in points if x is not None]
        is_sorted = jnp.stack([((h > 0) & jnp.isfinite(h)).all() for h in gaps]).all()
        return jnp.where(is_filled, outside, values) * jnp.where(is_sorted, 1, jnp.nan)

    def _read(
        self,
        coefficients: jax.Array,
        points: Points,
        which: jax.Array,
        columns: Sequence[jax.Array],
        fill: jax.Array,
    ) -> jax.Array:
        """The spline at points of its domain."""
        for dim, boundary, x in self._cubics(points):
            extend = functools.partial(with_ghosts, boundary, x)
            coefficients = _along(dim, extend, coefficients)
            if coefficients.ndim == 2:
                return read_curve(coefficients, x, columns[0])
        table = jnp.moveaxis(coefficients, *self._moves())
        inner = table.shape[len(self.uneven) - len(points) - 1 :]
        sizes = table.shape[-len(points) - 1 : -len(inner)]
        table = table.reshape(-1, *inner)

        rows, weights, even_columns = [which], [jnp.ones_like(which, table.dtype)], []
        lengths = iter(sizes)
        for spline, positions, x in zip(self.splines, points, columns, strict=True):
            if positions is None:
                even_columns.append(x)
                continue
            start, taps = window(spline.degree, positions, x, table.dtype)
            size = next(lengths)
            rows = [row * size + start + k for row in rows for k in range(len(taps))]
            weights = [a * b for a, b in itertools.product(weights, taps)]
        if self.even is None:
            values = [take(table, row) for row in rows]
        else:
            coords = jnp.stack([stacked([row, *even_columns]) for row in rows])
            values = list(self.even.evaluate(table, coords, finite_part(fill), 0))
        return total(w[..., None] * v for w, v in zip(weights, values, strict=True))


def make_uneven_pipeline(
    splines: Sequence[BSpline],
    sizes: Sequence[int],
    extrapolations: Sequence[str],
    uneven: tuple[int, ...],
    *,
    filtered: bool,
    backend: str,
    channels: int,
    slices: int,
    fixed_fill: str,
) -> UnevenPipeline:
    """Check what an uneven axis can do, and plan the others."""
    where = "interpolate"
    for k in uneven:
        spline, mode = splines[k], extrapolations[k]
        if spline.degree not in (0, 1, 3) or spline.boundary in ("periodic", "reflect"):
            raise ValueError(
                f"{where}: an axis with points takes degree 0, 1 or 3 and the boundary "
                f'"line", "flat" or "free", but got {spline}. Write, for example, '
                "BSpline(3)."
            )
        if mode == "blend":
            raise ValueError(
                f'{where}: an axis with points cannot "blend", since it has no points '
                'beyond its ends. Use extrapolate="fill", or add samples there.'
            )
        make_axis(where, spline, sizes[k], mode)  # "free" needs enough samples.
    if choice(where, "backend", backend, BACKENDS) == "native":
        raise ValueError(
            f'{where}: backend="native" cannot run: it covers even axes only. Use '
            'backend="auto".'
        )
    if not slices and not {"fill", "blend"} & set(extrapolations):
        fixed_fill = "nan"
    others, even = [k for k in range(len(splines)) if k not in uneven], None
    if others:
        rows = math.prod(sizes[k] + 2 * (splines[k].degree == 3) for k in uneven)
        even = make_pipeline(
            where,
            [splines[k] for k in others],
            [sizes[k] for k in others],
            ["blend" if extrapolations[k] == "blend" else "flat" for k in others],
            filtered=filtered,
            backend=backend,
            channels=channels,
            slices=max(slices, 1) * rows,
        )
    return UnevenPipeline(
        tuple(splines), tuple(extrapolations), uneven, even, filtered, fixed_fill
    )
