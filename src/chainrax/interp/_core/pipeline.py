"""The steps of every sampling: pad the samples, filter them, and evaluate."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from chainrax._support.validation import choice
from chainrax.interp._arguments import working_dtype
from chainrax.interp._backends import native
from chainrax.interp._bspline import BSpline, make_axis
from chainrax.interp._core.evaluate import sample_coefficients
from chainrax.interp._core.plan import Axis, Plan
from chainrax.interp._core.prefilter import prefilter

# SciPy continues the samples by this many before it filters them.
_MARGIN = 12
_MAX_INDEX = 2**31 - 2**8
_MAX_SLICES = 2**24


def make_plan(
    where: str, axes: Sequence[Axis], backend: str, channels: int, slices: int = 0
) -> Plan:
    """Check that the back end and the index type can do what is asked."""
    choice(where, "backend", backend, ("auto", "native", "xla"))
    plan = Plan(tuple(axes), backend, slices)
    if not slices and all(axis.extrapolate != "fill" for axis in axes):
        plan = dataclasses.replace(plan, fixed_fill="nan")
    if backend == "native" and (obstacle := native.obstacle(plan)):
        raise ValueError(
            f'{where}: backend="native" cannot run: {obstacle}. Use backend="auto".'
        )
    extents = [a.anchors[1] - a.anchors[0] + a.width for a in axes]
    size = math.prod(extents) * max(channels, 1) * max(slices, 1)
    if size > _MAX_INDEX or slices > _MAX_SLICES:
        raise ValueError(
            f"{where}: one image has {size:,} elements with its margins, and "
            f"{slices:,} NoInterp slices, but int32 indices reach {_MAX_INDEX:,} and "
            f"{_MAX_SLICES:,}. Sample it in parts."
        )
    return plan


@dataclasses.dataclass(frozen=True)
class Pipeline:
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

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def fit(self, data: jax.Array, fill: jax.Array) -> jax.Array:
        """Real coefficients for `(..., *spatial, C)`. Complex data doubles C."""
        if jnp.iscomplexobj(data):
            parts = [self.fit(part(data), part(fill)) for part in (jnp.real, jnp.imag)]
            return jnp.concatenate(parts, axis=-1)
        data = self._pad(data.astype(fill.dtype), fill, 0)
        if self.filtering is not None:
            data = prefilter(data, self.filtering)
        return self._pad(data, fill, 1)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5), inline=True)
    def run(
        self,
        data: jax.Array,
        coords: jax.Array,
        fill: jax.Array,
        batch: int,
        dtype: DTypeLike,
    ) -> jax.Array:
        """Fit and evaluate, as one compiled program."""
        return self.evaluate(self.fit(data, fill), coords, fill, batch, dtype)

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
        dtype: DTypeLike,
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
        if self.plan.fixed_fill:
            fill = jnp.zeros((), coefficients.dtype)
        if any(mode == "constant" for *_, mode in self.margins):
            coords = self._cut_at_the_samples(coords.astype(coefficients.dtype), fill)
        values = sample_coefficients(
            coefficients, coords, fill, plan=self.plan, batch=batch
        )
        return values.astype(dtype)

    def _cut_at_the_samples(self, coords: jax.Array, fill: jax.Array) -> jax.Array:
        """Nothing blends with a fill that is not finite, so it starts at the edge."""
        bounds = [(-math.inf, math.inf)] * (self.plan.slices > 0) + [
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


def make_pipeline(
    where: str,
    splines: Sequence[BSpline],
    sizes: Sequence[int],
    extrapolations: Sequence[str],
    *,
    filtered: bool,
    backend: str,
    channels: int = 1,
    slices: int = 0,
    fixed_fill: str = "",
) -> Pipeline:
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
    plan = make_plan(where, finished, backend, channels, slices)
    plan = dataclasses.replace(plan, fixed_fill=plan.fixed_fill or fixed_fill)
    return Pipeline(
        plan, Plan(tuple(filtering), backend) if filtered else None, tuple(margins)
    )
