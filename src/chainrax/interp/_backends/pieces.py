"""The kernel's tables of weights, which hold the boundary so that no data is padded."""

from typing import NamedTuple

import numpy as np

from chainrax.interp._core.basis import coefficient, polynomials
from chainrax.interp._core.plan import Axis


class Pieces(NamedTuple):
    """The polynomial weights of an axis.

    Attributes:
        wraps: Whether a window at an end goes on at the other, and so has no piece.
        first_inner: The first anchor whose window lies within the data.
        last_inner: The last such anchor. If there is none, both lie past the anchors.
        table: `table[piece, tap, power]`. An anchor's piece is its signed distance from
            the inner ones. The length is a power of two, so that low bits index it.
    """

    wraps: bool
    first_inner: int
    last_inner: int
    table: np.ndarray


def pieces(axis: Axis) -> Pieces:
    """Move each window that passes an end inside, and fold the end into its weights."""
    (low, high), width = axis.anchors, axis.width
    wraps = axis.ends == "periodic" and axis.size > width
    first, last = max(axis.lead, low), min(axis.size - width + axis.lead, high)
    if last < first:
        first = last = high + 1

    basis = polynomials(axis.basis)
    outer = {a: a - first for a in range(low, first)}
    outer |= {a: a - last for a in range(last + 1, high + 1)}
    table = np.zeros((1 << len(outer).bit_length(), width, width))
    table[0] = basis
    for anchor, piece in [] if wraps else outer.items():
        start = min(max(anchor - axis.lead, 0), max(axis.size - width, 0))
        for index, weight in enumerate(basis, start=anchor - axis.lead):
            for source, factor in coefficient(axis.ends, axis.size, index).items():
                table[piece, source - start] += factor * weight
    return Pieces(wraps, first, last, table)
