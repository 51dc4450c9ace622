"""One directional derivative, by a ladder of central differences.

Three neighbouring steps make a window, which Richardson's method extrapolates to step
zero. How much the window disagrees with itself is its error. All quantities have one
entry for each cotangent.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chainrax.check._blocks import (
    LARGE,
    blocks,
    by_blocks,
    largest,
    products,
    weighted_norms,
)
from chainrax.check._numeric import tolerances as tol
from chainrax.check._vectors import Stored, single


class Ladder(NamedTuple):
    """The range of steps along one direction, for a function of precision `eps`.

    `unit` is the size of the point, or a stand-in for it at the origin.
    """

    unit: float
    largest: float
    smallest: float
    eps: float
    is_origin: bool = False

    @classmethod
    def around(cls, unit: float, reach: float, eps: float, *, loops: bool) -> "Ladder":
        """Steps from half of `reach` down to where rounding takes over."""
        spacings, most = tol.FINEST_STEP_NARROW
        finest = tol.FINEST_STEP if eps == tol.DOUBLE else min(spacings * eps, most)
        if loops and unit > 0 and eps <= tol.SINGLE:
            largest = max(unit, reach / 100) * tol.SOLVER_STEP
            return cls(unit, largest, unit * finest, eps)
        if unit == 0:
            return cls(reach, reach / 2, reach * finest * tol.ORIGIN_STEP, eps, True)
        return cls(unit, max(unit, reach) / 2, max(unit * finest, 1e-300), eps)

    def steps(self) -> np.ndarray:
        """All steps, from coarse to fine."""
        span, (least, most) = np.log(self.largest / self.smallest), tol.STEP_COUNT
        gap = max(min(tol.STEP_RATIO, span / least), span / most)
        return self.largest * np.exp(-gap * np.arange(int(span / gap) + 1))

    def quick_steps(self) -> np.ndarray:
        """One window, which is enough for most derivatives."""
        first = tol.QUICK_STEP if self.eps == tol.DOUBLE else tol.QUICK_STEP_NARROW
        return self.unit * first * np.exp(-tol.STEP_RATIO * np.arange(3))


class Estimate(NamedTuple):
    """A derivative and how far it can be trusted.

    Attributes:
        value: The derivative.
        error: Its estimated error; infinite if no step could be used.
        terms: The size of the terms that sum to it.
        secant: The slope of a wide secant: a scale for a stationary point.
        level: The size of the function's value.
        trouble: "", or "kink", "jump", "domain" or "flat".
        steps: The steps of the best window of the first cotangent.
        values: The derivative from every window.
        errors: The error of every window.
    """

    value: np.ndarray
    error: np.ndarray
    terms: np.ndarray
    secant: np.ndarray
    level: np.ndarray
    trouble: np.ndarray
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray


class Differences(NamedTuple):
    """Samples of a function along one line, weighted by each cotangent.

    Attributes:
        evaluate: Gives all outputs, as one vector, at a distance along the line.
        centre: The outputs at distance zero.
        weights: One cotangent in each row.
    """

    evaluate: Callable[[float], np.ndarray]
    centre: np.ndarray
    weights: np.ndarray

    def sample(self, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rise on each side, the terms' size, and the size of what moved."""
        moved = np.zeros(self.centre.shape, bool)
        ups, downs, terms = np.stack([self._pair(step, moved) for step in steps], 1)
        moved |= not moved.any()
        centre = by_blocks(np.multiply, self.centre.dtype, self.centre, moved)
        return ups, downs, terms, weighted_norms(self.weights, centre)

    def _pair(self, step: float, moved: np.ndarray) -> np.ndarray:
        """One step's part of `sample`. It marks the outputs that have `moved`."""
        ups, rise = self._rise(step)
        side, downs, terms = self.evaluate(-step), *np.zeros((2, len(self.weights)))
        for part in blocks(self.centre.size):
            up, down = rise.part(part), side[part] - self.centre[part]
            if np.isfinite(up).all() and np.isfinite(down).all():
                moved[part] |= (up != 0) | (down != 0)
            weights = self.weights[:, part]
            downs += products(weights, down)
            terms = np.hypot(terms, weighted_norms(weights, (up - down) / (2 * step)))
        return np.array([ups, downs, terms])

    def _rise(self, step: float) -> tuple[np.ndarray, Stored]:
        """The weighted rise, and that of each output, which only serves as a scale."""
        side, centre = self.evaluate(step), self.centre
        if centre.size < LARGE:
            return products(self.weights, side - centre), Stored(side - centre, 1.0)
        sums, scale = np.zeros(len(self.weights)), 1e-300
        for part in blocks(centre.size):
            sums += products(self.weights[:, part], rise := side[part] - centre[part])
            scale = max(scale, largest(rise))
        dtype = single(centre.dtype)
        return sums, Stored(
            by_blocks(lambda y, c: (y - c) / scale, dtype, side, centre), scale
        )

    def estimate(self, steps: np.ndarray, ladder: Ladder) -> Estimate:
        """The derivative from the best window among `steps`."""
        *samples, level = self.sample(steps)
        whole, residuals = self._read(steps, ladder, level, *samples)
        if (end := _steps_before_cancellation(residuals[:, 0])) is None:
            return whole
        coarse, _ = self._read(steps[:end], ladder, level, *(x[:end] for x in samples))
        # Fine steps that resolve another slope have seen a real, narrow feature.
        is_resolved = whole.error[0] < tol.RESOLVED * abs(whole.value[0])
        differs = abs(whole.value[0] - coarse.value[0]) > tol.SAFETY * whole.error[0]
        return whole if coarse.trouble[0] or (is_resolved and differs) else coarse

    @staticmethod
    def _read(
        steps: np.ndarray, ladder: Ladder, level: np.ndarray, *samples: np.ndarray
    ) -> tuple[Estimate, np.ndarray]:
        """The estimate, and how far each window is from a smooth function."""
        (ups, downs, terms), unit = samples, ladder.unit
        rises = np.abs(ups) + np.abs(downs)
        h, ratio = steps[:, None], steps[0] / steps[1]
        fourth = _extrapolate((ups - downs) / (2 * h), ratio**2)
        values = _extrapolate(fourth, ratio**4)
        # The gap between the slopes on the two sides, which a smooth function lacks.
        gaps = _extrapolate(_extrapolate((ups + downs) / h, ratio), ratio**3)
        finest = h[2:]
        residuals = (np.abs(np.diff(fourth, axis=0)) + np.abs(gaps) / 2) * finest
        unmoved = (ups == 0) & (downs == 0)
        flat = unmoved[:-2] & unmoved[1:-1] & unmoved[2:]
        # Both the value and the moved point are rounded.
        position = 0 if ladder.is_origin else unit
        floors = ladder.eps * (level + position * np.nan_to_num(terms[2:]))
        usable = np.isfinite(residuals) & np.isfinite(values)
        noise = _noise(np.where(usable, residuals, 0), usable & ~flat)
        errors = np.where(usable, np.maximum(noise, floors) / finest, np.inf)

        clear = usable & (np.abs(gaps) * finest > tol.CLEAR * floors)
        best, trouble = np.zeros(len(level), int), np.full(len(level), "", object)
        for k in range(len(level)):
            relative = np.nan_to_num(errors[:, k] / np.abs(values[:, k]), nan=np.inf)
            is_resolved = relative.min() < tol.RESOLVED
            best[k] = np.argmin(relative if is_resolved else errors[:, k])
            reach = np.flatnonzero(~flat[:, k]).max(initial=-1) + 1
            if not usable[:, k].any():
                trouble[k] = "domain"
            elif _is_jump(rises[-5:, k], floors[-1, k]):
                trouble[k] = "jump"
            elif _is_kink(gaps[:, k], clear[:, k], (floors / finest)[:, k], flat[:, k]):
                trouble[k], best[k] = "kink", np.flatnonzero(clear[:, k])[-1]
            elif reach < len(flat):
                # A wide plateau counts, unless rounding alone would hide the slope.
                hidden = floors[reach, k] / steps[reach]
                is_plateau = tol.PLATEAU_SLOPE * hidden < abs(values[best[k], k])
                is_wide = steps[reach] > tol.PLATEAU_WIDTH * unit
                # At a minimum only the fine steps are flat, and wide ones know more.
                is_unknown = not is_resolved and errors[best[k], k] >= hidden
                if is_unknown or (is_resolved and is_plateau and is_wide):
                    trouble[k], best[k], errors[reach, k] = "flat", reach, hidden
        chosen = best, np.arange(len(level))
        wide = np.argmin(np.abs(np.log(steps / (tol.WIDE_STEP * unit))))
        secant = np.nan_to_num(rises[wide] / steps[wide], posinf=0)
        estimate = Estimate(
            np.nan_to_num(values[chosen]),
            errors[chosen],
            np.nan_to_num(terms[2:][chosen], posinf=0),
            secant,
            level,
            trouble,
            steps[best[0] : best[0] + 3],
            values,
            errors,
        )
        return estimate, np.where(usable, np.maximum(residuals, floors), np.inf)


