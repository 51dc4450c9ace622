"""Ranking many recorded calls cheaply, to spend full checks where they may fail.

One compiled function serves all calls of a signature. Its coarse differences decide
nothing: they only choose the calls.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._audit.alone.scope import Scope
from chainrax._audit.recording.operands import Recording
from chainrax._audit.recording.sampling import Usage
from chainrax._audit.recording.site import Site
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import FloatFunction, Leaf, replaced

Arrays: TypeAlias = Sequence[np.ndarray]
Evaluate: TypeAlias = Callable[[Arrays], tuple[np.ndarray, np.ndarray, Arrays]]

# Leaves are moved one at a time, so that a large one does not hide a small one.
_GROUPS = 4
# Without jit each evaluation is slow, so only the first and the extreme calls get one.
_EAGER_CALLS = 13
UNUSABLE = -1.0
"""The score of a call whose value is not finite."""


def suspicions(
    calls: Sequence[Recording[Site]], usage: Usage, seed: int
) -> list[float]:
    """For each call, by what fraction the rule seems wrong where it is relied on."""
    site = calls[0].site
    scope = Scope.of(site, usage)
    moving = [number for number, path in site.paths.items() if path not in scope.idle]
    scores = [0.0] * len(calls)

    def score(*, compiled: bool) -> None:
        evaluate = _evaluator(site, scope, moving, seed, compiled=compiled)
        for place, call in enumerate(calls if compiled else calls[:_EAGER_CALLS]):
            scores[place] = _score(evaluate, call.arrays, moving, seed)

    # Whatever keeps a rule from running here is for the full check to report.
    with contextlib.suppress(Exception), site.settings():
        try:
            score(compiled=True)
        except NEEDS_VALUES:
            score(compiled=False)
    return scores


def _evaluator(
    site: Site, scope: Scope, moving: list[int], seed: int, *, compiled: bool
) -> Evaluate:
    """From a call's arrays to its outputs, their weights, and the gradient."""

    def run(leaves: Sequence[Leaf]) -> Any:
        def call(*floats: Leaf) -> Any:
            args, kwargs = site.arguments(replaced(leaves, moving, floats))
            return scope.narrow(site.rule)(*args, **kwargs)

        function = FloatFunction(call, [jnp.asarray(leaves[n]) for n in moving])
        rng = np.random.default_rng(seed)
        with site.closure(leaves):
            outputs, pullback = jax.vjp(function, function.point)
            weights = [rng.uniform(0.5, 1.5, y.shape).astype(y.dtype) for y in outputs]
            return outputs, weights, pullback(weights)[0]

    function = jax.jit(run) if compiled else run

    def evaluate(arrays: Arrays) -> tuple[np.ndarray, np.ndarray, Arrays]:
        outputs, weights, gradients = function(site.restore(arrays))
        return _joined(outputs), _joined(weights), list(map(wide, gradients))

    return evaluate


def wide(array: Any) -> np.ndarray:
    """A copy on the host, in double precision."""
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([wide(array).ravel() for array in arrays])


def _score(evaluate: Evaluate, arrays: Arrays, moving: list[int], seed: int) -> float:
    centre, weights, gradients = evaluate(arrays)
    finite = np.isfinite(centre)
    if np.isnan(centre).any() or not finite.any():
        return UNUSABLE
    if any(np.isnan(gradient).any() for gradient in gradients):
        return 1.0
    rng, total = np.random.default_rng(seed), 0.0
    eps = max(float(jnp.finfo(arrays[number].dtype).eps) for number in moving)
    noise = 4 * eps * np.linalg.norm(centre[finite])
    for start in range(min(len(moving), _GROUPS)):
        group = moving[start::_GROUPS]
        point = [wide(arrays[number]) for number in group]
        steps = [
            np.where(np.isfinite(x), abs(x) + (x == 0), 0)
            * rng.choice([-1, 1], x.shape)
            * eps ** (1 / 3)
            for x in point
        ]
        changes = []
        for sign in (1, -1):
            moved = [
                np.asarray(x + sign * step, arrays[number].dtype)
                for number, x, step in zip(group, point, steps, strict=True)
            ]
            outputs = evaluate(replaced(arrays, group, moved))[0]
            changes.append(sign * ((outputs - centre) * weights)[finite].real)
        pairs = zip(gradients[start::_GROUPS], steps, strict=True)
        claimed = sum(np.sum(gradient * step).real for gradient, step in pairs)
        measured = np.sum(changes) / 2
        # On a kink the two sides differ, and the rule may take anything between. Over
        # many outputs such errors have random signs, and grow only as their norm.
        bends = changes[0] - changes[1]
        excused = min(abs(np.sum(bends)), 4 * np.linalg.norm(bends)) / 2 + noise
        size = max(abs(claimed), np.linalg.norm(changes))
        total += np.fmax((abs(claimed - measured) - excused) / size, 0)
    return float(total)
