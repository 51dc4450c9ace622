"""The steps of every sampling: pad the samples, filter them, and evaluate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from chainrax._support.validation import choice
from chainrax.interp._arguments import is_float, saturated, working_dtype
from chainrax.interp._bspline import BSpline, make_axis
from chainrax.interp._core import dispatch
from chainrax.interp._core.channels import from_real_channels, real_channels, real_fill
from chainrax.interp._core.edges import slack, with_slack
from chainrax.interp._core.evaluate import derivatives, sample_coefficients
from chainrax.interp._core.plan import Axis, Plan
from chainrax.interp._core.prefilter import prefilter

BACKENDS = ("auto", "native", "xla")
# SciPy continues the samples by this many before it filters them.
_MARGIN = 12
_MAX_INDEX = 2**31 - 2**8
_MAX_SLICES = 2**24


def make_plan(
    where: str, axes: Sequence[Axis], backend: str, channels: int, slices: int = 0
) -> Plan:
    """Check that the back end and the index type can do what is asked."""
    choice(where, "backend", backend, BACKENDS)
    plan = Plan(tuple(axes), backend, slices)
    if not slices and all(axis.extrapolate != "fill" for axis in axes):
        plan = dataclasses.replace(plan, fixed_fill="nan")
    if backend == "native" and (obstacle := dispatch.obstacle(plan)):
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


def finite_part(fill: jax.Array) -> jax.Array:
    """The fill that samples blend with. A NaN would spread to every coefficient."""
    return jnp.where(jnp.isfinite(fill), fill, 0)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """How to make coefficients of samples, and how to evaluate those.

    Attributes:
        plan: For the finished coefficients.
        filtering: For the prefilter, which runs before the second padding.
        margins: For each axis, how many samples are added before filtering, how many
            coefficients after it, and whether they hold the "fill" or the "edge".
        has_slack: Whether a point that rounding puts just outside counts as inside.
    """

    plan: Plan
    filtering: Plan | None
    margins: tuple[tuple[int, int, str], ...]
    has_slack: bool = False

    @property
    def fixed_fill(self) -> str:
        """See `Plan`."""
        return self.plan.fixed_fill

    @property
    def domains(self) -> list[tuple[float, float]]:
        """Each axis's domain in the user's indices, without the margins."""
        return [
            (0, axis.size - 1 - 2 * (first + second)) if second else axis.domain
            for axis, (first, second, _) in zip(
                self.plan.axes, self.margins, strict=True
            )
        ]

    @functools.partial(jax.jit, static_argnums=(0, 4, 5), inline=True)
    def run(
        self,
        data: jax.Array,
        coords: jax.Array,
        fill: jax.Array,
        batch: int,
        dtype: DTypeLike,
    ) -> jax.Array:
        """Fit and evaluate, as one compiled program, with a result of `dtype`."""
        data = real_channels(data)
        fill = real_fill(fill, dtype, data.shape[-1])
        values = self.evaluate(self.fit(data, fill), coords, fill, batch)
        return from_real_channels(values, dtype, -1)

    def fit(self, data: jax.Array, fill: jax.Array) -> jax.Array:
        """The coefficients of real `(..., *spatial, C)`, in the dtype of `fill`."""
        data = self._pad(data.astype(fill.dtype), fill, 0)
        if self.filtering is not None:
            data = prefilter(data, self.filtering)
        return self._pad(data, fill, 1)

    def _pad(self, data: jax.Array, fill: jax.Array, stage: int) -> jax.Array:
        for dim, (*widths, content) in enumerate(self.margins, -len(self.margins) - 1):
            if not widths[stage]:
                continue
            if content == "fill":
                shape = list(data.shape)
                shape[dim] = widths[stage]
                margin = jnp.full_like(data, finite_part(fill), shape=shape)
                data = jnp.concatenate([margin, data, margin], dim)
            else:
                pads = [(0, 0)] * data.ndim
                pads[dim] = (widths[stage], widths[stage])
                data = jnp.pad(data, pads, "edge")
        return data

    def evaluate(
        self,
        coefficients: jax.Array,
        coords: jax.Array,
        fill: jax.Array,
        batch: int,
        order: int = 0,
    ) -> jax.Array:
        """The values at `(*B, *P, D)`, with `order` more axes for their derivatives."""
        if coords.dtype == bool:
            coords = coords.astype(jnp.int32)
        plan, slacks = self.plan, [0.0] * len(self.plan.axes)
        if self.has_slack and is_float(coords):
            coords = coords.astype(working_dtype(coords.dtype))
            slacks = [slack(coords.dtype, high + 1) for _, high in self.domains]
            plan, coords = with_slack(plan, coords, slacks)
        if order:
            values = _partials(coefficients, coords, order, plan, batch)
        else:
            values = sample_coefficients(
                coefficients, coords, fill, plan=plan, batch=batch
            )
        if all(content != "fill" for *_, content in self.margins):
            return values
        # Nothing blends with a fill that is not finite, so it starts at the edge.
        is_beyond = self.reads_the_fill(coords, slacks)[..., None]
        fill = jnp.expand_dims(plan.fill(fill), range(is_beyond.ndim - fill.ndim))
        is_cut = is_beyond & ~jnp.isfinite(fill)
        is_cut = jnp.expand_dims(is_cut, range(is_cut.ndim, values.ndim))
        return jnp.where(is_cut, 0 if order else fill, values)

    def reads_the_fill(
        self, coords: jax.Array, slacks: Sequence[float] = ()
    ) -> jax.Array:
        """Which points lie beyond the samples along an axis that blends."""
        is_beyond = jnp.array(False)
        for k, (low, high) in enumerate(self.domains, -len(self.margins)):
            if self.margins[k][2] != "fill":
                continue
            x, reach = coords[..., k], slacks[k] if slacks else 0
            if not is_float(x):
                x = saturated(x, jnp.int32)
                is_beyond |= (x < low) | (x > high)
                continue
            x = x.astype(working_dtype(x.dtype))
            if self.plan.axes[k].width == 1:  # The outer half cells read no margin.
                is_beyond |= (x < low - 0.5) | (x >= high + 0.5)
            else:
                is_beyond |= (x < low - reach) | (x > high + reach)
        return is_beyond


def _partials(
    coefficients: jax.Array, coords: jax.Array, order: int, plan: Plan, batch: int
) -> jax.Array:
    """All derivatives of one `order`. Those that are equal are computed once."""
    axes = range(len(plan.axes))
    entries = [
        tuple(map(along.count, axes)) for along in itertools.product(axes, repeat=order)
    ]
    distinct = list(dict.fromkeys(entries))
    found = derivatives(coefficients, coords, distinct, plan=plan, batch=batch)
    if distinct != entries:
        found = jnp.stack([found[..., distinct.index(a)] for a in entries], axis=-1)
    return found.reshape(*found.shape[:-1], *[len(axes)] * order)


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
    has_slack: bool = False,
) -> Pipeline:
    """Plan a spline.

    Besides those of `sample`, the extrapolations may be SciPy's "nearest" and "wrap",
    and "zeros": a blend with zeros that needs no padding, and cannot be filtered.
    """
    finished, filtering, margins = [], [], []
    for spline, size, mode in zip(splines, sizes, extrapolations, strict=True):
        degree = spline.degree
        if mode in ("blend", "nearest"):
            blends = mode == "blend"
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
            margins.append((first, second, "fill" if blends else "edge"))
            continue
        if mode == "zeros":
            reach = degree // 2 + 1
            ends = (-reach, size - 1 + reach)
            axis = Axis(size, degree, "zero", ends, ends, "fill")
        else:
            axis = make_axis(where, spline, size, mode)
        finished.append(axis)
        filtering.append(axis)
        margins.append((0, 0, "edge"))
    plan = make_plan(where, finished, backend, channels, slices)
    plan = dataclasses.replace(plan, fixed_fill=plan.fixed_fill or fixed_fill)
    prefiltering = Plan(tuple(filtering), backend) if filtered else None
    return Pipeline(plan, prefiltering, tuple(margins), has_slack)