def _steps_before_cancellation(residuals: np.ndarray) -> int | None:
    """Where to end a ladder whose errors fall and then grow again, if they do.

    That is what a formula such as `(exp(x) - 1) / x` does beside its special case.
    """
    if len(residuals) < 6:
        return None
    runs = np.maximum.reduce([residuals[:-2], residuals[1:-1], residuals[2:]])
    finer = np.maximum.accumulate(np.nan_to_num(residuals, posinf=0)[::-1])[::-1]
    is_dip = finer[:-2] > tol.CANCELLATION * runs
    if not is_dip.any():
        return None
    return int(np.argmin(np.where(is_dip, runs, np.inf))) + 5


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
    is_clear = len(rises) == 5 and rises.min() > tol.CLEAR * floor
    return bool(is_clear and np.ptp(rises) < tol.JUMP_SPREAD * rises.max())


def _is_kink(
    gaps: np.ndarray, clear: np.ndarray, floors: np.ndarray, flat: np.ndarray
) -> bool:
    """Whether the two sides' slopes stay apart until rounding hides them."""
    places = np.flatnonzero(clear)
    if len(places) < 4 or flat[-1]:
        return False
    tail, following = gaps[places[-4:]], places[-1] + 1
    limit = abs(tail[-1]) / (2 * tol.CLEAR)
    is_hidden = following == len(gaps) or floors[following] > limit
    return bool(is_hidden and np.ptp(tail) < tol.KINK_SPREAD * np.abs(tail).max())
