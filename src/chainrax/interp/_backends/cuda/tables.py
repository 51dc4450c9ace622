"""A plan's axes as the tables of kernel/cuda/axis.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from numpy.polynomial.polynomial import polyder

from chainrax.interp._core.basis import coefficient, polynomials
from chainrax.interp._core.plan import Axis, Order, Plan

# What becomes an initializer in C++. A string is the name of a constant.
Literal = str | float | np.ndarray | Sequence["Literal"]


class Tables(NamedTuple):
    """`kAxes`, `kEdges` and `kPolynomials`."""

    axes: list[Literal]
    edges: list[Literal]
    polynomials: list[Literal]


def _inner_anchors(axis: Axis) -> range:
    """Those whose windows lie within the data, or an empty range past them all."""
    low, high = axis.anchors
    inner = range(
        max(axis.lead, low), min(axis.size - axis.width + axis.lead, high) + 1
    )
    return inner or range(high + 1, high + 1)


def _edge(axis: Axis, anchor: int) -> Literal:
    """The window at an outer `anchor`. It never has more sources than taps."""
    indices = range(anchor - axis.lead, anchor - axis.lead + axis.width)
    taps = [coefficient(axis.ends, axis.size, index) for index in indices]
    sources = sorted({source for tap in taps for source in tap})
    factors = [[tap.get(source, 0.0) for source in sources] for tap in taps]
    feeds = [sum(1 << k for k, factor in enumerate(row) if factor) for row in factors]
    return [sources, factors, feeds]


def tables(
    plan: Plan, terms: Sequence[Order], channels: int, coords_dtype: DTypeLike
) -> Tables:
    """The tables for the derivatives `terms`, none of which vanishes."""
    found = Tables([], [], [])
    sizes = [axis.size for axis in plan.all_axes]
    for k, axis in enumerate(plan.all_axes):
        highest, inner = max(term[k] for term in terms), _inner_anchors(axis)
        stride = channels * int(np.prod(sizes[k + 1 :]))
        shift, scale, offset, origin, *domain = axis.ruler(coords_dtype)
        found.axes.append(
            [
                *(plan.columns[k], stride, axis.size, axis.width, axis.lead, highest),
                *(*axis.anchors, inner.start, inner.stop - 1, len(found.edges)),
                f"k{axis.extrapolate.title()}",
                f"kTakes{axis.not_finite.title()}",
                *(axis.tie == "even", axis.tie == "level_ends"),
                *(axis.last_from_left, axis.is_convex),
                *(float(shift), float(scale), float(offset), origin),
                *map(float, domain),
            ]
        )
        low, high = axis.anchors
        outer = [*range(low, inner.start), *range(inner.stop, high + 1)]
        found.edges.extend(_edge(axis, anchor) for anchor in outer)
        basis = polynomials(axis.basis)
        found.polynomials.append(
            [polyder(basis, n, axis=1) for n in range(highest + 1)]
        )
    # C++ has no array of length zero.
    found.edges.append([])
    return found
