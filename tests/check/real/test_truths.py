"""Each case has the truth that it claims, by float64 differences and no chainrax."""

import jax
import numpy as np
import pytest

from tests.check.real.case import Truth, on_arrays
from tests.check.real.catalogue import CASES
from tests.check.selection import some

pytestmark = pytest.mark.slow

STEP = 1e-6
# Errors are relative to the largest element of the leaf's true gradient. A leaf
# whose gradient is nearly zero is held to a share of the largest of any leaf.
SMALLEST_SCALE = 0.01
RIGHT_WITHIN = 1e-4
CONDITIONAL_WITHIN = 2e-3  # the loosest solver stops at 1e-3
WRONG_BEYOND = 5e-3
# So that the sample has each truth.
NAMED = ["relu at 0", "i0 at 0", "cg", "gamma draws"]


def widen(x):
    return np.array(x, complex if np.iscomplexobj(x) else float)


def in_float64(fn):
    compiled = jax.jit(fn)

    def evaluate(*point):
        with jax.enable_x64(True):
            return compiled(*point)

    return evaluate


def one_sided_gradients(loss, point):
    """From the left and from the right, to second order. Complex ones as in JAX."""
    centre = loss(*point)

    def slope(leaf, index, step):
        def moved(distance):
            shifted = [x.copy() for x in point]
            shifted[leaf][index] += distance
            return loss(*shifted)

        return (4 * moved(step) - moved(2 * step) - 3 * centre) / (2 * step)

    def gradient(leaf, step):
        x = point[leaf]
        steps = [step, 1j * step] if np.iscomplexobj(x) else [step]
        slopes = [sum(slope(leaf, i, h) for h in steps) for i in np.ndindex(x.shape)]
        return np.reshape(slopes, x.shape)

    return [[gradient(i, step) for i in range(len(point))] for step in (-STEP, STEP)]


def distance(actual, expected):
    """The worst relative error of any leaf. A NaN is infinitely far."""
    floor = SMALLEST_SCALE * max(abs(x).max() for x in expected)
    errors = [
        abs(a - b).max() / max(abs(b).max(), floor)
        for a, b in zip(map(widen, actual), expected, strict=True)
    ]
    return np.nan_to_num(errors, nan=np.inf).max()


def measure(case):
    """JAX's gradient along a random cotangent, and the two one-sided true ones."""
    rng = np.random.default_rng(0)
    with jax.enable_x64(case.x64):
        args = case.make_args()
        fn, point = on_arrays(case.view(case.fn), args)
        cotangents = tuple(
            rng.standard_normal(y.shape).astype(y.dtype)
            for y in jax.eval_shape(fn, *point)
        )

        @jax.jit
        def value_and_gradient(*point):
            value, pull = jax.vjp(fn, *point)
            return value, pull(cotangents)

        value, gradient = value_and_gradient(*point)
    if case.reference:
        host_args = jax.tree.map(
            lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, args
        )
        reference = on_arrays(
            case.view(lambda *args: jax.tree.map(np.asarray, case.reference(*args))),
            host_args,
        )[0]
    else:
        reference = in_float64(fn)
    point = list(map(widen, point))
    for actual, expected in zip(value, reference(*point), strict=True):
        np.testing.assert_allclose(actual, expected, CONDITIONAL_WITHIN, RIGHT_WITHIN)

    def loss(*point):
        pairs = zip(cotangents, reference(*point), strict=True)
        return sum((ct * widen(y)).real.sum() for ct, y in pairs)

    return list(map(widen, gradient)), *one_sided_gradients(loss, point)


@pytest.mark.parametrize("case", some(CASES, every=22, named=NAMED))
def test_the_truth(case, standard_promotion):
    gradient, left, right = measure(case)
    if case.truth is Truth.KINK:
        assert distance(left, right) > WRONG_BEYOND
        for g, a, b in zip(gradient, left, right, strict=True):
            assert np.all(np.minimum(a, b) - RIGHT_WITHIN <= g)
            assert np.all(g <= np.maximum(a, b) + RIGHT_WITHIN)
        return
    assert distance(left, right) < RIGHT_WITHIN, "no derivative"
    error = distance(gradient, right)
    if case.truth is Truth.RIGHT:
        assert error < RIGHT_WITHIN
    elif case.truth is Truth.CONDITIONAL:
        assert error < CONDITIONAL_WITHIN
    else:
        assert error > WRONG_BEYOND
