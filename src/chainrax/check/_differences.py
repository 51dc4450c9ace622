"""One directional derivative, by a ladder of central differences.

Three neighbouring steps make a window, which Richardson's method extrapolates to step
zero. How much the window disagrees with itself is its error. All quantities have one
entry for each cotangent.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_STEPS = 60
_RESOLVED = 0.05


class Ladder(NamedTuple):
    """The range of steps along one direction.

    `unit` is the size of the point, or a stand-in for it at the origin.
    """

    unit: float
    largest: float
    smallest: float
    is_origin: bool = False

    def steps(self) -> np.ndarray:
        """From coarse to fine. The ratio is irrational, to avoid aliasing."""
        span = np.log(self.largest / self.smallest)
        gap = max(min(0.9, span / 12), span / _MAX_STEPS)
        return self.largest * np.exp(-gap * np.arange(int(span / gap) + 1))


@dataclasses.dataclass
class Estimate:
    """A derivative and how far it can be trusted.

    Attributes:
        value: The derivative.
        error: Its estimated error; infinite if no step could be used.
        terms: The size of the terms that sum to it.
        swing: The slope of a wide secant: a scale for a stationary point.
        level: The size of the function's value.
        trouble: "", or "kink", "jump", "domain" or "flat".
        steps: The steps of the best window of the first cotangent.
        values: The derivative from every window.
        errors: The error of every window.
    """

    value: np.ndarray
    error: np.ndarray
    terms: np.ndarray
    swing: np.ndarray
    level: np.ndarray
    trouble: list[str]
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray


class Differences:
    """Samples of a function along one line, weighted by each cotangent.

    Args:
        evaluate: Gives all outputs, as one vector, at a distance along the line.
        centre: The outputs at distance zero.
        weights: One cotangent in each row.
        eps: The precision of `evaluate`.
    """

    def __init__(
        self,
        evaluate: Callable[[float], np.ndarray],
        centre: np.ndarray,
        weights: np.ndarray,
        eps: float,
    ) -> None:
        self._evaluate, self._centre = evaluate, centre
        self._weights, self._eps = weights, eps

    def sample(self, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rise on each side, the terms' size, and the size of what moved."""
        ups, downs, terms = [], [], []
        moved = np.zeros(self._centre.shape, bool)
        squares = np.abs(self._weights) ** 2
        for step in steps:
            up, down = (self._evaluate(h) - self._centre for h in (step, -step))
            if np.isfinite(up).all() and np.isfinite(down).all():
                moved |= (up != 0) | (down != 0)
            ups.append((self._weights @ up).real)
            downs.append((self._weights @ down).real)
            terms.append(_norms(squares, (up - down) / (2 * step)))
        level = _norms(squares, self._centre * moved if moved.any() else self._centre)
        return np.array(ups), np.array(downs), np.array(terms), level

    def estimate(self, steps: np.ndarray, ladder: Ladder) -> Estimate:
        """The derivative from the best window among `steps`."""
        ups, downs, terms, level = self.sample(steps)
        unit = ladder.unit
        h, ratio = steps[:, None], steps[0] / steps[1]
        fourth = _extrapolate((ups - downs) / (2 * h), ratio**2)
        values = _extrapolate(fourth, ratio**4)
        # The gap between the slopes on the two sides, which a smooth function lacks.
        gaps = _extrapolate(_extrapolate((ups + downs) / h, ratio), ratio**3)
        finest = h[2:]
        residuals = (np.abs(np.diff(fourth, axis=0)) + np.abs(gaps) / 2) * finest
        still = (ups == 0) & (downs == 0)
        flat = still[:-2] & still[1:-1] & still[2:]
        # Both the value and the moved point are rounded.
        position = 0 if ladder.is_origin else unit
        floors = self._eps * (level + position * np.nan_to_num(terms[2:]))
        usable = np.isfinite(residuals) & np.isfinite(values)
        noise = _noise(np.where(usable, residuals, 0), usable & ~flat)
        errors = np.where(usable, np.maximum(noise, floors) / finest, np.inf)

        best, trouble = np.zeros(len(level), int), [""] * len(level)
        for k in range(len(level)):
            relative = np.nan_to_num(errors[:, k] / np.abs(values[:, k]), nan=np.inf)
            is_resolved = relative.min() < _RESOLVED
            best[k] = np.argmin(relative if is_resolved else errors[:, k])
            clear = usable[:, k] & (
                np.abs(gaps[:, k]) * finest[:, 0] > 200 * floors[:, k]
            )
            reach = np.flatnonzero(~flat[:, k]).max(initial=-1) + 1
            if not usable[:, k].any():
                trouble[k] = "domain"
            elif _is_jump((np.abs(ups) + np.abs(downs))[-5:, k], floors[-1, k]):
                trouble[k] = "jump"
            elif _is_kink(gaps[:, k], clear, floors[:, k] / finest[:, 0], flat[:, k]):
                trouble[k], best[k] = "kink", np.flatnonzero(clear)[-1]
            elif reach < len(flat):
                # A wide plateau counts, unless rounding alone would hide the slope.
                hidden = floors[reach, k] / steps[reach]
                is_plateau = 50 * hidden < abs(values[best[k], k])
                if not is_resolved or (is_plateau and steps[reach] > 1e-3 * unit):
                    trouble[k], best[k], errors[reach, k] = "flat", reach, hidden
        chosen = best, np.arange(len(level))
        wide = np.argmin(np.abs(np.log(steps / (0.1 * unit))))
        swing = np.nan_to_num(
            (np.abs(ups) + np.abs(downs))[wide] / steps[wide], posinf=0
        )
        return Estimate(
            np.nan_to_num(values[chosen]),
            errors[chosen],
            np.nan_to_num(terms[2:][chosen], posinf=0),
            swing,
            level,
            trouble,
            steps[best[0] : best[0] + 3],
            values,
            errors,
        )


def _norms(squares: np.ndarray, vector: np.ndarray) -> np.ndarray:
    size = np.abs(vector)
    largest = size.max() or 1.0
    return largest * np.sqrt(squares @ (size / largest) ** 2)


def _extrapolate(rows: np.ndarray, factor: float) -> np.ndarray:
    return rows[1:] + (rows[1:] - rows[:-1]) / (factor - 1)


def _noise(residuals: np.ndarray, informative: np.ndarray) -> np.ndarray:
    """Noise does not shrink with the step, so finer windows bound that of each.

    The finest ones share their level too, since one of them may be lucky.
    """
    bounds = np.maximum.accumulate(residuals[::-1])[::-1]
    for k in range(residuals.shape[1]):
        finest = residuals[informative[:, k], k][-4:]
        if finest.size:
            bounds[:, k] = np.maximum(bounds[:, k], np.median(finest))
    return bounds


def _is_jump(rises: np.ndarray, floor: float) -> bool:
    """Whether the function's change keeps its size down to the finest steps."""
    is_clear = len(rises) == 5 and rises.min() > 200 * floor
    return bool(is_clear and np.ptp(rises) < 0.02 * rises.max())


def _is_kink(
    gaps: np.ndarray, clear: np.ndarray, floors: np.ndarray, flat: np.ndarray
) -> bool:
    """Whether the two sides' slopes stay apart until rounding hides them."""
    places = np.flatnonzero(clear)
    if len(places) < 4 or flat[-1]:
        return False
    tail, following = gaps[places[-4:]], places[-1] + 1
    is_hidden = following == len(gaps) or 400 * floors[following] > abs(tail[-1])
    return bool(is_hidden and np.ptp(tail) < 0.05 * np.abs(tail).max())
