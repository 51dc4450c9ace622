"""Pickling layers that hold functions which JAX cannot pickle."""

import copy
import functools
import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax import interp, layers
from chainrax.layers import Chain, Dense, Dropout, Residual, freeze
from tests.layers.models import KEY


@jax.jit
def jitted(x):
    return 2 * x


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        jax.nn.sigmoid,
        jax.nn.gelu,
        jnp.tanh,
        functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
        jitted,
    ],
)
def test_a_layer_with_one_of_jaxs_wrapped_functions(function):
    dense = Dense(np.ones((2, 2), "f4"), None, function)
    model = Chain(dense, freeze(function), Residual(function), Dropout(0.1))
    stored = pickle.dumps(model)
    assert b"._" not in stored.replace(b"numpy._core", b"")
    for duplicate in pickle.loads(stored), copy.deepcopy(model), copy.copy(model):
        assert jax.tree.structure(duplicate) == jax.tree.structure(model)


def test_an_equinox_module_with_relu():
    model = Chain(eqx.nn.MLP(2, 2, 2, 1, final_activation=jnp.tanh, key=KEY))
    assert pickle.loads(pickle.dumps(model))[0].activation is jax.nn.relu


@pytest.mark.parametrize("kind", [Dense, layers.Affine, interp.Interpolant, cr.Tangent])
def test_a_class_pickles_by_its_public_name_and_shows_its_source(kind):
    for protocol in 2, 5:
        assert b"._" not in pickle.dumps(kind, protocol)
        assert pickle.loads(pickle.dumps(kind, protocol)) is kind
    assert f"class {kind.__name__}" in inspect.getsource(kind)
