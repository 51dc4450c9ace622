"""A rule must be a linear map, and the transpose of the other mode's rule."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chainrax._support.messages import first_line, is_out_of_memory
from chainrax.check._blocks import blocks, by_blocks, largest, length
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import (
    Direction,
    ReverseClaims,
    claims_of,
    rule_in_float64,
)
from chainrax.check._numeric.compare import Comparer
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._problem import Primal, Problem
from chainrax.check._report import Finding, number
from chainrax.check._vectors import (
    Stored,
    Vectors,
    divided,
    draw_like,
    epsilon,
    joined,
    to_vector,
    widest,
)


class Bend(NamedTuple):
    """By how much one result is further from linear than the rule's errors allow."""

    path: str
    excess: float
    ignores_seed: bool


def measure_linearity(
    problem: Problem, primal: Primal, comparer: Comparer, rng: np.random.Generator
) -> list[Bend]:
    """The rule must be linear in its seeds, even for large and negative ones."""
    claims, outputs = comparer.claims, primal.outputs
    rtol = max(tol.NONLINEAR, tol.ROUNDINGS * comparer.eps)
    if comparer.loops:
        rtol = max(rtol, tol.NONLINEAR_SOLVER * max(map(comparer.rtol, problem.leaves)))
    is_reverse = isinstance(claims, ReverseClaims)
    paths = [leaf.path for leaf in problem.leaves] if is_reverse else primal.paths

    def draw() -> Vectors:
        if is_reverse:
            return divided(joined(draw_like(rng, outputs)) * comparer.finite, outputs)
        return draw_like(rng, problem.point)

    results, noises = claims.apply_with_noise(u := draw())
    first, noise = list(map(claims.stored, results)), list(map(largest, noises))
    del results, noises
    second = list(map(claims.stored, claims.apply(v := draw())))

    def gaps(a: float, b: float) -> list[float]:
        pairs = zip(u, v, strict=True)
        mixed = claims.apply(
            [
                by_blocks(
                    lambda x, y: a * to_vector(x) + b * to_vector(y),
                    widest(x.dtype),
                    x,
                    y,
                )
                for x, y in pairs
            ]
        )
        return [
            _largest_gap(result, [(a, x), (b, y)]) / (abs(a) + abs(b))
            for result, x, y in zip(mixed, first, second, strict=True)
        ]

    worst = np.max([gaps(-1.0, 0.0), gaps(0.75, -1.25), gaps(64.0, 0.0)], axis=0)
    bends = []
    for path, gap, x, y, own in zip(paths, worst, first, second, noise, strict=True):
        size = max(z.scale * largest(z.values) for z in (x, y))
        excess = gap - rtol * size - tol.SAFETY * own
        is_same = x.scale == y.scale and np.array_equal(x.values, y.values)
        bends.append(Bend(path, excess if np.isfinite(x.values).all() else 0, is_same))
    return bends


def _largest_gap(result: np.ndarray, terms: list[tuple[float, Stored]]) -> float:
    """Between a result and a sum of multiples. One that has overflowed says nothing."""
    gaps = (
        result[part] - sum(a * x.part(part) for a, x in terms)
        for part in blocks(result.size)
    )
    return max(map(largest, gaps), default=0.0)


def check_linearity(
    bends: Sequence[Bend], probes: Sequence[LeafProbe]
) -> Iterator[Finding]:
    """A bend counts only if finite differences could tell it from zero."""
    slacks, what = [probe.slack_per_element() for probe in probes], "cotangent"
    if not isinstance(probes[0].comparer.claims, ReverseClaims):
        slacks, what = [sum(slacks)] * len(bends), "tangent"
    for bend, slack in zip(bends, slacks, strict=True):
        if bend.excess > slack:
            message = (
                f"the rule ignores its {what}. Multiply by it."
                if bend.ignores_seed
                else f"the rule is not linear in its {what}. Do not clip, gate or "
                "square that, and add nothing to it."
            )
            yield Finding("fail", "nonlinear", bend.path, message)


def check_adjoint(
    problem: Problem,
    primal: Primal,
    probes: Sequence[LeafProbe],
    rng: np.random.Generator,
) -> Iterator[Finding | str]:
    """Both modes must give the same derivative along a random direction."""
    comparer = probes[0].comparer
    own, reverse = comparer.claims, not isinstance(comparer.claims, ReverseClaims)
    try:
        apply, seeds = (
            (problem.pull, primal.run(problem.point))
            if reverse
            else (problem.push, problem.point)
        )
        rule = rule_in_float64(apply, problem, seeds)
        other = claims_of(rule, len(probes), own.weights, rng, reverse=reverse)
    except NotImplementedError:
        yield "The other mode is not implemented here, so the two were not compared."
        return
    except Exception as error:
        if is_out_of_memory(error):
            raise
        yield Finding(
            "fail", "adjoint", "", f"the other mode raised {first_line(error)}"
        )
        return
    for probe in (probe for probe in probes if probe.comparisons):
        leaf, vector = probe.leaf, probe.random_directions(rng)[1]
        direction = Direction(leaf, slice(0, vector.size), vector)
        (a, a_noise), (b, b_noise) = own.slope(direction), other.slope(direction)
        rtol = max(
            comparer.rtol(leaf),
            tol.WIDENED_ROUNDINGS * other.rule.traits.eps,
            tol.NARROW_ROUNDINGS * epsilon(leaf.dtype),
        )
        allowed = rtol * np.maximum(np.abs(a), np.abs(b))[:2].max()
        allowed += tol.SAFETY * (a_noise + b_noise)[0]
        allowed += probe.slack_per_element() * length(vector)
        if np.isfinite(a[0]) and not abs(a[0] - b[0]) <= allowed:
            message = (
                "the frule and the rrule are not adjoint: along one direction this "
                f"rule gives {number(a[0])}, and the other {number(b[0])}. Check the "
                "other too."
            )
            yield Finding("fail", "adjoint", leaf.path, message)
