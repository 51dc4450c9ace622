"""What the probes report from one run, and when a derivative agrees with it.

If the inputs of an operation move by `dx` and its outputs by `dy`, a right pullback
keeps the inner product: `cotangent(x) . dx == cotangent(y) . dy`. So a sum on each side
of an operation tests that operation alone, whatever the others do.
"""

import collections
import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chainrax._audit.whole.operations import Operation

# A check that could not see a fault of this size confirms nothing.
_RESOLUTION = 0.015
# Estimates of rounding are rough. Constants were rounded to float32 when traced.
_ROUNDINGS, _CONSTANTS = 8, 1e-6
# A smaller bend, as a part of the slope, is only curvature.
_CURVATURE = 1e-4
# A sum of random signs may be small by chance, but its errors then are not.
_BY_CHANCE = 0.3


class Station(NamedTuple):
    """Where a probe stands: before or after an operation, or the whole function."""

    operation: Operation | None
    is_after: bool


@dataclasses.dataclass
class Sums:
    """The sums over all elements that pass one station, each times its weight.

    In reverse mode the weight is the cotangent. In forward mode it is random.

    Attributes:
        change: Of the central differences.
        claim: Of the tangents, in forward mode.
        bends: Of how far the two sides' differences are apart, without signs. A kink
            may put a derivative off by so much.
        squares: Of the squares of the differences, for each array by its number.
        levels: Of the squares of the values.
        is_rough: Whether an element without a weight bends more than it moves.
    """

    change: float = 0.0
    claim: float = 0.0
    bends: float = 0.0
    squares: dict[int, float] = dataclasses.field(default_factory=dict)
    levels: float = 0.0
    is_rough: bool = False

    @property
    def terms(self) -> float:
        """The size of the terms of `change`."""
        return math.sqrt(sum(self.squares.values()))

    def add(
        self,
        number: int,
        weight: np.ndarray,
        base: np.ndarray,
        up: np.ndarray,
        down: np.ndarray,
    ) -> np.ndarray:
        """Count one array, and say which of its elements counted."""
        used = (weight != 0) & np.isfinite(base)
        if not used.all():
            x, ups, downs = (lane[~used] for lane in (base, up, down))
            self.is_rough |= bool((abs(ups + downs - 2 * x) > abs(ups - downs)).any())
        weight, base, up, down = (x[used] for x in (weight, base, up, down))
        changes, bends = weight * (up - down) / 2, weight * ((up + down) / 2 - base)
        # What stands still adds no rounding, unless the rounding swallowed all motion.
        level = weight * base * (moves if (moves := up != down).any() else 1)
        self.change += changes.sum().real
        self.bends += np.abs(bends).sum()
        squares = np.vdot(changes, changes).real
        self.squares[number] = self.squares.get(number, 0) + squares
        self.levels += np.vdot(level, level).real
        return used


class Reading(NamedTuple):
    """The slope of one operation along one direction, as claimed and as measured.

    Attributes:
        terms: The size of the terms that sum to it.
        kink: By how much a kink or a jump could put it off.
        noise: By how much rounding could.
        weakest: The terms of the output that counts least.
        has_hidden_kink: Whether one lies where no cotangent arrives.
    """

    claimed: float = 0.0
    measured: float = 0.0
    terms: float = 0.0
    kink: float = 0.0
    noise: float = 0.0
    weakest: float = 0.0
    has_hidden_kink: bool = False

    @property
    def gap(self) -> float:
        return self.claimed - self.measured

    @property
    def is_silent(self) -> bool:
        """Whether no motion or no cotangent reached it."""
        return not (self.claimed or self.measured or self.kink)

    @property
    def is_kinked(self) -> bool:
        """Whether a kink, and not rounding, limits what can be said."""
        return not self.kink <= max(_CURVATURE * self.terms, 30 * self.noise)

    def allowed(self, rtol: float) -> float:
        """The gap that a right derivative may have."""
        size = max(abs(self.claimed), abs(self.measured), _BY_CHANCE * self.terms)
        return rtol * size + self.kink + self.noise

    def objects(self, rtol: float) -> bool:
        """Whether the gap is larger. Values that are not finite say nothing."""
        return abs(self.gap) > self.allowed(rtol)

    def confirms(self, rtol: float) -> bool:
        """Whether they agree, and would not have done so after a small slip."""
        is_sharp = self.allowed(rtol) < max(_RESOLUTION, 2 * rtol) * abs(self.measured)
        return is_sharp and not self.objects(rtol)

    @property
    def confirms_each_output(self) -> bool:
        """Whether a slip would have shown even in the output that counts least."""
        return abs(self.gap) + self.kink + self.noise < _RESOLUTION * self.weakest


