"""Inputs so large that the check stores less: the same verdicts, in little memory."""

import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax.check import _blocks
from tests.check.gradient_cases import _rule
from tests.check.kernel_cases import KERNELS, compiled

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).standard_normal(_blocks.LARGE + 5, "f4")


def test_arithmetic_by_blocks_is_that_of_numpy():
    rows, wide = np.stack([X, X[::-1]]), 1e200 * X.astype(float)
    np.testing.assert_array_equal(_blocks.by_blocks(np.add, "f4", X, X), 2 * X)
    np.testing.assert_allclose(_blocks.products(rows, wide), rows @ wide, rtol=1e-10)
    norms = 1e200 * np.linalg.norm(rows * X.astype(float), axis=1)
    np.testing.assert_allclose(_blocks.weighted_norms(rows, wide), norms, rtol=1e-12)
    assert _blocks.largest(np.append(X, np.float32(np.inf))) == np.abs(X).max()
    assert _blocks.typical(X * (X > 0)) == np.median(X[X > 0].astype(float))


def sine(scale, factor):
    def pullback(x, dy):
        return ((scale * dy * jnp.cos(x)).real.at[-2].multiply(factor),)

    return _rule(lambda x: scale * jnp.sin(x), pullback)


def test_tiny_complex_outputs_keep_their_digits():
    report = cr.check_rrule(sine(1e-30j, 1), X)
    assert report.ok
    assert report.resolution < 1e-4


@pytest.mark.slow
def test_one_wrong_element_is_found():
    assert cr.check_rrule(sine(1e-30, 1.05), X).findings[0].index == (X.size - 2,)


@pytest.mark.slow
def test_a_small_output_beside_a_large_one():
    def rule(factor):
        def pullback(x, dy):
            return (1e4 * dy[0] * jnp.cos(x) + factor * 2e-3 * dy[1] * x,)

        return _rule(lambda x: (1e4 * jnp.sin(x), 1e-3 * x * x), pullback)

    cr.test_frule(rule(1).fun, X)
    assert cr.check_rrule(rule(1.02), X).status == "fail"


@pytest.mark.slow
def test_a_kernel_in_half_precision():
    x = X[:-5].reshape(-1, 512).astype(jnp.bfloat16)
    kernel = KERNELS["rms_norm"]._replace(shapes=[x.shape])
    assert cr.check_rrule(kernel.rule(compiled), x).ok
