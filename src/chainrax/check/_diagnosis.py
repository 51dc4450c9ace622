"""Putting a verdict into words, with its cause where the numbers show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chainrax.check._claims import Direction, ReverseClaims
from chainrax.check._judge import Trial
from chainrax.check._precise import divided
from chainrax.check._problem import Leaf
from chainrax.check._report import Finding, number
from chainrax.check._survey import Survey, Verdict

_SAMPLE = 12

_REASONS = {
    "kink": "the point lies on a kink: the slopes on its two sides differ. Check at a "
    "point nearby",
    "jump": "the function jumps at this point. Check at a point nearby",
    "domain": "every step leaves the function's domain. Check at a point inside it",
    "noise": "noise in the function hides its derivative. Check at a better "
    "conditioned point, in a higher precision or with a tighter solver",
}


class Diagnosis:
    """Words for what the survey of one leaf found."""

    def __init__(
        self,
        survey: Survey,
        leaves: Sequence[Leaf],
        outputs: Sequence[Any],
        output_paths: Sequence[str],
        rng: np.random.Generator,
    ) -> None:
        self._survey, self._leaf, self._leaves = survey, survey.leaf, leaves
        self._outputs, self._output_paths, self._rng = outputs, output_paths, rng

    def finding(self, verdicts: Sequence[Verdict]) -> Finding:
        """One finding for the leaf, from the first of its verdicts."""
        verdict, path = verdicts[0], self._leaf.path
        element, row = verdict.element, verdict.row
        index = None if element is None else self._leaf.index(element)
        if verdict.reason != "mismatch":
            message = _REASONS[verdict.reason] + "."
            return Finding("inconclusive", verdict.reason, path, message, index)

        trials = [t for t in self._survey.trials if t.direction.values.size == 1]
        if len(trials) < min(_SAMPLE, self._leaf.values.size):
            size = self._leaf.values.size
            sample = self._rng.choice(size, min(_SAMPLE, size), replace=False)
            trials += self._survey.by_element([e for e in sample if e != element])
        elements, expected, actual, slack = _gradients(trials, row)
        if element is None:
            pair = verdict.trial.estimate.value[row], verdict.trial.claim[row]
        else:
            pair = expected[elements == element][0], actual[elements == element][0]
        digits = 6 if abs(pair[0] - pair[1]) > 1e-4 * abs(pair[0]) else 11
        message = (
            f"{'along a direction, ' * (element is None)}finite differences give "
            f"{number(pair[0], digits)}, but the rule gives {number(pair[1], digits)}."
        )
        cause = self._cause(elements, expected, actual, slack, row)
        return Finding(
            "fail",
            "mismatch",
            path,
            f"{message} {cause}".strip(),
            index,
            *(x.item() for x in pair),
        )

    def _cause(
        self,
        elements: np.ndarray,
        expected: np.ndarray,
        actual: np.ndarray,
        slack: np.ndarray,
        row: int,
    ) -> str:
        rtol = self._survey.judge.rtol(self._leaf)

        def fits(candidate: np.ndarray, factor: complex = 1) -> np.ndarray:
            gap = np.abs(candidate - factor * expected)
            return gap <= abs(factor) * (slack + rtol * np.abs(expected))

        if not actual.any() and np.count_nonzero(expected) >= min(2, len(expected)):
            return self._ignored_output() or "The rule's gradient is all zeros."
        if fits(actual, -1).all():
            return "The sign is wrong."
        if np.iscomplexobj(actual) and fits(actual.conj()).all():
            return "A conjugate is missing, or there is one too many."
        claims = self._survey.judge.claims
        if isinstance(claims, ReverseClaims):
            for text, gradient in self._alternatives(claims, row):
                if fits(gradient[elements]).all():
                    return text
            if self._is_pushforward(claims, row):
                return "A transpose is missing: it applies the Jacobian itself."
        if ignored := self._ignored_output():
            return ignored
        good = np.isfinite(slack)
        factor = np.vdot(expected[good], actual[good]) / np.vdot(
            expected[good], expected[good]
        )
        if np.isfinite(factor) and fits(actual, factor).all():
            digits = 4 if abs(factor - 1) > 0.01 else 10
            return (
                f"The rule is off by a constant factor: it is {number(factor, digits)} "
                f"times the truth, and lacks a factor of {number(1 / factor, digits)}."
            )
        return f"Of {len(elements)} elements tried, {np.sum(~fits(actual))} differ."

    def _alternatives(self, claims: ReverseClaims, row: int) -> list[tuple[str, Any]]:
        """Gradients that the rule has, and that might be the one that belongs here."""
        leaf = self._leaf
        own = claims.gradients[leaf.number][row]
        options = [
            (
                f"It is swapped with that of {other.path}.",
                claims.gradients[other.number][row],
            )
            for other in self._leaves
            if other is not leaf and other.shape == leaf.shape
        ]
        if len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]:
            transposed = own.reshape(leaf.shape).swapaxes(-1, -2).ravel()
            options.append(("It is the transpose of the true gradient.", transposed))
        weights = self._survey.judge.weights[row]
        if np.iscomplexobj(weights):
            mirrored = claims.apply(divided(weights.conj(), self._outputs))[leaf.number]
            text = (
                "It has the conjugate of ChainRules and PyTorch, but JAX's pullback is "
                "the plain transpose."
            )
            options.append((text, mirrored.conj()))
        return options

    def _is_pushforward(self, claims: ReverseClaims, row: int) -> bool:
        """Whether the pullback of u is J u, for then v . pullback(u) = v . J u."""
        judge, leaf = self._survey.judge, self._leaf
        u, v = judge.weights[row], judge.weights[min(1, len(judge.weights) - 1)]
        if u.shape != leaf.values.shape or np.iscomplexobj(u) or u is v or row == 1:
            return False
        ladder = judge.ladder(self._survey.typical, 1.0)
        estimate = judge.trial(Direction(leaf, slice(0, u.size), u), ladder).estimate
        claimed = v @ claims.gradients[leaf.number][row]
        return len(judge.weights) > 1 and bool(
            abs(claimed - estimate.value[1]) < 1e-5 * abs(claimed)
        )

    def _ignored_output(self) -> str:
        """Name an output whose own cotangent gives nothing, although it should."""
        weights, trials = self._survey.judge.weights, self._survey.trials
        claims = np.array([trial.claim for trial in trials])
        for row, cotangent in enumerate(weights):
            parts = divided(cotangent, self._outputs)
            used = [
                p
                for p, part in zip(self._output_paths, parts, strict=True)
                if part.any()
            ]
            is_wrong = not all(trial.agrees[row] for trial in trials)
            if (
                len(used) == 1
                and is_wrong
                and claims.any()
                and not claims[:, row].any()
            ):
                return f"The rule ignores {used[0]}."
        return ""


def _gradients(trials: Sequence[Trial], row: int) -> tuple[np.ndarray, ...]:
    """For each element tried: its index, both gradients, and the slack between them."""
    sums: dict[int, Any] = {}
    for trial in trials:
        # JAX's gradient of a complex element is d/dx - i d/dy.
        phase = np.conj(trial.direction.values[0])
        parts = (
            phase * trial.estimate.value[row],
            phase * trial.claim[row],
            trial.slack[row],
        )
        start = trial.direction.elements.start
        sums[start] = sums.get(start, 0) + np.array(parts)
    expected, actual, slack = np.array(list(sums.values())).T
    return np.array(list(sums)), expected, actual, slack.real