class Tally:
    """Adds up what the probes of one run report.

    Attributes:
        largest: The largest derivative that left the function. NaN if any was.
    """

    def __init__(self, *, reverse: bool) -> None:
        self._reverse, self._lock = reverse, threading.Lock()
        self.start(1.0, 0.0)

    def start(self, step: float, eps: float) -> None:
        """Begin a run in which the inputs move by `step`, at a precision of `eps`."""
        self._sums: dict[Station, Sums] = collections.defaultdict(Sums)
        self._step, self._eps, self.largest = step, eps, 0.0

    def add(self, station: Station, first: int, arrays: Sequence[np.ndarray]) -> None:
        """Each array comes as its derivative, its value, and its two moved values."""
        is_exit = station == Station(None, not self._reverse)
        with self._lock, np.errstate(all="ignore"):
            sums = self._sums[station]
            for number, start in enumerate(range(0, len(arrays), 4), first):
                derivative, *lanes = (x.ravel() for x in arrays[start : start + 4])
                if is_exit:
                    sizes = np.abs(derivative[np.isfinite(lanes[0])])
                    self.largest = sizes.max(initial=self.largest)
                if self._reverse:
                    sums.add(number, derivative, *lanes)
                else:
                    weight = _weights(derivative, number)
                    used = sums.add(number, weight, *lanes)
                    sums.claim += (weight * derivative)[used].sum().real * self._step

    def readings(self) -> dict[Operation | None, Reading]:
        """That of the whole function is under None."""
        operations = dict.fromkeys(station.operation for station in list(self._sums))
        return {
            x: self._reading(
                self._sums[Station(x, False)], self._sums[Station(x, True)]
            )
            for x in operations
        }

    def _reading(self, before: Sums, after: Sums) -> Reading:
        claimed = before.change if self._reverse else after.claim
        terms, largest, levels = after.terms, after.terms, after.levels
        if self._reverse:
            terms, largest = min(terms, before.terms) or terms, max(terms, before.terms)
            levels += before.levels
        noise = _ROUNDINGS * self._eps * math.sqrt(levels) + _CONSTANTS * largest
        weakest = math.sqrt(min(filter(None, after.squares.values()), default=0))
        parts = claimed, after.change, terms, 2 * after.bends, noise, weakest
        numbers: list[Any] = [float(part) / self._step for part in parts]
        return Reading(*numbers)._replace(has_hidden_kink=after.is_rough)

    def rest(self) -> Reading:
        """The reading of all that is not watched."""
        readings = self.readings()
        whole = readings.pop(None, Reading())
        if self._reverse:
            gaps = sum(reading.gap for reading in readings.values())
            noise = math.hypot(whole.noise, *(x.noise for x in readings.values()))
            return whole._replace(claimed=whole.claimed - gaps, kink=0.0, noise=noise)
        # Each probe restarts the tangents, so the next sees only what lies between.
        entries = [self._sums[Station(x, False)] for x in readings]
        between = [whole, *(self._reading(sums, sums) for sums in entries)]
        return max(between, key=lambda x: abs(x.gap) / (x.allowed(_CONSTANTS) or 1))


def _weights(like: np.ndarray, salt: int) -> np.ndarray:
    """The same in each run, so that runs can be compared."""
    angles = (np.arange(like.size) + salt + 1.0) ** 2
    return np.exp(1j * angles) if np.iscomplexobj(like) else np.sin(angles)
