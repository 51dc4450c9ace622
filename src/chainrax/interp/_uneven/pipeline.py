"""Fitting and evaluating a spline that has uneven axes, and maybe even ones too."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from chainrax._support.validation import choice
from chainrax.interp._arguments import stacked
from chainrax.interp._bspline import BSpline
from chainrax.interp._core.pipeline import (
    BACKENDS,
    Pipeline,
    finite_part,
    make_pipeline,
)
from chainrax.interp._uneven.points import Ticks, into_domain, stored, take
from chainrax.interp._uneven.splines import extended, fit_cubics, has_ghosts
from chainrax.interp._uneven.windows import read_curve, window

# The indices along an uneven axis are floats among the even axes' coordinates.
_MAX_POINTS_BESIDE_EVEN = 2**24


def _with_slope(
    function: Callable[[list[jax.Array]], jax.Array], columns: list[jax.Array], k: int
) -> tuple[jax.Array, jax.Array]:
    """Each point's value, and its derivative by its own coordinate `k`."""

    def moved(x: jax.Array) -> jax.Array:
        return function([*columns[:k], x, *columns[k + 1 :]])

    return jax.jvp(moved, (columns[k],), (jnp.ones_like(columns[k]),))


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
        uneven: Which of those axes have points, or are monotone.
        sizes: The number of samples along each.
        even: For the other axes, if any. To it, the uneven ones have degree 0.
        fixed_fill: As for `Plan`.
    """

    splines: tuple[BSpline, ...]
    extrapolations: tuple[str, ...]
    uneven: tuple[int, ...]
    sizes: tuple[int, ...]
    even: Pipeline | None
    filtered: bool
    fixed_fill: str

    @property
    def domains(self) -> list[tuple[float, float]]:
        """Each axis's domain in indices."""
        return self.even.domains if self.even else [(0, n - 1) for n in self.sizes]

    def fit(
        self, data: jax.Array, fill: jax.Array, points: Sequence[jax.Array | None]
    ) -> jax.Array:
        """The coefficients of real data, in the dtype of `fill`."""
        data = data.astype(fill.dtype)
        axes = enumerate(zip(self.splines, points, strict=True), -len(points) - 1)
        for dim, (spline, x) in axes if self.filtered else ():
            if x is not None and spline.degree == 3 and not spline.monotone:
                fit = functools.partial(fit_cubics, spline.boundary, x)
                data = _along(dim, fit, data)
        return self.even.fit(data, fill) if self.even else data

    def evaluate(
        self,
        coefficients: jax.Array,
        ticks: Sequence[Ticks | None],
        which: jax.Array,
        columns: list[jax.Array],
        fill: jax.Array,
        order: int,
    ) -> jax.Array:
        """As `Pipeline.evaluate`, in the slices `which`. -1 stands for none."""
        if order:
            lower = functools.partial(
                self.evaluate, coefficients, ticks, which, fill=fill, order=order - 1
            )
            slopes = [_with_slope(lower, columns, k)[1] for k in range(len(ticks))]
            return jnp.stack(slopes, axis=-1)
        shape = (*which.shape, coefficients.shape[-1])
        outside = jnp.full(
            shape, float(self.fixed_fill) if self.fixed_fill else fill, fill.dtype
        )
        inside, steps, is_filled = [], {}, (which < 0)[..., None]
        for k, (mode, x) in enumerate(zip(self.extrapolations, columns, strict=True)):
            ends = own.ends() if (own := ticks[k]) else self.domains[k]
            first, last = (jnp.asarray(end, x.dtype) for end in ends)
            y, takes_fill = into_domain(mode, x, first, last)
            is_filled |= takes_fill[..., None]
            inside.append(y)
            if mode == "line":
                steps[k] = jnp.where(takes_fill, 0, x - y)
        if self.even is not None and "blend" in self.extrapolations:
            is_beyond = self.even.reads_the_fill(stacked(inside))[..., None]
            is_filled |= is_beyond & ~jnp.isfinite(outside)

        read = functools.partial(
            self._read, coefficients, ticks, jnp.maximum(which, 0), fill
        )
        lines = [_with_slope(read, inside, k) for k in steps]
        values = lines[0][0] if lines else read(inside)
        for step, (_, slope) in zip(steps.values(), lines, strict=True):
            # Inside, a sample has a value even where a NaN beside it leaves no slope.
            step = step.astype(values.dtype)[..., None]
            values += step * jnp.where(step == 0, 0, slope)
        # See `ordered_or_nan`.
        is_valid = jnp.stack([jnp.isfinite(own.at(0)) for own in ticks if own]).all()
        return jnp.where(is_filled, outside, values) * jnp.where(is_valid, 1, jnp.nan)

    def _read(
        self,
        coefficients: jax.Array,
        ticks: Sequence[Ticks | None],
        which: jax.Array,
        fill: jax.Array,
        columns: list[jax.Array],
    ) -> jax.Array:
        """The spline at points of its domain."""
        is_curve = coefficients.ndim == 2 and self.splines[0].degree == 3
        if is_curve and ticks[0] and which.size >= ticks[0].size:
            return read_curve(self.splines[0], ticks[0], coefficients, columns[0])
        is_extended = dict.fromkeys(self.uneven, False)
        is_worthwhile = which.size >= math.prod(coefficients.shape[:-1])
        for k in self.uneven if is_worthwhile and self.even is None else ():
            spline, own = self.splines[k], ticks[k]
            is_cubic = spline.degree == 3 and not spline.monotone
            if own and is_cubic and has_ghosts(spline.boundary, own.size):
                extend = functools.partial(extended, spline.boundary, own)
                coefficients = stored(_along(k - len(ticks) - 1, extend, coefficients))
                is_extended[k] = True
        # The last are combined first. Monotone axes are not linear, so their order
        # counts: they come after the others, from the last to the first, as in SciPy.
        windows = {
            k: window(
                self.splines[k], own, columns[k], coefficients.dtype, is_extended[k]
            )
            for k in sorted(self.uneven, key=lambda k: not self.splines[k].monotone)
            if (own := ticks[k])
        }
        slices = [which] * (coefficients.ndim - len(columns) - 1)
        places = []
        for rows in itertools.product(*(each.rows for each in windows.values())):
            by_axis = dict(enumerate(columns)) | dict(zip(windows, rows, strict=True))
            places.append((*slices, *by_axis.values()))
        if self.even is None:
            values = [take(coefficients, place) for place in places]
        else:
            coords = jnp.stack([stacked(place) for place in places])
            values = list(
                self.even.evaluate(coefficients, coords, finite_part(fill), 0)
            )
        for each in reversed(windows.values()):
            width = len(each.rows)
            starts = range(0, len(values), width)
            values = [each.combine(values[k : k + width]) for k in starts]
        return values[0]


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
        if spline.degree not in (0, 1, 3) or spline.boundary == "reflect":
            raise ValueError(
                f"{where}: an axis with points takes degree 0, 1 or 3 and the boundary "
                f'"line", "flat", "free" or "periodic", but got {spline}. Write, for '
                "example, BSpline(3)."
            )
        if mode == "blend":
            raise ValueError(
                f'{where}: an axis with points, or a monotone one, cannot "blend": it '
                'ends at its outer samples. Use extrapolate="fill", or add samples.'
            )
        if sizes[k] < 2:
            raise ValueError(f"{where}: a monotone axis needs 2 samples, but has 1.")
        if len(uneven) < len(splines) and sizes[k] > _MAX_POINTS_BESIDE_EVEN:
            raise ValueError(
                f"{where}: beside an even axis, an uneven one may have "
                f"{_MAX_POINTS_BESIDE_EVEN:,} points, but has {sizes[k]:,}. Give "
                "points for all axes."
            )
    if choice(where, "backend", backend, BACKENDS) == "native":
        raise ValueError(
            f'{where}: backend="native" cannot run: it covers even axes only, and no '
            'monotone ones. Use backend="auto".'
        )
    if not slices and not {"fill", "blend"} & set(extrapolations):
        fixed_fill = "nan"
    even, index = None, BSpline(0, grid="on_grid")
    if len(uneven) < len(splines):
        even = make_pipeline(
            where,
            [index if k in uneven else spline for k, spline in enumerate(splines)],
            sizes,
            ["blend" if mode == "blend" else "flat" for mode in extrapolations],
            filtered=filtered,
            backend=backend,
            channels=channels,
            slices=slices,
        )
    axes = tuple(splines), tuple(extrapolations), uneven, tuple(sizes)
    return UnevenPipeline(*axes, even, filtered, fixed_fill)
