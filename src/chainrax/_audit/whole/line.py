"""Judging the operations of a gradient along one direction, from one point.

One run gives a reading of each operation. One that objects is not yet at fault: each
innocent cause is tried in a further run, which moves by another step or in another way.
"""

import copy
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainrax._audit.recording.selection import Role
from chainrax._audit.whole.operations import Operation
from chainrax._audit.whole.probe import Knobs
from chainrax._audit.whole.readings import Reading
from chainrax._audit.whole.trial import Run, Trial
from chainrax._support.leaves import Leaf
from chainrax.check._numeric.tolerances import DOUBLE, SINGLE

# The first step is so fine that it seldom crosses a kink of a large network. The next
# overcome cancellation, and the last is for chaos. Those for a function that cannot be
# widened follow.
_STEPS = {DOUBLE: (1e-7, 1e-5, 1e-3, 1e-10), SINGLE: (1e-3, 1e-2, 1e-4), 1: (3e-2, 0.1)}
# These see the trend of a staircase, such as the value of a bisection.
_COARSE_STEPS = 1e-3, 1e-2, 0.1
# Two measurements of one gap, or of one slope, are within this part of each other.
_REPEATED, _ADDED = 0.2, 0.02
# Two directions may lie on one side of a tie by chance, but so many pairs hardly do.
_PAIRS = 6
# A gap that is so much smaller in the whole than in one operation has been cancelled.
_CANCELLED = 0.01
REST_RTOL = 1e-5
"""From this relative gap on, the operations that are not watched are looked into."""


class Verdict(enum.IntEnum):
    """What a line shows of one operation. A later one outweighs an earlier one."""

    SILENT = enum.auto()
    BLURRED = enum.auto()
    KINK = enum.auto()
    DOUBT = enum.auto()
    RIGHT = enum.auto()
    WRONG = enum.auto()


class Point(NamedTuple):
    """The inputs of one call, and for each of its values whether it is finite."""

    given: Sequence[Leaf]
    finite: Sequence[np.ndarray]


