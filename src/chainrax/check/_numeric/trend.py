"""The overall slope of a staircase, such as the result of a bisection.

Fine steps see only one stair. A polynomial through many samples sees the trend, and
averages the stairs away. As the samples draw closer, a smooth function leaves ever
smaller residuals, and so does one with kinks. Those of a staircase keep their size.
"""

from typing import NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.differences import Differences, Ladder


class Trend(NamedTuple):
    """A slope and its estimated error, for each cotangent."""

    value: np.ndarray
    error: np.ndarray


def find_trend(differences: Differences, ladder: Ladder) -> Trend | None:
    """The trend along a line, or None if the function is no staircase there."""
    few, many = tol.TREND_SAMPLES
    width, wider = min(ladder.largest, ladder.unit * tol.TREND_WIDTH), np.inf
    while width > ladder.smallest:
        _, scatter, level = _fit(differences, width, few)
        if scatter <= tol.CLEAR * ladder.eps * level:
            return None
        if 2 * scatter > wider:
            trend, scatter, _ = _fit(differences, 4 * width, many)
            return trend if np.isfinite(scatter) else None
        width, wider = width / 4, scatter
    return None


def _fit(
    differences: Differences, width: float, count: int
) -> tuple[Trend, float, float]:
    """The trend within `width`, the scatter around it, and the size of the value."""
    # Evenly spaced samples could all meet their stairs at the same place.
    places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    ups, downs, _, level = differences.sample(width * places)
    odd_powers = places[:, None] ** np.array([1, 3, 5, 7])
    rises, solver = (ups - downs) / 2, np.linalg.pinv(odd_powers)
    terms, simpler = solver @ rises, np.linalg.pinv(odd_powers[:, :-1]) @ rises
    scatter = np.sqrt(np.mean((rises - odd_powers @ terms) ** 2, axis=0))
    error = scatter * np.linalg.norm(solver[0])
    error += np.abs(terms[0] - simpler[0]) / tol.SAFETY
    return Trend(terms[0] / width, error / width), scatter.max(), level.max()
