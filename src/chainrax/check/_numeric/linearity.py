"""A rule must be a linear map, and the transpose of the other mode's rule."""

from collections.abc import Iterator, Sequence

import numpy as np

from chainrax._support.messages import first_line, is_out_of_memory
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.claims import (
    Direction,
    ReverseClaims,
    claims_of,
    rule_in_float64,
)
from chainrax.check._numeric.directions import LeafProbe
from chainrax.check._problem import Primal, Problem
from chainrax.check._report import Finding, number
from chainrax.check._vectors import divided, draw_like, epsilon, joined


def check_linearity(
    problem: Problem,
    primal: Primal,
    probes: Sequence[LeafProbe],
    rng: np.random.Generator,
) -> Iterator[Finding]:
    """The rule must be linear in its seeds, even for large and negative ones."""
    comparer, outputs = probes[0].comparer, primal.outputs
    claims, slack = comparer.claims, [probe.slack_per_element() for probe in probes]
    rtol = max(tol.NONLINEAR, tol.ROUNDINGS * comparer.eps)
    if comparer.loops:
        rtol = max(rtol, tol.NONLINEAR_SOLVER * max(map(comparer.rtol, problem.leaves)))
    if isinstance(claims, ReverseClaims):
        rows = [joined(draw_like(rng, outputs)) * comparer.finite for _ in "uv"]
        seeds = [divided(row, outputs) for row in rows]
        paths, what = [leaf.path for leaf in problem.leaves], "cotangent"
    else:
        seeds = [draw_like(rng, problem.point) for _ in "uv"]
        paths, what, slack = primal.paths, "tangent", [sum(slack)] * len(outputs)

    (first, noise), second = claims.apply_with_noise(seeds[0]), claims.apply(seeds[1])
    left = {n: p for n, p in enumerate(paths) if first[n].size}
    for a, b in [(-1.0, 0.0), (0.75, -1.25), (64.0, 0.0)]:
        mixed = claims.apply([a * u + b * v for u, v in zip(*seeds, strict=True)])
        for n in [n for n in left if np.isfinite(first[n]).all()]:
            gaps = np.abs(mixed[n] - a * first[n] - b * second[n])
            size = max(np.abs(first[n]).max(), np.abs(second[n]).max())
            allowed = rtol * size + tol.SAFETY * noise[n].max() + slack[n]
            if gaps[np.isfinite(gaps)].max(initial=0) > (abs(a) + abs(b)) * allowed:
                message = (
                    f"the rule ignores its {what}. Multiply by it."
                    if np.array_equal(first[n], second[n])
                    else f"the rule is not linear in its {what}. Do not clip, gate or "
                    "square that, and add nothing to it."
                )
                yield Finding("fail", "nonlinear", left.pop(n), message)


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
            (problem.pull, primal.outputs) if reverse else (problem.push, problem.point)
        )
        rule = rule_in_float64(apply, problem.point, seeds)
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
        allowed += probe.slack_per_element() * np.linalg.norm(vector)
        if np.isfinite(a[0]) and not abs(a[0] - b[0]) <= allowed:
            message = (
                "the frule and the rrule are not adjoint: along one direction this "
                f"rule gives {number(a[0])}, and the other {number(b[0])}. Check the "
                "other too."
            )
            yield Finding("fail", "adjoint", leaf.path, message)
