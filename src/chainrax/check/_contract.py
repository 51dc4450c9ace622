"""What a rule owes besides the right numbers: its value, types and linearity."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.messages import first_line
from chainrax.check._claims import Claims, Direction
from chainrax.check._judge import SAFETY, Judge
from chainrax.check._problem import Leaf, Problem, epsilon, to_host
from chainrax.check._report import Finding, number

Mode = Callable[[Sequence[Any], Sequence[Any]], Any]
"""`Problem.pull` or `Problem.push`."""


def _worst(a: Any, b: Any) -> tuple[int, float]:
    """Where two arrays differ most, and by what part of the larger one's size."""
    a, b = to_host(a), to_host(b)
    if not a.size:
        return 0, 0.0
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    gaps = np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf))
    size = np.nan_to_num(np.abs([a, b]), posinf=0).max() or 1.0
    return int(gaps.argmax()), float(gaps.max() / size)


def check_value(
    paths: Sequence[str], expected: Sequence[Any], actual: Sequence[Any], rtol: float
) -> Iterator[Finding]:
    """The rule's value must be the function's."""
    for path, a, b in zip(paths, expected, actual, strict=True):
        element, gap = _worst(a, b)
        if gap > rtol:
            wanted, found = to_host(a)[element].item(), to_host(b)[element].item()
            message = (
                f"the rule's value is {number(found, 9)}, but the function's is "
                f"{number(wanted, 9)}. Return the same value."
            )
            index = tuple(map(int, np.unravel_index(element, np.shape(a))))
            yield Finding("fail", "value", path, message, index, wanted, found)


def check_results(
    paths: Sequence[str], primals: Sequence[Any], results: Sequence[Any], what: str
) -> Iterator[Finding]:
    """Each tangent must have its primal's dtype, and no NaN."""
    for path, primal, result in zip(paths, primals, results, strict=True):
        if result.dtype != primal.dtype:
            message = (
                f"the {what} has dtype {result.dtype}, but the primal has "
                f"{primal.dtype}. Convert it with .astype."
            )
            yield Finding("fail", "dtype", path, message)
        places = np.argwhere(np.isnan(to_host(result)).reshape(result.shape))
        if len(places):
            message = (
                f"the {what} is NaN, although the value is finite. Guard the operand "
                "of a root, log or division, not only its result."
            )
            yield Finding("fail", "nan", path, message, tuple(map(int, places[0])))


def check_precision(
    paths: Sequence[str], results: Sequence[Any], precise: Sequence[np.ndarray]
) -> Iterator[Finding | str]:
    """Compare the rule in the user's precision with itself in double precision."""
    for path, result, exact in zip(paths, results, precise, strict=True):
        rounded, limit = to_host(result), float(jnp.finfo(result.dtype).max)
        overflows = np.flatnonzero(np.isinf(rounded) & (np.abs(exact) < limit / 2))
        if overflows.size:
            message = (
                f"the rule overflows in {result.dtype}, although its result, "
                f"{number(exact[overflows[0]])}, fits. Reorder or widen its arithmetic."
            )
            index = tuple(map(int, np.unravel_index(overflows[0], result.shape)))
            yield Finding("fail", "overflow", path, message, index)
        elif 0.25 < _worst(rounded, exact)[1] < np.inf:
            yield f"In {result.dtype}, rounding takes most of the result for {path}."


def check_vmap(
    problem: Problem,
    mode: Mode,
    seeds: Sequence[Any],
    expected: Sequence[Any],
    eps: float,
) -> Iterator[Finding | str]:
    """The rule must work under vmap, if the function does."""
    points = [jnp.asarray(np.stack([x, x])) for x in problem.point]
    batch = [np.stack([seed, -seed]) for seed in map(np.asarray, seeds)]
    try:
        _, results = jax.jit(jax.vmap(mode))(points, batch)
    except Exception as error:
        try:
            jax.jit(jax.vmap(problem.__call__))(points)
        except Exception:
            yield "The function itself does not work under vmap."
        else:
            message = f"the rule does not work under vmap: {first_line(error)}"
            yield Finding("fail", "vmap", "", message)
        return
    # Rounding can differ between the two programs, so all leaves are taken together.
    batched = np.concatenate([to_host(np.asarray(x)[0]) for x in results])
    single = np.concatenate(list(map(to_host, expected)))
    is_material = np.abs(single).max(initial=0) > eps**0.5
    if is_material and _worst(single, batched)[1] > max(0.1, 30 * eps):
        yield Finding("fail", "vmap", "", "the rule gives another result under vmap.")


def check_linearity(
    claims: Claims,
    paths: Sequence[str],
    seeds: Sequence[Sequence[np.ndarray]],
    slack: Sequence[float],
    rtol: float,
    what: str,
) -> Iterator[Finding]:
    """The rule must be linear in its `what`, even for large and negative ones."""
    (first, noise), second = claims.apply_with_noise(seeds[0]), claims.apply(seeds[1])
    reported = set()
    for a, b in [(-1.0, 0.0), (0.75, -1.25), (64.0, 0.0)]:
        mixed = claims.apply([a * u + b * v for u, v in zip(*seeds, strict=True)])
        for n, path in enumerate(paths):
            if path in reported or not np.isfinite(first[n]).all() or not first[n].size:
                continue
            gaps = np.abs(mixed[n] - a * first[n] - b * second[n])
            size = max(np.abs(first[n]).max(), np.abs(second[n]).max())
            allowed = rtol * size + SAFETY * noise[n].max() + slack[n]
            if gaps.max() > (abs(a) + abs(b)) * allowed:
                reported.add(path)
                if np.array_equal(first[n], second[n]):
                    message = f"the rule ignores its {what}. Multiply by it."
                else:
                    message = (
                        f"the rule is not linear in its {what}. Do not clip, gate or "
                        "square that, and add nothing to it."
                    )
                yield Finding("fail", "nonlinear", path, message)


def check_adjoint(
    judge: Judge, other: Claims, leaf: Leaf, vector: np.ndarray, slack: float
) -> Iterator[Finding]:
    """The rule of the other mode must be the transpose of this one."""
    direction = Direction(leaf, slice(0, vector.size), vector)
    (a, a_noise), (b, b_noise) = judge.claims.slope(direction), other.slope(direction)
    rtol = max(judge.rtol(leaf), 100 * other.traits.eps, 10 * epsilon(leaf.dtype))
    allowed = rtol * np.maximum(np.abs(a), np.abs(b))[:2].max()
    allowed += SAFETY * (a_noise + b_noise)[0] + slack * np.linalg.norm(vector)
    if np.isfinite(a[0]) and not abs(a[0] - b[0]) <= allowed:
        message = (
            "the frule and the rrule are not adjoint: along one direction this rule "
            f"gives {number(a[0])}, and the other {number(b[0])}. Check the other too."
        )
        yield Finding("fail", "adjoint", leaf.path, message)
