"""The verdict on one leaf: which directions to try, and what their trials add up to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chainrax.check._claims import Direction
from chainrax.check._differences import Ladder
from chainrax.check._judge import Judge, Trial
from chainrax.check._problem import Leaf
from chainrax.check._report import Curve

_CONFIRMATIONS = 2


class Verdict(NamedTuple):
    """A trial that went wrong for one cotangent. `reason` is "mismatch" for a fault."""

    reason: str
    trial: Trial
    row: int

    @property
    def element(self) -> int | None:
        """The flat index, if the trial moved only one element."""
        direction = self.trial.direction
        return direction.elements.start if direction.values.size == 1 else None


class Survey:
    """All trials of one leaf."""

    def __init__(self, judge: Judge, leaf: Leaf) -> None:
        self.judge, self.leaf = judge, leaf
        self.trials: list[Trial] = []
        self._movable = np.isfinite(leaf.values)
        self._sizes = np.where(self._movable, np.abs(leaf.values), 0)
        nonzero = self._sizes[self._sizes > 0]
        self.typical = float(np.median(nonzero)) if nonzero.size else 1.0
        self._phases = [1, 1j] if leaf.dtype.kind == "c" else [1]

    def along(self, element: int) -> Iterator[tuple[Direction, Ladder]]:
        """The one or two real directions of an element."""
        ladder = self.judge.ladder(self._sizes[element], max(self.typical, 1.0))
        for phase in self._phases:
            part = slice(element, element + 1)
            yield Direction(self.leaf, part, np.array([phase])), ladder

    def by_element(self, elements: Sequence[int] | np.ndarray) -> list[Trial]:
        """Try elements one at a time."""
        trials, confirmed = [], 0
        for element in elements:
            if not self._movable[element]:
                continue
            for direction, ladder in self.along(int(element)):
                trial = self.judge.glance(direction, ladder)
                is_known = trial.agrees.all() or confirmed >= _CONFIRMATIONS
                if not (trial.is_sharp and is_known):
                    trial = self.judge.trial(direction, ladder)
                    confirmed += trial.is_sharp and not trial.agrees.all()
                trials.append(trial)
        return trials

    def random_directions(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Sign vectors: one scaled to each element, and one that is alike for all."""
        scales = [np.where(self._sizes > 0, self._sizes, self.typical), self.typical]
        return [
            scale
            * self._movable
            * sum(p * rng.choice([-1.0, 1.0], self._sizes.size) for p in self._phases)
            for scale in (*scales, scales[0])
        ]

    def by_direction(self, vectors: Sequence[np.ndarray]) -> list[Trial]:
        """Try whole directions, and follow a suspicious one down to an element."""
        trials = []
        for vector in vectors:
            direction = Direction(self.leaf, slice(0, vector.size), vector)
            length = np.abs(vector).max()
            unit = max(self.typical / np.median(np.abs(vector[vector != 0])), 1e-300)
            ladder = self.judge.ladder(unit, min(1 / length, 1e12 * unit))
            trial = self.judge.glance(direction, ladder)
            if not (
                trial.is_sharp
                and self._suspicion(trial).max() <= 1
                and self._is_fine(trial)
            ):
                trial = self.judge.trial(direction, ladder)
            trials.append(trial)
        # One direction's derivative can be small by chance.
        size = np.max([trial.size for trial in trials], axis=0)
        for trial in trials:
            trial.agrees |= (
                np.abs(trial.gap) <= trial.slack + self.judge.rtol(self.leaf) * size
            )
        worst = max(trials, key=lambda trial: self._suspicion(trial).max())
        if self._suspicion(worst).max() <= 1:
            return trials
        return self.by_element([self._bisect(worst)]) + trials

    def _share(self, trial: Trial) -> np.ndarray:
        """The tolerance for one element among all that a direction moves."""
        share = trial.size / np.sqrt(trial.direction.values.size)
        return self.judge.rtol(self.leaf) * share

    def _is_fine(self, trial: Trial) -> bool:
        return bool(np.all(trial.slack <= 50 * self._share(trial)))

    def _suspicion(self, trial: Trial) -> np.ndarray:
        ratio = np.abs(trial.gap) / (trial.slack + 3 * self._share(trial))
        return np.where(np.isfinite(trial.claim), np.nan_to_num(ratio), np.inf)

    def _bisect(self, trial: Trial) -> int:
        row = int(np.argmax(self._suspicion(trial)))
        low, high, gap = 0, trial.direction.values.size, trial.gap[row]
        while high - low > 1:
            middle = (low + high) // 2
            part = slice(low, middle)
            half = Direction(self.leaf, part, trial.direction.values[part])
            left = self.judge.trial(half, trial.ladder, trial.estimate.steps).gap[row]
            if not np.isfinite(left) or abs(left) >= abs(gap - left):
                high, gap = middle, left
            else:
                low, gap = middle, gap - left
        return low

    def slack_per_element(self) -> float:
        """How well finite differences know one element of this leaf's gradient."""
        slacks = [t.slack[0] / np.linalg.norm(t.direction.values) for t in self.trials]
        return max(filter(np.isfinite, slacks), default=0.0)

    def curve(self, verdicts: Sequence[Verdict]) -> Curve:
        """The plain central differences of the worst trial, against the claim."""
        trial = verdicts[0].trial if verdicts else self.trials[0]
        steps = trial.ladder.steps()
        ups, downs, *_ = self.judge.differences(trial.direction).sample(steps)
        errors = np.abs((ups - downs)[:, 0] / (2 * steps) - trial.claim[0])
        relative = errors / (trial.size[0] or 1)
        return Curve(self.leaf.path, list(steps / trial.ladder.unit), list(relative))

    def verdicts(self, essential: int) -> list[Verdict]:
        """What went wrong in `trials`, the plainest fault first.

        Cotangents after the first `essential` can expose a fault, but need not be
        resolved for a pass.
        """
        if not self.trials:
            return []
        lengths = np.array([[np.linalg.norm(t.direction.values)] for t in self.trials])
        resolved = [
            np.where(t.slack < np.abs(t.estimate.value), np.abs(t.estimate.value), 0)
            for t in self.trials
        ]
        scales = lengths * np.max(resolved / lengths, axis=0)
        verdicts = [
            Verdict(reason, trial, row)
            for trial, scale in zip(self.trials, scales, strict=True)
            for row in range(len(scale))
            if (reason := self._reason(trial, row, scale[row]))
            and (reason == "mismatch" or row < essential)
        ]

        def rank(verdict: Verdict) -> tuple[bool, bool, int, float]:
            gap = np.nan_to_num(abs(verdict.trial.gap[verdict.row]))
            return (
                verdict.reason != "mismatch",
                verdict.element is None,
                verdict.row,
                -gap,
            )

        return sorted(verdicts, key=rank)

    def _reason(self, trial: Trial, row: int, scale: float) -> str:
        """Why a trial is no pass, or "". `scale` is the leaf's largest derivative."""
        judge, estimate = self.judge, trial.estimate
        trouble, claim = estimate.trouble[row], trial.claim[row]
        rtol, slack = judge.rtol(self.leaf), trial.slack[row] - judge.atol
        if trouble in ("jump", "domain"):
            return trouble
        # Rounding and solvers err in proportion to the whole leaf.
        floor = scale * (
            rtol if judge.loops else 8 * judge.eps if judge.eps > 1e-10 else 1e-13
        )
        agrees = trial.agrees[row] or abs(trial.gap[row]) <= trial.slack[row] + floor
        if trouble == "kink":
            return trouble if agrees or not np.isfinite(claim) else "mismatch"
        context = max(trial.size[row], scale, estimate.swing[row])
        is_resolved = slack <= max(0.02, 30 * judge.eps) * context
        if agrees and is_resolved:
            return ""
        if not agrees and trouble != "flat":
            is_hidden = not slack < abs(estimate.value[row])
            is_singular = is_hidden and not np.isfinite(claim)
            return "noise" if is_singular else "mismatch"

        opinion = judge.second_opinion(trial.direction)
        other = 0.0 if opinion is None else opinion[row]
        if opinion is not None and abs(claim - other) <= rtol * abs(other):
            return ""
        if not agrees:
            return "mismatch"
        # Saturated: moving the point by its own size changes nothing that shows.
        is_saturated = judge.eps < 1e-10 and (
            (abs(claim) + slack) * trial.ladder.unit < 1e-11 * estimate.level[row]
        )
        is_disputed = claim * other != 0 and abs(claim / other - 1) > 0.25
        return "" if is_saturated and not is_disputed else "noise"
