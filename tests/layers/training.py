"""A small task, and the check that a model trains on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from chainrax.layers import (
    Chain,
    Dense,
)
from chainrax.regularizers import l2
from tests.layers.models import KEY

X = np.random.default_rng(0).standard_normal((16, 3), np.float32)


def ours():
    return Chain(Dense.init(3, 3, jnp.tanh, key=KEY), lambda x: 2 * x)


def fit(prediction, model):
    return jnp.mean((prediction - X[:, ::-1]) ** 2) + 1e-3 * l2(model)


def assert_trains(params, loss, optimizer=None):
    optimizer = optax.with_extra_args_support(optimizer or optax.adam(0.03))

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    trained, state = params, optimizer.init(params)
    for _ in range(40):
        trained, state = step(trained, state)
    assert loss(trained) < 0.8 * loss(params)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), params, trained))
    )