class Line:
    """The runs in which some `leaves` move along one random direction.

    Args:
        seed: Lines with equal seeds are equal, on any trial.
        settings: Knobs that all its runs have.
    """

    def __init__(
        self,
        trial: Trial,
        point: Point,
        leaves: Sequence[int],
        seed: Sequence[int],
        rtol: float,
        **settings: Any,
    ) -> None:
        self.trial, self.point, self.leaves, self._seed = trial, point, leaves, seed
        self._rtol, self.settings = rtol, settings
        self.steps: tuple[float, ...] = next(
            x for eps, x in _STEPS.items() if trial.eps <= eps
        )
        rng = np.random.default_rng([*seed, 0])
        self._cotangents = [
            _random(rng, np.asarray(x)) * finite
            if x.size > 1
            else np.ones_like(x) * finite
            for x, finite in zip(trial.outputs, point.finite, strict=True)
        ]
        self._runs: dict[tuple[Any, ...], Run] = {}

    def run(
        self, ways: tuple[int, ...] = (0,), *, symmetric: bool = False, **knobs: Any
    ) -> Run:
        """Along the sum of some numbered random directions. 0 is the line's own."""
        usual = {"step": self.steps[0], "stir": float(len(ways))}
        key = ways, symmetric, Knobs(**usual | self.settings | knobs)
        if key not in self._runs:
            each = zip(*(self._motions(way, symmetric) for way in ways), strict=True)
            motions = [functools.reduce(np.add, parts) for parts in each]
            self._runs[key] = self.trial(
                self.point.given, motions, self._cotangents, key[2]
            )
        return self._runs[key]

    def _motions(self, way: int, symmetric: bool) -> Iterator[np.ndarray]:
        rng = np.random.default_rng([*self._seed, 1 + way])
        for number, leaf in enumerate(self.point.given[: self.trial.moving]):
            x = np.asarray(leaf)
            if number not in self.leaves:
                yield np.zeros_like(x)
                continue
            motion = scale_of(x) * _random(rng, x)
            is_mirrored = symmetric and _is_symmetric(x)
            yield (motion + motion.conj().mT) / 2 if is_mirrored else motion

    @property
    def is_finite(self) -> bool:
        """Whether the derivative is."""
        return math.isfinite(self.run().largest)

    def rtol(self, operation: Operation) -> float:
        """The relative error that the operation may have."""
        return max(operation.rtol, self._rtol)

    def calmest(self, operation: Operation | None, **knobs: Any) -> "Line":
        """This line, with a longer first step if what looks like a kink is noise.

        A kink bends alike at each step. Digits lost to cancellation matter ever less.
        """

        def bend(step: float) -> float:
            reading = self.run(step=step, **knobs).of(operation)
            return reading.kink * reading.is_kinked

        best = self.steps[0]
        for step in (x for x in self.steps if x > self.steps[0]):
            if not (bend(best) and bend(step) < bend(best) / 3):
                break
            best = step
        line = copy.copy(self)  # It shares the runs.
        line.steps = (best, *(x for x in self.steps if x != best))
        return line

    def judge(self, operation: Operation) -> Verdict:
        """The verdict on one operation."""
        reading, rtol = self.run().of(operation), self.rtol(operation)
        if reading.confirms(rtol):
            return Verdict.RIGHT
        if reading.is_silent:
            return Verdict.SILENT
        if not reading.objects(rtol):
            return Verdict.KINK if reading.is_kinked else Verdict.BLURRED
        if any(run.of(operation).confirms(rtol) for run in self._alternatives()):
            return Verdict.RIGHT
        if self._is_cancelled(operation):
            return Verdict.RIGHT if operation.owner else Verdict.SILENT
        if operation.rejects or not self._repeats(operation):
            return Verdict.DOUBT
        return Verdict.WRONG if self._adds_up(operation) else Verdict.KINK

    def _alternatives(self) -> Iterator[Run]:
        for step in self.steps:
            yield self.run(step=step)
            if self.trial.probed.has_holds:
                yield self.run(step=step, holds=False)
        given = [np.asarray(self.point.given[n]) for n in self.leaves]
        if any(map(_is_symmetric, given)):
            yield self.run(symmetric=True)

    def _is_cancelled(self, operation: Operation) -> bool:
        """Whether others undo its gap, as a rule for a special case may do."""
        if self.settings:
            return False
        run = self.run(isolates=False)
        whole = self._without(run, {Role.SURROGATE})
        limit = _CANCELLED * abs(self.run().of(operation).gap)
        return (
            self.trial.reverse and abs(whole.gap) + whole.kink + whole.noise < limit
        ) or (
            not self.trial.reverse
            and operation.owner is None
            and whole.confirms(REST_RTOL)
        )

    def _without(self, run: Run, roles: set[Role]) -> Reading:
        """The whole, less the gaps that are meant. Forward mode has dropped them."""
        meant = [x.gap for op, x in run.operations.items() if op.role in roles]
        return run.whole._replace(
            claimed=run.whole.claimed - sum(meant) * self.trial.reverse
        )

    def _repeats(self, operation: Operation) -> bool:
        """A fault is the same at another step. Noise, a jump or a stair is not."""
        gap, rtol = self.run().of(operation).gap, self.rtol(operation)
        # Stored factors that stand still make a sharp gap, however blurred the truth.
        moving = self.run(holds=not self.trial.probed.has_holds).of(operation)
        if moving.measured and not moving.objects(rtol):
            return False
        others = [self.run(step=step).of(operation) for step in self.steps[1:]]
        if not any(
            x.objects(rtol) and abs(x.gap / gap - 1) < _REPEATED for x in others
        ):
            return False
        if not (operation.owner and (operation.iterates or self.trial.eps > DOUBLE)):
            return True
        coarse = (self.run(step=step).of(operation) for step in _COARSE_STEPS)
        return not any(abs(x.gap) < abs(gap) / 3 and not x.is_silent for x in coarse)

    def _adds_up(self, operation: Operation | None, **knobs: Any) -> bool:
        """A tie in a median bends on neither side, but its slopes do not add up."""
        for way in range(1, _PAIRS + 1):
            runs = [self.run(ways, **knobs) for ways in ((0,), (way,), (0, way))]
            a, b, both = (x.of(operation) for x in runs)
            allowed = (
                _ADDED * (abs(a.gap) + abs(b.gap)) + a.noise + b.noise + both.noise
            )
            if not abs(a.measured + b.measured - both.measured) <= allowed:
                return False
        return True

    @functools.cached_property
    def is_explained(self) -> bool:
        """Whether the watched operations account for the whole gap."""
        gap, has_objected = math.inf, False
        for step in self.steps:
            rest = self.run(step=step).rest
            rtol = max(REST_RTOL, 100 * step**2, self._rtol)
            # Another step must be precise enough to show the gap of an earlier one.
            limit = min(rest.allowed(rtol), gap / 3)
            if not abs(rest.gap) <= limit:
                gap, has_objected = min(gap, abs(rest.gap)), True
            # A slope that drowns in the rounding of the value needs a longer step.
            elif rest.noise <= _CANCELLED * max(rest.terms, abs(rest.claimed)):
                return True
        return not has_objected

    @property
    def depends_on_holds(self) -> bool:
        """Whether the value depends on anything that moves, but has no derivative."""
        held, free = (self.run(holds=x, isolates=False).whole for x in (True, False))
        return not abs(held.measured - free.measured) <= held.noise + free.noise

    def false_kink(self) -> tuple[Operation | None, Reading] | None:
        """What to blame, if each operation has an excuse but the whole has none.

        Kinks may cancel, as in `max(x, 0) + log1p(exp(-abs(x)))` at 0, and so may the
        poles in the general branch of a rotation by zero. Then the function is smooth,
        and only one gradient is right.
        """
        suspects = [
            op
            for op, x in self.run().operations.items()
            if op.is_judged
            and (x.is_kinked or not (op.owner or x.confirms(self.rtol(op))))
        ]
        if not suspects and self.is_explained:
            return None
        line = self.calmest(None, isolates=False)
        for way in range(3):
            run = line.run((way,), isolates=False)
            whole = self._without(run, {Role.SURROGATE, Role.GUARD})
            others = sum(
                x.gap
                for op, x in run.operations.items()
                if op.is_judged and op not in suspects
            )
            whole = whole._replace(claimed=whole.claimed - others * self.trial.reverse)
            if not whole.kink < _CANCELLED * abs(whole.gap) or not whole.objects(1e-3):
                return None
        if not line._adds_up(None, isolates=False):
            return None
        # Taking kinks out of the motion may have left nothing to measure.
        for each in (line.run(), run):
            apart = [op for op in suspects if abs(each.of(op).gap) > each.of(op).noise]
            if apart:
                blamed = max(apart, key=lambda op: abs(each.of(op).gap))
                return blamed, each.of(blamed)
        return next((op for op in suspects if run.of(op).has_hidden_kink), None), whole


def scale_of(array: np.ndarray) -> np.ndarray:
    """How far each element moves: by its own size, and a zero by a typical one."""
    sizes = np.abs(array.astype(complex if np.iscomplexobj(array) else float))
    sizes = np.nan_to_num(sizes, nan=-1, posinf=-1)
    typical = sizes[sizes > 0].mean() if (sizes > 0).any() else 1.0
    return np.where(sizes == 0, typical, np.maximum(sizes, 0))


def _random(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Signs and sizes at random, but none so small that its element would hide."""
    parts = [1, 1j] if np.iscomplexobj(like) else [1]
    draws = (rng.uniform(-1, 1, like.shape) for _ in parts)
    return np.asarray(
        sum(p * (x + np.sign(x) / 2) for p, x in zip(parts, draws, strict=True))
    )


def _is_symmetric(x: np.ndarray) -> bool:
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
    return is_square and np.allclose(x, x.conj().mT, atol=0)
