"""Judging the rule of a rejection sampler by the mean over many keys.

With one key, a draw moves smoothly until another proposal is accepted, and then jumps.
Finite differences miss the jumps, so they are not the truth. A rule such as the
implicit reparameterisation is right if its mean is the derivative of the mean draw.
"""

import dataclasses

import numpy as np

from chainrax._support.leaves import replaced
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.derivatives import Setup
from chainrax.check._numeric.diagnosis import mismatch
from chainrax.check._problem import FloatLeaf
from chainrax.check._report import Finding, number, percent
from chainrax.check._vectors import divided


def judge_by_mean(setup: Setup, finding: Finding, rng: np.random.Generator) -> Finding:
    """A new verdict on the finding's leaf if the draws jump with it, else the same."""
    leaf = next((x for x in setup.problem.leaves if x.path == finding.path), None)
    is_random = setup.function.traits.draws and not setup.function.traits.opaque
    if leaf is None or not is_random or finding.kind == "nonlinear":
        return finding
    line = _Line(setup, leaf, finding.index)
    size = sum(x.size for x in (*setup.function.point, *setup.function.at_point))
    count = int(np.clip(tol.KEY_BUDGET // size, *tol.KEY_COUNT))
    salts = rng.integers(1, 2**32, count, np.uint32)
    if not line.has_jumps(salts[: tol.KEY_COUNT[0]]):
        return finding

    near, far = (line.slopes(n * tol.KEY_STEP, salts) for n in (1, 2))
    claims, slopes = line.claims(salts), (4 * near - far) / 3
    expected, actual = slopes.mean().item(), claims.mean().item()
    # The wide steps' own curvature counts as an error, though most of it is removed.
    slack = (
        tol.SAFETY * np.std(slopes - claims) / count**0.5 + abs((near - far).mean()) / 3
    )
    if abs(actual - expected) > slack + (setup.options.rtol or 0) * abs(expected):
        cause = (
            f"The function draws by rejection, so these are means over {count} keys."
        )
        return mismatch(leaf.path, finding.index, expected, actual, cause)
    seen = "Wide steps leave its domain, so the mean over many keys was not measured."
    if np.isfinite(slack):
        seen = (
            f"In the mean over {count} keys, finite differences give "
            f"{number(expected, 3)} and the rule {number(actual, 3)}, which would show "
            f"a fault of {percent(slack / abs(actual or expected or slack))}."
        )
    message = (
        f"the function draws by rejection, so one key shows no derivative. {seen} Pass "
        "fixed= for this leaf."
    )
    return dataclasses.replace(
        finding, status="inconclusive", kind="sampler", message=message
    )


class _Line:
    """One weighted sum of the draws, as the blamed element or the whole leaf grows."""

    def __init__(self, setup: Setup, leaf: FloatLeaf, index: tuple[int, ...] | None):
        self._setup, self._leaf = setup, leaf
        sizes = np.nan_to_num(np.abs(leaf.values), posinf=0)
        self._direction = np.where(sizes > 0, sizes, 1).astype(leaf.values.dtype)
        self._unit = 1.0
        if index is not None:
            element = np.ravel_multi_index(index, leaf.shape) if index else 0
            self._unit = self._direction[element].real
            self._direction = (np.arange(sizes.size) == element) * np.ones_like(
                self._direction
            )
        # Draws of one distribution would cancel under weights of both signs.
        self._weights = divided(np.abs(setup.weights[0]), setup.primal.outputs)

    def values(self, step: float, salts: np.ndarray) -> np.ndarray:
        """The sum for each salt, a relative `step` away, over the length of a step."""
        function, leaf = self._setup.function, self._leaf
        moved = leaf.values + step * self._unit * self._direction
        point = replaced(function.point, [leaf.number], [moved])
        return function.with_other_draws(point, salts, self._weights) / self._unit

    def slopes(self, step: float, salts: np.ndarray) -> np.ndarray:
        """A central difference for each salt."""
        return (self.values(step, salts) - self.values(-step, salts)) / (2 * step)

    def claims(self, salts: np.ndarray) -> np.ndarray:
        """The rule's slope of the sum, for each salt."""
        point, number = self._setup.function.point, self._leaf.number
        tangents = replaced(
            list(map(np.zeros_like, point)), [number], [self._direction]
        )
        seeds, weights = tangents, self._weights
        if self._setup.options.reverse:
            seeds, weights = weights, seeds
        return self._setup.rule.with_other_draws([*point, *seeds], salts, weights)

    def has_jumps(self, salts: np.ndarray) -> bool:
        """Whether some of the roughest rise stays, however closely it is bracketed."""
        step = tol.KEY_STEP
        wide, fine = (self.slopes(h, salts) for h in (step, tol.QUICK_STEP**2))
        worst = np.argmax(np.nan_to_num(np.abs(wide - fine), posinf=0))

        def rough(h: float) -> float:
            return float(self.values(h, salts[worst, None])[0] - fine[worst] * h)

        ends = [(h, rough(h)) for h in (-step, step)]
        whole = abs(ends[1][1] - ends[0][1])
        for _ in range(tol.KEY_HALVINGS):
            middle = (ends[0][0] + ends[1][0]) / 2
            value = rough(middle)
            ends[abs(value - ends[0][1]) > abs(ends[1][1] - value)] = middle, value
        # A linear function leaves only rounding, which stays as well.
        least = tol.BLURRED * tol.KEY_JUMP * abs(wide[worst]) * step
        return abs(ends[1][1] - ends[0][1]) > max(tol.KEY_JUMP * whole, least)
