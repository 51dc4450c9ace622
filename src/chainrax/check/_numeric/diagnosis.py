"""Putting an objection into words, with its cause where the numbers show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import Direction, ReverseClaims
from chainrax.check._numeric.compare import Comparison, Objection, agree
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._problem import FloatLeaf, Primal
from chainrax.check._report import Finding, number
from chainrax.check._vectors import divided, index_of

_REASONS = {
    "kink": "the point lies on a kink: the slopes on its two sides differ. Check at a "
    "point nearby",
    "jump": "the function jumps at this point. Check at a point nearby",
    "domain": "every step leaves the function's domain. Check at a point inside it",
    "noise": "noise in the function hides its derivative. Check at a better "
    "conditioned point, in a higher precision or with a tighter solver",
}


class Diagnosis(NamedTuple):
    """Words for what the probe of one leaf found. A new cause goes into `_cause`."""

    probe: LeafProbe
    leaves: Sequence[FloatLeaf]
    primal: Primal
    rng: np.random.Generator

    def finding(self, objection: Objection) -> Finding:
        leaf, element, row = self.probe.leaf, objection.element, objection.row
        path, index = (
            leaf.path,
            None if element is None else index_of(element, leaf.shape),
        )
        if objection.reason != "mismatch":
            message = _REASONS[objection.reason] + "."
            return Finding("inconclusive", objection.reason, path, message, index)

        comparisons = [
            t for t in self.probe.comparisons if t.direction.values.size == 1
        ]
        if len(comparisons) < min(tol.SAMPLE, leaf.values.size):
            size = leaf.values.size
            sample = self.rng.choice(size, min(tol.SAMPLE, size), replace=False)
            comparisons += self.probe.by_element([e for e in sample if e != element])
        elements, expected, actual, slack = _gradients(comparisons, row)
        if element is None:
            pair = (
                objection.comparison.estimate.value[row],
                objection.comparison.claim[row],
            )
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
        rtol = self.probe.rtol

        def fits(candidate: np.ndarray, factor: complex = 1) -> np.ndarray:
            return agree(candidate / factor, expected, slack, rtol * np.abs(expected))

        if not actual.any() and np.count_nonzero(expected) >= min(2, len(expected)):
            return self._ignored_output() or "The rule's gradient is all zeros."
        if fits(actual, -1).all():
            return "The sign is wrong."
        if np.iscomplexobj(actual) and fits(actual.conj()).all():
            return "A conjugate is missing, or there is one too many."
        claims = self.probe.comparer.claims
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
        leaf = self.probe.leaf
        own = claims.gradients[leaf.number][row]
        options = [
            (
                f"It is swapped with that of {other.path}.",
                claims.gradients[other.number][row],
            )
            for other in self.leaves
            if other is not leaf and other.shape == leaf.shape
        ]
        if len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]:
            transposed = own.reshape(leaf.shape).swapaxes(-1, -2).ravel()
            options.append(("It is the transpose of the true gradient.", transposed))
        weights = self.probe.comparer.weights[row]
        if np.iscomplexobj(weights):
            mirrored = claims.apply(divided(weights.conj(), self.primal.outputs))[
                leaf.number
            ]
            text = (
                "It has the conjugate of ChainRules and PyTorch, but JAX's pullback is "
                "the plain transpose."
            )
            options.append((text, mirrored.conj()))
        return options

    def _is_pushforward(self, claims: ReverseClaims, row: int) -> bool:
        """Whether the pullback of u is J u, for then v . pullback(u) = v . J u."""
        comparer, leaf = self.probe.comparer, self.probe.leaf
        u, v = (
            comparer.weights[row],
            comparer.weights[min(1, len(comparer.weights) - 1)],
        )
        if u.shape != leaf.values.shape or np.iscomplexobj(u) or u is v or row == 1:
            return False
        ladder = comparer.ladder(self.probe.typical, 1.0)
        estimate = comparer.compare(
            Direction(leaf, slice(0, u.size), u), ladder
        ).estimate
        claimed = v @ claims.gradients[leaf.number][row]
        return len(comparer.weights) > 1 and bool(
            abs(claimed - estimate.value[1]) < tol.SAME_PRODUCT * abs(claimed)
        )

    def _ignored_output(self) -> str:
        """Name an output whose own cotangent gives nothing, although it should."""
        weights, comparisons = self.probe.comparer.weights, self.probe.comparisons
        claims = np.array([comparison.claim for comparison in comparisons])
        for row, cotangent in enumerate(weights):
            parts = divided(cotangent, self.primal.outputs)
            used = [
                p
                for p, part in zip(self.primal.paths, parts, strict=True)
                if part.any()
            ]
            is_wrong = not all(comparison.agrees()[row] for comparison in comparisons)
            if (
                len(used) == 1
                and is_wrong
                and claims.any()
                and not claims[:, row].any()
            ):
                return f"The rule ignores {used[0]}."
        return ""


def _gradients(comparisons: Sequence[Comparison], row: int) -> tuple[np.ndarray, ...]:
    """For each element tried: its index, both gradients, and the slack between them."""
    sums: dict[int, Any] = {}
    for comparison in comparisons:
        # JAX's gradient of a complex element is d/dx - i d/dy.
        phase = np.conj(comparison.direction.values[0])
        parts = (
            phase * comparison.estimate.value[row],
            phase * comparison.claim[row],
            comparison.slack[row],
        )
        start = comparison.direction.elements.start
        sums[start] = sums.get(start, 0) + np.array(parts)
    expected, actual, slack = np.array(list(sums.values())).T
    return np.array(list(sums)), expected, actual, slack.real
