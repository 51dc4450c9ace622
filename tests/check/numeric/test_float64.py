"""Widening, against NumPy in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._numeric.tolerances import DOUBLE, SINGLE

X = np.array([0.3, 1.7]) + 1e-10


def widened(f):
    return InFloat64(lambda floats: [f(*floats)], [jnp.asarray(X)])


def half_sine(x):
    return jnp.sin(x.astype(jnp.bfloat16)).astype(x.dtype)


def rounded_product(x):
    return jnp.dot(x[None], jnp.ones(1), precision="BF16_BF16_F32")


@pytest.mark.parametrize(
    "f",
    [
        jnp.sin,
        half_sine,
        jax.jit(half_sine),
        jax.checkpoint(half_sine),
        lambda x: jnp.sin(lax.reduce_precision(x, 5, 4)),
        lambda x: lax.while_loop(lambda y: y[0] >= x[0], half_sine, x),
        lambda x: lax.cond(x[0] > 0, half_sine, jnp.cos, x),
        lambda x: lax.map(half_sine, x),
        lambda x: jnp.zeros_like(x).at[jnp.arange(2)].add(jnp.sin(x)),
        lambda x: lax.map(rounded_product, jnp.sin(x)),
    ],
)
def test_no_digit_is_lost(f):
    function = widened(f)
    np.testing.assert_allclose(function([X])[0], np.sin(X), rtol=1e-15)
    assert function.traits.eps == DOUBLE


def test_a_cast_is_recorded():
    assert widened(half_sine).traits.narrowest == jnp.bfloat16
    assert widened(jnp.sin).traits.narrowest is None


@pytest.mark.parametrize(
    ("sine", "eps"), [(np.sin, DOUBLE), (lambda x: np.sin(x).astype("f4"), SINGLE)]
)
def test_a_callback_gets_doubles_only_if_it_computes_in_them(sine, eps):
    function = widened(lambda x: jax.pure_callback(sine, x, x))
    np.testing.assert_allclose(function([X])[0], np.sin(X), rtol=4 * eps)
    assert (function.traits.eps, function.traits.opaque) == (eps, True)
    assert function.autodiff([X]) is None


def test_autodiff_leaves_out_a_hand_written_rule():
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda dx, y, x: 7 * dx)
    (slope,) = widened(sine).autodiff([np.ones(2)])
    np.testing.assert_allclose(slope, np.cos(X), rtol=1e-6)


def test_a_loop_that_does_not_end_gives_nan():
    function = widened(lambda x: lax.while_loop(lambda y: y[0] < 0, lambda y: y, x))
    assert np.isnan(function([-X])[0]).all()


def test_random_draws_and_branches_on_the_dtype_stay_as_traced():
    def f(x):
        return jax.random.normal(jax.random.key(0), (2,)) + jnp.finfo(x.dtype).bits

    np.testing.assert_allclose(widened(f)([X])[0], f(jnp.asarray(X)), rtol=1e-6)


def test_a_callback_that_raises_ends_the_evaluation():
    calls = []

    def fail(index):
        raise ValueError(index)

    def go_on(index):
        calls.append(index)
        return index

    def error(index):
        return jax.pure_callback(go_on, index, jax.pure_callback(fail, index, index))

    function = widened(
        lambda x: x[lax.cond(x[0] < 0, error, lambda n: n, jnp.int32(1))]
    )
    assert np.isnan(function([-X])[0]).all()
    assert not calls
    assert function([X])[0] == X[1]
