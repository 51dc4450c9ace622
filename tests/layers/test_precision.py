import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import chainrax as cr
from chainrax import interp
from chainrax.layers import (
    Chain,
    Dense,
    astype,
    freeze,
)
from tests.layers.models import KEY, X, build, dense


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.float16])
def test_data_takes_the_models_precision(dtype, x64):
    both = jax.value_and_grad(lambda m: m(X.astype(dtype)).sum())
    value, gradient = jax.eval_shape(both, build())
    assert {x.dtype.name for x in jax.tree.leaves((value, gradient))} == {"float32"}
    assert jax.eval_shape(astype(build(), jnp.float64), X).dtype == jnp.float64


def test_astype_converts_parameters_only(standard_promotion):
    spline = interp.interpolate(jnp.arange(64.0), interp.BSpline(1))
    spline, layer = spline.scale(origin=2021.4, spacing=0.1), Dense(jnp.ones((1, 1)))
    state = {"batch_stats": jnp.ones(1), "moments": optax.adam(0.1).init(layer)}
    half = astype((Chain(spline), freeze(layer), state), jnp.bfloat16)
    assert half[0](jnp.float32(2024.4)) == pytest.approx(30, abs=0.3)
    assert half[0][0].coefficients.dtype == half[1].weight.dtype == jnp.bfloat16
    chex.assert_trees_all_equal_dtypes(half[2], state)


widening = cr.custom_rule(lambda x: x)
widening.def_rrule(lambda x: (x, lambda dy: dy.astype(jnp.float64)))
stock = jax.custom_vjp(lambda x: x)
stock.defvjp(lambda x: (x, None), lambda _, dy: (dy.astype(jnp.float64),))


@pytest.mark.parametrize(
    ("entry", "x", "message"),
    [
        (jnp.sin, np.float64(X), r"Dense at layers\[0\].*input is float64"),
        (lambda x: x.astype(jnp.float64), X, r"layers\[1\].*output is float64"),
        (widening, X, r"layers\[1\].*strict mode refuses"),
        (stock, X, r"layers\[1\].*gradient of the input is float64"),
    ],
)
def test_a_strict_chain_names_the_layer(entry, x, message, x64):
    model = Chain(dense(3, 2), entry, strict=True)
    with pytest.raises(TypeError, match=message):
        jax.grad(lambda m: m(x).sum())(model)


def test_a_strict_chain_changes_no_derivative():
    def hessian(strict):
        model = Chain(build(), jnp.tanh, strict=strict)
        return jax.jit(jax.hessian(lambda x: model(x).sum()))(X[0])

    np.testing.assert_allclose(hessian(True), hessian(False), rtol=1e-5)


HIDDEN = Dense.init(3, 3, key=KEY)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: astype(HIDDEN, "single precision"), "must be a float type"),
        (lambda: astype(HIDDEN, jnp.complex64), "must be a real float type"),
        (lambda: astype(HIDDEN, jnp.float64), "64-bit mode"),
        (lambda: astype(Dense(jnp.full(1, 1e5)), "float16"), r"\.weight .* infinity"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        action()
