"""Putting an objection into words, with its cause where the numbers show it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainrax.check._blocks import products
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import ReverseClaims
from chainrax.check._numeric.compare import Comparison, Objection, agree
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._problem import Primal
from chainrax.check._report import Finding, number, percent, relative_error
from chainrax.check._vectors import divided, index_of

_REASONS = {
    "kink": "the point lies on a kink: the slopes on its two sides differ. Check at a "
    "point nearby",
    "jump": "the function jumps at this point. Check at a point nearby",
    "domain": "every step leaves the function's domain. Check at a point inside it",
    "noise": "noise in the function hides its derivative. Check at a better "
    "conditioned point, in a higher precision or with a tighter solver",
    "staircase": "the function is a staircase, as the result of a bisection is, and "
    "the rule fits its overall slope. Iterate further, so that the stairs get finer, "
    "or pass rtol= to accept their error",
}
_SURROGATE = (
    "The function is flat here, and the rule is not. If that is meant, as in a "
    "straight-through estimator, pass reference= with the function that it stands for."
)


def mismatch(
    path: str,
    index: tuple[int, ...] | None,
    expected: complex,
    actual: complex,
    cause: str,
    kind: str = "mismatch",
) -> Finding:
    """A fault at one element, or without an `index` along a direction."""
    error = relative_error(expected, actual)
    digits = 6 if error > 1e-4 else 11
    size = f", which is {percent(error)} off" if error < 10 else ""
    message = (
        f"{'along a direction, ' * (index is None)}finite differences give "
        f"{number(expected, digits)}, but the rule gives {number(actual, digits)}"
        f"{size}. {cause}"
    )
    return Finding("fail", kind, path, message.strip(), index, expected, actual, error)


class Sample(NamedTuple):
    """Some elements of a leaf, with both gradients and the slack between them."""

    elements: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    slack: np.ndarray


class Diagnosis(NamedTuple):
    """Words for what the probe of one leaf found. A new cause goes into `_causes`."""

    probe: LeafProbe
    probes: Sequence[LeafProbe]
    primal: Primal
    rng: np.random.Generator
    has_reference: bool

    def finding(self, objection: Objection) -> Finding:
        (reason, comparison, row), element = objection, objection.element
        leaf, size = self.probe.leaf, self.probe.leaf.values.size
        index = None if element is None else index_of(element, leaf.shape)
        pair = comparison.estimate.value[row].item(), comparison.claim[row].item()
        if reason != "mismatch":
            numbers = pair if reason == "staircase" else ()
            message = _REASONS[reason] + "."
            return Finding("inconclusive", reason, leaf.path, message, index, *numbers)

        singles = [c for c in self.probe.comparisons if c.direction.values.size == 1]
        if len(singles) < (count := min(tol.SAMPLE, size)):
            more = self.rng.choice(size, count, replace=False)
            singles += self.probe.by_element(more[more != element])
        sample = _sample(singles, row)
        if element is not None:
            (place,) = np.flatnonzero(sample.elements == element)
            pair = sample.expected[place].item(), sample.actual[place].item()
        is_flat = not (pair[0] or sample.expected.any()) and np.isfinite(pair[1])
        if is_flat and not self.has_reference:
            return mismatch(leaf.path, index, *pair, _SURROGATE, kind="surrogate")
        return mismatch(leaf.path, index, *pair, self._explain(sample, row))

    def of_whole_leaf(self, objection: Objection, aligned: Comparison) -> Finding:
        """A fault that shows only when many elements move together."""
        _, comparison, row = objection
        pair = comparison.estimate.value[row].item(), comparison.claim[row].item()
        factor, cause = aligned.claim[0] / aligned.estimate.value[0], ""
        comparisons = self.probe.comparisons
        if not any(c.estimate.terms.any() for c in comparisons):
            if not self.has_reference:
                return mismatch(
                    self.probe.leaf.path, None, 0.0, pair[1], _SURROGATE, "surrogate"
                )
        elif not any(c.claim.any() for c in comparisons):
            cause = "The rule's gradient is all zeros."
        elif comparison is aligned and self.probe.is_scaled(aligned):
            cause = f"As a whole, the gradient is {number(factor, 3)} times the truth."
        return mismatch(self.probe.leaf.path, None, *pair, cause)

    def unresolved(self, fault: float) -> Finding:
        """The rule agrees, but so would a wrong one."""
        remedy = "Check at a better conditioned point, or with a tighter solver"
        if self.probe.comparer.eps > tol.SINGLE:
            remedy = (
                "Rounding to half precision hides it. Pass reference= with a plain "
                "form of the function, or check with more elements"
            )
        size = f"a fault below {percent(fault)}" if fault < 1 else "even a gross fault"
        message = f"the rule agrees, but {size} would not show. {remedy}."
        return Finding("inconclusive", "resolution", self.probe.leaf.path, message)

    def _explain(self, sample: Sample, row: int) -> str:
        """The cause, if exactly one fits."""
        count, wrong = len(sample.elements), np.sum(~self._close(sample, sample.actual))
        is_zero = not any(c.claim[row] for c in self.probe.comparisons)
        if is_zero and not sample.actual.any():
            hint = " If this number is a setting, name it in fixed=."
            hint *= self.probe.leaf.is_python_number
            return self._ignored_output() or "The rule's gradient is all zeros." + hint
        causes = list(self._causes(sample, row)) if wrong else []
        if len(causes) == 1:
            return causes[0]
        return f"Of {count} elements tried, {wrong} differ." * int(
            count > 1 and wrong > 0
        )

    def _close(self, sample: Sample, gradient: np.ndarray) -> np.ndarray:
        tolerance = self.probe.rtol * np.abs(sample.expected)
        return agree(gradient, sample.expected, sample.slack, tolerance)

    def _fits(self, sample: Sample, gradient: np.ndarray) -> bool:
        """Whether `gradient` is the true one, and far closer to it than the rule's."""
        sharp = sample.slack < np.abs(sample.actual - sample.expected)
        before, after = (
            np.abs(x - sample.expected)[sharp].max(initial=0)
            for x in (sample.actual, gradient)
        )
        return bool(
            self._close(sample, gradient).all() and after < tol.CAUSE_FIT * before
        )

    def _causes(self, sample: Sample, row: int) -> Iterator[str]:
        """Every cause that fits."""
        claims, leaf = self.probe.comparer.claims, self.probe.leaf
        if self._fits(sample, -sample.actual):
            yield "The sign is wrong."
        else:
            yield from self._factor(sample)
        if np.iscomplexobj(sample.actual) and self._fits(sample, sample.actual.conj()):
            yield "A conjugate is missing, or there is one too many."
        if ignored := self._ignored_output():
            yield ignored
        if not isinstance(claims, ReverseClaims):
            return
        own = functools.partial(claims.gradient, leaf.number, row)
        weights = claims.weights[row]
        for other in self.probes:
            if other is not self.probe and other.leaf.shape == leaf.shape:
                theirs = claims.gradient(other.leaf.number, row)[sample.elements]
                if self._fits(sample, theirs) and _is_gradient(other, own(), row):
                    yield f"It is swapped with that of {other.leaf.path}."
        if len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]:
            transposed = own().reshape(leaf.shape).swapaxes(-1, -2).ravel()
            if self._fits(sample, transposed[sample.elements]):
                yield "It is the transpose of the true gradient."
        if np.iscomplexobj(weights):
            mirrored = claims.apply(divided(weights.conj(), self.primal.outputs))
            if self._fits(sample, mirrored[leaf.number][sample.elements].conj()):
                yield (
                    "It has the conjugate of ChainRules and PyTorch, but JAX's "
                    "pullback is the plain transpose."
                )
        elif self._is_pushforward(claims):
            yield "A transpose is missing: it applies the Jacobian itself."

    def _factor(self, sample: Sample) -> Iterator[str]:
        """At one value of the leaf, any fault looks like a factor."""
        sharp = sample.slack < tol.CAUSE_FIT * np.abs(sample.expected)
        expected, actual = sample.expected[sharp], sample.actual[sharp]
        factor = np.vdot(expected, actual) / np.vdot(expected, expected)
        values = set(np.abs(self.probe.leaf.values[sample.elements[sharp]]))
        whole = factor if abs(factor) > 1 else 1 / factor
        is_simple = abs(np.round(whole.real) / whole - 1) < tol.SIMPLE_FACTOR
        is_simple &= 1.5 < abs(whole) < tol.CAUSE_FIT / tol.SIMPLE_FACTOR
        if (len(values) > 1 or is_simple) and self._fits(
            sample, sample.actual / factor
        ):
            digits = max(4, 3 - int(np.log10(abs(factor - 1))))
            yield (
                f"The rule is off by a constant factor: it is {number(factor, digits)} "
                f"times the truth, and lacks a factor of {number(1 / factor, digits)}."
            )

    def _is_pushforward(self, claims: ReverseClaims) -> bool:
        """Whether v . pullback(u) is v . J u, and clearly not u . J v as it should."""
        leaf = self.probe.leaf
        if len(claims.weights) < 2 or claims.weights[0].shape != leaf.values.shape:
            return False
        u, v = claims.weights[:2]
        claimed = products(v[None], claims.gradient(leaf.number, 0))[0]
        gap = abs(claimed - self.probe.measure(u).estimate.value[1])
        if not gap < tol.SAME_PRODUCT * abs(claimed):
            return False
        right = self.probe.measure(v)
        return not right.agrees(gap / tol.CAUSE_FIT**2 + tol.BLURRED * abs(claimed))[0]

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


def _is_gradient(probe: LeafProbe, gradient: np.ndarray, row: int) -> bool:
    """Whether `gradient` gives all the slopes that were measured for a leaf."""
    return bool(probe.comparisons) and all(
        agree(
            products(gradient[None, c.direction.elements], c.direction.values)[0],
            c.estimate.value[row],
            c.slack[row],
            c.tolerance[row],
        )
        for c in probe.comparisons
    )


def _sample(comparisons: Sequence[Comparison], row: int) -> Sample:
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
    return Sample(np.array(list(sums)), expected, actual, slack.real)
